"""What the host waits for in a whole turn of the loop. The meta device stands for a GPU."""

import itertools

import pytest
import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode

from parallel import SoloGroup
from ringdance.data import uploads
from ringdance.training import job
from ringdance.training.checkpoints import Checkpointer
from ringdance.training.guards import device_guard
from tests.support.pictures import cut_short
from tests.support.runs import before_each_step, records, train

aten = torch.ops.aten
BLOCKING = {"blocking copy", "read of a value", "blocking collective"}


class Transfers(TorchDispatchMode):
    """Logs what crosses between the host and the meta device, whose values all read as zero."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operation is aten._to_copy.default:
            source = arguments[0]
            target = keywords.get("device") or source.device
            self._log_copy(source, target, keywords.get("non_blocking"))
            if source.is_meta and target.type == "cpu":
                return torch.zeros(source.shape, dtype=keywords.get("dtype") or source.dtype)
        elif operation is aten.copy_.default:
            self._log_copy(arguments[1], arguments[0].device, any(arguments[2:]))
        elif operation in (aten._local_scalar_dense.default, aten.equal.default):
            if arguments[0].is_meta:
                self.log.append("read of a value")
                return 0
        elif operation is aten.index.Tensor and arguments[0].is_meta:
            if any(index is not None and index.is_cpu for index in arguments[1]):
                self.log.append("blocking copy")
        elif operation.overloadpacket is aten._fused_sgd_:
            return None  # It has no kernel for the meta device.
        return operation(*arguments, **keywords)

    def _log_copy(self, source, target, non_blocking):
        if source.device.type == target.type:
            return
        if not non_blocking:
            self.log.append("blocking copy")
        elif source.dtype == torch.uint8:
            self.log.append("upload of images")


class SpyingGroup(SoloGroup):
    """Rank 0 of two, which logs its collectives."""

    size = 2

    def __init__(self, log):
        self.log = log

    def _blocking(self, result):
        self.log.append("blocking collective")
        return result

    def sum_(self, tensor):
        return self._blocking(tensor)

    def broadcast_(self, tensor):
        return self._blocking(tensor)

    def broadcast_object(self, value):
        return self._blocking(value)

    def allgather_object(self, value):
        return self._blocking([value, value])

    def start_sum_(self, tensor, name):
        began_in = self.log.count("step")

        def wait():
            if name.startswith("bucket"):
                self.log.append("wait for gradients")
            elif self.log.count("step") == began_in:
                self.log.append("blocking collective")

        return wait


@pytest.fixture
def turns(monkeypatch):
    """Trains on the meta device. Returns what happened from each step's start to the next's."""
    monkeypatch.setattr(job, "take_hardware", lambda *_: torch.device("meta"))
    monkeypatch.setattr(Checkpointer, "save", lambda *_, **__: None)
    monkeypatch.setattr(torch, "get_device_module", lambda _: torch.cpu)
    monkeypatch.setattr(optimizer, "_get_fused_kernels_supported_devices", lambda: ["meta"])
    monkeypatch.setattr(_foreach_utils, "_get_foreach_kernels_supported_devices", lambda: ["meta"])
    for module, checks in ((device_guard, "CHECKED_STEPS"), (uploads, "CHECKED_UPLOADS")):
        monkeypatch.setattr(module, "DEVICES", {"meta"})
        monkeypatch.setattr(module, checks, 0, raising=False)  # They need values.

    def turns(*flags):
        log = []
        common = "-a lenet --image-size 32 --global-batch-size 4 --log-every 2 --stop-after-steps 8"
        with Transfers(log), before_each_step(lambda *_: log.append("step")):
            train(SpyingGroup(log), *flags, common, "--out run")
        starts = [place for place, entry in enumerate(log) if entry == "step"]
        assert len(starts) == 8
        return [log[start:end] for start, end in itertools.pairwise(starts)]

    return turns


@pytest.mark.parametrize(
    "flags",
    ["--recipe imagenet", "--recipe imagenet-v2 --crop-padding 2 --cutout 4 --erase-prob 1"],
)
def test_on_photographs_a_turn_waits_only_for_the_gradients(turns, photos, flags):
    for turn in turns(photos, flags, "--precision fp32"):
        assert not BLOCKING & set(turn), turn
        assert turn.index("upload of images") < turn.index("wait for gradients")
    assert [record["step"] for record in records("run")][:4] == [1, 2, 4, 6]


def test_on_images_in_memory_too(turns, cifar):
    for turn in turns(cifar, "--cutout 4 --mixup-alpha 1"):
        assert not BLOCKING & set(turn), turn


def test_a_broken_image_takes_no_blocking_copy(turns, own_photos, capsys):
    for file in sorted(own_photos.glob("train/*/*"))[::2]:
        cut_short(file)
    for turn in turns(own_photos, "--max-broken 99"):
        assert "blocking copy" not in turn
    assert "is passed over" in capsys.readouterr().err
