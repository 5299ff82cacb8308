"""Models with a sharded classifier: converting one, and its state dict to and from rank 0."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .group import Group
from .head_layout import HeadLayout
from .margins import CosineLinear
from .sharded_linear import ShardedLinear


def shard_classifier(
    model: nn.Module, name: str, group: Group, dim: int = -1, shards: int | None = None
) -> ShardedLinear:
    """Replace the `nn.Linear` called `name` by shards of rank 0's, and return them.

    The model then returns `ShardedLogits`. The shards of a `CosineLinear` keep its margin. For a
    layer that fits on no rank, set a new `ShardedLinear` in its place instead.
    """
    dense = model.get_submodule(name)
    if not isinstance(dense, nn.Linear):
        raise TypeError(f"{name} is a {type(dense).__name__}, and no nn.Linear")
    head = ShardedLinear(
        dense.in_features,
        dense.out_features,
        group,
        bias=dense.bias is not None,
        margin=dense.margin if isinstance(dense, CosineLinear) else None,
        dim=dim,
        shards=shards,
        seed=None,
        device=dense.weight.device,
        dtype=dense.weight.dtype,
    )
    distribute_state_dict(head, dense.state_dict())
    model.set_submodule(name, head)
    return head


def _layouts(model: nn.Module) -> dict[str, HeadLayout]:
    """By the keys of the sharded tensors."""
    heads = ((name, m) for name, m in model.named_modules() if isinstance(m, ShardedLinear))
    layouts = {key: h.layout for name, h in heads for key, _ in h.named_parameters(name)}
    if not layouts:
        raise ValueError("the model has no ShardedLinear")
    return layouts


def replicated_parameters(model: nn.Module) -> Sequence[tuple[str, nn.Parameter]]:
    """The named parameters that are not shards: those to broadcast, and to reduce."""
    sharded = _layouts(model)
    return [(name, p) for name, p in model.named_parameters() if name not in sharded]


def collect_state_dict(model: nn.Module) -> dict[str, Tensor] | None:
    """The unsharded model's state dict on rank 0, and None on the others. All ranks call it."""
    state, layouts = model.state_dict(), _layouts(model)
    for key, layout in layouts.items():
        pieces = [layout.collect(state[key], rows) for rows in layout.pieces(state[key])]
        if layout.world.rank == 0:
            state[key] = torch.cat([piece for piece in pieces if piece is not None])
    return None if layout.world.rank else state


def distribute_state_dict(model: nn.Module, state: Mapping[str, Tensor] | None) -> None:
    """Load rank 0's state dict of the unsharded model on all ranks. The others may give None."""
    own, layouts = model.state_dict(), _layouts(model)
    group, state = next(iter(layouts.values())).world, state or {}
    shapes, rest = group.broadcast_object(
        (
            {key: tuple(state[key].shape) for key in layouts if key in state},
            {key: value.cpu() for key, value in state.items() if key not in layouts},
        )
    )
    for key, layout in layouts.items():
        if shapes.get(key) != (expected := (layout.classes, layout.features)[: own[key].ndim]):
            raise ValueError(f"{key} has the shape {shapes.get(key)}, not {expected}")
    model.load_state_dict(rest | {key: own[key] for key in layouts})
    for key, layout in layouts.items():
        for rows in layout.pieces(own[key]):
            dense = None if group.rank else state[key][rows.start : rows.stop]
            layout.distribute(own[key], rows, dense)
