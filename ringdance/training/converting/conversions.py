"""Giving a network other layers: synchronised norms, ghost norms and the CPU kernels.

Each conversion is first tried on a copy, and is made only if the copy computes the same function.
"""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ringdance.config.frames import frame_of, train_frames
from ringdance.config.settings import Invocation, Settings
from ringdance.kernels.layers import WinogradConv2d, use_kernels
from ringdance.models import use_ghost_norms
from ringdance.parallel import Group, SoloGroup, convert_sync_batch_norm
from ringdance.runs.initial_weights import model_errors
from ringdance.runtime.failures import fail_together
from ringdance.training.converting.same_function import (
    GROUP_IMAGES,
    Size,
    conversion_difference,
    trial_copy,
    trial_images,
)
from ringdance.utils import UserError, warn

_SYNC_REMEDY = "Give --no-sync-bn, or choose another network."
_GHOST_REMEDY = "Give --ghost-batch-size 0, or choose another network."


class _WithAnIdleRank(SoloGroup):
    """Has a second rank with no samples, so that layers take their path for several ranks."""

    size = 2


def convert_norms(
    model: nn.Module, settings: Settings, group: Group, tensor_shape: Size | None = None
) -> None:
    """Apply --sync-bn or --ghost-batch-size in place, or raise `UserError`. No collective runs.

    `tensor_shape` is that of one input, if the inputs are a user's own tensors.
    """
    size = tensor_shape or _train_size(settings)
    if settings.ghost_batch_size:
        _use_checked_ghost_norms(model, settings.arch, size, settings.ghost_batch_size)
    if settings.sync_bn:
        _use_checked_sync_norms(model, settings.arch, size, group)


def _train_size(settings: Settings) -> Size:
    _, final = train_frames(settings)
    return (3, *final.shape)


def _use_checked_sync_norms(model: nn.Module, arch: str, size: Size, group: Group) -> None:
    def convert(twin: nn.Module) -> None:
        try:
            convert_sync_batch_norm(twin, _WithAnIdleRank())
        except ValueError as error:
            raise UserError(f"--sync-bn cannot convert {arch}: {error}.\n{_SYNC_REMEDY}") from error

    _refuse_other_norms(model, arch, size, "--sync-bn", _SYNC_REMEDY)
    difference = conversion_difference(model, convert, size, training=True)
    if difference:
        raise _changed_function("--sync-bn", arch, difference, _SYNC_REMEDY)
    convert_sync_batch_norm(model, group)


def _use_checked_ghost_norms(model: nn.Module, arch: str, size: Size, ghost_size: int) -> None:
    def convert(twin: nn.Module) -> None:
        use_ghost_norms(twin, GROUP_IMAGES)

    _refuse_other_norms(model, arch, size, "--ghost-batch-size", _GHOST_REMEDY)
    with model_errors():
        difference = conversion_difference(model, convert, size, training=True, groups=2)
    if difference:
        raise _changed_function("--ghost-batch-size", arch, difference, _GHOST_REMEDY)
    if not use_ghost_norms(model, ghost_size):
        raise UserError(
            f"--ghost-batch-size needs BatchNorm2d layers, and {arch} has none.\n"
            "Give --ghost-batch-size 0."
        )


@torch.no_grad()
def _refuse_other_norms(model: nn.Module, arch: str, size: Size, flag: str, remedy: str) -> None:
    """Refuses a layer that gathers batch statistics by its own code, as EvoNorm-B0 does."""
    suspects = [
        name
        for name, layer in model.named_modules()
        if getattr(layer, "running_var", None) is not None and not isinstance(layer, _NormBase)
    ]
    if not suspects:
        return
    # A frozen norm has running statistics too, but training leaves them as they are.
    twin = trial_copy(model, training=True)
    before = {name: twin.get_buffer(f"{name}.running_var").clone() for name in suspects}
    with torch.random.fork_rng(devices=[]):
        twin(trial_images(model, GROUP_IMAGES, size))
    for name in suspects:
        if not torch.equal(twin.get_buffer(f"{name}.running_var"), before[name]):
            kind = type(model.get_submodule(name)).__name__
            raise UserError(
                f"{flag} cannot convert {arch}: {name} is a {kind}, which takes "
                f"statistics over the batch but is no BatchNorm.\n{remedy}"
            )


def _changed_function(flag: str, arch: str, difference: str, remedy: str) -> UserError:
    return UserError(f"{flag} would change what {arch} computes: {difference}.\n{remedy}")


def kernel_difference(
    model: nn.Module, image_size: Size, batch_size: int, training: bool
) -> str | None:
    """Describe how the kernels for batches of `batch_size` would change `model`, if they would."""

    def convert(twin: nn.Module) -> None:
        use_kernels(twin)
        for layer in twin.modules():
            if isinstance(layer, WinogradConv2d):
                layer.planned_images = batch_size

    return conversion_difference(model, convert, image_size, training)


def convert_to_kernels(
    model: nn.Module,
    settings: Settings,
    call: Invocation,
    group: Group,
    micro_batch_size: int,
    tensor_shape: Size | None = None,
) -> None:
    """Apply --cpu-kernels in place, on all ranks or on none. All ranks call it."""
    val_size = tensor_shape or (3, *frame_of(settings).shape)
    train_size = tensor_shape or _train_size(settings)
    own = kernel_difference(model, val_size, settings.val_batch_size, training=False)
    if not own and not call.evaluate:
        own = kernel_difference(model, train_size, micro_batch_size, training=True)
    with fail_together(group):
        if own and call.cpu_kernels == "on":
            raise _changed_function("--cpu-kernels", settings.arch, own, "Give --cpu-kernels off.")
    differences = [difference for difference in group.allgather_object(own) if difference]
    if not differences:
        use_kernels(model)
    elif group.rank == 0:
        warn_of_plain_layers(settings.arch, differences[0])


def warn_of_plain_layers(arch: str, difference: str) -> None:
    """Say why the CPU kernels are not used."""
    warn(
        f"the CPU kernels would change what {arch} computes: {difference}. "
        "torch's slower layers are used."
    )
