"""Runs with a margin, a projection or an open set."""

import csv
import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import models
import ringdance
from ringdance import UserError
from ringdance.data.pixels.warp import random_warp
from ringdance.inference.trained import load_trained
from tests.objectives.test_retrieval import reference_scores
from tests.support.identities import TINY, write_identities
from tests.support.launch import mpirun, on_ranks
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_run,
    assert_same_weights,
    load,
    summary,
    train,
)
from tests.training.test_sharded_runs import SHARDED, treat_the_head_as_large

EXACT = f"{TINY} --precision fp64 --embedding-size 12"
ARC = f"{EXACT} --margin arcface --optimizer sgd --lr 0.02 --clip-grad-norm 3 --label-smoothing 0.1"
ARC += " -b 3 --class-balance loss --tta flip"
COS = f"{EXACT} --ema-decay 0.7 --classifier-lr-factor 2"
CLOSED = f"{ARC} --no-open-set --val-fraction 0.2"
RATES = (0.01, 0.001, 0.0001)


def on_four_ranks(group, data):
    train(group, data, ARC, SHARDED, "--out moved --stop-after-steps 3")
    train(group, data, ARC, SHARDED, "--model-parallel-size 2 --model-parallel-dim 0 --out copies")
    treat_the_head_as_large(piece_values=50)
    train(group, data, COS, SHARDED, "--out files --stop-after-steps 7")


def resume_with_sampled_classes(group, data, *precisions):
    for precision in precisions:
        sampled = [data, TINY, SHARDED, "--head-sample-rate 0.8 --embedding-size 32 --precision"]
        sampled += [precision, "--optimizer sgd --lr 0.01"]
        train(group, sampled, f"--out unbroken-{precision}")
        train(group, sampled, f"--out resumed-{precision} --stop-after-steps 3")
        train(group, f"--resume resumed-{precision}")
        if group.rank == 0:
            assert_bit_equal(f"resumed-{precision}", f"unbroken-{precision}")
            assert np.isfinite(list(summary(f"unbroken-{precision}")["val"].values())).all()


@pytest.mark.slow
@pytest.mark.long
def test_sampled_classes_resume_exactly_in_the_other_precisions(identities):
    on_ranks(mpirun(2), resume_with_sampled_classes, identities, "fp32", "fp16").succeeded()


def on_three_ranks(group, data):
    train(group, data, ARC, SHARDED, "--head-budget-mb 0.0001 --out three")
    train(group, data, ARC, "--out three-dense")
    train(group, "--resume moved")
    train(group, "--train-dir", Path(data, "train"), CLOSED, SHARDED, "--out closed")
    train(group, "--resume arc -e --val-batch-size 100 --out idle-ranks")
    resume_with_sampled_classes(group, data, "bf16")
    treat_the_head_as_large(piece_values=70)
    train(group, "--resume files")
    train(group, data, COS, SHARDED, "--weights files/last.pt --stop-after-steps 0 --out taken")


@pytest.mark.slow
def test_any_ranks_and_shards_give_the_dense_run(call, identities):
    call(identities, ARC, "--out arc").succeeded()
    call(identities, COS, "--out cos").succeeded()
    call("--train-dir", identities / "train", CLOSED, "--out closed-dense").succeeded()
    on_ranks(mpirun(4), on_four_ranks, identities).succeeded()
    on_ranks(mpirun(3), on_three_ranks, identities).succeeded()
    for run in ("three", "three-dense", "moved", "copies"):
        assert_same_run(run, "arc")
        for part in ("test", "val_tta"):
            assert summary(run)[part] == pytest.approx(summary("arc")[part], abs=1e-7)
    assert_same_weights("closed", "closed-dense")
    sharded, dense = (summary(run)["val_tta"] for run in ("closed", "closed-dense"))
    assert sharded == pytest.approx({name: dense[name] for name in sharded}, abs=1e-9)
    assert summary("idle-ranks")["val"] == pytest.approx(summary("arc")["val"], abs=1e-7)
    for run in ("files", "taken"):
        assert load(run)["head_files"]
        found = load_trained(Path(run, "last.pt")).model.state_dict()
        assert_close(dict(found), load("cos")["model"], 1e-9)


