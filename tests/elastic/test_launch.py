"""`ringdance launch` and torchrun's restarts, with real ranks."""

import contextlib
import random
import signal
from pathlib import Path

import pytest

from benchmarks.hosts import INTERFACE, NoNamespaces
from benchmarks.machines import make_machines
from tests.elastic.fault_series import PACED, RUN, draw_faults, run_series
from tests.support.launch import BIN, MAIN, PYTHON, Job, free_port, launch, wait_until
from tests.support.runs import assert_same_weights, load, logged_step, records, summary

pytestmark = pytest.mark.slow

LAUNCH = [BIN / "ringdance", "launch"]


@contextlib.contextmanager
def needing_namespaces():
    try:
        yield
    except NoNamespaces as cause:
        pytest.skip(f"namespaces cannot be made: {cause}")


def until(job, condition):
    wait_until(lambda: job.launcher.poll() is not None or condition(), pause=0.1)
    assert job.launcher.poll() is None, "".join(job.texts())


def after_more_steps(job, run="run", times=1, marker="launch: starting", stream=1):
    """Waits until the `marker` has come so many `times`, and then for some steps."""
    until(job, lambda: job.texts()[stream].count(marker) >= times)
    printed = len(job.texts()[0])
    until(job, lambda: job.texts()[0][printed:].count("images/s") > 3)
    return logged_step(run)


def assert_unbroken(call, cifar, run, flags=RUN):
    steps = summary(run)["steps"]
    call(cifar, flags, "--out unbroken --stop-after-steps", steps).succeeded()
    assert_same_weights(run, "unbroken")
    logged = [record["step"] for record in records(run)]
    assert logged in (list(range(1, steps + 1)), list(range(1, steps)))


def test_a_short_series_of_faults_on_three_hosts():
    faults = [
        ("lose a host and its disk", False, True),
        ("cut the launcher off", False, False),
        ("freeze a rank", False, False),
    ]
    with needing_namespaces():
        causes = [restart["cause"] for restart in run_series(faults, random.Random(1))]
    assert causes[0].startswith("10.77.0.1 was lost")
    assert any(cause.startswith("No sign of life") or "frozen" in cause for cause in causes)


@pytest.mark.long
def test_each_kind_of_fault_on_three_hosts():
    chance = random.Random(2)
    with needing_namespaces():
        assert len(run_series(draw_faults(chance, 18), chance, ends_on_all_hosts=True)) >= 16


def test_it_grows_survives_a_kill_and_saves_at_ctrl_c(call, tool, cifar):
    """The run begins on one of its two planned ranks, and still has the batch of two."""
    flags = RUN.replace("--global-batch-size 30", "-b 15")
    Path("hosts").write_text("localhost:1\n")
    options = ["-np 2 --min-np 1 --host-timeout 5 --host-discovery-script", ("cat hosts",), "--"]
    with Job(LAUNCH, options, cifar, flags, PACED, "--out run") as job:
        after_more_steps(job)
        Path("hosts").write_text("localhost:2\n")
        after_more_steps(job, times=2)
        job.ranks()[1].kill()
        logged = after_more_steps(job, times=3)
        job.launcher.send_signal(signal.SIGINT)
        outcome = job.finish(60, seconds_for_the_rest=5)
    assert outcome.code == 75, outcome.err
    assert summary("run")["status"] == "interrupted" and summary("run")["steps"] >= logged
    assert_unbroken(call, cifar, "run")
    grown, killed = summary("run")["restarts"]
    assert (grown["cause"], grown["steps_lost"]) == ("localhost can take more ranks", 0)
    assert (killed["cause"], killed["ranks"]) == ("rank 1 on localhost was killed or crashed", 2)
    assert min(grown["seconds_lost"], killed["seconds_lost"]) > 1
    call("--resume run --stop-after-steps", summary("run")["steps"] + 1).succeeded()
    assert summary("run")["restarts"] == [grown, killed]
    tool("report run --curves-only").succeeded()
    assert "2 restarts" in Path("report.html").read_text()
    assert killed["cause"] in Path("report.html").read_text()
    call(cifar, RUN, "--out run --overwrite --stop-after-steps 1").succeeded()
    assert "restarts" not in summary("run")


@pytest.mark.parametrize(
    ("flags", "code", "phrase"),
    [
        ("--epochs 3 --lr 1e30 --precision fp32", 1, "NaN or infinity"),
        pytest.param("-a resnet19", 2, "Did you mean", marks=pytest.mark.long),
    ],
)
def test_what_would_fail_again_is_not_retried(cifar, flags, code, phrase):
    outcome = launch(LAUNCH, "-np 1 --", cifar, RUN, flags, "--out run")
    assert outcome.code == code and phrase in outcome.err, outcome.err
    assert outcome.err.count("launch: starting") == 1 and "not started again" in outcome.err


@pytest.mark.long
def test_the_time_limit_and_the_limit_of_restarts_end_it(cifar):
    outcome = launch(LAUNCH, "-np 1 --", cifar, RUN, PACED, "--out run --time-limit 25s")
    assert (outcome.code, summary("run")["status"]) == (75, "interrupted"), outcome.err
    with Job(LAUNCH, "-np 1 --max-restarts 1 --", PACED, "--resume run --stall-timeout 3") as job:
        after_more_steps(job)
        job.ranks()[0].suspend()  # No other rank is there to notice.
        after_more_steps(job, times=2)
        job.ranks()[0].kill()
        outcome = job.finish(60)
    assert outcome.code == 1 and "--max-restarts 1 is used up" in outcome.err
    assert "rank 0 on localhost was frozen" in outcome.err


