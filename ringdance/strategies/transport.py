"""How gradients or weights travel between the ranks, and warnings where that way is slow."""

import torch

from ringdance.config.settings import Settings
from ringdance.parallel import (
    MOST_BYTES_BESIDE_NCCL,
    Group,
    HorovodGroup,
    MpiGroup,
    Topology,
    TorchGroup,
    passes_gpu_memory,
)
from ringdance.strategies.base import Strategy
from ringdance.strategies.gossip import GossipStrategy
from ringdance.strategies.local import LocalStrategy
from ringdance.utils import warn

_BY_NCCL = "by NCCL"


def _through_host(group: Group) -> str:
    return f"through the host, by {group.host_library}"


def _way_of_sums(group: Group, device: torch.device) -> str:
    return _BY_NCCL if group.sums_by_nccl(device) else _through_host(group)


def _way_of_swaps(group: Group, device: torch.device) -> str:
    if group.swaps_by_nccl(device):
        return _BY_NCCL
    if isinstance(group, MpiGroup) and device.type == "cuda" and passes_gpu_memory():
        return "by CUDA-aware MPI"
    return _through_host(group)


def _clique_sizes(topology: Topology) -> set[int]:
    return {len(clique.ranks) for cliques in topology.rounds for clique in cliques}


def transport_line(
    settings: Settings, strategy: Strategy, group: Group, device: torch.device
) -> str:
    """Say how the ranks' numbers travel, for the opening lines of a run on several ranks."""
    if isinstance(strategy, GossipStrategy):
        sizes = _clique_sizes(strategy.gossip.topology)
        if settings.gossip_average_every:
            sizes.add(group.size)
        ways = []
        if 2 in sizes:
            ways.append(f"in pairs {_way_of_swaps(group, device)}")
        if max(sizes) > 2:
            way = _BY_NCCL if strategy.gossip.sums_by_nccl(device) else _through_host(group)
            ways.append(f"in larger groups {way}")
        return f"weights travel {', and '.join(ways)}"
    if isinstance(strategy, LocalStrategy):
        way_of = _way_of_sums if settings.wire_bits == 32 else _way_of_swaps
        return f"weights travel {way_of(group, device)}"
    line = f"gradients travel {_way_of_sums(group, device)}"
    waits_for_sums = (
        settings.sync_bn or settings.enable_model_parallel or strategy.waits_for_small_sums
    )
    if waits_for_sums and isinstance(group, MpiGroup) and group.sums_by_nccl(device):
        size = f"{MOST_BYTES_BESIDE_NCCL // 2**10} KiB"
        line += f"; blocking sums of up to {size} go {_way_of_swaps(group, device)}"
    return line


def warn_of_slow_transport(
    settings: Settings, strategy: Strategy, group: Group, device: torch.device
) -> None:
    """Warn of each slow way that this run takes. All ranks call it, and rank 0 prints."""
    if group.size == 1:
        return
    warnings = [_sync_bn_warning(settings, group)]
    if device.type == "cuda":
        warnings.append(_nccl_warning(group, device))
        if isinstance(strategy, GossipStrategy):
            topology = strategy.gossip.topology
            warnings.append(_gossip_warning(settings.topology, topology, group, device))
    for warning in warnings:
        if warning and group.rank == 0:
            warn(warning)


def _nccl_warning(group: Group, device: torch.device) -> str | None:
    if group.sums_by_nccl(device):
        return None
    if isinstance(group, TorchGroup):
        remedy = "Leave out --dist-backend gloo, or install a torch that has NCCL."
    else:
        remedy = "Build Horovod with it: ringdance install-horovod --device gpu."
    return (
        f"{group.size} ranks train on GPUs without NCCL, so all that they exchange is copied to "
        f"the host and back, which is slow. {remedy}"
    )


def _sync_bn_warning(settings: Settings, group: Group) -> str | None:
    is_on_gloo = isinstance(group, HorovodGroup) and not isinstance(group, MpiGroup)
    if not (settings.sync_bn and is_on_gloo):
        return None
    return (
        "under horovodrun --gloo, each layer of --sync-bn waits for Horovod's thread, which is "
        "slow. Leave out --gloo, or start main.py under torchrun."
    )


def _gossip_warning(
    name: str, topology: Topology, group: Group, device: torch.device
) -> str | None:
    """Gossip in pairs suits ranks with a link each. All ranks call it."""
    hosts = group.hosts()
    host_count = len(set(hosts))
    if 2 not in _clique_sizes(topology) or host_count == group.size:
        return None
    if host_count > 1 and name != "alternating-exp-ring":
        return (
            "gossip in pairs sends a whole model from each GPU of a host over that host's one "
            "link, which can be as much as allreduce sends. --topology alternating-exp-ring "
            "averages within the hosts, and sends less between them."
        )
    if host_count > 1 or _way_of_swaps(group, device) != _through_host(group):
        return None
    return (
        "gossip in pairs copies the model from each GPU to the host and back in every step. "
        "On one host, --strategy allreduce is likely to be faster."
    )
