"""The norm and the optimizer step of a sharded classifier, from its gradient's two factors.

The weight's gradient is G @ X: the logits' gradient (classes x samples) times the inputs. It is
formed a cache-sized chunk at a time, and used at once.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from .head_pass import HeadPass, Shard
from .head_products import Factors, HeadProducts

_CHUNK_BYTES = {"cpu": 4 * 2**20, "cuda": 256 * 2**20}


class _Block(NamedTuple):
    """The weight's gradient in these `rows` is `left` @ `right`, or else `left` itself.

    Unit rows have no bias. Their gradient is less by `radial` times the row.
    """

    rows: slice
    left: Tensor
    right: Tensor | None
    of_bias: Tensor | None
    radial: Tensor | None


def _blocks(shard: Shard, passes: Sequence[HeadPass], scale: float) -> Iterator[_Block]:
    """Summed over the replicas: they exchange the factors, or the product if that is smaller."""
    replicas = shard.layout.replicas
    counts = [sum(each) for each in zip(*(one.replica_counts for one in passes), strict=True)]
    inputs = torch.cat([one.inputs for one in passes]) * scale
    factors_travel = replicas.size > 1 and sum(counts) <= inputs.shape[1]
    if factors_travel:
        inputs = replicas.allgather_rows(inputs, counts)
    for rows in shard.blocks(sum(counts)):
        parts = [one.gradient(rows) for one in passes]
        left = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        of_bias = radial = None
        if shard.bias is not None:
            of_bias = replicas.sum_(left.sum(1) * scale)
        if shard.unit_rows:
            radial = replicas.sum_(torch.stack([one.radial[rows] for one in passes]).sum(0) * scale)
        if factors_travel:
            left = replicas.allgather_rows(left.T, counts).T
        if factors_travel or replicas.size == 1:
            yield _Block(rows, left, inputs, of_bias, radial)
        else:
            yield _Block(rows, replicas.sum_(left @ inputs), None, of_bias, radial)


@torch.no_grad()
def gradient_norm(shard: Shard, passes: Sequence[HeadPass], exact: bool) -> float:
    """Return the norm of the classifier's gradient, or if not `exact`, a cheap bound on it."""
    layout, gram = shard.layout, None
    square = shard.weight.new_zeros(1, dtype=torch.float64)
    if not exact:
        square += sum(one.bound() for one in passes)
    blocks = _blocks(shard, passes, 1.0) if exact and passes else ()
    for rows, left, right, of_bias, radial in blocks:
        if right is not None and len(right) < right.shape[1]:
            gram = right @ right.T if gram is None else gram
            square += (left.T @ left).double().mul_(gram).sum().clamp(min=0)
        else:
            square += (left if right is None else left @ right).square().sum(dtype=torch.float64)
        if of_bias is not None and layout.counts_the_bias:
            square += of_bias.double().square().sum()
        if radial is not None and layout.counts_the_bias:
            # What is subtracted is at a right angle to what remains.
            square -= (radial / passes[0].inverse_lengths[rows]).double().square().sum()
    return (layout.world.sum_(square.cpu()).clamp(min=0).item() / layout.replicas.size) ** 0.5


@torch.no_grad()
def step(
    shard: Shard,
    passes: Sequence[HeadPass],
    parameters: Sequence[Tensor],
    optimizer: torch.optim.Optimizer,
    scale: float,
) -> None:
    """Take the optimizer's step on `parameters`, the weight and, if there is one, the bias."""
    if not passes:
        return
    weight, *bias = (_Updater(optimizer, parameter) for parameter in parameters)
    room = _CHUNK_BYTES.get(shard.weight.device.type, _CHUNK_BYTES["cpu"])
    chunk_rows = max(1, room // shard.weight[0].nbytes)
    # float16 could overflow here, after the ranks have agreed that the step is sound.
    is_narrow = passes[0].product_dtype == torch.bfloat16
    for rows, left, right, of_bias, radial in _blocks(shard, passes, scale):
        if is_narrow and right is not None:
            left, right = left.bfloat16(), right.bfloat16()
        for at in range(0, len(left), chunk_rows):
            part = slice(at, min(at + chunk_rows, len(left)))
            gradient = Factors(left[part], right, None if radial is None else radial[part])
            chunk = slice(rows.start + part.start, rows.start + part.stop)
            weight.update(shard.rows(chunk), gradient, shard.products)
        if of_bias is not None:
            bias[0].update(shard.rows(rows), Factors(of_bias), shard.products)


def can_step_head(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """Whether `step` can update a sharded classifier that is in this group of the optimizer."""
    is_known = isinstance(optimizer, torch.optim.SGD | torch.optim.Adam)
    return is_known and not any(group.get(key) for key in ("dampening", "amsgrad", "maximize"))


class _Updater:
    """One step of torch's own fused SGD or Adam on a parameter, taken some rows at a time."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameter: Tensor) -> None:
        groups = (g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
        self._group: dict[str, Any] = next(groups, {})
        self._is_adam = isinstance(optimizer, torch.optim.Adam)
        if not self._group:
            raise ValueError("the optimizer lacks the sharded layer's parameters")
        if not can_step_head(optimizer, self._group):
            raise TypeError("a sharded layer takes SGD without dampening, Adam or AdamW")
        state = optimizer.state[parameter]
        names = []
        if self._is_adam:
            names = ["exp_avg", "exp_avg_sq"]
        elif self._group["momentum"]:
            names = ["momentum_buffer"]
        self._tensors = [parameter.detach()]
        for name in names:
            if state.get(name) is None:
                state[name] = torch.zeros_like(parameter)
            self._tensors.append(state[name])
        if self._is_adam:
            self._steps_before = state.get("step", torch.zeros(())).to(parameter.device)
            state["step"] = self._steps_before + 1

    def update(self, rows: slice | Tensor, gradient: Factors, products: HeadProducts) -> None:
        group, parts = self._group, [tensor[rows] for tensor in self._tensors]
        weight, *state = parts
        if self._is_adam:
            gradients, steps = [gradient.multiplied(weight)], [self._steps_before.clone()]
            adam(
                *([weight], gradients, state[:1], state[1:], [], steps),
                fused=True,
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                decoupled_weight_decay=group["decoupled_weight_decay"],
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                maximize=False,
            )
        else:
            products.sgd_step(weight, state[0] if state else None, gradient, group)
        if isinstance(rows, Tensor):  # Indexing has made copies.
            for tensor, part in zip(self._tensors, parts, strict=True):
                tensor[rows] = part
