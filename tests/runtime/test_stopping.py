"""Signals, timers, stalls and shortages: the job ends, says why, and loses nothing."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from ringdance.config.durations import parse_duration
from ringdance.data.batches import Batches
from ringdance.runs import checkpoint_file
from ringdance.runtime.ancestry import is_launcher
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.known_errors import explained
from ringdance.runtime.stalls import RankStatus, StallDetector
from ringdance.training import job, run
from tests.fault_runner import Hit, draw_hits, run_series
from tests.support.launch import horovodrun, mpirun, on_ranks
from tests.support.runs import assert_bit_equal, at_step, load, observing, records, summary, train

RUN = "-a lenet --global-batch-size 50 --epochs 2 --lr 0.05 --log-every 1"


def assert_interrupted(outcome, cause, step):
    assert outcome.code == 75, outcome.err
    assert f"interrupted by {cause}, saved at step {step}" in outcome.out
    assert "Go on with --resume run" in outcome.out
    assert (summary("run")["status"], load("run")["progress"]["step"]) == ("interrupted", step)


@pytest.mark.parametrize(("name", "step"), [("SIGINT", 3), ("SIGTERM", 10), ("SIGUSR1", 20)])
def test_a_signal_saves_and_the_run_goes_on_exactly(call, cifar, name, step):
    """Steps 10 and 20 end their epochs, whose validation is then left to the resumed run."""
    call(cifar, RUN, "--out unbroken").succeeded()
    before = signal.getsignal(getattr(signal, name))
    with at_step(step, lambda: signal.raise_signal(getattr(signal, name))):
        assert_interrupted(call(cifar, RUN, "--out run"), name, step)
    assert signal.getsignal(getattr(signal, name)) == before
    call("--resume run").succeeded()
    assert_bit_equal("run", "unbroken")


def test_a_signal_cuts_a_validation_short_and_no_epoch_is_logged_twice(call, cifar, monkeypatch):
    call(cifar, RUN, "--out unbroken").succeeded()
    val = Batches.val

    def signalled(batches):
        for batch in val(batches):
            yield batch
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Batches, "val", signalled)
        assert_interrupted(call(cifar, RUN, "--out run"), "SIGTERM", 10)
    assert summary("run")["val"] is None
    Path("run/.last.pt.partial").symlink_to("/dev/full")
    call("--resume run").refused("No space left", code=1)  # After the epoch's record.
    call("--resume run").succeeded()
    assert_bit_equal("run", "unbroken")


def test_a_signal_before_the_loop(call, cifar, monkeypatch):
    build = run.build_model
    for sent in (signal.SIGTERM, signal.SIGUSR1):
        signalled = lambda *a, sent=sent, **k: (signal.raise_signal(sent), build(*a, **k))[1]  # noqa: E731
        monkeypatch.setattr(run, "build_model", signalled)
        if sent == signal.SIGTERM:
            with pytest.raises(SystemExit):
                call(cifar, RUN, "--out run")
            assert os.listdir() == []
        else:
            assert_interrupted(call(cifar, RUN, "--out run"), "SIGUSR1", 1)


@pytest.mark.parametrize("source", ["flag", "config", "slurm"])
def test_the_run_stops_before_its_time_is_up(call, cifar, monkeypatch, source):
    Path("limit.toml").write_text("time_limit = 60")
    flags = {"flag": "--time-limit 1h", "config": "--config limit.toml", "slurm": ""}[source]
    if source == "slurm":
        monkeypatch.setenv("PATH", "")  # No squeue.
        monkeypatch.setenv("SLURM_JOB_ID", "1")
        monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    clock, skipped = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped[0])
    with observing(on_step=lambda _: skipped.append(skipped.pop() + 400)):
        # After step 7, two more steps and the minute in reserve would not fit.
        assert_interrupted(call(cifar, RUN, "--out run", flags), "the time limit", 7)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *{"90s": 90, "1.5h": 5400, "30": 1800, "2d": 172800, "4:05": 245, "1:02:03": 3723}.items(),
        *{"1-2": 93600, "1-2:03": 93780, "1-0:0:1": 86401}.items(),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["soon", "0", "1:2:3:4", "1h30"])
def test_what_is_no_duration(call, text):
    call("--time-limit", text).refused("--time-limit cannot be")


def test_training_goes_on_while_a_timed_save_writes_its_own_copy(call, cifar, monkeypatch):
    call(cifar, RUN, "--out unbroken").succeeded()
    save, went_on = checkpoint_file._save, threading.Event()

    def slow_save(content, file):
        if content["progress"]["step"] == 1:
            assert went_on.wait(60)
            with Path("run/timed.pt").open("wb") as kept:
                save(content, kept)
        save(content, file)

    monkeypatch.setattr(checkpoint_file, "_save", slow_save)
    with at_step(5, went_on.set):
        call(cifar, RUN, "--checkpoint-minutes 1e-9 --stop-after-steps 5 --out run").succeeded()
    Path("run/timed.pt").replace("run/last.pt")
    assert "at step 1\n" in call("--resume run").succeeded().out
    assert_bit_equal("run", "unbroken")


def test_a_timed_save_that_fails_ends_the_run_soon(call, cifar):
    def fill():
        Path("run/.last.pt.partial").symlink_to("/dev/full")

    with at_step(1, fill), at_step(2, lambda: time.sleep(1)):
        outcome = call(cifar, RUN, "--checkpoint-minutes 1e-9 --out run")
    outcome.refused("No space left", "run/last.pt is untouched", code=1)
    assert not records("run", "epoch")


@pytest.mark.parametrize(
    ("error", "setting"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "Lower -b"),
        (
            RuntimeError("NCCL error\nError while creating shared memory segment /dev/shm/x"),
            "--shm-size",
        ),
        (MemoryError(), "(-j)"),
        (OSError(28, "No space left on device"), "--out"),
    ],
)
def test_a_shortage_names_the_setting(error, setting):
    assert setting in str(explained(error))
    assert explained(RuntimeError("shapes cannot be multiplied")) is None


def test_a_real_lack_of_memory_gives_no_traceback(call, cifar):
    with at_step(2, lambda: torch.empty(2**50)):
        call(cifar, RUN, "--out run").refused("memory has run out", "Lower -b", code=1)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/usr/bin/mpirun.openmpi -np 2 python main_horovod.py", True),
        ("/bin/sh -c mpirun --allow-run-as-root --tag-output -np 2", True),
        ("/env/bin/python3.11 /env/bin/torchrun main.py", True),
        ("python -u -m torch.distributed.launch main.py", True),
        ("/bin/sh -c mpirun -np 2 python main_horovod.py &", False),
        ("bash torchrun.sh", False),
        ("python sweep.py horovodrun", False),
    ],
)
def test_a_users_shell_is_no_launcher(command, expected):
    assert is_launcher(command.split()) == expected


def verdict_after(*changes):
    """Of three ranks that are heard for 20 s. A change is to the notice of a healthy rank."""
    stalls = StallDetector()
    for now in range(21):
        for rank, change in enumerate(changes):
            healthy = RankStatus(now, f"host{rank}", 1, "training", False, now, False, "line")
            stalls.hear(rank, healthy._replace(**change), now)
    verdict = stalls.silent(20, 10) or stalls.stuck(20, 10)
    return verdict and [notice.host[-1] for notice in verdict.culprits]


def test_who_is_blamed_for_a_stall():
    stuck, frozen = {"beats": 0}, {"beats": 0, "number": 0}
    waiting, patient = stuck | {"waits_for_others": True}, {"is_patient": True}
    assert verdict_after({}, {}, {}) is None
    assert verdict_after(waiting, {}, waiting) is None
    assert verdict_after(stuck | patient, waiting, waiting) is None
    assert verdict_after(waiting, stuck, waiting) == ["1"]
    assert verdict_after(waiting, waiting, waiting | frozen) == ["2"]
    assert verdict_after(frozen | patient, waiting, waiting) == ["0"]
    assert verdict_after(waiting, waiting, waiting) == ["0", "1", "2"]


def slow_then_stuck(group, cifar, seconds):
    if not group.swap_obstacle():  # One rank is signalled, and all stop at one later step.
        flags = [cifar, RUN, "--strategy gossip"]
        train(group, flags, "--out unbroken")
        with at_step(3, lambda: group.rank == 1 and signal.raise_signal(signal.SIGUSR1)):
            assert train(group, flags, "--out gossip") == 75
        assert summary("gossip")["steps"] == 5
        HEARTBEAT.stop_cause = None
        train(group, "--resume gossip")

    def slowly(work):
        return lambda *arguments: (time.sleep(int(seconds)), work(*arguments))[1]

    job.decide_plan, checkpoint_file._save = (
        slowly(job.decide_plan),
        slowly(checkpoint_file._save),
    )

    def stay_stuck():
        while group.rank == 1:
            time.sleep(1)

    with at_step(3, stay_stuck):
        train(group, cifar, RUN, "--stall-timeout 4 --out run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "seconds"),
    [
        pytest.param(mpirun(2), 5, id="short"),
        pytest.param(mpirun(2), 90, id="mpi", marks=pytest.mark.long),
        pytest.param(horovodrun(2, "--gloo"), 90, id="gloo", marks=pytest.mark.long),
    ],
)
def test_slow_work_is_waited_for_and_a_stuck_rank_is_named(cifar, launcher, seconds):
    outcome = on_ranks(launcher, slow_then_stuck, cifar, seconds)
    assert outcome.code != 0
    message = outcome.err.partition("error: ")[2]
    assert "No progress for 4 s in rank 1 (" in message, outcome.err
    assert "while training [stay_stuck" in message
    assert records("run")[-1]["step"] == 2
    if "--gloo" not in launcher:
        assert_bit_equal("gossip", "unbroken")


@pytest.mark.slow
def test_a_short_series_of_faults():
    hits = [
        Hit("signal to the launcher", "horovodrun"),
        Hit("kill a rank", "gloo", moment="save"),
        Hit("signal to all ranks and workers", "torchrun", signal="SIGUSR1"),
        Hit("freeze a rank", "torchrun"),
    ]
    run_series(hits, random.Random(0))


@pytest.mark.long
@pytest.mark.parametrize("changing_ranks", [False, True])
def test_thirty_faults(changing_ranks):
    chance = random.Random(changing_ranks)
    run_series(draw_hits(chance, 30, changing_ranks), chance)
