"""Runs with a sharded classifier: equal to the dense run, and resumable in any layout."""

import shutil
from pathlib import Path

import pytest
import torch

import models
from parallel import ShardedLinear, SoloGroup, head_layout
from ringdance.runs import head_files
from ringdance.runtime.failures import AgreedFailure
from ringdance.training import head_state
from tests.models.test_zoo import FAMILIES
from tests.support.launch import MAIN_HOROVOD, horovodrun, launch, mpirun, on_ranks
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_weights,
    load,
    observing,
    records,
    summary,
    train,
)

SHARDED = "--enable-model-parallel"
EXACT = "-a lenet --precision fp64 --global-batch-size 70 --epochs 2 --val-batch-size 20"
CLIPPED = f"{EXACT} --label-smoothing 0.1 --clip-grad-norm 0.3 --nesterov -b 10"
AVERAGED = f"{EXACT} --optimizer adamw --ema-decay 0.8 --classifier-lr-factor 2"
MIXED = f"{EXACT} --mixup-alpha 1 --cutmix-alpha 1 --stop-after-steps 4"


def treat_the_head_as_large(patch=setattr, piece_values=300):
    patch(head_state, "LARGEST_INLINE_BYTES", 0)
    patch(head_layout, "_PIECE_VALUES", piece_values)


def on_four_ranks(group, cifar):
    for dim in (0, 1):
        flags = f"{SHARDED} --model-parallel-size 2 --model-parallel-dim {dim}"
        train(group, cifar, CLIPPED, flags, f"--out replicas-{dim}")
    train(group, cifar, CLIPPED, SHARDED, "--out moved --stop-after-steps 9")
    with pytest.raises(AgreedFailure, match="3 shards do not divide 4"):
        train(group, cifar, EXACT, SHARDED, "--model-parallel-size 3")
    with pytest.raises(AgreedFailure, match="4 shards are more than the 3 classes"):
        train(group, "--dataset synthetic --num-classes 3 -a lenet", SHARDED)
    treat_the_head_as_large()
    train(
        group, cifar, AVERAGED, SHARDED, "--model-parallel-size 4 --out files --stop-after-steps 4"
    )


def on_three_ranks(group, cifar):
    for dim in (0, -1):
        flags = f"{SHARDED} --model-parallel-dim {dim} --head-budget-mb 0.002"
        train(group, cifar, CLIPPED, flags, f"--out three{dim}")
    train(group, "--resume moved")
    train(group, "--resume begun-dense", SHARDED)
    train(group, cifar, MIXED, "--out mixed-dense")
    train(group, cifar, MIXED, SHARDED, "--out mixed")
    train(group, cifar, "--weights dense --precision fp64 -e --out scored", SHARDED)

    sampled = [cifar, "-a quicknet -b 1 --epochs 1", SHARDED, "--head-sample-rate 0.7"]
    train(group, sampled, "--stop-after-steps 4 --out unbroken")
    train(group, sampled, "--stop-after-steps 2 --out resumed")
    train(group, "--resume resumed --stop-after-steps 4")
    overflow_in_one_shard(group, cifar)

    treat_the_head_as_large(piece_values=200)
    train(group, "--resume files --model-parallel-dim 0 --stop-after-steps 9")


def overflow_in_one_shard(group, cifar):
    sound = []

    def overflow_in_the_second_step(run):
        assert run.outcome.skipped == (run.step == 2)
        parameters = list(run.model.parameters())
        shard = parameters[-2].data
        if run.step == 1:
            sound.extend(parameter.detach().clone() for parameter in parameters)
            if group.rank == 2:
                shard.fill_(1e6)  # Beyond float16.
        if run.step == 2:
            shard.copy_(sound[-2])
            assert_close(parameters, sound, 0)

    flags = "-a lenet -b 4 --precision fp16 --stop-after-steps 3 --out fp16"
    with observing(on_step=overflow_in_the_second_step):
        train(group, cifar, flags, SHARDED)
    assert load("fp16")["loss_scale"]["value"] == 2**15


