"""Groups of ranks, and what is built on them. Imports nothing else of the project."""

from parallel.allreduce import AdasumReducer, GradientReducer
from parallel.group import Group, SoloGroup
from parallel.sync_bn import SyncBatchNorm, convert_sync_batch_norm

__all__ = [
    "AdasumReducer",
    "GradientReducer",
    "Group",
    "SoloGroup",
    "SyncBatchNorm",
    "convert_sync_batch_norm",
]
