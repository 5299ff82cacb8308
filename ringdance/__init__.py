"""Train image classifiers on one device or on a cluster, with Horovod."""

from typing import TYPE_CHECKING, Any

from ringdance._moved import keep_old_paths

if TYPE_CHECKING:
    from ringdance.inference.predicting import predict

__all__ = ["__version__", "predict"]
__version__ = "0.1.0"

keep_old_paths()


def __getattr__(name: str) -> Any:
    if name != "predict":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ringdance.inference.predicting import predict  # It imports torch, which takes seconds.

    return predict
