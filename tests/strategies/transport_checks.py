"""What real ranks say of how gradients travel. Each launcher's test calls it.

Only the device's name is a GPU's, which is all that the texts depend on.
"""

import contextlib
import io
from unittest import mock

import pytest
import torch

from parallel import TorchGroup
from ringdance.config.flags import parse_flags
from ringdance.runtime.device import take_hardware
from ringdance.runtime.failures import AgreedFailure
from ringdance.strategies.transport import transport_line, warn_of_slow_transport
from ringdance.training.run import open_trainer

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def nccl_is(group, is_built):
    if isinstance(group, TorchGroup):
        return mock.patch.object(group, "_has_nccl", is_built)
    return mock.patch.object(group._hvd, "nccl_built", lambda: int(is_built))


def describer(group, cifar, flags=""):
    """Gives a function that returns the opening line and rank 0's warnings."""
    with open_trainer(parse_flags([str(cifar), "-a", "lenet", *flags.split()]), group) as trainer:
        settings, exchange = trainer.settings, trainer.step.strategy

    def describe(device, has_nccl, hosts=("one",)):
        names = [hosts[rank % len(hosts)] for rank in range(group.size)]
        with (
            nccl_is(group, has_nccl),
            mock.patch.object(group, "hosts", lambda: names),
            contextlib.redirect_stderr(io.StringIO()) as printed,
        ):
            warn_of_slow_transport(settings, exchange, group, device)
            line = transport_line(settings, exchange, group, device)
        assert group.rank == 0 or not printed.getvalue()
        return line, group.broadcast_object(printed.getvalue())

    return describe


def check_transport(group, cifar):
    is_on_mpi, is_on_torch = group.description == "Horovod on MPI", isinstance(group, TorchGroup)
    through_host = f"gradients travel through the host, by {'MPI' if is_on_mpi else 'Gloo'}"
    describe = describer(group, cifar)
    assert describe(CPU, True) == describe(CPU, False) == (through_host, "")
    assert describe(GPU, True) == ("gradients travel by NCCL", "")
    line, warning = describe(GPU, False)
    assert line == through_host
    assert f"{group.size} ranks train on GPUs without NCCL" in warning
    assert ("--dist-backend" if is_on_torch else "install-horovod --device gpu") in warning

    line, warning = describer(group, cifar, "--sync-bn")(GPU, True)
    assert ("up to 256 KiB go through the host" in line) == is_on_mpi
    assert ("Leave out --gloo" in warning) == (not is_on_mpi and not is_on_torch)

    with (
        mock.patch.object(group, "sums_by_nccl", lambda _: group.rank != 1),
        pytest.raises(AgreedFailure, match="Rank 0 has NCCL, and rank 1 has not"),
    ):
        take_hardware("cpu", group)

    if is_on_mpi or is_on_torch:
        check_gossip(group, cifar, is_on_mpi)


def check_gossip(group, cifar, is_on_mpi):
    in_pairs = describer(group, cifar, "--strategy gossip")
    line, warning = in_pairs(GPU, True)
    way = "through the host, by MPI" if is_on_mpi else "by NCCL"
    assert line == f"weights travel in pairs {way}"
    assert ("--strategy allreduce" in warning) == is_on_mpi
    assert "--topology alternating-exp-ring" in in_pairs(GPU, True, ("one", "two"))[1]
    assert in_pairs(GPU, True, hosts=range(group.size))[1] == ""
    assert in_pairs(CPU, True, ("one", "two"))[1] == ""
    all_together = describer(group, cifar, "--strategy gossip --topology complete")
    assert all_together(GPU, True) == ("weights travel in larger groups by NCCL", "")
