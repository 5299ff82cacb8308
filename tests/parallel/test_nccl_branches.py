"""The branches that only NCCL takes, on the real Horovod: the choice is forced for CPU tensors."""

import contextlib
import os
import re
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from parallel import Gossip, MpiGroup, Topology, horovod_group
from parallel.horovod_group import MpiHorovodGroup
from parallel.horovod_variables import DYNAMIC_SETS, tuned_variables
from parallel.topology import Clique
from ringdance.config.flags import parse_flags
from ringdance.runtime.joining import join_horovod
from ringdance.runtime.supervisor import supervised
from tests.parallel.gossip_checks import check_the_rule
from tests.parallel.mpi_checks import check_mpi
from tests.parallel.test_sharded_linear import follows_the_dense_layer
from tests.support.cifar_files import write_cifar
from tests.support.launch import PYTHON, ROOT, launch, mpirun
from tests.support.runs import assert_same_weights, observing, train

EXACT = "-a lenet --precision fp64 --global-batch-size 8 --lr 0.05 --warmup-epochs 0"
EXACT += " --stop-after-steps 3"
SYNCED = "-a quicknet --image-size 16 --sync-bn"
SHARDED = "--enable-model-parallel --model-parallel-size 2"
# The flags of each strategy, and a kind of call that its NCCL branch must make.
STRATEGIES = {
    "allreduce": ("--bucket-mb 0.1", "allreduce_async_ bucket"),
    "adasum": ("--use-adasum", "allreduce_async_ bucket"),
    "sync-bn": (SYNCED, "allreduce_ sum"),
    "zero": ("--strategy zero", "reducescatter_async bucket"),
    "powersgd": ("--strategy powersgd --powersgd-start-epoch 0", "allreduce_ sum"),
    "pairs": ("--strategy gossip", "allreduce_ sum"),
    "clique": ("--strategy gossip --topology complete", "allreduce_async_ mix"),
    "sharded": (SHARDED, "allreduce_ sum in a set"),
}
IN_THREES = Topology(4, [[Clique((0, 1, 2), 1 / 3)], [Clique((1, 2, 3), 1 / 3)]])
COLLECTIVES = ("allreduce_", "allreduce_async_", "reducescatter_async", "allgather_async")


def forcing_nccl():
    return mock.patch.object(horovod_group._ProcessSet, "_by_nccl", lambda *_: True)


def even_for_small_sums():
    return mock.patch.object(horovod_group, "MOST_BYTES_BESIDE_NCCL", 0)


@contextlib.contextmanager
def counting_calls(hvd):
    """Counts Horovod's collectives by function and kind of tensor, and its blocking waits."""
    calls = Counter()

    def counted(function_name, function):
        def call(*arguments, **options):
            kind = options.get("name", "").partition(".")[0]
            among = options.get("process_set", hvd.global_process_set)
            where = "" if among is hvd.global_process_set else "in a set"
            calls[f"{function_name} {kind} {where}".strip()] += 1
            return function(*arguments, **options)

        return call

    spies = {name: counted(name, getattr(hvd, name)) for name in (*COLLECTIVES, "synchronize")}
    with mock.patch.multiple(hvd, **spies):
        yield calls


def check_the_strategies(group, data):
    for name, (flags, expected_call) in STRATEGIES.items():
        train(group, data, EXACT, flags, "--out", f"plain-{name}")
        with forcing_nccl(), even_for_small_sums(), counting_calls(group._hvd) as calls:
            train(group, data, EXACT, flags, "--out", f"forced-{name}")
        assert calls[expected_call], (name, calls)


def check_a_split_without_process_sets(group):
    """As in a run whose need for them was not known when Horovod started."""
    unprepared = MpiHorovodGroup(group._hvd, group.communicator.Dup())
    with forcing_nccl(), even_for_small_sums(), mock.patch.dict(os.environ, {DYNAMIC_SETS: "0"}):
        follows_the_dense_layer(unprepared, [2, 3, 0, 4], 1, 2, 200, "sgd", "pairs")
        gossip = Gossip([torch.zeros(1, requires_grad=True)], unprepared, IN_THREES)
        assert not gossip.sums_by_nccl(torch.device("cuda"))