def scores_by_hand(source, folder):
    rows = list(ringdance.embed(source, folder))
    _, labels = np.unique([Path(row.path).parent.name for row in rows], return_inverse=True)
    return reference_scores(np.stack([row.vector for row in rows]).astype(float), labels, RATES)


def assert_scores(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert (found["top1"], found["top5"]) == (found["recall_at_1"], found["recall_at_5"])


def test_an_open_set_is_scored_by_the_saved_models_embeddings(call, tool, identities):
    out = call(identities, TINY, "--embedding-size 16 --epochs 4 --out run").succeeded().out
    assert "14 training classes" in out
    assert "the validation images have 7 classes, of which training has none" in out
    assert "rate 0.001 and 0.0001 is measured as if it were 0" in out
    assert "cosface with the margin 0.35 and the scale 16" in out
    assert "best recall@1" in out
    checkpoint, result = load("run"), summary("run")
    assert checkpoint["classes"] == sorted(path.name for path in (identities / "train").iterdir())
    assert checkpoint["model"]["classifier.classifier.weight"].shape == (14, 16)
    assert checkpoint["format_version"] == 2
    assert result["best"]["metric"] == "recall_at_1"
    assert_scores(result["val"], scores_by_hand("run/last.pt", identities / "val"))
    assert_scores(result["test"], scores_by_hand("run", identities / "test"))
    assert f"{result['best']['value']:.2f}%" in tool("runs run").succeeded().out
    tool("report run -o report.html").succeeded()
    assert "Validation TAR@FAR=0.01, %" in Path("report.html").read_text()


def test_the_margin_is_in_the_training_loss_alone(call, cifar):
    flags = "-a lenet --precision fp64 --lr 0 --epochs 1 -b 265 --margin cosface --margin-scale 30"
    for size in (0, 0.5):
        call(cifar, flags, f"--margin-size {size} --out run{size}").succeeded()
    plain, lowered = (load(f"run{size}")["report"]["run"] for size in (0, 0.5))
    assert plain["correct"] == lowered["correct"]
    assert lowered["loss"] / lowered["scored"] > plain["loss"] / plain["scored"] + 14
    assert summary("run0")["val"] == summary("run0.5")["val"]


def test_any_run_or_weights_can_be_scored_as_an_open_set(call, lenet, identities):
    lenet("--out plain")
    expected = scores_by_hand("plain", identities / "val")
    for source in ("--resume plain/best.pt", "--weights plain"):
        flags = "-e --open-set --out scored --overwrite --val-dir"
        call(source, flags, identities / "val").succeeded()
        assert_scores(summary("scored")["val"], expected)
    call("--resume plain --open-set").refused("cannot change")


def test_an_open_set_run_can_be_scored_on_its_own_classes(call, identities):
    call(identities, TINY, "--out run").succeeded()
    out = call("--resume run -e --no-open-set --val-dir", identities / "train").succeeded().out
    assert "top-1" in out


def test_whole_classes_are_held_out_and_drawn_again(call, identities):
    flags = [TINY, "--train-dir", identities / "train", "--test-fraction 0.2"]
    assert "in whole classes" in call(flags, "--out run").succeeded().out
    with open("run/splits.csv") as file:
        rows = {(Path(row["path"]).parent.name, row["split"]) for row in csv.DictReader(file)}
    assert len(rows) == 14
    assert load("run")["classes"] == sorted(name for name, split in rows if split == "train")
    assert (summary("run")["val"]["count"], summary("run")["test"]["count"]) == (10, 15)
    call(flags, "--out again --stop-after-steps 2").succeeded()
    assert "changed" not in call("--resume again").succeeded().out
    assert_bit_equal("again", "run")
    call("--resume run -e --out scored").succeeded()
    assert summary("scored")["val"] == summary("run")["val"]


def test_tables_packs_and_flat_folders_give_the_folders_run(call, tool, identities):
    files = sorted(identities.glob("*/*/*.png"), key=lambda file: (file.parent.name, file.name))
    lines = [f"{file},{file.parent.name},{file.parent.parent.name}" for file in files]
    Path("all.csv").write_text("\n".join(["file,label,split", *lines]))
    tool("data pack", identities, "pack").refused("--open-set")
    tool("data pack", identities, "pack --open-set").succeeded()
    tool("data check", identities, "--open-set").succeeded()
    Path("flat").mkdir()
    for file in identities.glob("val/*/*.png"):
        shutil.copy(file, "flat")
    names = [f"{file.name},{file.parent.name}" for file in identities.glob("val/*/*.png")]
    Path("flat.csv").write_text("\n".join(["file,label", *names]))
    call(identities, TINY, "--out folders").succeeded()
    flat = ["--train-dir", identities / "train", "--val-dir flat --val-labels flat.csv"]
    for data in ("all.csv", "pack", flat):
        assert "no training image" not in call(data, TINY, "--out run --overwrite").succeeded().out
        assert load("run")["classes"] == load("folders")["classes"]
        assert_scores(summary("run")["val"], scores_by_hand("run/last.pt", identities / "val"))


@pytest.mark.parametrize("named", [True, False])
def test_a_users_datasets_network_and_loss(identities, named):
    from torchvision.datasets import ImageFolder

    train_set, val_set = (ImageFolder(identities / split) for split in ("train", "val"))
    if not named:
        train_set, val_set = list(train_set), [(image, label + 50) for image, label in val_set]
    seen = []

    def loss(logits, targets):
        seen.append(logits.detach().gather(1, targets[:, None]).max().item())
        return nn.functional.cross_entropy(logits, targets, reduction="none")

    def network(classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, 9), nn.Linear(9, classes))

    parts = {"val": val_set, "model": network, "loss": loss, "out": "run"}
    flags = {"recipe": "embedding", "image_size": 32, "global_batch_size": 14, "epochs": 2}
    ringdance.train(
        train_set, **parts, **flags, margin_size=1, embedding_size=5, stop_after_steps=2
    )
    result = ringdance.train(train_set, **parts, resume=True)
    assert max(seen) <= 0
    assert (len(load("run")["classes"]), result.summary["val"]["count"]) == (14, 35)
    (row, *_) = ringdance.embed("run", identities / "val", model=network)
    assert row.vector.shape == (5,)
    again = ringdance.train(train_set, **parts | {"out": "again"}, **flags, weights="run", lr=0)
    assert_close(load(again)["model"], load("run", "best.pt")["model"], 0)


