"""Another name for `models.airbench.quicknet`, which programs may import."""

from .airbench import quicknet

__all__ = ["quicknet"]
