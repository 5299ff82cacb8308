import math
import os
from pathlib import Path

import pytest

from ringdance.runtime import cpu
from ringdance.runtime.device import (
    choose_device,
    refuse_shared_gpus,
    take_hardware,
    warn_of_small_shared_memory,
)
from tests.support.launch import MAIN, MAIN_HOROVOD, PYTHON, horovodrun, launch, mpirun, on_ranks
from utils import UserError

EIGHT = set(range(8))


@pytest.mark.parametrize(
    ("own", "host", "quota", "threads"),
    [
        (EIGHT, [EIGHT], math.inf, 8),
        (EIGHT, [EIGHT] * 3, math.inf, 2),
        (set(range(6)), [set(range(6))] * 3, math.inf, 2),
        (EIGHT, [EIGHT] * 20, math.inf, 1),
        ({0, 1, 2, 3}, [{0, 1, 2, 3}, {4, 5, 6, 7}], math.inf, 4),
        (EIGHT, [EIGHT] * 2, 4.5, 2),
        (EIGHT, [EIGHT], 0.5, 1),
    ],
)
def test_threads_follow_affinity_neighbours_and_quota(own, host, quota, threads):
    assert cpu.fair_threads(own, host, quota) == threads


def test_cores_are_divided_only_where_the_launcher_has_not():
    assert [cpu.private_cores([EIGHT] * 3, rank) for rank in range(3)] == [{0, 1}, {2, 3}, {4, 5}]
    for host in ([EIGHT], [EIGHT] * 9, [{0, 1}, {2, 3}]):
        assert cpu.private_cores(host, 0) is None


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("3:cpu,x:/a", {"cpu,x/cpu.cfs_quota_us": "300", "cpu,x/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
        ("4:memory:/", {}, math.inf),
    ],
)
def test_cgroup_quotas(membership, files, quota):
    for name, text in (files | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert cpu.cgroup_quota(Path(), Path("membership")) == quota


@pytest.mark.parametrize(
    ("wanted", "local_rank", "local_size", "gpus", "expected"),
    [
        ("auto", 1, 2, 0, "cpu"),
        ("cpu", 1, 2, 2, "cpu"),
        ("auto", 3, 4, 4, "cuda:3"),
        ("cuda", 3, 4, 1, "cuda:0"),
        ("cuda:2", 0, 1, 4, "cuda:2"),
        ("cuda:2", 0, 1, 2, None),
        ("cuda:0", 0, 2, 2, None),
        ("auto", 0, 4, 2, None),
        ("cuda", 0, 1, 0, None),
    ],
)
def test_the_choice_of_device(wanted, local_rank, local_size, gpus, expected):
    if expected:
        assert str(choose_device(wanted, local_rank, local_size, gpus)) == expected
    else:
        with pytest.raises(UserError):
            choose_device(wanted, local_rank, local_size, gpus)


def test_with_share_gpu_the_ranks_go_round_the_gpus():
    def indices(wanted, gpus):
        return [choose_device(wanted, rank, 5, gpus, share_gpu=True).index for rank in range(5)]

    assert indices("auto", 2) == [0, 1, 0, 1, 0]
    assert indices("cuda", 1) == [0] * 5
    assert indices("cuda:1", 2) == [1] * 5
    assert indices("cpu", 2) == indices("auto", 0) == [None] * 5
    for wanted in ("auto", "cuda:1"):
        with pytest.raises(UserError, match="--share-gpu"):
            choose_device(wanted, 0, 5, 2)


def test_ranks_may_share_cpus_but_no_gpu():
    refuse_shared_gpus(["cpu", "cpu"])
    refuse_shared_gpus(["a 0", "b 0"])
    with pytest.raises(UserError, match=r"Ranks 0 and 2 would share.*\n.*--share-gpu"):
        refuse_shared_gpus(["a 0", "a 1", "a 0"])
    refuse_shared_gpus(["a 0", "a 1", "a 0"], share_gpu=True)
    with pytest.raises(UserError, match="only one has a GPU"):
        refuse_shared_gpus(["a 0", "cpu"], share_gpu=True)


@pytest.mark.slow
@pytest.mark.skipif(len(cpu.physical_cores(cpu.allowed_cpus())) < 2, reason="needs two cores")
@pytest.mark.long
def test_real_ranks_share_the_cores(cifar):
    flags = [cifar, "-a lenet --stop-after-steps 0"]
    cores = min(len(cpu.physical_cores(cpu.allowed_cpus())), cpu.cgroup_quota())
    unbound, unset = [mpirun(2, "--bind-to none"), MAIN_HOROVOD], {"OMP_NUM_THREADS": None}
    shared = launch(unbound, flags, env=unset).succeeded()
    assert f"cpu, {max(1, int(cores / 2))} thread" in shared.out
    assert "pinned" not in shared.err
    assert "cpu, 2 threads" in launch(unbound, flags, env={"OMP_NUM_THREADS": "2"}).out
    pinned = launch("taskset -c", min(os.sched_getaffinity(0)), PYTHON, MAIN, flags, env=unset)
    assert "cpu, 1 thread" in pinned.out
    assert "--bind-to none" in pinned.err


def check_threads_keep_to_their_cores(group):
    take_hardware("cpu", group)
    threads = [int(thread) for thread in os.listdir("/proc/self/task")]
    first, second = group.allgather_object(set().union(*map(os.sched_getaffinity, threads)))
    assert first.isdisjoint(second)


@pytest.mark.slow
@pytest.mark.skipif(len(cpu.physical_cores(cpu.allowed_cpus())) < 2, reason="needs two cores")
def test_no_thread_of_a_rank_runs_on_anothers_core():
    unset = {"OMP_NUM_THREADS": None}
    on_ranks(horovodrun(2), check_threads_keep_to_their_cores, env=unset).succeeded()


def test_a_containers_small_shared_memory_is_named(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "free_shared_memory", lambda: 64 * 2**20)
    warn_of_small_shared_memory()
    assert "64 MiB free" in (warning := capsys.readouterr().err)
    assert "--shm-size" in warning
