"""Two hosts in network namespaces, and a real Slurm."""

import contextlib
import os
from pathlib import Path

import pytest

from benchmarks.hosts import INTERFACE, NoNamespaces, make_hosts
from ringdance.runtime.time_limit import slurm_seconds_left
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
    outcome = launch(scripts / "one-node.sh", "cluster", submit, env=path)
    if outcome.code == 77:
        pytest.skip(outcome.err)
    log = Path("job.log").read_text() if Path("job.log").exists() else ""
    assert outcome.code == 0, outcome.err + log
    assert "interrupted by the time limit" in log
    assert "2 (Horovod on MPI)" in log
    assert summary("run")["status"] == "stopped", log
    call(flags, "--out one").succeeded()
    assert_same_weights("run", "one")


# The last task has the array's own number. It is stopped once, while the first one trains on.
IN_AN_ARRAY = """
wait_for() { until eval "$1"; do [ -n "$(squeue -h)" ] || exit 1; sleep 0.2; done; }
array=$(sbatch --parsable --array 0-1 --time 30 --output task-%a.log "$@")
wait_for '[ -s run-0/metrics.jsonl ] && [ -s run-1/metrics.jsonl ]'
squeue -h -o '%A %i' | grep -q "^$array ${array}_1$" || exit 1
echo "stop_after_steps = 0" >end.toml
scancel --signal USR1 "${array}_1"
wait_for 'grep -qs stopped run-1/summary.json'
squeue -h -j "${array}_0" -o %T >state-0
"""


@pytest.mark.long
def test_a_task_of_a_slurm_array_requeues_only_itself(cifar):
    flags = [cifar, EXACT, "--epochs 50000 --seed %a --config end.toml"]
    Path("end.toml").touch()
    Path("submit.sh").write_text(IN_AN_ARRAY)
    scripts, path = ROOT / "scripts/slurm", {"PATH": f"{BIN}:{os.environ['PATH']}"}
    submit = ["bash submit.sh", scripts / "train.sbatch", "run-%a", flags]
    outcome = launch(scripts / "one-node.sh", "cluster", submit, env=path)
    if outcome.code == 77:
        pytest.skip(outcome.err)
    logs = [file.read_text() for file in sorted(Path().glob("task-*.log"))]
    assert outcome.code == 0, outcome.err + "".join(logs)
    assert Path("state-0").read_text() == "RUNNING\n"
    assert "resumed" not in logs[0]
    assert "Requeuing job 1_1." in logs[1]
    assert "resumed" in logs[1]
    assert [load(f"run-{task}")["settings"]["seed"] for task in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("variables", "job", "folder"),
    [
        ({}, "7", "run-%a"),
        ({"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}, "7_0", "run-0"),
    ],
)
def test_slurm_is_asked_about_this_task_alone(monkeypatch, variables, job, folder):
    """As in Slurm, the array's number stands for all of its tasks."""
    commands = {
        "srun": f"sleep 0.05; mkdir {folder}; "
        f"""echo '"status": "interrupted"' >{folder}/summary.json; exit 75""",
        "scontrol": 'echo "$@" >scontrol.log',
        "squeue": f'if [ "$3" = {job} ]; then echo 5:00; else echo 9:00; echo 5:00; fi',
    }
    for name, script in commands.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    for name, value in (variables | {"SLURM_JOB_ID": "7"}).items():
        monkeypatch.setenv(name, value)
    assert slurm_seconds_left() == 300
    assert launch("bash", ROOT / "scripts/slurm/train.sbatch", "run-%a data").code == 75
    assert Path("scontrol.log").read_text() == f"requeue {job}\n"
