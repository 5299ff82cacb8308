"""Runs on a table of labels: their splits, uneven classes, and several labels for an image."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from ringdance.config.flags import parse_flags
from ringdance.parallel import SoloGroup
from ringdance.training.run import open_trainer
from tests.support.labelled import write_labelled
from tests.support.launch import Outcome, horovodrun, on_ranks
from tests.support.pictures import write_classes
from tests.support.runs import (
    assert_bit_equal,
    assert_same_run,
    assert_same_weights,
    load,
    summary,
    train,
)

COMMON = (
    "-a lenet --image-size 32 --global-batch-size 10 --val-batch-size 4 --lr 0.02 --epochs 2 -j 0 "
    "--precision fp64 --val-fraction 0.2"
)
ONE, MANY = "--labels one.csv", "--labels many.csv --multi-label"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("large"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """These images are held in memory, so their batches take another way."""
    return write_labelled(tmp_path_factory.mktemp("small"), size=(32, 32))


def rows_of(file):
    with open(file, newline="") as text:
        return list(csv.DictReader(text))


def splits_of(run):
    return {Path(row["path"]).name: row["split"] for row in rows_of(f"{run}/splits.csv")}


@pytest.mark.parametrize("kind", ["large", "small"])
def test_the_splits_are_written_keep_subjects_whole_and_have_their_own_seed(call, kind, request):
    data = request.getfixturevalue(kind)
    flags = [data, COMMON, ONE, "--group-column subject --test-fraction 0.2 --stop-after-steps 0"]
    said = call(flags, "--out first --seed 4").succeeded().out
    splits = splits_of("first")
    sides = {(row["subject"], splits[row["file"]]) for row in rows_of(data / "one.csv")}
    assert len(sides) == 20
    assert all(Path(row["path"]).is_file() for row in rows_of("first/splits.csv"))
    assert "36 training, 12 validation and 12 test images" in said
    assert "classes   ant (" in said
    call(flags, "--out second --seed 5 --split-seed 4").succeeded()
    assert splits_of("second") == splits
    call(flags, "--out second --seed 5 --overwrite").succeeded()
    assert splits_of("second") != splits


def test_a_users_own_splits_csv_is_not_replaced(call, small):
    Path("run").mkdir()
    Path("run/splits.csv").write_text("path,split\nmine.png,val\n")
    assert "rename that file" in call(small, COMMON, ONE, "--out run --overwrite").err
    assert Path("run/splits.csv").read_text() == "path,split\nmine.png,val\n"


def test_runs_may_lie_beside_the_table_that_lists_their_images(call):
    write_labelled(Path.cwd(), size=(32, 32))
    call("one.csv", COMMON, "--out run --stop-after-steps 0").succeeded()
    call(".", COMMON, ONE, "--out second --stop-after-steps 0").succeeded()
    assert splits_of("second") == splits_of("run")


def test_a_test_folder_that_stood_in_for_validation_becomes_the_test_split(call):
    write_classes("data/train", 10, size=(32, 32))
    write_classes("data/test", 3, seed=1, size=(32, 32))
    said = call("data", COMMON, "--epochs 1 --out run").succeeded().out
    assert (summary("run")["val"]["count"], summary("run")["test"]["count"]) == (6, 9)
    assert "picks best.pt" not in said


def test_moved_data_and_other_data_are_scored_on_the_right_images(call, small):
    shutil.copytree(small, "data")
    flags = [COMMON, "--labels data/one.csv --group-column subject --test-fraction 0.2"]
    call("data", flags, "--out run").succeeded()
    Path("data").rename("moved")
    call("moved --resume run --evaluate --out again").succeeded()
    assert summary("again")["val"] == summary("run")["val"]
    call(write_classes("other", 4), "--resume run --evaluate --out scored").succeeded()
    assert summary("scored")["val"]["count"] == 12


def test_evaluating_with_a_corrected_table_warns_that_training_images_count(call, small):
    shutil.copytree(small, "data")
    call("data", COMMON, ONE, "--out run --stop-after-steps 0").succeeded()
    Path("data/fewer.csv").write_text("\n".join(Path("data/one.csv").read_text().split("\n")[:40]))
    for data in ("", "data"):
        outcome = call(data, "--resume run --evaluate --labels fewer.csv").succeeded()
        assert "may count training images" in outcome.err


def test_evaluating_says_when_it_takes_another_column_than_the_runs(call, small):
    shutil.copytree(small, "data", ignore=shutil.ignore_patterns("many.csv"))
    call("data", COMMON, "--group-column subject --epochs 1 --out run").succeeded()
    table = Path("data/one.csv")
    table.write_text(table.read_text().replace("subject", "id"))
    outcome = call("data --resume run --evaluate").succeeded()
    assert "chosen anew" in outcome.err and "subject" in outcome.err
    assert "95% confidence interval" in outcome.out
    assert "began without --split-seed" in call("--resume run --split-seed 4").err


def first_loss(data, *flags):
    """The first step's loss, with its logits and labels, and the training split's labels."""
    words = Outcome.words([data, COMMON, "--dry-run", *flags])
    with open_trainer(parse_flags(words), SoloGroup()) as trainer:
        (micro_batch,) = next(trainer.batches.train(0, 0)).passes
        logits = torch.randn(10, 3, dtype=torch.float64)
        loss, _ = trainer.step.loss(logits, micro_batch)
        return loss, logits, micro_batch, trainer.batches.data


def test_the_balanced_loss_has_scikit_learns_weights(small):
    from sklearn.utils.class_weight import compute_sample_weight

    loss, logits, batch, data = first_loss(small, ONE, "--class-balance loss")
    labels = data.train.labels.numpy()
    weights = dict(zip(labels, compute_sample_weight("balanced", labels), strict=True))
    weight = torch.tensor([weights[label] for label in range(3)])
    assert loss == pytest.approx(F.cross_entropy(logits, batch.labels, weight, reduction="sum"))


@pytest.mark.parametrize("kind", ["large", "small"])
def test_multi_label_batches_have_the_tables_labels_and_mixup_blends_them(kind, request):
    folder = request.getfixturevalue(kind)
    loss, logits, batch, data = first_loss(folder, MANY, "--mixup-alpha 1 --label-smoothing 0.1")
    blended = sum(share * labels.double() for labels, share in batch.targets)
    expected = F.binary_cross_entropy_with_logits(logits, 0.9 * blended + 0.05)
    assert 0.5 <= batch.share < 1
    assert loss / 10 == pytest.approx(expected)

    table = {row.pop("file"): list(map(int, row.values())) for row in rows_of(folder / "many.csv")}
    words = Outcome.words([folder, COMMON, MANY, "--dry-run"])
    with open_trainer(parse_flags(words), SoloGroup()) as trainer:
        files = getattr(data.val, "files", data.val)
        labels = torch.cat([batch.labels for batch in trainer.batches.val()])
        assert labels.tolist() == [table[files.name(sample)] for sample in range(len(files))]


def test_the_balanced_multi_label_loss_weighs_presence_and_absence_alike(small):
    loss, logits, batch, data = first_loss(small, MANY, "--class-balance loss")
    share = torch.tensor(data.label_sets.multi_hot(data.train.labels, 3).mean(0))
    expected = F.binary_cross_entropy_with_logits(
        logits, batch.labels.double(), 0.5 / (1 - share), pos_weight=(1 - share) / share
    )
    assert loss / 10 == pytest.approx(expected)


@pytest.mark.parametrize("labels", [MANY, f"{ONE} --group-column subject"])
def test_a_pack_keeps_label_sets_and_groups_so_that_a_run_resumes_on_it(call, tool, large, labels):
    tool("data pack", large, "pack -j 0", labels).succeeded()
    assert json.loads(Path("pack/ringdance-pack.json").read_text())["format_version"] == 2
    call(large, COMMON, labels, "--out moved --stop-after-steps 3").succeeded()
    assert "have changed" not in call("pack --resume moved -j 0").succeeded().out
    call("pack", COMMON, "--out packed").succeeded()
    assert_same_weights("moved", "packed", 0)
    assert load("packed")["settings"]["multi_label"] == (labels == MANY)


def test_a_pack_keeps_the_test_split(call, tool):
    for seed, (split, count) in enumerate({"train": 5, "val": 2, "test": 3}.items()):
        write_classes(f"data/{split}", count, seed=seed)
    assert "15 training, 6 validation and 9 test" in tool("data pack data pack -j 0").out
    assert json.loads(Path("pack/ringdance-pack.json").read_text())["format_version"] == 1
    call("pack -a lenet --image-size 32 -b 5 --epochs 1 -j 0 --out run").succeeded()
    assert summary("run")["test"]["count"] == 9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{MANY} --enable-model-parallel", "does not combine with --enable-model-parallel"),
        (f"{MANY} --loss cross_entropy", "needs one class for each image"),
        (f"{ONE} --loss binary_cross_entropy", "Add --multi-label"),
        (f"{ONE} --loss class_weighted --class-balance sampler", "twice"),
    ],
)
def test_settings_that_do_not_suit_the_labels(call, small, flags, message):
    outcome = call(small, COMMON, flags, "--out run")
    assert (outcome.code, message in outcome.err, Path("run").exists()) == (2, True, False)


def test_table_flags_on_data_without_a_table(call, photos, cifar):
    assert "reads each image's labels from a table" in call(photos, COMMON, "--multi-label").err
    assert "--group-column goes with a table" in call(cifar, COMMON, "--group-column 2").err


VARIANTS = {
    "sampler": f"{ONE} --class-balance sampler --group-column subject --test-fraction 0.2",
    "weighted": f"{ONE} --class-balance loss --label-smoothing 0.1",
    "multi-label": f"{MANY} --class-balance loss --test-fraction 0.2",
    "multi-label-sampler": f"{MANY} --class-balance sampler --min-crop-area 0.5",
}


def train_variants(world, large, small):
    for name, flags in VARIANTS.items():
        command = [small if name == "multi-label" else large, COMMON, flags]
        train(world, command, "--out", f"{name}-3")
        train(world, command, "--out", f"{name}-resumed --stop-after-steps 4")
        train(world, "-j 0 --resume", f"{name}-resumed")
        part = world.split(int(world.rank < 2))
        train(part, command, "--out", f"{name}-{part.size}")
    mixed = [small, COMMON, VARIANTS["weighted"], "--mixup-alpha 1"]
    train(world, mixed, "--out dense")
    train(world, mixed, "--enable-model-parallel --out sharded")


@pytest.mark.slow
def test_the_same_weights_on_any_ranks_and_after_a_resume(large, small):
    on_ranks(horovodrun(3), train_variants, large, small).succeeded()
    for name in VARIANTS:
        assert_bit_equal(f"{name}-resumed", f"{name}-3")
        for ranks in (2, 3):
            assert_same_run(f"{name}-{ranks}", f"{name}-1")
            one, several = (summary(f"{name}-{n}").get("test") or {} for n in (1, ranks))
            assert several == pytest.approx(one, abs=1e-9)
    assert_same_weights("sharded", "dense")
