"""Two hosts in network namespaces, and a real Slurm."""

import contextlib
import os
from pathlib import Path

import pytest

from benchmarks.hosts import INTERFACE, NoNamespaces, make_hosts
from tests.support.launch import BIN, MAIN, MAIN_HOROVOD, PYTHON, ROOT, Job, launch, wait_until
from tests.support.runs import assert_same_run, assert_same_weights, load, logged_step, summary

pytestmark = pytest.mark.slow

EXACT = "-a lenet --precision fp64 --global-batch-size 50 --lr 0.01 --log-every 5"


@pytest.fixture
def hosts(tmp_path):
    """Only the first one sees the folder `disk`."""
    (tmp_path / "disk").mkdir()
    with contextlib.ExitStack() as cleanup:
        try:
            yield cleanup.enter_context(make_hosts(2, local_disk=tmp_path / "disk"))
        except NoNamespaces as cause:
            pytest.skip(f"network namespaces cannot be made: {cause}")


def start(launcher, hosts, flags, cleanup):
    if launcher == "torchrun":
        nodes = [PYTHON, "-m torch.distributed.run --nnodes 2 --master-addr", hosts.address(0)]
        commands = [[hosts.on(n), nodes, "--node-rank", n, MAIN] for n in range(2)]
    elif launcher == "horovodrun":
        options = ["--disable-cache -np 2 -H", hosts.slots(), "--network-interface", INTERFACE]
        commands = [[hosts.on(0), BIN / "horovodrun", options, PYTHON, MAIN_HOROVOD]]
    else:
        commands = [[hosts.mpirun(), PYTHON, MAIN_HOROVOD]]
    path = {"PATH": f"{hosts.remote_shell.parent}:{os.environ['PATH']}"}
    whole = [[tuple(first), *rest] for first, *rest in commands]
    return [cleanup.enter_context(Job(command, flags, env=path)) for command in whole]


def test_two_hosts_without_a_shared_disk_survive_a_cut_link(call, cifar, hosts):
    flags = [cifar, EXACT, "--epochs 1000 --auto-resume --out", Path("disk/run").resolve()]
    for launcher in ("mpirun", "torchrun"):
        with contextlib.ExitStack() as cleanup:
            target = logged_step("disk/run") + 15
            jobs = start(launcher, hosts, [flags, "--stall-timeout 6"], cleanup)
            first = jobs[0].launcher
            wait_until(
                lambda f=first, t=target: f.poll() is not None or logged_step("disk/run") >= t
            )
            hosts.set_link(1, is_up=False)
            outcomes = [job.finish(timeout=60) for job in jobs]
        hosts.set_link(1, is_up=True)
        assert all(outcome.code for outcome in outcomes)
        assert f"No sign of life for 6 s from rank 1 ({hosts.name(1)})" in outcomes[0].err, outcomes
        assert "the network to its host is down" in outcomes[0].err
    assert load("disk/run")["progress"]["step"] >= 20
    ending = ["--stop-after-steps", logged_step("disk/run") + 12]
    with contextlib.ExitStack() as cleanup:
        (job,) = start("horovodrun", hosts, [flags, ending], cleanup)
        job.finish().succeeded()
    call(cifar, EXACT, "--epochs 1000 --out one", ending).succeeded()
    assert_same_run("disk/run", "one")


# The job's first turn ends by its time limit of a minute. The second is then told where to stop.
UNDER_SLURM = """
sbatch --ntasks 2 --time 1 --output job.log "$@"
until grep -q Requeuing job.log 2>/dev/null; do [ -n "$(squeue -h)" ] || exit 1; sleep 0.2; done
steps=$(sed -n 's/.*"steps": \\([0-9]*\\).*/\\1/p' run/summary.json)
echo "stop_after_steps = $((steps + 25))" >end.toml
while [ -n "$(squeue -h)" ]; do sleep 1; done
"""


@pytest.mark.long
def test_a_slurm_job_requeues_itself_and_ends_with_the_unbroken_weights(call, cifar):
    flags = [cifar, EXACT, "--epochs 5000 --config end.toml"]
    Path("end.toml").touch()
    Path("submit.sh").write_text(UNDER_SLURM)
    scripts, path = ROOT / "scripts/slurm", {"PATH": f"{BIN}:{os.environ['PATH']}"}
    submit = ["bash submit.sh", scripts / "train.sbatch", "run", flags]
    outcome = launch(scripts / "one-node.sh", "cluster", submit, env=path, timeout=600)
    if outcome.code == 77:
        pytest.skip(outcome.err)
    log = Path("job.log").read_text() if Path("job.log").exists() else ""
    assert outcome.code == 0, outcome.err + log
    assert "interrupted by the time limit" in log
    assert "2 (Horovod on MPI)" in log
    assert summary("run")["status"] == "stopped", log
    call(flags, "--out one").succeeded()
    assert_same_weights("run", "one")
