"""Which settings cannot work together. docs/strategies.md has the same table."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ringdance.config.settings import Invocation, Options, Settings
from ringdance.parallel import Group, TorchGroup
from ringdance.utils import UserError

_GOSSIP, _POWERSGD, _ZERO = "--strategy gossip", "--strategy powersgd", "--strategy zero"
_EARLY_STEP, _SHARDS, _ADASUM = "--step-in-backward", "--enable-model-parallel", "--use-adasum"
_HALF, _PREDIVIDE = "--fp16-allreduce", "--gradient-predivide-factor"
_DDP, _DATA_PARALLEL = "--engine ddp", "--data-parallel"
_SUTSKEVER, _GHOSTS = "--optimizer sutskever", "--ghost-batch-size"
_ACCUM_ADAM = "--optimizer accumadam or accumadamw"

_IS_CHOSEN: dict[str, Callable[[Options], object]] = {
    _GOSSIP: lambda s: s.strategy == "gossip",
    _POWERSGD: lambda s: s.strategy == "powersgd",
    _ZERO: lambda s: s.strategy == "zero",
    _EARLY_STEP: lambda s: s.step_in_backward,
    _SHARDS: lambda s: s.enable_model_parallel,
    _ADASUM: lambda s: s.use_adasum,
    _HALF: lambda s: s.fp16_allreduce,
    _PREDIVIDE: lambda s: s.gradient_predivide_factor != 1,
    _ACCUM_ADAM: lambda s: s.optimizer.startswith("accum"),
    _SUTSKEVER: lambda s: s.optimizer == "sutskever",
    _GHOSTS: lambda s: s.ghost_batch_size,
    _DDP: lambda s: s.engine == "ddp",
    _DATA_PARALLEL: lambda s: s.data_parallel,
    "--lookahead": lambda s: s.lookahead,
    "--compile": lambda s: s.compile,
    "--cpu-kernels on": lambda s: s.cpu_kernels == "on",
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
    Conflict(_GOSSIP, "--lookahead", "the weights would change while they travel"),
    *_each(_POWERSGD, (_EARLY_STEP, _ADASUM, _HALF, _PREDIVIDE), "PowerSGD sums small factors"),
    Conflict(_ZERO, _EARLY_STEP, "a step ends by sharing weights, which backward may still need"),
    Conflict(_ZERO, _ADASUM, "Adasum needs whole layers, and zero sums slices"),
    *_each(
        _EARLY_STEP,
        ("--clip-grad-norm", "--precision fp16"),
        "the whole gradient must be judged before any bucket steps",
    ),
    *_each(
        _DDP,
        (_GOSSIP, _POWERSGD, _ZERO, _EARLY_STEP, _SHARDS, _ADASUM, _PREDIVIDE, _DATA_PARALLEL),
        "DistributedDataParallel averages all gradients in its own way",
    ),
    *_each(
        _DATA_PARALLEL,
        (_GOSSIP, _POWERSGD, _ZERO, _EARLY_STEP, _SHARDS, _ADASUM, "--sync-bn"),
        "that works between ranks, and nn.DataParallel's GPUs are none",
    ),
    Conflict(_ADASUM, _SHARDS, "a sharded classifier never forms each rank's own gradient"),
    Conflict(_ADASUM, _PREDIVIDE, "the factor splits an average, and Adasum takes none"),
    *_each(
        _SHARDS, (_ACCUM_ADAM, _SUTSKEVER), "a sharded classifier steps by SGD, Adam or AdamW alone"
    ),
    *_each(
        "--compile",
        ("--sync-bn", _DATA_PARALLEL, "--cpu-kernels on"),
        "the compiler cannot follow the passes into it",
    ),
    Conflict(_GHOSTS, "--sync-bn", "one narrows BatchNorm's statistics, and the other widens them"),
)


def check_combination(settings: Settings, call: Invocation, group: Group) -> None:
    chosen = Options.model_construct(**dict(settings), **dict(call))
    for one, other, reason in _CONFLICTS:
        if _IS_CHOSEN[one](chosen) and _IS_CHOSEN[other](chosen):
            raise UserError(f"{one} does not combine with {other}: {reason}.\nKeep one of the two.")
    if call.data_parallel and group.size > 1:
        raise UserError(
            f"{_DATA_PARALLEL} is one process on all GPUs, and there are {group.size} ranks.\n"
            "Leave it out, which is faster, or start main.py without a launcher."
        )
    if call.engine == "ddp" and group.size > 1 and not isinstance(group, TorchGroup):
        raise UserError(
            f"{_DDP} needs torch.distributed, and these ranks use {group.description}.\n"
            "Leave it out, or start main.py under torchrun."
        )
    if settings.strategy == "gossip" and (obstacle := group.swap_obstacle()):
        raise UserError(
            f"{_GOSSIP} cannot run here: {obstacle}.\n"
            "Launch with mpirun, torchrun or horovodrun without --gloo, or change --strategy."
        )
