"""Another name for `models.airbench.quicknet`, which programs may import."""

from models.airbench import quicknet

__all__ = ["quicknet"]
