"""--share-gpu: making NCCL accept several ranks on one GPU.

NCCL refuses two ranks that have the same GPU on the same host, and it tells hosts apart by
NCCL_HOSTID. So each rank poses as a host of its own. Only NCCL is told so: MPI, Horovod and
torch.distributed still see the real hosts.
"""

import os
import socket

from ringdance.parallel import Group

_VARIABLES = {
    # NCCL joins hosts by a network. Sockets need no card and no plugin, and work within one host.
    "NCCL_NET": "Socket",
    # With several hosts NCCL also looks for NVLink between them, and would find the one GPU twice.
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}


def pose_as_separate_hosts(group: Group) -> None:
    """Set NCCL's variables for ranks that share GPUs. All ranks must call it.

    It must come before the first collective on a GPU tensor, which is when Horovod and
    torch.distributed start NCCL.
    """
    # This one overrules the user's, which job scripts set to one value for each real host.
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank-{group.rank}"
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    if len(set(group.hosts())) == 1:
        # NCCL would prefer any other interface, even one that a firewall closes.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
