"""Kills, full disks, damaged files, NaN and exceptions."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ringdance.runs import checkpoint_file
from tests.support.cifar_files import write_cifar
from tests.support.launch import horovodrun, mpirun, on_ranks, torchrun
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    at_step,
    before_each_step,
    load,
    records,
    summary,
    train,
)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [lambda p: os.truncate(p, 100_000), lambda p: os.truncate(p, 0), flip_a_byte, Path.unlink],
    ids=["cut", "empty", "flipped", "deleted"],
)
def test_a_damaged_checkpoint_falls_back_loudly(call, lenet, damage):
    lenet("--out unbroken")
    lenet("--out run --stop-after-steps 14")
    damage(Path("run/last.pt"))
    warning = call("--resume run --stop-after-steps 12").succeeded().err
    assert "Falling back to run/previous.pt, at step 10" in warning
    assert load("run", "previous.pt")["progress"]["step"] == 10
    call("--resume run").succeeded()
    assert_bit_equal("run", "unbroken")


def test_with_no_sound_checkpoint_nothing_restarts(call, lenet):
    lenet("--out run")
    for name in ("last.pt", "previous.pt"):
        os.truncate(Path("run", name), 100)
    call("--out run --auto-resume").refused("last.pt", "previous.pt", "--overwrite")
    assert len(records("run", "epoch")) == 2


def test_a_full_disk_leaves_the_last_good_checkpoint(call, lenet):
    lenet("--out unbroken")
    lenet("--out run --stop-after-steps 4")
    good = Path("run/last.pt").read_bytes()
    Path("run/.last.pt.partial").symlink_to("/dev/full")
    call("--resume run").refused("No space left", "run/last.pt is untouched", code=1)
    assert Path("run/last.pt").read_bytes() == good
    assert not Path("run/summary.json").exists()
    call("--resume run").succeeded()
    assert_bit_equal("run", "unbroken")


def killed_in_a_save(group, *arguments):
    save = checkpoint_file._save

    def save_half(content, file):
        save(content, file)
        if content["progress"]["step"] == 20 and "optimizer" in content:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoint_file._save = save_half
    train(group, *arguments)


@pytest.mark.slow
def test_a_kill_during_a_save_loses_no_checkpoint_and_logs_no_step_twice(call, cifar):
    flags = [cifar, "-a lenet -b 50 --epochs 3 --log-every 1"]
    call(flags, "--out unbroken").succeeded()
    assert on_ranks(mpirun(1), killed_in_a_save, flags, "--out run").code != 0
    assert (load("run")["progress"]["step"], records("run")[-1]["step"]) == (10, 20)
    with Path("run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"kind": "step", "st')
    call("--resume run").succeeded()
    assert_bit_equal("run", "unbroken")
    assert [record["step"] for record in records("run")] == list(range(1, 31))
    events = EventAccumulator("run/tensorboard", purge_orphaned_data=False).Reload()
    steps = {tag: [e.step for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert (steps["train/lr"], steps["val/top1"]) == (list(range(1, 31)), [10, 20, 30])
    assert all(seen == sorted(set(seen)) for seen in steps.values())
    logged = [record["val"]["top1"] for record in records("run", "epoch")]
    assert [event.value for event in events.Scalars("val/top1")] == pytest.approx(logged)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("", "At step 20 the model gives NaN"),
        ("--stop-after-steps 13", "At step 13 the model gives NaN"),
    ],
)
def test_a_diverged_model_is_not_saved(call, lenet, flags, phrase):
    lenet("--out run --stop-after-steps 10")
    good = Path("run/last.pt").read_bytes()
    call("--resume run --lr 1e20", flags).refused(phrase, "--lr", code=1)
    assert Path("run/last.pt").read_bytes() == good
    assert load("run", "best.pt")["progress"]["step"] == 10
    call("--resume run").succeeded()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_lasting_nan_stops_the_run_within_the_epoch(call, cifar, precision):
    with before_each_step(lambda _, batch: batch.passes[0].inputs.fill_(torch.nan)):
        failed = call(cifar, "-a lenet -b 5 --out run --precision", precision)
    failed.refused("30 steps in a row", code=1)
    assert load("run")["progress"]["step"] == 0


def overflow_on_one_rank(group, data):
    for precision in ("fp16", "fp32"):
        seen = []

        def poison(step, batch, seen=seen):
            state = {key: value.clone() for key, value in step.model.state_dict().items()}
            seen.append((state, step.skips.scale))
            if step.steps_taken == 3 and group.rank == 1:
                batch.passes[0].inputs.fill_(torch.inf)

        flags = "--recipe cifar-quick -b 2 --epochs 1 --stop-after-steps 6 --precision"
        with before_each_step(poison):
            train(group, data, flags, precision, "--out", precision)
        (before, scale_before), (after, scale_after) = seen[3:5]
        assert_close(after, before, 0)  # BatchNorm's statistics too.
        assert precision == "fp32" or scale_after == scale_before / 2
        last = seen[-1][0]["classifier.weight"].tolist(), seen[-1][1]
        assert group.allgather_object(last) == [last, last]


@pytest.mark.slow
def test_an_overflow_on_one_rank_makes_all_skip(call, tmp_path):
    outcome = on_ranks(mpirun(2), overflow_on_one_rank, write_cifar(tmp_path, 40, 4)).succeeded()
    assert outcome.err.count("Step 4 is skipped") == 1
    assert summary("fp32")["skipped_steps"] == 1
    scale = load("fp16")["loss_scale"]["value"]
    assert scale < 2**16
    call("--resume fp16 --epochs 2 --stop-after-steps 6").succeeded()  # Loads, and saves again.
    assert load("fp16")["loss_scale"]["value"] == scale


def failing_on_one_rank(group, data, rank, how):
    def fail():
        if group.rank == int(rank):
            Path("failed").write_text(str(time.time()))
            if how == "raise":
                raise ZeroDivisionError("the first cause")
            sys.exit(0)

    with at_step(3, fail):
        train(group, data, "-a lenet -b 10 --out run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "rank", "how", "shown"),
    [
        (horovodrun(2), 1, "raise", "ZeroDivisionError: the first cause"),
        pytest.param(
            horovodrun(2, "--gloo"), 1, "raise", "the first cause", marks=pytest.mark.long
        ),
        (torchrun(2), 0, "raise", "ZeroDivisionError: the first cause"),
        pytest.param(mpirun(2), 1, "exit", "SystemExit", marks=pytest.mark.long),
    ],
)
def test_a_failure_on_one_rank_ends_all(cifar, launcher, rank, how, shown):
    outcome = on_ranks(launcher, failing_on_one_rank, cifar, rank, how)
    assert time.time() - float(Path("failed").read_text()) < 30
    assert outcome.code != 0
    first_error = outcome.err.split("error on ")[1]
    assert first_error.startswith(f"rank {rank} of ")
    assert socket.gethostname() in first_error
    assert shown in first_error


@pytest.mark.slow
def test_a_full_disk_on_rank_0_ends_all(cifar):
    Path("run").mkdir()
    Path("run/.best.pt.partial").symlink_to("/dev/full")
    on_ranks(mpirun(2), train, cifar, "-a lenet --out run").refused("No space left", code=1)
