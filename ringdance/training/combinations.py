"""Which settings cannot work together. docs/strategies.md has the same table."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from parallel import Group
from ringdance.training.settings import Settings
from utils import UserError

_GOSSIP, _POWERSGD, _ZERO = "--strategy gossip", "--strategy powersgd", "--strategy zero"
_EARLY_STEP, _SHARDS, _ADASUM = "--step-in-backward", "--enable-model-parallel", "--use-adasum"
_HALF, _PREDIVIDE = "--fp16-allreduce", "--gradient-predivide-factor"
_ACCUM_ADAM = "--optimizer accumadam or accumadamw"

_IS_CHOSEN: dict[str, Callable[[Settings], object]] = {
    _GOSSIP: lambda s: s.strategy == "gossip",
    _POWERSGD: lambda s: s.strategy == "powersgd",
    _ZERO: lambda s: s.strategy == "zero",
    _EARLY_STEP: lambda s: s.step_in_backward,
    _SHARDS: lambda s: s.enable_model_parallel,
    _ADASUM: lambda s: s.use_adasum,
    _HALF: lambda s: s.fp16_allreduce,
    _PREDIVIDE: lambda s: s.gradient_predivide_factor != 1,
    _ACCUM_ADAM: lambda s: s.optimizer.startswith("accum"),
    "--sync-bn": lambda s: s.sync_bn,
    "--clip-grad-norm": lambda s: s.clip_grad_norm,
    "--precision fp16": lambda s: s.precision == "fp16",
}


class Conflict(NamedTuple):
    one: str
    other: str
    reason: str


def _each(one: str, others: tuple[str, ...], reason: str) -> Iterator[Conflict]:
    return (Conflict(one, other, reason) for other in others)


_CONFLICTS = (
    *_each(_GOSSIP, (_SHARDS, "--sync-bn"), "every forward pass would wait for the other ranks"),
    *_each(_GOSSIP, (_EARLY_STEP, _ADASUM, _HALF, _PREDIVIDE), "gossip sends no gradients"),
    *_each(_POWERSGD, (_EARLY_STEP, _ADASUM, _HALF, _PREDIVIDE), "PowerSGD sums small factors"),
    Conflict(_ZERO, _EARLY_STEP, "a step ends by sharing weights, which backward may still need"),
    Conflict(_ZERO, _ADASUM, "Adasum needs whole layers, and zero sums slices"),
    *_each(
        _EARLY_STEP,
        ("--clip-grad-norm", "--precision fp16"),
        "the whole gradient must be judged before any bucket steps",
    ),
    Conflict(_ADASUM, _SHARDS, "a sharded classifier never forms each rank's own gradient"),
    Conflict(_ADASUM, _PREDIVIDE, "the factor splits an average, and Adasum takes none"),
    Conflict(_SHARDS, _ACCUM_ADAM, "a sharded classifier steps by SGD, Adam or AdamW alone"),
)


def check_combination(settings: Settings, group: Group) -> None:
    for one, other, reason in _CONFLICTS:
        if _IS_CHOSEN[one](settings) and _IS_CHOSEN[other](settings):
            raise UserError(f"{one} does not combine with {other}: {reason}.\nKeep one of the two.")
    if settings.strategy == "gossip" and (obstacle := group.swap_obstacle()):
        raise UserError(
            f"{_GOSSIP} cannot run here: {obstacle}.\n"
            "Launch with mpirun, or with horovodrun without --gloo, or choose another --strategy."
        )
