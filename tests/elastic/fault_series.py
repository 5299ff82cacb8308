"""Hits one `ringdance launch` on three hosts again and again, and compares it with an unbroken run.

python -m tests.elastic.fault_series FOLDER [--faults 100] [--seed 0]        # as root

A fourth host has the launch. Each has its own disk.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import time
from pathlib import Path

import psutil

from benchmarks.hosts import INTERFACE
from benchmarks.machines import make_machines
from tests.support.cifar_files import write_cifar
from tests.support.launch import BIN, MAIN, MAIN_HOROVOD, PYTHON, Job, launch, wait_until
from tests.support.runs import assert_same_weights, logged_step, records, summary

WORKERS, HOME = range(3), 3
FAULTS = (
    "kill a rank",
    "freeze a rank",
    "signal a rank",
    "freeze a host",
    "cut a link",
    "lose a host",
    "lose a host and its disk",
    "kill mpirun",
    "cut the launcher off",
)
RUN = "-a lenet --precision fp64 --global-batch-size 30 --epochs 5000 --lr 0.01 --log-every 1"
PACED = "--callbacks tests.elastic.fault_series:Paced"
HOST_SECONDS = 4


class Paced:
    """Slows the run, so that the unbroken one is short. It ends once the file `enough` exists."""

    def on_step(self, run):
        time.sleep(0.15)
        # Not near an epoch's last step, which is logged only after its validation.
        if Path("enough").exists() and 0 < run.step % 17 < 8:
            run.stop()


class Series:
    def __init__(self, machines, job, chance):
        self.machines, self.job, self.chance = machines, job, chance
        self.network, self.mending = machines.network, None
        self.frozen = set()

    def until(self, condition):
        wait_until(lambda: self.job.launcher.poll() is not None or condition(), pause=0.1)
        assert self.job.launcher.poll() is None, "".join(self.job.texts())[-5000:]

    def starts(self):
        return self.job.texts()[1].count("launch: starting")

    def ranks(self):
        """The host and the process of each, by its number. A frozen host keeps its old one."""
        found = {}
        for host in set(WORKERS) - self.frozen:
            for process in self.machines.processes(host):
                with contextlib.suppress(psutil.Error):
                    if str(MAIN_HOROVOD) in process.cmdline()[1:2]:
                        found[int(process.environ()["OMPI_COMM_WORLD_RANK"])] = host, process
        return found

    def await_the_moment(self, is_early):
        """Returns the latest attempt's ranks, while they start or after some of their steps."""
        while True:
            starts, printed = self.starts(), len(self.job.texts()[0])
            count = int(re.findall(r"starting (\d+) rank", self.job.texts()[1])[-1])
            steps = 0 if is_early else self.chance.randrange(1, 25)

            def has_come(starts=starts, printed=printed, count=count, steps=steps):
                has_stepped = self.job.texts()[0][printed:].count("images/s") >= steps
                return self.starts() > starts or (has_stepped and len(self.ranks()) == count)

            self.until(has_come)
            time.sleep(self.chance.uniform(0, 2 if is_early else 0.15))
            ranks = self.ranks()
            if self.starts() == starts and len(ranks) == count:
                return ranks

    def strike(self, fault, host, rank):
        """Returns what mends the damage."""
        machines, network = self.machines, self.network
        with contextlib.suppress(psutil.NoSuchProcess):
            if fault.endswith("a rank"):
                {"kill": rank.kill, "freeze": rank.suspend, "signal": rank.terminate}[
                    fault.split()[0]
                ]()
            elif fault == "kill mpirun":
                for process in self.job.processes():
                    if process.name() in ("mpirun", "orterun", "prterun"):
                        process.kill()
        if fault == "freeze a host":
            self.set_frozen(host, True)
            return lambda: self.set_frozen(host, False)
        if fault == "cut a link":
            network.set_link(host, is_up=False)
            return lambda: network.set_link(host, is_up=True)
        if fault.startswith("lose a host"):
            machines.power_off(host)
            return lambda: machines.boot(host, with_new_disk=fault.endswith("disk"))
        if fault == "cut the launcher off":  # The ranks still reach each other, and must stop.
            network.set_link(HOME, is_up=False)
            wait_until(lambda: not self.ranks(), 3 * HOST_SECONDS, pause=0.1)
            network.set_link(HOME, is_up=True)
        return None

    def set_frozen(self, host, is_frozen):
        self.machines.set_frozen(host, is_frozen)
        (self.frozen.add if is_frozen else self.frozen.remove)(host)

    def hit(self, fault, is_early, at_first_rank):
        ranks = self.await_the_moment(is_early)
        number = 0 if at_first_rank else self.chance.randrange(len(ranks))
        starts, struck = self.starts(), time.monotonic()
        still_due, self.mending = self.mending, self.strike(fault, *ranks[number])
        if still_due and self.mending:  # Otherwise too few hosts could be left for ever.
            still_due()
        elif still_due:
            self.mending = still_due
        self.until(lambda: self.starts() > starts)
        if "freeze" not in fault:  # Nothing of an attempt may run beside the next one.
            assert not any(is_alive(process) for _, process in ranks.values()), fault
        seconds = time.monotonic() - struck
        if self.chance.random() < 0.5:
            self.mend()
        return f"{fault}, rank {number} of {len(ranks)}: started again in {seconds:.1f} s"

    def mend(self):
        if self.mending:
            self.mending()
        self.mending = None


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def draw_faults(chance, count):
    """Each kind hits rank 0 and a drawn rank, before any comes again. A fifth come at start-up."""
    kinds = list(itertools.product(FAULTS, (True, False)))
    chance.shuffle(kinds)
    for fault, at_first_rank in itertools.islice(itertools.cycle(kinds), count):
        # A rank that is frozen while it starts is given half a minute.
        yield fault, fault != "freeze a rank" and chance.random() < 0.2, at_first_rank


