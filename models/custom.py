"""Building a user's own network, and making it behave as those of the zoo do.

Nothing here wraps the network, so the names in its state dict stay the user's.
"""

import contextlib
import copy
import functools
import inspect
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .errors import ModelError, running_custom_code

_PLAIN_LAYOUT = "_ringdance_needs_plain_layout"


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and Python within this block, and give their states back afterwards."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def build_custom(name: str, source: Any, num_classes: int) -> nn.Module:
    """Copy `source` if it is a module, and otherwise call it with the number of classes."""
    if isinstance(source, nn.Module):
        _refuse_wrapper(source, name)
        with running_custom_code(f"Copying the network {name}"):
            model = _copy(source)
    elif callable(source):
        factory = _with_classes(source, num_classes, name)
        with running_custom_code(f"Calling {name}({num_classes}) to make the network"):
            model = factory()
        if not isinstance(model, nn.Module):
            raise ModelError(
                f"{name} returned a {type(model).__name__}, which is not a network.\n"
                "Let it return an nn.Module."
            )
        _refuse_wrapper(model, name)
    else:
        raise ModelError(
            f"{name} is a {type(source).__name__}, which is not a network.\n"
            "Give an nn.Module, or a class or function that makes one from the number of classes."
        )
    _keep_frozen_layers(model)
    return model


def _with_classes(factory: Any, num_classes: int, name: str) -> Callable[[], Any]:
    """Give `factory` the number of classes in the argument that is meant for it, if it has one."""
    try:
        arguments = inspect.signature(factory).parameters
    except (TypeError, ValueError):  # Functions that are written in C may have no signature.
        return functools.partial(factory, num_classes)
    if not arguments:
        return factory
    first, kind = next(iter(arguments.values())), inspect.Parameter
    if "num_classes" in arguments and arguments["num_classes"].kind != kind.POSITIONAL_ONLY:
        return functools.partial(factory, num_classes=num_classes)
    is_positional = first.kind not in (kind.KEYWORD_ONLY, kind.VAR_KEYWORD)
    if is_positional and (first.default is kind.empty or "class" in first.name):
        return functools.partial(factory, num_classes)
    if any(argument.kind == kind.VAR_KEYWORD for argument in arguments.values()):
        return functools.partial(factory, num_classes=num_classes)  # As torchvision's take it.
    raise ModelError(
        f"It is not clear which argument of {name} is the number of classes.\n"
        "Name that argument num_classes, or give a function of that number alone, or a module."
    )


def _copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses a tensor that was computed, such as the weight under torch's weight_norm.
    substitutes = {}
    for layer in model.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                substitutes[id(value)] = value.detach().clone()
    return copy.deepcopy(model, substitutes)


def _refuse_wrapper(model: nn.Module, name: str) -> None:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        remedy = "Give its .module, since ringdance distributes the network itself."
    elif "_orig_mod" in model._modules or model._compiled_call_impl:
        remedy = "Give the network without torch.compile, and add --compile."
    elif isinstance(model, torch.jit.ScriptModule):
        remedy = "Give the network without torch.jit."
    else:
        return
    raise ModelError(f"{name} is a wrapped or compiled network.\n{remedy}")


def _keep_frozen_layers(model: nn.Module) -> None:
    """Keep in evaluation mode the layers that the user has put there, such as frozen BatchNorm."""
    if not model.training:
        return  # The whole network was last used for inference, which freezes nothing.
    for layer in model.modules():
        if not layer.training:
            vars(layer)["train"] = types.MethodType(_train_but_stay_frozen, layer)


def _train_but_stay_frozen(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)
    layer.training = False
    return layer


def logits_of(output: Any) -> Any:
    """Return the logits among what a network returned, or else `output` itself.

    They are its attribute or entry `logits`, a dict's only entry, or a tuple's first.
    """
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if isinstance(output, Mapping) and len(output) == 1:
        return next(iter(output.values()))
    if isinstance(output, tuple | list) and output:
        return output[0]
    return output


def return_plain_logits(model: nn.Module) -> None:
    """Let each call of `model` return its logits alone."""
    model.register_forward_hook(_plain_logits)


def _plain_logits(model: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
    logits = logits_of(output)
    if isinstance(logits, Tensor) and logits.ndim == 1 and len(inputs[0]) == 1:
        return logits.unsqueeze(0)  # A squeeze() in the network has taken the batch's axis too.
    return logits


def keep_plain_layout(model: nn.Module) -> None:
    """Keep `model` and its inputs out of the channels-last layout, in which `view` can fail."""
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    model.register_forward_pre_hook(_plain_inputs, prepend=True)
    vars(model)[_PLAIN_LAYOUT] = True


def _plain_inputs(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    # contiguous() would keep the strides of a single channel, which a convolution passes on.
    return inputs[0].clone(memory_format=torch.contiguous_format)


def use_channels_last(model: nn.Module) -> None:
    """Lay out the weights for the fastest convolutions, unless the network cannot bear that."""
    if _PLAIN_LAYOUT not in vars(model):
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
