"""The parts that a run can choose by name, both ringdance's and a user's. It imports no torch.

Each kind of part has one `Registry`. To add a part to ringdance, write its file and register it
here as `"module:name"`, which is imported only when a run uses it.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from ringdance.registry.optimizer_spec import OptimizerSpec
from ringdance.registry.standard_scores import CLASS_SCORES, SET_SCORES, StandardScore
from ringdance.registry.table import Registry, is_users_name
from ringdance.utils import UserError

NETWORKS: Registry[Any] = Registry("network", "-a", "model")
"""A user's networks. ringdance's own are in `models.ZOO`."""

DATASETS: Registry[Any] = Registry("data set", "--dataset", "data")
"""A user's data sets. ringdance's own are detected by their files."""

AUGMENTATIONS: Registry[Any] = Registry("augmentation", "--augment", "augment")

LOSSES: Registry[Any] = Registry("loss", "--loss", "loss")
LOSSES.register("cross_entropy", "ringdance.objectives.cross_entropy:cross_entropy")
LOSSES.register("class_weighted", "ringdance.objectives.class_weighted:class_weighted")
LOSSES.register("one_vs_rest", "ringdance.objectives.one_vs_rest:one_vs_rest")
LOSSES.register(
    "binary_cross_entropy", "ringdance.objectives.binary_cross_entropy:binary_cross_entropy"
)

METRICS: Registry[Any] = Registry("metric", "--metrics", "metrics")
METRICS.register("balanced_accuracy", "ringdance.objectives.balanced_accuracy:BalancedAccuracy")
for _name in (*CLASS_SCORES, *SET_SCORES):
    if _name not in METRICS.names():
        METRICS.register(_name, StandardScore(_name))

CALLBACKS: Registry[Any] = Registry("callback", "--callbacks", "callbacks")

OPTIMIZERS: Registry[Any] = Registry("optimizer", "--optimizer", "optimizer")
OPTIMIZERS.register("sgd", "ringdance.optim.sgd:SGD")
OPTIMIZERS.register("adam", "ringdance.optim.adam:ADAM")
OPTIMIZERS.register("adamw", "ringdance.optim.adam:ADAMW")
OPTIMIZERS.register("lamb", "ringdance.optim.lamb:LAMB")
OPTIMIZERS.register("lars", "ringdance.optim.lars:LARS")
OPTIMIZERS.register("sutskever", "ringdance.optim.sutskever:SUTSKEVER")
OPTIMIZERS.register("accumadam", "ringdance.optim.adam:ACCUM_ADAM")
OPTIMIZERS.register("accumadamw", "ringdance.optim.adam:ACCUM_ADAMW")
OPTIMIZERS.register("muon", "ringdance.optim.muon:MUON")

STRATEGIES: Registry[Any] = Registry("strategy", "--strategy", "strategy")
STRATEGIES.register("allreduce", "ringdance.strategies.allreduce:Allreduce")
STRATEGIES.register("gossip", "ringdance.strategies.gossip:GossipStrategy")
STRATEGIES.register("local", "ringdance.strategies.local:LocalStrategy")
STRATEGIES.register("powersgd", "ringdance.strategies.powersgd:PowerSgdStrategy")
STRATEGIES.register("zero", "ringdance.strategies.zero:ZeroStrategy")

BY_SETTING = {
    "arch": NETWORKS,
    "dataset": DATASETS,
    "augment": AUGMENTATIONS,
    "loss": LOSSES,
    "optimizer": OPTIMIZERS,
    "strategy": STRATEGIES,
}
"""The table of each setting that names one part of a run."""

register_model = NETWORKS.register
register_dataset = DATASETS.register
register_augmentation = AUGMENTATIONS.register
register_loss = LOSSES.register
register_metric = METRICS.register
register_callback = CALLBACKS.register
register_optimizer = OPTIMIZERS.register
register_strategy = STRATEGIES.register


def refuse_missing_parts(settings: Mapping[str, Any]) -> None:
    """Raise one `UserError` that names all parts of a stored run whose code was not given."""
    errors = []
    for setting, table in BY_SETTING.items():
        name = settings.get(setting) or ""
        if is_users_name(name) and name not in table:
            errors.append(str(table.missing(name)))
    if errors:
        raise UserError("\n".join(errors))


def find_optimizer(name: str) -> OptimizerSpec:
    """Return the description of an optimizer, also of one that is only a class or a function."""
    part = OPTIMIZERS.get(name)
    spec = part if isinstance(part, OptimizerSpec) else OptimizerSpec(part)
    if hasattr(spec.build, "param_groups") and not inspect.isclass(spec.build):
        kind = type(spec.build).__name__
        raise UserError(
            f"The optimizer {name} is an instance, and so is bound to other parameters than the "
            f"run's.\nGive the class, as in optimizer={kind}, or add its arguments with "
            f"functools.partial({kind}, lr=0.001)."
        )
    if not (callable(spec.build) or isinstance(spec.build, str)):
        raise UserError(
            f"The optimizer {name} is of the type {type(spec.build).__name__}.\n"
            "Give a torch.optim.Optimizer class, a function that takes parameter groups, or an "
            "OptimizerSpec."
        )
    return spec


def find_strategy(name: str) -> Any:
    """Return the subclass of `Strategy` that has this name."""
    part = STRATEGIES.get(name)
    # This package lies below the strategies, so it cannot name their base class.
    if not (inspect.isclass(part) and hasattr(part, "own_settings")):
        raise UserError(
            f"The strategy {name} is no subclass of ringdance.Strategy.\n"
            "Derive a class from that one, and give the class itself."
        )
    return part
