"""What each rank runs at the end of an installation: python rank_check.py cpu|cuda."""

import sys


def check(device_type: str) -> None:
    # In the trainer's order: mpi4py then takes the MPI that Horovod has loaded.
    import horovod.torch as hvd
    import torch

    if not hasattr(hvd, "init"):  # The import hides why its extension does not load.
        import horovod.torch.mpi_lib_v2  # noqa: F401
    from mpi4py import MPI

    hvd.init(comm=MPI.COMM_WORLD)
    assert hvd.gloo_built(), "Horovod was built without Gloo"
    device = torch.device("cpu")
    if device_type == "cuda":
        assert hvd.nccl_built(), "Horovod was built without NCCL"
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    own = torch.full([4], hvd.rank() + 1.0, device=device)
    # The factor makes Horovod run a CUDA kernel of its own, too.
    total = hvd.allreduce(own, op=hvd.Sum, prescale_factor=2.0)[0].item() / 2
    assert total == MPI.COMM_WORLD.allreduce(hvd.rank() + 1), total
    sys.stdout.write(f"sum of {hvd.size()} ranks: {total:g}\n")


if __name__ == "__main__":
    check(sys.argv[1])
