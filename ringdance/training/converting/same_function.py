"""Whether a conversion of a network keeps its function.

The check runs a few images through copies of the network on the CPU, so the network itself and the
random state stay as they are. Each converted layer is compared by itself, and then passes on the
plain layer's output. Rounding errors therefore do not grow with depth, and a fault cannot hide
behind a later layer.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_hook

from ringdance.models import first_line
from ringdance.parallel import ShardedLinear, SoloGroup, SyncBatchNorm

Size = int | tuple[int, ...]
"""The side of a square RGB image, or the shape (C x H x W) of any other input."""

GROUP_IMAGES = 2
"""The images that a norm takes its statistics over in the check."""

# Of a layer's output. Rounding gives less than 1e-4, and a lost activation more than 0.1.
_TOLERANCE = 5e-3
# Two images can have nearly equal values, whose rounding errors a small epsilon would magnify.
_SMALLEST_EPS = 1e-2


def trial_copy(model: nn.Module, training: bool) -> nn.Module:
    """Make a copy on the CPU in which every layer matters. It shares most weights' memory.

    With `training`, the norms and convolutions are in training mode. Dropout is always off.
    """
    generator = torch.Generator().manual_seed(0)

    def drawn(like: Tensor, low: float, high: float) -> Tensor:
        return torch.empty_like(like).uniform_(low, high, generator=generator)

    # deepcopy takes an object that is listed here in place of copying it.
    substitutes: dict[int, Any] = {}
    for layer in model.modules():
        if isinstance(layer, ShardedLinear):
            substitutes[id(layer)] = nn.Identity()
            continue
        if isinstance(layer, SyncBatchNorm):
            substitutes[id(layer.group)] = SoloGroup()
        for name, parameter in layer.named_parameters(recurse=False):
            values = parameter.detach().cpu()
            if isinstance(layer, _BatchNorm) and name == "weight":
                values = drawn(values, 0.5, 1)
            elif not values.any():  # Zeros would hide what comes before them.
                values = drawn(values, -0.5, 0.5)
            substitutes[id(parameter)] = nn.Parameter(values, requires_grad=False)
        for name, buffer in layer.named_buffers(recurse=False):
            values = buffer.detach().to("cpu", copy=True)
            if name in ("running_mean", "running_var"):
                values += drawn(values, 0, 0.5)
            substitutes[id(buffer)] = values
        for value in vars(layer).values():
            if isinstance(value, Tensor):
                substitutes.setdefault(id(value), value.detach().cpu())
    twin = copy.deepcopy(model, substitutes)
    twin.train().eval()  # Some of timm's layers clear a cache of the old weights in train().
    for layer in twin.modules():
        if isinstance(layer, _BatchNorm):
            layer.eps = max(layer.eps, _SMALLEST_EPS)
        if isinstance(layer, nn.Conv2d) or hasattr(layer, "running_var"):
            layer.training = training
    return twin


def trial_images(model: nn.Module, count: int, size: Size) -> Tensor:
    """Make noise in the type of `model`'s weights and the layout of a run's batches."""
    channels, height, width = (3, size, size) if isinstance(size, int) else size
    images = torch.randn(count, height, width, channels, generator=torch.Generator().manual_seed(0))
    return images.permute(0, 3, 1, 2).to(next(model.parameters()).dtype)


@torch.no_grad()
def conversion_difference(
    model: nn.Module,
    convert: Callable[[nn.Module], object],
    image_size: Size,
    training: bool,
    groups: int = 1,
) -> str | None:
    """Describe how `convert`, which works in place, would change `model`. None if it would not.

    The converted network gets `groups` times `GROUP_IMAGES` images at once, and the plain one
    gets each group by itself. Errors of `convert` are passed on.
    """
    with torch.random.fork_rng(devices=[]):
        try:
            converted = trial_copy(model, training)
        except Exception as error:  # A user's network may hold anything, such as an open file.
            return _cannot_check(error)
        kinds, keys = _kinds(converted), list(converted.state_dict())
        convert(converted)
        if list(converted.state_dict()) != keys:
            return "the names in its state dict change"
        changed = {name for name, kind in _kinds(converted).items() if kinds.get(name) is not kind}
        if not changed:
            return None
        images = trial_images(model, groups * GROUP_IMAGES, image_size)
        plain_copies = [trial_copy(model, training) for _ in range(groups)]
        try:
            recorded = [
                _record_outputs(plain, part, {"", *changed})
                for plain, part in zip(plain_copies, images.split(GROUP_IMAGES), strict=True)
            ]
        except Exception as error:  # A user's network may insist on its GPU, for one.
            return _cannot_check(error)
        difference = _compare_outputs(converted, images, recorded)
        return difference or _compare_statistics(converted, plain_copies)


def _cannot_check(error: Exception) -> str:
    return f"that cannot be ruled out, since a copy on the CPU fails ({first_line(error)})"


def _kinds(model: nn.Module) -> dict[str, type]:
    return {name: type(layer) for name, layer in model.named_modules()}


def _run_watched(
    model: nn.Module, images: Tensor, watch: Callable[[str, Tensor], Tensor | None]
) -> None:
    """Calls `watch` with each layer's name and output. What it returns replaces that output."""
    names = {layer: name for name, layer in model.named_modules()}

    def hook(layer: nn.Module, _: object, output: object) -> Any:
        if layer in names and isinstance(output, Tensor):
            return watch(names[layer], output)
        return None

    torch.default_generator.manual_seed(0)  # Some networks draw numbers in evaluation too.
    # A global hook, because layers with hooks of their own are not fused.
    with register_module_forward_hook(hook):
        model(images.clone())