@pytest.mark.long
def test_the_run_outlives_the_launching_host_if_that_had_rank_0(call, cifar):
    disk = Path("disk").resolve()
    disk.mkdir()
    with needing_namespaces(), make_machines(3, disk) as machines:
        hosts = ",".join(f"{machines.network.address(host)}:1" for host in range(3))
        command = [LAUNCH, "-np 3 --min-np 1 --host-timeout 4 --network-interface", INTERFACE]
        command += ["-H", hosts, "--", cifar, RUN, PACED, "--out", disk / "run"]
        runs = [machines.disk_of(host) / "run" for host in range(3)]
        with Job(tuple(machines.on(1)), command) as job:
            until(job, lambda: logged_step(runs[0]) > 20)
            machines.power_off(1)
            job.finish(30)
        saved = load(runs[0])["progress"]["step"]
        machines.boot(1, with_new_disk=True)
        with Job(tuple(machines.on(2)), command) as job:
            after_more_steps(job)
            Path("enough").touch()
            outcome = job.finish().succeeded()
        assert f"on {machines.network.address(2)}," in outcome.err
        assert f"from step {saved}." in outcome.err
        assert_unbroken(call, cifar, runs[2])


@pytest.mark.long
def test_the_last_save_of_a_dropped_host_is_fetched_before_the_launch_waits(cifar):
    disk = Path("disk").resolve()
    disk.mkdir()
    with needing_namespaces(), make_machines(2, disk) as machines:
        Path("hosts").write_text(f"{machines.network.address(1)}:1\n")
        command = [LAUNCH, "-np 1 --network-interface", INTERFACE]
        command += ["--host-discovery-script", ("cat hosts",), "--", cifar, RUN, PACED]
        home, dropped = (machines.disk_of(host) / "run" for host in range(2))
        with Job(tuple(machines.on(0)), command, "--out", disk / "run") as job:
            after_more_steps(job)
            Path("hosts").write_text("")
            until(job, lambda: "waiting, because" in job.texts()[1])
            assert load(home)["progress"]["step"] == summary(dropped)["steps"]


@pytest.mark.long
def test_after_a_loss_the_last_save_is_fetched_before_the_launch_waits(cifar):
    disk = Path("disk").resolve()
    disk.mkdir()
    with needing_namespaces(), make_machines(3, disk) as machines:
        hosts = ",".join(f"{machines.network.address(host)}:1" for host in (1, 2))
        command = [LAUNCH, "-np 2 -H", hosts, "--network-interface", INTERFACE]
        command += ["--host-timeout 4 --", cifar, RUN, PACED]
        home, first = (machines.disk_of(host) / "run" for host in range(2))
        with Job(tuple(machines.on(0)), command, "--out", disk / "run") as job:
            after_more_steps(job)
            until(job, (home / "last.pt").exists)
            machines.power_off(2)
            until(job, lambda: "waiting, because" in job.texts()[1])
            assert load(home)["progress"]["step"] == load(first)["progress"]["step"]
            assert (home / "metrics.jsonl").read_text() == (first / "metrics.jsonl").read_text()


def test_torchrun_restarts_grows_and_shrinks(call, cifar, monkeypatch):
    """With the store that its rounds share by default, torchrun hangs when a node joins."""
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    node = [PYTHON, "-m torch.distributed.run --nnodes 1:2 --max-restarts 3 --rdzv-backend c10d"]
    node += [f"--rdzv-id run --rdzv-endpoint 127.0.0.1:{free_port()} --local-addr 127.0.0.1"]
    trainer = [MAIN, cifar, RUN, PACED, "--out run --auto-resume --checkpoint-overhead 0.03"]
    timing = "--rdzv-conf last_call_timeout=1,keep_alive_interval=1,is_host="
    with Job(node, f"{timing}1", trainer) as first:
        after_more_steps(first, marker="images/s", stream=0)
        first.ranks()[0].kill()
        after_more_steps(first, marker="resumed", stream=0)
        with Job(node, f"{timing}0", trainer):
            wait_until(lambda: len(load("run")["ranks"]) == 2, pause=0.5)
        wait_until(lambda: len(load("run")["ranks"]) == 1, pause=0.5)
        Path("enough").touch()
        first.finish().succeeded()
    assert_unbroken(call, cifar, "run")


@pytest.mark.long
def test_torchrun_restarts_two_ranks_in_its_shared_store(call, cifar):
    node = [PYTHON, "-m torch.distributed.run --standalone --nproc-per-node 2 --max-restarts 1"]
    with Job(node, MAIN, cifar, RUN, PACED, "--out run --auto-resume") as job:
        after_more_steps(job, marker="images/s", stream=0)
        job.ranks()[1].kill()
        after_more_steps(job, marker="resumed", stream=0)
        Path("enough").touch()
        job.finish().succeeded()
    assert_unbroken(call, cifar, "run")
