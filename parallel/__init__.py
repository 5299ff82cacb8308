"""Groups of ranks, and what is built on them. Imports nothing else of the project."""

from parallel.allreduce import AdasumReducer, GradientReducer
from parallel.group import Group, SoloGroup
from parallel.mpi_group import MpiGroup
from parallel.sharded_linear import ShardedLinear, ShardedLogits
from parallel.sharded_models import (
    collect_state_dict,
    distribute_state_dict,
    replicated_parameters,
    shard_classifier,
)
from parallel.sync_bn import SyncBatchNorm, convert_sync_batch_norm

__all__ = [
    "AdasumReducer",
    "GradientReducer",
    "Group",
    "MpiGroup",
    "ShardedLinear",
    "ShardedLogits",
    "SoloGroup",
    "SyncBatchNorm",
    "collect_state_dict",
    "convert_sync_batch_norm",
    "distribute_state_dict",
    "replicated_parameters",
    "shard_classifier",
]