def test_images_without_a_match_are_no_queries(call, identities):
    write_identities(Path("val"), [100, 101], count=3)
    write_identities(Path("val"), [102, 103], count=1)
    Path("val/id100/broken.png").write_bytes(b"no picture")
    out = call(TINY, "--train-dir", identities / "train", "--val-dir val --out run").succeeded().out
    assert "2 validation image(s) have no match" in out
    assert summary("run")["val"]["count"] == 6


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--val-dir lone", "each has a class of its own"),
        ("--test-dir lone", "3 test images"),
        ("--mixup-alpha 0.2", "no one true class"),
        ("--loss binary_cross_entropy", "cannot take a --margin"),
        ("--margin none --margin-scale 30", "no effect without --margin"),
        ("--margin-size 28.6", "--margin-size"),
        ("--best-metric auc", "no score of --open-set"),
        ("--best-metric tar_at_far_0.5", "tar_at_far_0.01"),
        ("--metrics macro_f1", "no score of --open-set"),
        ("--no-open-set", "add --open-set"),
        ("--freeze backbone", "never changes"),
        ("--probe first", "--probe does not combine"),
        ("-a squeezenet1_1", "one plain linear layer"),
        ("--val-fraction 0.99", "would hold out 14 classes"),
    ],
)
def test_what_cannot_work_is_refused(call, identities, flags, phrase):
    write_identities(Path("lone"), [100, 101, 102], count=1)
    call(identities, TINY, flags, "--out run").refused(phrase)
    assert not Path("run").exists()


def test_recall_needs_an_open_set_and_a_margin_one_label(call, cifar, identities):
    call(cifar, "-a lenet --best-metric recall_at_1").refused("needs --open-set")
    rows = [f"{file},a b" for file in identities.glob("train/*/*.png")]
    Path("tags.csv").write_text("\n".join(["file,tags", *rows]))
    call("tags.csv --multi-label -a lenet --margin arcface -b 4").refused("one class for each")


