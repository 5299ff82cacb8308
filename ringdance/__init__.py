"""Train image classifiers on one device or on a cluster, with Horovod."""

from typing import TYPE_CHECKING, Any

from ringdance._compat import keep_old_names
from ringdance._siblings import share_siblings

if TYPE_CHECKING:
    from ringdance.inference.predicting import predict

__all__ = ["__version__", "predict"]
__version__ = "0.1.0"

share_siblings()
keep_old_names()


def __getattr__(name: str) -> Any:
    if name != "predict":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ringdance.inference.predicting import predict  # It imports torch, which takes seconds.

    return predict
