"""Number formats, and loss scaling for float16."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ringdance import models
from ringdance.config.settings import Invocation, Settings
from ringdance.kernels.layers import suits_winograd
from ringdance.runs.initial_weights import model_errors

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GROWTH_INTERVAL_STEPS = 2000
_LARGEST_SCALE = 2.0**24
# The kernels share out strips of 16 channels, so narrow layers leave further threads idle.
_MOST_KERNEL_THREADS = 8


def has_fast_bf16(device: torch.device) -> bool:
    """Tell whether `device` computes in bfloat16 natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return _cpu_has("avx512_bf16")


def _cpu_has(feature: str) -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and feature in info.read_text()


def wants_kernels(settings: Settings, call: Invocation, device: torch.device) -> bool:
    """Tell whether the run should use the CPU kernels."""
    has_type = settings.precision in ("fp32", "bf16")
    if device.type != "cpu" or not has_type or settings.compile or call.cpu_kernels == "off":
        return False
    # torch's layers use a CPU's matrix units, and the kernels do not.
    is_outdone = settings.precision == "bf16" and _cpu_has("amx_bf16")
    are_faster = torch.get_num_threads() <= _MOST_KERNEL_THREADS and not is_outdone
    return call.cpu_kernels == "on" or are_faster


def fastest_precision(settings: Settings, call: Invocation, device: torch.device) -> str:
    """Choose what --precision auto means for this network and device.

    Winograd's method computes in fp32 anyway, so a network that it suits gains nothing by bf16.
    """
    if not has_fast_bf16(device):
        return "fp32"
    in_float32 = settings.model_copy(update={"precision": "fp32"})
    if not wants_kernels(in_float32, call, device) or _cpu_has("amx_bf16"):
        return "bf16"
    with model_errors():
        # A user's factory may insist on the true number. For the zoo, few classes are quicker.
        classes = settings.num_classes if models.architecture(settings.arch).custom else 2
        model = models.create_meta_model(settings.arch, classes, settings.stem, settings.input_size)
    return "fp32" if suits_winograd(model) else "bf16"


def weight_type(precision: str) -> torch.dtype:
    """Return the type of weights, gradients and inputs. Half precision is for activations alone."""
    return torch.float64 if precision == "fp64" else torch.float32


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return the context in which forward passes compute in `precision`."""
    if precision not in _AUTOCAST_TYPES:
        return contextlib.nullcontext()
    return torch.autocast(device.type, _AUTOCAST_TYPES[precision])


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    """Widen a tensor of half precision, and leave others as they are."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass
class LossScale:
    """The factor on a float16 loss. It halves on an overflow, and doubles after many good steps.

    All ranks agree, because they decide on the same reduced gradient.
    """

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        """Adapt the factor after a step."""
        self.good_steps += 1
        if overflowed:
            self.value, self.good_steps = max(1.0, self.value / 2), 0
        elif self.good_steps == _GROWTH_INTERVAL_STEPS:
            self.value, self.good_steps = min(_LARGEST_SCALE, self.value * 2), 0
