"""Groups of ranks, and what is built on them. Imports nothing else of the project."""

from parallel.accum_adam import AccumAdam, AccumAdamW
from parallel.allreduce import AdasumReducer, GradientReducer
from parallel.gossip import Gossip
from parallel.group import Group, SoloGroup
from parallel.mpi_group import MpiGroup
from parallel.powersgd import PowerSgd
from parallel.sharded_linear import ShardedLinear, ShardedLogits
from parallel.sharded_models import (
    collect_state_dict,
    distribute_state_dict,
    replicated_parameters,
    shard_classifier,
)
from parallel.sync_bn import SyncBatchNorm, convert_sync_batch_norm
from parallel.topology import Topology, TopologyError, make_topology
from parallel.torch_group import TorchGroup
from parallel.zero import ZeroReducer

__all__ = [
    "AccumAdam",
    "AccumAdamW",
    "AdasumReducer",
    "Gossip",
    "GradientReducer",
    "Group",
    "MpiGroup",
    "PowerSgd",
    "ShardedLinear",
    "ShardedLogits",
    "SoloGroup",
    "SyncBatchNorm",
    "Topology",
    "TopologyError",
    "TorchGroup",
    "ZeroReducer",
    "collect_state_dict",
    "convert_sync_batch_norm",
    "distribute_state_dict",
    "make_topology",
    "replicated_parameters",
    "shard_classifier",
]
