"""Groups of ranks, and what is built on them. Imports nothing else of the project."""

from .accum_adam import AccumAdam, AccumAdamW
from .allreduce import AdasumReducer, GradientReducer
from .buckets import Bucket, in_memory_order, step_parameters
from .gossip import Gossip
from .group import Group, SoloGroup, Wait, broadcast_tensors, mean_over_ranks
from .head_layout import HeadLayout, layout_obstacle
from .head_products import Factors, HeadProducts
from .head_step import can_step_head
from .horovod_group import (
    MOST_BYTES_BESIDE_NCCL,
    HorovodGroup,
    HorovodUnavailable,
    UnsuitableMpi,
    start_horovod,
)
from .local_steps import LocalSteps, OuterStep
from .margins import MARGINS, ArcFace, CosFace, CosineLinear, Margin, cosine_logits, unit_rows
from .mpi_buffers import passes_gpu_memory
from .mpi_group import MpiGroup
from .notices import Notices
from .own_weights import OwnWeights, pooled_statistics
from .powersgd import PowerSgd
from .sharded_linear import ShardedLinear, ShardedLogits
from .sharded_models import (
    collect_state_dict,
    distribute_state_dict,
    replicated_parameters,
    shard_classifier,
)
from .sync_bn import SyncBatchNorm, convert_sync_batch_norm
from .topology import Topology, TopologyError, make_topology
from .torch_group import TorchGroup, start_torch
from .zero import ZeroReducer

__all__ = [
    "MARGINS",
    "MOST_BYTES_BESIDE_NCCL",
    "AccumAdam",
    "AccumAdamW",
    "AdasumReducer",
    "ArcFace",
    "Bucket",
    "CosFace",
    "CosineLinear",
    "Factors",
    "Gossip",
    "GradientReducer",
    "Group",
    "HeadLayout",
    "HeadProducts",
    "HorovodGroup",
    "HorovodUnavailable",
    "LocalSteps",
    "Margin",
    "MpiGroup",
    "Notices",
    "OuterStep",
    "OwnWeights",
    "PowerSgd",
    "ShardedLinear",
    "ShardedLogits",
    "SoloGroup",
    "SyncBatchNorm",
    "Topology",
    "TopologyError",
    "TorchGroup",
    "UnsuitableMpi",
    "Wait",
    "ZeroReducer",
    "broadcast_tensors",
    "can_step_head",
    "collect_state_dict",
    "convert_sync_batch_norm",
    "cosine_logits",
    "distribute_state_dict",
    "in_memory_order",
    "layout_obstacle",
    "make_topology",
    "mean_over_ranks",
    "passes_gpu_memory",
    "pooled_statistics",
    "replicated_parameters",
    "shard_classifier",
    "start_horovod",
    "start_torch",
    "step_parameters",
    "unit_rows",
]
