"""Hits one run again and again, and compares its end with an unbroken run's.

python -m tests.fault_runner FOLDER [--hits 30] [--seed 0] [--changing-ranks]
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.launch import (
    MAIN,
    MAIN_HOROVOD,
    Job,
    horovodrun,
    launch,
    mpirun,
    torchrun,
    wait_until,
)
from tests.support.pictures import write_splits
from tests.support.runs import (
    assert_bit_equal,
    assert_same_weights,
    load,
    logged_step,
    records,
    summary,
)

LAUNCHERS = {
    "mpirun": lambda ranks: [mpirun(ranks), MAIN_HOROVOD],
    "horovodrun": lambda ranks: [horovodrun(ranks), MAIN_HOROVOD],
    "gloo": lambda ranks: [horovodrun(ranks, "--gloo"), MAIN_HOROVOD],
    "torchrun": lambda ranks: [torchrun(ranks), MAIN],
}
FAULTS = (
    "signal to a rank",
    "signal to all ranks and workers",
    "signal to the launcher",
    "kill a rank",
    "kill a worker",
    "kill the launcher",
    "freeze a rank",
    "full disk",
)
# Epochs of 6 steps and a timer of some steps, so that much of the time goes to saving.
RUN = (
    "photos -a lenet --image-size 32 --precision fp64 --global-batch-size 6 --epochs 2000 --lr 0.01"
    " --warmup-epochs 1 --log-every 1 -j 1 --checkpoint-minutes 0.001"
)
STALL_SECONDS, LEFT_SECONDS = 8, 15


@dataclass
class Hit:
    """`moment` is "start", "step" or "save"."""

    fault: str
    launcher: str
    ranks: int = 2
    moment: str = "step"
    signal: str = "SIGTERM"


def draw_hits(chance, count, changing_ranks):
    """Every fault meets every launcher before any pair comes twice."""
    pairs = list(itertools.product(FAULTS, LAUNCHERS))
    chance.shuffle(pairs)
    for fault, launcher in itertools.islice(itertools.cycle(pairs), count):
        may_come_early = fault in ("kill a rank", "kill the launcher", "signal to the launcher")
        moment = chance.choice(["step", "save", *(["start"] if may_come_early else [])])
        ranks = (
            chance.choice([1, 2, 3] if "freeze" not in fault else [2, 3]) if changing_ranks else 2
        )
        # A launcher in a script's background ignores SIGINT.
        names = ["SIGTERM", "SIGUSR1", *([] if "launcher" in fault else ["SIGINT"])]
        yield Hit(fault, launcher, ranks, moment, chance.choice(names))


def saved_step():
    return load("run")["progress"]["step"] if Path("run/last.pt").exists() else 0


def await_the_moment(job, hit, chance):
    def until(condition, pause=0.02):
        wait_until(lambda: job.launcher.poll() is not None or condition(), pause=pause)
        assert job.launcher.poll() is None, "".join(job.texts())

    until(lambda: len(job.ranks()) == hit.ranks, pause=0.2)
    if hit.moment == "start":
        time.sleep(chance.uniform(0.5, 3))
        return
    until(lambda: "images/s" in job.texts()[0])
    if hit.fault == "freeze a rank":
        time.sleep(1.5)  # A rank whose last notice says that it is starting may be silent for 30 s.
    target = logged_step("run") + chance.randrange(12)
    until(lambda: logged_step("run") >= target)
    if hit.moment == "step":
        time.sleep(chance.uniform(0, 0.05))


def strike(job, hit, chance):
    """Returns the rank that was chosen."""
    ranks, number = job.ranks(), chance.randrange(hit.ranks)
    rank, sent, partial = ranks[number], getattr(signal, hit.signal), Path("run/.last.pt.partial")
    everyone = [*ranks.values(), *(child for r in ranks.values() for child in r.children())]
    targets, sent = {
        "signal to a rank": ([rank], sent),
        "signal to all ranks and workers": (everyone, sent),
        "signal to the launcher": ([job.launcher], sent),
        "kill a rank": ([rank], signal.SIGKILL),
        "kill a worker": (rank.children(), signal.SIGKILL),
        "kill the launcher": ([job.launcher], signal.SIGKILL),
        "freeze a rank": ([rank], signal.SIGSTOP),
        "full disk": ([], 0),
    }[hit.fault]
    if hit.moment == "save":
        wait_until(partial.exists, pause=0.0005)
    for target in targets:
        with contextlib.suppress(psutil.NoSuchProcess):
            target.send_signal(sent)
    while hit.fault == "full disk":
        with contextlib.suppress(FileExistsError):
            partial.symlink_to("/dev/full")
            break
    return number


def hit_once(hit, chance):
    """Returns the seconds until no process was left."""
    before, is_freeze = saved_step(), hit.fault == "freeze a rank"
    stall = ["--stall-timeout", STALL_SECONDS] if is_freeze else []
    with Job(LAUNCHERS[hit.launcher](hit.ranks), RUN, stall, "--out run --auto-resume") as job:
        await_the_moment(job, hit, chance)
        logged = logged_step("run")
        number = strike(job, hit, chance)
        if (hit.fault, hit.moment, hit.signal) == ("signal to the launcher", "start", "SIGUSR1"):
            # This signal waits for the first step, however long the start takes.
            wait_until(lambda: job.launcher.poll() is not None or "images/s" in job.texts()[0])
        struck, allowed = time.monotonic(), LEFT_SECONDS + STALL_SECONDS * is_freeze
        outcome = job.finish(allowed, allowed)
        seconds = time.monotonic() - struck
    shown = outcome.out + outcome.err
    assert seconds <= allowed, shown
    assert saved_step() >= before, shown
    assert "Falling back" not in shown
    if hit.fault in FAULTS[:2]:
        assert (summary("run")["status"], summary("run")["steps"]) == ("interrupted", saved_step())
        assert saved_step() >= logged
        assert outcome.code == (75 if hit.launcher in ("mpirun", "horovodrun") else 1), shown
        assert f"interrupted by {hit.signal}" in shown
    expected = {
        "kill a worker": "killed by SIGKILL",
        "freeze a rank": f"No sign of life for {STALL_SECONDS} s from rank {number} (",
        "full disk": "No space left",
    }
    if hit.fault in expected:
        assert outcome.code != 0
        assert expected[hit.fault] in outcome.err, shown
    return seconds


def run_series(hits, chance, last_launcher="mpirun"):
    """In the working folder."""
    write_splits(Path("photos"))
    hits = list(hits)
    for count, hit in enumerate(hits, 1):
        seconds = hit_once(hit, chance)
        print(f"{count:2} {hit}: gone in {seconds:.1f} s, saved at {saved_step()}", flush=True)
    steps = saved_step() + 9
    ending = [RUN, "--auto-resume --stop-after-steps", steps]
    launch(LAUNCHERS[last_launcher](2), ending, "--out run").succeeded()
    keeps_ranks = {hit.ranks for hit in hits} == {2}
    calm = "--checkpoint-minutes 0 --out unbroken"
    launch(LAUNCHERS["mpirun"](2 if keeps_ranks else 1), ending, calm).succeeded()
    assert [record["step"] for record in records("run")] == list(range(1, steps + 1))
    (assert_bit_equal if keeps_ranks else assert_same_weights)("run", "unbroken")
    print(f"After {steps} steps: {'bit-equal' if keeps_ranks else 'equal to 1e-9'}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, to work in")
    parser.add_argument("--hits", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--changing-ranks", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    os.chdir(options.folder)
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "XDG_CACHE_HOME": os.getcwd(),
    }
    chance = random.Random(options.seed)
    run_series(draw_hits(chance, options.hits, options.changing_ranks), chance)


if __name__ == "__main__":
    main()
