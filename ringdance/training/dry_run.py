"""What --dry-run adds to a run's opening lines: its length, and an estimate of its memory."""

import torch
from torch import Tensor

from ringdance.optim.optimizers import optimizer_copies
from ringdance.runtime.cpu import peak_resident_mib
from ringdance.training.preparation import Job

_PROBE_IMAGES = (2, 3)
_MIB = 2**20


def _saved_bytes(job: Job, images: int) -> int:
    """What a forward pass keeps for backward, weights included."""
    sizes: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    side = job.settings.train_size or job.settings.image_size
    inputs = job.batches.first_inputs(1).new_zeros(images, 3, side, side)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda t: t), job.strategy.autocast():
        job.strategy.model(inputs.contiguous(memory_format=torch.channels_last))
    return sum(sizes.values())


def estimate_lines(job: Job) -> str:
    """All ranks call it, since a forward pass may hold collectives."""
    settings, strategy, progress = job.settings, job.strategy, job.start.progress
    resident = peak_resident_mib()
    fewer, more = (_saved_bytes(job, images) for images in _PROBE_IMAGES)
    activations = (more - fewer) * job.batches.plan.pass_sizes[-1] / _MIB
    weights, shared = (
        sum(parameter.nbytes for parameter in parameters) / _MIB
        for parameters in (strategy.model.parameters(), strategy.strategy.parameters)
    )
    sliced = shared * (1 - 1 / job.group.size) if settings.strategy == "zero" else 0
    state = optimizer_copies(settings) * (weights - sliced) + weights * bool(strategy.average)
    gradients = shared * (1 + (job.group.size > 1))
    steps = settings.epochs * progress.steps_per_epoch
    return (
        f"steps     {steps:,} in all, {max(0, steps - progress.step):,} to go\n"
        f"memory    about {weights + gradients + state + activations:,.0f} MiB on each rank's "
        f"{strategy.device.type}: weights {weights:,.0f}, gradients {gradients:,.0f}, "
        f"optimizer and average {state:,.0f}, activations {activations:,.0f}\n"
        f"          besides the libraries' work space, and {resident:,.0f} MiB that the process "
        "has taken of the host"
    )