def run_series(faults, chance, ends_on_all_hosts=False):
    """In the working folder. Returns the restarts."""
    data, disk = write_cifar(Path("data").resolve()), Path("disk").resolve()
    disk.mkdir()
    with make_machines(4, disk) as machines:
        hosts = ",".join(f"{machines.network.address(host)}:1" for host in WORKERS)
        command = [tuple(machines.on(HOME)), BIN / "ringdance", "launch -np 3 --min-np 1 -H", hosts]
        command += ["--max-restarts 1000 --blacklist-cooldown-range 5 5"]
        command += ["--network-interface", INTERFACE, "--host-timeout", HOST_SECONDS]
        with Job(command, "--", data, RUN, PACED, "--stall-timeout 8 --out", disk / "run") as job:
            series, run = Series(machines, job, chance), machines.disk_of(HOME) / "run"
            try:
                series.until(series.starts)
                for count, fault in enumerate(faults, 1):
                    print(f"{count:3} {series.hit(*fault)}, at {logged_step(run)}", flush=True)
                series.mend()
                while len(series.await_the_moment(is_early=False)) < 3 and ends_on_all_hosts:
                    pass
                Path("enough").touch()
                outcome = job.finish().succeeded()
            finally:
                Path("launch.log").write_text("".join(job.texts()))
        left = [process for host in range(4) for process in machines.processes(host)]
        wait_until(lambda: not any(map(is_alive, left)), 30)
        steps = summary(run)["steps"]
        launch(PYTHON, MAIN, data, RUN, "--out unbroken --stop-after-steps", steps).succeeded()
        assert_same_weights(run, "unbroken")
        assert [record["step"] for record in records(run)] == list(range(1, steps + 1))
        restarts = summary(run)["restarts"]
        assert restarts == json.loads((run / "restarts.json").read_text())["restarts"]
        assert len(restarts) == outcome.err.count("launch: starting") - 1
        print(f"After {steps} steps and {len(restarts)} restarts: equal to 1e-9.", flush=True)
        return restarts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, to work in")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    os.chdir(options.folder)
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    chance = random.Random(options.seed)
    run_series(draw_faults(chance, options.faults), chance, ends_on_all_hosts=True)


if __name__ == "__main__":
    main()
