"""What --dry-run adds to a run's opening lines: its length, and an estimate of its memory."""

import torch
from torch import Tensor

from ringdance.config.frames import train_frames
from ringdance.data.batches import Batches
from ringdance.parallel import Group
from ringdance.runtime.cpu import peak_resident_mib
from ringdance.training.plan import RunPlan
from ringdance.training.preflight.weight_memory import training_memory
from ringdance.training.step import TrainStep

_PROBE_IMAGES = (2, 3)
_MIB = 2**20


def _saved_bytes(step: TrainStep, inputs: Tensor) -> int:
    """What a forward pass keeps for backward, weights included."""
    sizes: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda t: t), step.autocast():
        step.model(inputs.contiguous(memory_format=torch.channels_last))
    return sum(sizes.values())


def estimate_needs(plan: RunPlan, batches: Batches, step: TrainStep, group: Group) -> str:
    """Return the lines on steps and memory. All ranks call it, as a forward pass may sum."""
    settings, progress = plan.settings, plan.progress
    resident = peak_resident_mib()
    image, (_, final) = batches.first_inputs(1), train_frames(settings)
    shape = plan.preprocessing.tensor_shape or (3, *final.shape)
    fewer, more = (_saved_bytes(step, image.new_zeros(n, *shape)) for n in _PROBE_IMAGES)
    activations = (more - fewer) * batches.plan.pass_sizes[-1] / _MIB
    whole = sum(parameter.nbytes for parameter in step.model.parameters()) / _MIB
    shared = sum(parameter.nbytes for parameter in step.strategy.parameters) / _MIB
    weights, gradients, state = training_memory(
        settings, group.size, step.device, shared, others=whole - shared
    )
    steps = settings.epochs * progress.steps_per_epoch
    return (
        f"steps     {steps:,} in all, {max(0, steps - progress.step):,} to go\n"
        f"memory    about {weights + gradients + state + activations:,.0f} MiB on each rank's "
        f"{step.device.type}: weights {weights:,.0f}, gradients {gradients:,.0f}, "
        f"optimizer and average {state:,.0f}, activations {activations:,.0f}\n"
        f"          besides the libraries' work space, and {resident:,.0f} MiB that the process "
        "has taken of the host"
    )