def test_a_network_that_changes_its_logits_takes_no_margin(identities):
    def network(classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, classes), nn.LogSoftmax(1))

    with pytest.raises(UserError, match="one plain linear layer"):
        ringdance.train(identities, recipe="embedding", model=network, image_size=32)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", ["projection", "classifier"]),
        ("--margin arcface --enable-model-parallel", ["projection", "classifier"]),
        ("--margin none", ["projection"]),
        ("--embedding-size 9", []),
        ("--embedding-size 0", []),
    ],
)
def test_weights_bring_as_much_of_their_head_as_fits(call, identities, flags, kept):
    call(identities, TINY, "--embedding-size 12 --out first").succeeded()
    start = "--weights first --open-set -b 7 --stop-after-steps 0 --out second"
    out = call(identities, start, flags).succeeded().out
    assert ("matched by name" in out) == (len(kept) == 2)
    before, after = load("first", "best.pt")["model"], load("second")["model"]
    same = {key for key in before if key in after and torch.equal(before[key], after[key])}
    backbone = {key for key in before if not key.startswith("classifier.")}
    assert same == backbone | {key for key in before if key.split(".")[1] in kept}


def test_plain_weights_take_a_margin_and_embeddings_take_a_probe(call, lenet, cifar):
    lenet("--out plain")
    out = call(cifar, "--weights plain --margin arcface --embedding-size 8 --epochs 1 --out arc")
    assert "made anew" in out.succeeded().out
    call(cifar, "--recipe probe --weights arc --out probe").succeeded()
    assert load("probe")["model"].keys() == load("plain")["model"].keys()


@pytest.mark.parametrize("arch", ["resnet18", "vgg11", "mobilenet_v2", "timm:test_vit"])
def test_other_networks_take_the_head(call, identities, arch):
    flags = f"-a {arch} --embedding-size 8 --stop-after-steps 1 --layer-decay 0.9 --out run"
    call(identities, TINY, flags).succeeded()
    path = models.architecture(arch).classifier
    assert load("run")["model"][f"{path}.classifier.weight"].shape == (14, 8)


def test_the_warp_is_an_affine_map_about_the_centre():
    rows, columns = np.mgrid[:41, :61]
    ramps = np.stack([4 * columns, 6 * rows, np.full_like(rows, 200)], 2).astype(np.uint8)
    warped, random = random_warp(ramps, 0.3, Random(3)), Random(3)
    matrix = np.eye(2) + np.reshape([random.uniform(-0.3, 0.3) for _ in range(4)], (2, 2))
    sources = np.stack([columns - 30, rows - 20], 2) @ matrix.T + [30, 20]
    assert np.abs(warped[..., :2] - sources.clip(0, [60, 40]) * [4, 6]).max() <= 1.01
    assert (warped[..., 2] >= 199).all()


@pytest.mark.parametrize("arch", ["lenet", "quicknet", "mobilenet_v2"])
def test_a_projection_is_no_block_of_the_backbone(arch):
    model = models.create_model(arch, 5)
    before, path = models.depths_from_output(model), models.architecture(arch).classifier
    model.set_submodule(path, models.ProjectedClassifier(nn.Linear(3, 4), nn.Linear(4, 5)))
    for name, depth in models.depths_from_output(model).items():
        assert depth == before.get(name, 0), name


def test_broken_files_that_leave_no_match_are_an_error(call):
    write_identities(Path("data/train"), range(4))
    write_identities(Path("data/val"), [50, 52], count=1)
    for file in Path("data").glob("*/*/*.png"):  # Small files would be decoded before the run.
        Image.open(file).resize((96, 96)).save(file)
    Path("data/val/id050/broken.png").write_bytes(b"no picture")
    call("data", TINY, "--out run").refused("nothing to search for")
    assert Path("run/last.pt").exists() and not Path("run/best.pt").exists()


def test_another_margin_does_not_inherit_the_size(call, identities):
    call(identities, TINY, "--epochs 1 --margin arcface --margin-size 0.7 --out a").succeeded()
    rate = "--false-accept-rates 1e-5 --best-metric tar_at_far_0.00001"
    call(identities, TINY, "--epochs 1 --weights a --margin cosface --out b", rate).succeeded()
    assert "margin_size" not in load("b")["settings"]
