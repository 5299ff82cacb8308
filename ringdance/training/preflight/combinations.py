"""Which settings cannot work together. docs/strategies.md has the same table.

A strategy names its own conflicts. Those of an optimizer follow from its `OptimizerSpec`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ringdance.config.files import SETTING_OF_KEY
from ringdance.config.settings import Invocation, Options, Settings
from ringdance.parallel import Group, TorchGroup
from ringdance.registry import find_strategy
from ringdance.strategies import Allreduce
from ringdance.utils import UserError

_EARLY_STEP, _SHARDS, _ADASUM = "--step-in-backward", "--enable-model-parallel", "--use-adasum"
_DDP, _DATA_PARALLEL, _PREDIVIDE = "--engine ddp", "--data-parallel", "--gradient-predivide-factor"
_DDP_REASON = "DistributedDataParallel averages all gradients in its own way"
_DATA_PARALLEL_REASON = "that works between ranks, and nn.DataParallel's GPUs are none"


class Conflict(NamedTuple):
    """Two choices that exclude each other. Each is a flag, alone or with one value."""

    one: str
    other: str
    reason: str

    def error(self) -> UserError:
        """Return the error for a run that makes both choices."""
        return UserError(
            f"{self.one} does not combine with {self.other}: {self.reason}.\nKeep one of the two."
        )


def _each(one: str, others: tuple[str, ...], reason: str) -> Iterator[Conflict]:
    return (Conflict(one, other, reason) for other in others)


_CONFLICTS = (
    *_each(
        _EARLY_STEP,
        ("--clip-grad-norm", "--precision fp16"),
        "the whole gradient must be judged before any bucket steps",
    ),
    *_each(_DDP, (_EARLY_STEP, _SHARDS, _ADASUM, _PREDIVIDE, _DATA_PARALLEL), _DDP_REASON),
    *_each(_DATA_PARALLEL, (_EARLY_STEP, _SHARDS, _ADASUM, "--sync-bn"), _DATA_PARALLEL_REASON),
    Conflict(_ADASUM, _SHARDS, "a sharded classifier never forms each rank's own gradient"),
    Conflict(_ADASUM, _PREDIVIDE, "the factor splits an average, and Adasum takes none"),
    *_each(
        "--compile",
        ("--sync-bn", _DATA_PARALLEL, "--cpu-kernels on"),
        "the compiler cannot follow the passes into it",
    ),
    *_each(
        "--capture-graphs",
        ("--sync-bn", _SHARDS, _DATA_PARALLEL, _DDP),
        "a graph cannot hold an exchange between devices",
    ),
    Conflict("--capture-graphs", "--compile", "each takes the place of the plain passes"),
    Conflict("--freeze backbone", _SHARDS, "the strategy would have no parameter to train"),
    Conflict("--freeze backbone", "--tune-blocks", "one freezes all blocks, and the other some"),
    Conflict("--probe", _SHARDS, "one rank fits the whole classifier"),
    *_each("--probe", ("--ema-decay", "--ema-span"), "the average would not begin at the probe"),
    *_each("--probe", ("--margin", "--embedding-size"), "it fits a plain linear layer"),
    Conflict("--probe", "--open-set", "it changes only the classifier, which that does not use"),
    *_each("--margin", ("--mixup-alpha", "--cutmix-alpha"), "a blend has no one true class"),
    Conflict(
        "--ghost-batch-size",
        "--sync-bn",
        "one narrows BatchNorm's statistics, and the other widens them",
    ),
)


def _conflicts_of_strategy(name: str) -> Iterator[Conflict]:
    strategy, choice = find_strategy(name), f"--strategy {name}"
    for other, reason in strategy.conflicts.items():
        yield Conflict(choice, other, reason)
    if strategy is not Allreduce:  # These three are forms of allreduce, and take its place.
        yield Conflict(choice, _EARLY_STEP, "only plain allreduce steps its buckets early")
        yield Conflict(_DDP, choice, _DDP_REASON)
        yield Conflict(_DATA_PARALLEL, choice, _DATA_PARALLEL_REASON)


def _is_chosen(choice: str, options: Options) -> bool:
    """A flag without a value counts as chosen if its setting is not at the default."""
    spelling, _, value = choice.partition(" ")
    name = SETTING_OF_KEY.get(spelling.removeprefix("--").replace("-", "_"))
    if name is None:
        raise UserError(
            f"The strategy {options.strategy} has a conflict with {spelling}, which is no flag.\n"
            'Write the keys of its conflicts as on the command line, such as "--sync-bn".'
        )
    if value:
        return str(getattr(options, name)) == value
    return getattr(options, name) != Options.model_fields[name].default


def check_combination(settings: Settings, call: Invocation, group: Group) -> None:
    """Raise `UserError` if two settings exclude each other, or one cannot work on these ranks."""
    options = Options.model_construct(**dict(settings), **dict(call))
    for conflict in (*_conflicts_of_strategy(settings.strategy), *_CONFLICTS):
        if _is_chosen(conflict.one, options) and _is_chosen(conflict.other, options):
            raise conflict.error()
    if settings.open_set and settings.freeze == "backbone" and not settings.embedding_size:
        raise UserError(
            "--open-set scores the backbone's features, which --freeze backbone never changes.\n"
            "Add --embedding-size to train a projection of them, or only validate, with --evaluate."
        )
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
    find_strategy(settings.strategy).check_ranks(group)
