"""Keeping parts of a network out of training."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def freeze_all_but(model: nn.Module, layers: Sequence[str]) -> None:
    """Train only the modules named in `layers`.

    All others get no gradient, and stay in evaluation mode: BatchNorm keeps its statistics, and
    dropout is off.
    """
    trained = {value for path in layers for value in model.get_submodule(path).parameters()}
    for parameter in set(model.parameters()) - trained:
        parameter.requires_grad_(False)
    # A partial, unlike a closure, refers to the copy in a copy of the model.
    vars(model)["train"] = functools.partial(_train_only, model, tuple(layers))
    model.train(model.training)


def _train_only(model: nn.Module, layers: Sequence[str], mode: bool = True) -> nn.Module:
    type(model).train(model, False)
    model.training = mode
    for path in layers:
        model.get_submodule(path).train(mode)
    return model


def freeze_unused(model: nn.Module, image: Tensor) -> None:
    """Freeze what the logits do not depend on, such as the mask token of pretraining."""
    was_training = model.training
    with torch.enable_grad():
        used = set(leaves_of(model.eval()(image)))
    model.train(was_training)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in used)


def leaves_of(result: Tensor) -> list[Tensor]:
    """Return the tensors that a backward pass from `result` would give a gradient."""
    seen: set[object] = set()
    waiting = [result.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return [node.variable for node in seen if hasattr(node, "variable")]
