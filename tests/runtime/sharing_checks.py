"""--share-gpu on real ranks, which only claim to have GPUs. Each launcher's test calls it."""

import os
from pathlib import Path
from unittest import mock

import pytest

from ringdance.runtime import device
from ringdance.runtime.failures import AgreedFailure
from tests.support.runs import train


def nccl_variables():
    return {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}


def check_gpu_sharing(group, cifar):
    flags = [cifar, "-a lenet --dry-run -b 2"]
    before = nccl_variables()
    train(group, flags, "--share-gpu")
    with mock.patch.object(device, "_identity", return_value=f"GPU {group.rank}"):
        device.take_hardware("auto", group, share_gpu=True)
    assert nccl_variables() == before  # Neither CPUs nor a GPU for each rank need any.

    with mock.patch.object(device, "_identity", return_value="GPU 0"), mock.patch.dict(os.environ):
        with pytest.raises(AgreedFailure, match="add --share-gpu"):
            train(group, flags)
        os.environ["NCCL_HOSTID"] = "one for the whole host"
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        if group.rank == 0:
            Path("sharing.toml").write_text("share_gpu = true")
        group.barrier()
        train(group, flags, "--config sharing.toml")
        own = nccl_variables()
    assert len(set(group.allgather_object(own["NCCL_HOSTID"]))) == group.size
    assert (own["NCCL_NET"], own["NCCL_SOCKET_IFNAME"]) == ("Socket", "lo")