def check_process_sets(group):
    with forcing_nccl(), even_for_small_sums(), counting_calls(group._hvd) as calls:
        for dim in (0, 1):
            follows_the_dense_layer(group, [2, 3, 0, 4], dim, 2, 200, "sgd", "pairs")
        half = group.split(group.rank // 2)
        assert half._process_set.ranks in ([0, 1], [2, 3])
        assert half.sum_(torch.ones(2, dtype=torch.bfloat16)).tolist() == [2, 2]

        matrices = [np.eye(4), np.eye(4)]
        matrices[0][:3, :3] = matrices[1][1:, 1:] = 1 / 3
        check_the_rule(group, IN_THREES, matrices)
    assert calls["allreduce_async_ mix in a set"]


def calls_in_one_step(group, data, flags):
    """From the end of the first step to that of the second."""
    seen = []
    with (
        counting_calls(group._hvd) as calls,
        observing(on_step=lambda _: seen.append(calls.copy())),
    ):
        train(group, data, EXACT, flags, "--out counted --overwrite")
    return seen[1] - seen[0]


def check_no_layer_waits_for_horovod(group, data):
    flags = [SYNCED, SHARDED, "--bucket-mb 1000"]
    with forcing_nccl():
        calls = calls_in_one_step(group, data, flags)
        with even_for_small_sums():
            all_through_horovod = calls_in_one_step(group, data, flags)
        with counting_calls(group._hvd) as of_large_sum:
            assert (group.sum_(torch.ones(2**17)) == group.size).all()
    assert calls["allreduce_async_ bucket"] == 1
    assert calls["allreduce_ sum"] == calls["allreduce_ sum in a set"] == 0
    # The bucket's, and one for the vote to stop, which only the forced choice sends to Horovod.
    assert calls["synchronize"] <= 2
    assert all_through_horovod["allreduce_ sum"] > 8
    assert of_large_sum["allreduce_ sum"] == 1


def check_adasum_on_gpus(group):
    start = MpiGroup.__init__

    def start_on_unequal_hosts(self, communicator):
        start(self, communicator)
        self.local_size = 3 if self.rank < 3 else 1

    with mock.patch.object(MpiGroup, "__init__", start_on_unequal_hosts):
        unequal = MpiHorovodGroup(group._hvd, group.communicator.Dup())
    with forcing_nccl():
        assert group.adasum_obstacle(torch.device("cuda")) is None
        assert "same number of ranks" in unequal.adasum_obstacle(torch.device("cuda"))

    # Horovod takes a meta tensor for a GPU's, and refuses it only after it has asked for a GPU.
    with (
        mock.patch("os.fork", side_effect=AssertionError("Horovod forks the rank")),
        pytest.raises(ValueError, match="is not supported"),
    ):
        group.start_adasum_(torch.empty(2, device="meta"), "meta")


def join_as_if_rank_0_had_nccl(watchdog):
    """The other ranks must follow its choice of process sets, or Horovod's start would hang."""
    is_first = os.environ["OMPI_COMM_WORLD_RANK"] == "0"
    with (
        mock.patch("torch.cuda.is_available", return_value=is_first),
        mock.patch("horovod.torch.nccl_built", return_value=is_first),
    ):
        return join_horovod(parse_flags(SHARDED.split()), watchdog)


def on_four_ranks(group):
    data = Path(sys.argv[1])
    check_mpi(group)
    check_the_strategies(group, data)
    check_process_sets(group)
    check_a_split_without_process_sets(group)
    check_no_layer_waits_for_horovod(group, data)
    check_adasum_on_gpus(group)


@pytest.mark.slow
def test_every_strategy_gives_the_plain_weights_by_nccls_way(tmp_path):
    launch(mpirun(4), "-m", __name__, write_cifar(tmp_path / "small", 43, 9)).succeeded()
    for name in STRATEGIES:
        assert_same_weights(f"forced-{name}", f"plain-{name}")


@pytest.mark.slow
def test_each_name_that_the_source_takes_from_horovod_exists():
    patterns = ("*.py", "parallel/*.py", "ringdance/**/*.py", "benchmarks/*.py", "scripts/**/*.py")
    source = "\n".join(file.read_text() for pattern in patterns for file in ROOT.glob(pattern))
    names = sorted(set(re.findall(r"hvd\.([A-Za-z_][\w.]*\w)", source)))
    assert {"init", "add_process_set", "mpi_ops.gpu_available"} <= set(names)
    # In a process of its own, so that no MPI library stays loaded in this one.
    code = "import operator, sys, horovod.torch as h; operator.attrgetter(*sys.argv[1:])(h)"
    launch(PYTHON, "-c", (code,), names).succeeded()


def test_on_gloo_horovods_thread_does_not_sleep_between_the_sums_of_gpu_layers():
    def cycle(on_gpus, on_gloo, sums_in_layers):
        return tuned_variables(on_gpus, on_gloo, True, sums_in_layers).get("HOROVOD_CYCLE_TIME")

    assert cycle(on_gpus=True, on_gloo=True, sums_in_layers=True) == "0"
    assert cycle(on_gpus=True, on_gloo=True, sums_in_layers=False) is None
    assert cycle(on_gpus=True, on_gloo=False, sums_in_layers=True) is None
    assert cycle(on_gpus=False, on_gloo=True, sums_in_layers=True) == "2"


if __name__ == "__main__":
    sys.exit(supervised(join_as_if_rank_0_had_nccl, on_four_ranks, stall_seconds=600))
