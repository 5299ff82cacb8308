"""Joining the ranks on hosts that differ, and under MPIs that are unlike this one."""

import ctypes
import ctypes.util
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

from parallel import mpi_buffers
from ringdance.config.flags import parse_flags
from ringdance.runs.early_settings import guess_settings, may_split_ranks
from ringdance.runtime.joining import join_as_launched
from ringdance.runtime.supervisor import supervised
from tests.support.launch import MAIN_HOROVOD, PYTHON, launch, mpirun
from tests.support.runs import at_step, summary, train

# With each of these on one rank alone, Horovod hangs or fails.
OF_ONE_HOST = {"HOROVOD_DYNAMIC_PROCESS_SETS": "1", "HOROVOD_CACHE_CAPACITY": "0"}


def join_on_unlike_hosts(watchdog):
    """Only rank 1 has a GPU, and variables of its own. UCX loads, as it does under `pml ucx`."""
    is_odd = os.environ["OMPI_COMM_WORLD_RANK"] == "1"
    if is_odd:
        os.environ.update(OF_ONE_HOST)
    with mock.patch("torch.cuda.is_available", return_value=is_odd):
        group = join_as_launched(watchdog)
    if ctypes.util.find_library("ucs"):
        ctypes.CDLL(ctypes.util.find_library("ucs"))
    return group


def train_until_a_hang_up(group):
    own = {name: os.environ.get(name) for name in (*OF_ONE_HOST, "HOROVOD_CYCLE_TIME")}
    assert own == dict.fromkeys(OF_ONE_HOST) | {"HOROVOD_CYCLE_TIME": "2"}

    with at_step(3, lambda: group.rank == 1 and signal.raise_signal(signal.SIGHUP)):
        train(group, sys.argv[1], "-a lenet -b 8 --epochs 1 --out run")


@pytest.mark.slow
def test_unlike_hosts_connect_and_a_hang_up_saves_beside_ucx(cifar):
    ucx_wants_it = {"UCX_DEBUG_SIGNO": "SIGHUP"}
    outcome = launch(mpirun(2), "-m", __name__, cifar, env=ucx_wants_it).succeeded()
    assert summary("run")["status"] == "interrupted"
    assert "interrupted by SIGHUP" in outcome.out


@pytest.mark.slow
def test_an_mpi_without_threads_on_one_rank_is_refused_once(cifar):
    second = [": -np 1 env MPI4PY_RC_THREAD_LEVEL=serialized", PYTHON, MAIN_HOROVOD, cifar]
    outcome = launch(mpirun(1), MAIN_HOROVOD, cifar, second)
    outcome.refused("MPI_THREAD_MULTIPLE", "horovodrun --gloo")
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("value", "is_denied", "phrase", "is_used"),
    [
        ("", False, None, False),
        ("0", True, None, False),
        ("1", False, None, True),
        ("1", True, "no CUDA support", False),
        ("yes", False, "Set it to 1 or 0", False),
    ],
)
def test_the_switch_for_a_cuda_aware_mpi(monkeypatch, value, is_denied, phrase, is_used):
    monkeypatch.setenv("RINGDANCE_CUDA_AWARE_MPI", value)
    monkeypatch.setattr(mpi_buffers, "_mpi_denies_cuda_support", lambda: is_denied)
    mistake = mpi_buffers.cuda_aware_mistake()
    assert phrase in mistake if phrase else mistake is None
    assert mpi_buffers.passes_gpu_memory() == is_used


def test_config_files_are_read_early_only_where_that_does_no_harm():
    Path("good.toml").write_text("sync_bn = true")
    Path("bad.toml").write_text("sync_bn = ")
    os.mkfifo("pipe")
    assert guess_settings({"config": ["good.toml"], "seed": 1}) == {"sync_bn": True, "seed": 1}
    for name in ("bad.toml", "absent.toml", "pipe"):
        assert guess_settings({"config": [name], "seed": 1})["seed"] == 1


def test_only_runs_that_may_need_process_sets_pay_for_them(lenet):
    def pays(flags):
        return may_split_ranks(guess_settings(parse_flags(flags.split())))

    by_host = "--strategy gossip --topology alternating-exp-ring"
    lenet("--stop-after-steps 0 --out by-host", by_host)
    lenet("--stop-after-steps 0 --out checkpoints/plain")
    for flags in (
        "data",
        "--strategy gossip",
        "--enable-model-parallel",
        "--recipe imagenet",
        "--recipe imagenet-gossip --strategy allreduce",
        "--resume",
        "--resume checkpoints/plain/last.pt",
        "--resume by-host --strategy zero",
        "--auto-resume --out new",
    ):
        assert not pays(flags), flags
    Path("checkpoints/plain/config.toml").unlink()
    for flags in (
        by_host,
        "--enable-model-parallel --model-parallel-size 2",
        "--recipe imagenet-gossip",
        "--config by-host/config.toml",
        "--resume by-host",
        "--auto-resume --out by-host",
        "--resume checkpoints/plain",
    ):
        assert pays(flags), flags


if __name__ == "__main__":
    sys.exit(supervised(join_on_unlike_hosts, train_until_a_hang_up, stall_seconds=100))