def _record_outputs(model: nn.Module, images: Tensor, names: set[str]) -> dict[str, Tensor]:
    """The outputs of the named layers. One that is called twice is left to those around it."""
    outputs: dict[str, list[Tensor]] = defaultdict(list)

    def record(name: str, output: Tensor) -> None:
        if name in names:
            outputs[name].append(output.clone())

    _run_watched(model, images, record)
    return {name: calls[0] for name, calls in outputs.items() if len(calls) == 1}


def _compare_outputs(
    converted: nn.Module, images: Tensor, recorded: list[dict[str, Tensor]]
) -> str | None:
    differences = []

    def compare(name: str, output: Tensor) -> Tensor | None:
        if name not in recorded[0]:
            return None
        expected = torch.cat([of_group.pop(name) for of_group in recorded])
        difference = _difference(f"the output of {name or 'the network'}", output, expected)
        if difference:
            differences.append(difference)
            return None
        # In the converted layer's own memory layout, which the next layer must cope with.
        return torch.empty_like(output).copy_(expected)

    try:
        _run_watched(converted, images, compare)
    except Exception as error:  # The plain network took these images.
        differences.append(f"it fails with {type(error).__name__}: {first_line(error)}")
    return differences[0] if differences else None


def _compare_statistics(converted: nn.Module, plain_copies: list[nn.Module]) -> str | None:
    for name, buffer in converted.named_buffers():
        if name.endswith(("running_mean", "running_var", "num_batches_tracked")):
            of_groups = torch.stack([plain.get_buffer(name) for plain in plain_copies])
            difference = _difference(name, buffer, of_groups.double().mean(0))
            if difference:
                return difference
    return None


def _difference(what: str, found: Tensor, expected: Tensor) -> str | None:
    if found.shape != expected.shape:
        return f"{what} has the shape {list(found.shape)}, not {list(expected.shape)}"
    size = torch.linalg.vector_norm(expected, dtype=torch.float64)
    error = torch.linalg.vector_norm(found - expected, dtype=torch.float64)
    # Weights that have diverged are no fault of the conversion.
    if error <= _TOLERANCE * size or not size.isfinite():
        return None
    return f"{what} differs by {(error / size).item():.1%}"