@pytest.mark.slow
def test_every_layout_ends_with_the_dense_runs_weights(call, cifar):
    call(cifar, CLIPPED, "--out dense").succeeded()
    call(cifar, CLIPPED, "--out begun-dense --stop-after-steps 3").succeeded()
    call(cifar, AVERAGED, "--out averaged").succeeded()
    on_ranks(mpirun(4), on_four_ranks, cifar).succeeded()
    on_ranks(mpirun(3), on_three_ranks, cifar).succeeded()
    dense = summary("dense")["val"]
    del dense["auc"], dense["map"]  # They need all logits, which no rank of a sharded run has.
    for run in ("replicas-0", "replicas-1", "three0", "three-1", "moved", "begun-dense"):
        assert_same_weights(run, "dense")
        assert_close(load(run)["optimizer"], load("dense")["optimizer"], 1e-9)
        assert summary(run)["val"] == pytest.approx(dense, abs=1e-9)
        assert records(run)[-1]["train"] == pytest.approx(records("dense")[-1]["train"], abs=1e-9)
    assert summary("scored")["val"] == pytest.approx(dense, abs=1e-9)
    assert_same_weights("mixed", "mixed-dense")
    assert_bit_equal("resumed", "unbroken")
    assert summary("fp16")["skipped_steps"] == 1

    assert "classifier.weight" not in load("files")["model"]
    call("--resume files --no-enable-model-parallel").succeeded()
    for part in ("model", "live_model", "optimizer"):
        assert_close(load("files")[part], load("averaged")[part], 1e-9)


@pytest.mark.slow
def test_a_launcher_without_mpi_is_refused(cifar):
    job = launch(horovodrun(2, "--gloo"), MAIN_HOROVOD, cifar, EXACT, SHARDED, "--out run")
    assert job.err.count("error: The classifier cannot be sharded: it needs MPI") == 1
    assert not Path("run").exists()


@pytest.mark.parametrize("arch", FAMILIES)
def test_each_family_takes_a_sharded_head(arch):
    model = models.registry.create_meta_model(arch, 1, "small").eval()
    with torch.device("meta"):
        name = models.architecture(arch).classifier
        head = ShardedLinear(model.get_submodule(name).in_features, 9, SoloGroup(), seed=None)
        model.set_submodule(name, head)
        assert model(torch.empty(2, 3, 32, 32)).features.shape == (2, head.in_features)


@pytest.fixture
def large(lenet, monkeypatch):
    """A finished run whose classifier lies in files."""
    treat_the_head_as_large(monkeypatch.setattr)
    lenet(SHARDED, "--out run")
    return Path("run")


def named_files(run):
    saved = [load(run, checkpoint.name) for checkpoint in Path(run).glob("*.pt")]
    return {Path(run, entry["file"]) for each in saved for entry in each["head_files"]}


def test_a_folder_holds_exactly_the_files_that_its_checkpoints_name(call, lenet, large):
    assert set(large.glob("head-*/*")) == named_files(large)
    call("--resume run --out other --epochs 3 --lr 0").succeeded()
    assert set(Path("other").glob("head-*/*")) == named_files("other")
    call("-e --resume other/best.pt --out scored").succeeded()
    assert summary("scored")["val"]["top1"] == summary("other")["best_top1"]
    lenet("--out run --overwrite --stop-after-steps 0")
    assert set(large.glob("head-*/*")) == named_files(large)


def test_a_full_disk_amid_the_files_leaves_the_last_set_whole(call, lenet, large, monkeypatch):
    shutil.copytree(large, "undisturbed")
    call("--resume undisturbed --epochs 3").succeeded()
    write = head_files.HeadWriter.write

    def until_full(writer, *arguments):
        if len(writer.entries) == 3:
            raise OSError(28, "No space left on device")
        write(writer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(head_files.HeadWriter, "write", until_full)
        call("--resume run --epochs 3").refused("No space left", "last.pt is untouched", code=1)
    call("--resume run --epochs 3").succeeded()
    assert set(large.glob("head-*/*")) == named_files(large)
    sums = [[entry["crc32"] for entry in load(run)["head_files"]] for run in (large, "undisturbed")]
    assert sums[0] == sums[1]


@pytest.mark.parametrize("damage", ["is missing", "fails its checksum"])
def test_a_damaged_shard_file_is_named_and_nothing_is_written(call, large, damage):
    file = large / load(large)["head_files"][-1]["file"]
    if damage == "is missing":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    call("--resume run --epochs 3").refused(str(file), damage, "previous.pt")
    assert summary(large)["status"] == "finished"
    call("--resume run/previous.pt").succeeded()


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--model-parallel-size 1", ["no effect without --enable-model-parallel."]),
        (f"{SHARDED} --model-parallel-dim 2", ["--model-parallel-dim cannot be"]),
        (f"{SHARDED} --use-adasum", ["Keep one"]),
        (f"{SHARDED} -a squeezenet1_1", ["does not end in one linear layer"]),
        ("--num-classes 9000000000", ["8,449.0 GiB", "Shard it over the ranks with --enable"]),
        (f"--num-classes 9000000000 {SHARDED}", ["5,632.6 GiB", "or more ranks"]),
    ],
)
def test_what_cannot_work_is_refused(call, flags, phrases):
    call("--dataset synthetic -a lenet --out run", flags).refused(*phrases)
    assert not Path("run").exists()
