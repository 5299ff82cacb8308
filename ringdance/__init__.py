"""Train image classifiers on one device or on a cluster, with Horovod.

The names here are the public API, which docs/api.md describes.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from ringdance._compat import keep_old_names
from ringdance._siblings import share_siblings

if TYPE_CHECKING:
    from ringdance.api import Interrupted as Interrupted
    from ringdance.api import evaluate as evaluate
    from ringdance.api import train as train
    from ringdance.inference.embedding import embed as embed
    from ringdance.inference.predicting import predict as predict
    from ringdance.registry import register_augmentation as register_augmentation
    from ringdance.registry import register_callback as register_callback
    from ringdance.registry import register_dataset as register_dataset
    from ringdance.registry import register_loss as register_loss
    from ringdance.registry import register_metric as register_metric
    from ringdance.registry import register_model as register_model
    from ringdance.registry import register_optimizer as register_optimizer
    from ringdance.registry import register_strategy as register_strategy
    from ringdance.registry.optimizer_spec import OptimizerSpec as OptimizerSpec
    from ringdance.strategies.base import Strategy as Strategy
    from ringdance.training.callbacks import Callback as Callback
    from ringdance.training.callbacks import RunState as RunState
    from ringdance.training.metrics import Metric as Metric
    from ringdance.training.run import Result as Result
    from ringdance.utils import RunError as RunError
    from ringdance.utils import UserError as UserError

# Each is imported when it is first used, since most need torch, which takes seconds to load.
_HOMES = {
    "train": "ringdance.api",
    "evaluate": "ringdance.api",
    "predict": "ringdance.inference.predicting",
    "embed": "ringdance.inference.embedding",
    "Result": "ringdance.training.run",
    "Callback": "ringdance.training.callbacks",
    "RunState": "ringdance.training.callbacks",
    "Metric": "ringdance.training.metrics",
    "OptimizerSpec": "ringdance.registry.optimizer_spec",
    "Strategy": "ringdance.strategies.base",
    "register_augmentation": "ringdance.registry",
    "register_callback": "ringdance.registry",
    "register_dataset": "ringdance.registry",
    "register_loss": "ringdance.registry",
    "register_metric": "ringdance.registry",
    "register_model": "ringdance.registry",
    "register_optimizer": "ringdance.registry",
    "register_strategy": "ringdance.registry",
    "Interrupted": "ringdance.api",
    "RunError": "ringdance.utils",
    "UserError": "ringdance.utils",
}

__all__ = ["__version__", *_HOMES]
__version__ = "0.1.0"

share_siblings()
keep_old_names()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
