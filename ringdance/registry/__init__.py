"""The parts that a run can choose by name, both ringdance's and a user's. It imports no torch.

Each kind of part has one `Registry`. To add a part to ringdance, write its file and register it
here as `"module:name"`, which is imported only when a run uses it.
"""

from typing import Any

from ringdance.registry.table import Registry

NETWORKS: Registry[Any] = Registry("network", "-a", "model")
"""A user's networks. ringdance's own are in `models.ZOO`."""

DATASETS: Registry[Any] = Registry("data set", "--dataset", "data")
"""A user's data sets. ringdance's own are detected by their files."""

AUGMENTATIONS: Registry[Any] = Registry("augmentation", "--augment", "augment")

LOSSES: Registry[Any] = Registry("loss", "--loss", "loss")
LOSSES.register("cross_entropy", "ringdance.objectives.cross_entropy:cross_entropy")
LOSSES.register("class_weighted", "ringdance.objectives.class_weighted:class_weighted")

METRICS: Registry[Any] = Registry("metric", "--metrics", "metrics")
METRICS.register("balanced_accuracy", "ringdance.objectives.balanced_accuracy:BalancedAccuracy")

CALLBACKS: Registry[Any] = Registry("callback", "--callbacks", "callbacks")

OPTIMIZERS: Registry[Any] = Registry("optimizer", "--optimizer", "optimizer")

STRATEGIES: Registry[Any] = Registry("strategy", "--strategy", "strategy")

register_model = NETWORKS.register
register_dataset = DATASETS.register
register_augmentation = AUGMENTATIONS.register
register_loss = LOSSES.register
register_metric = METRICS.register
register_callback = CALLBACKS.register
register_optimizer = OPTIMIZERS.register
register_strategy = STRATEGIES.register
