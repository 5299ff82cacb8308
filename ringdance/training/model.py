"""The run's network: built, checked against the input, and made equal on all ranks."""

import re

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ringdance import models
from ringdance.config.settings import Settings
from ringdance.data.batches import Batches
from ringdance.models import ghost_groups
from ringdance.parallel import (
    Group,
    ShardedLinear,
    ShardedLogits,
    broadcast_tensors,
    distribute_state_dict,
)
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.runs.earlier_norms import (
    keep_earlier_ghost_norms,
    report_activations_in_norms,
    report_lost_activations,
)
from ringdance.runs.initial_weights import model_errors
from ringdance.runtime.activities import BUILDING, during
from ringdance.runtime.failures import fail_together
from ringdance.runtime.precision import weight_type
from ringdance.training.conversions import convert_norms
from ringdance.training.head_state import HeadState
from ringdance.training.plan import RunPlan
from ringdance.training.sharded_head import (
    cannot_shard,
    check_sharding,
    initialise,
    make_head,
    refuse_oversized_head,
)
from ringdance.utils import UserError


@during(BUILDING)
def build_model(plan: RunPlan, batches: Batches, group: Group, device: torch.device) -> nn.Module:
    """Make the run's network. All ranks call it, and rank 0's has the weights to start from."""
    settings, initial = plan.settings, plan.initial
    is_sharded = settings.enable_model_parallel
    keeps_classifier = group.broadcast_object(bool(initial and initial.keep_classifier))
    with fail_together(group), model_errors():
        refuse_oversized_head(settings, group, device, plan.will_train)
    with fail_together(group), model_errors():
        # Under shards, a classifier of one class holds the place, unless weights must fill it.
        is_whole = not is_sharded or (initial and keeps_classifier)
        model = _create(settings, settings.num_classes if is_whole else 1, device)
        if initial:
            models.apply_weights(model, settings.arch, initial.weights, initial.keep_classifier)
        elif group.rank == 0 and not plan.checkpoint:
            models.initialise_from_data(model, batches.first_inputs, settings.image_size)
        dense = check_sharding(model, settings, group) if is_sharded else None
    if dense:
        head = make_head(dense, settings, group)
        model.set_submodule(models.architecture(settings.arch).classifier, head)
        if keeps_classifier:
            distribute_state_dict(head, dense.state_dict())
        elif not plan.checkpoint:
            initialise(head, settings)
    if plan.checkpoint:
        _load(model, plan.checkpoint, plan, group)
    return model


@during(BUILDING)
def broadcast_parameters(model: nn.Module, group: Group) -> None:
    """Give every rank rank 0's parameters and buffers. A sharded classifier stays as it is."""
    heads = [layer for layer in model.modules() if isinstance(layer, ShardedLinear)]
    shards = {parameter for head in heads for parameter in head.parameters()}
    tensors = model.state_dict(keep_vars=True).values()
    broadcast_tensors(group, [tensor for tensor in tensors if tensor not in shards])


@during(BUILDING)
def prepare_model(model: nn.Module, plan: RunPlan, batches: Batches, group: Group) -> None:
    """Try the network on an image, and convert its BatchNorm layers. All ranks call it."""
    settings, checkpoint = plan.settings, plan.checkpoint
    with fail_together(group):
        _check_inputs(model, settings, batches, plan.will_train, group)
        if checkpoint and group.rank == 0:
            report_lost_activations(model, checkpoint, plan.will_train)
        if plan.initial and plan.initial.weights.has_earlier_sync_norms:
            report_activations_in_norms(model, settings.arch, refuse=False)
        # In evaluation, every kind of BatchNorm uses its running statistics alone.
        if plan.will_train and not keep_earlier_ghost_norms(model, checkpoint, settings, group):
            convert_norms(model, settings, group)


def _create(settings: Settings, class_count: int, device: torch.device) -> nn.Module:
    model = models.create_model(
        settings.arch,
        class_count,
        settings.stem,
        settings.seed,
        image_size=settings.image_size,
        zero_init_residual=settings.zero_init_residual,
        classifier_std=settings.classifier_std,
    )
    model.to(device, weight_type(settings.precision))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _load(model: nn.Module, checkpoint: Checkpoint, plan: RunPlan, group: Group) -> None:
    settings = plan.settings
    head = HeadState.of(model, settings, group)
    if head:
        head.load(checkpoint, "model", plan.stored_head)
    with fail_together(group):
        try:
            if group.rank == 0:
                models.load_weights(model, checkpoint["model"])
        except ValueError as error:
            raise UserError(
                f"The checkpoint's weights do not fit {settings.arch}: {error}.\n"
                "Resume an unchanged checkpoint."
            ) from error


def _check_inputs(
    model: nn.Module, settings: Settings, batches: Batches, will_train: bool, group: Group
) -> None:
    alone = not settings.sync_bn or group.size == 1
    # Only a training run's batch is known to be no larger than its data.
    sizes_of_passes = batches.plan.pass_sizes if will_train else [1]
    smallest = min(min(ghost_groups(size, settings.ghost_batch_size)) for size in sizes_of_passes)
    lone_samples = will_train and alone and smallest == 1
    image, growth = batches.first_inputs(1), batches.train_sizes
    sizes = {growth.start, growth.final} - {settings.image_size} if growth and will_train else ()
    for tried in (image, *(image.new_zeros(1, 3, size, size) for size in sizes)):
        try:
            output = _check_input(model, tried, settings.arch, lone_samples)
        except (TypeError, AttributeError) as error:  # It goes on computing with the logits.
            if not settings.enable_model_parallel:
                raise
            raise cannot_shard(settings.arch) from error
        # The shards take the classifier's place only if their logits are the network's output.
        if settings.enable_model_parallel and not isinstance(output, ShardedLogits):
            raise cannot_shard(settings.arch)


@torch.no_grad()
def _check_input(model: nn.Module, image: Tensor, arch: str, lone_samples: bool) -> object:
    """Try one image now, so that a size that cannot work is refused before anything is written."""
    size = image.shape[-1]

    def check_norm(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if lone_samples and inputs[0].numel() == inputs[0].shape[1]:
            raise UserError(
                f"At {size} pixels, BatchNorm in {arch} would see a single value in a forward pass "
                "of one image.\nUse a larger batch or a larger --image-size."
            )

    norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    hooks = [norm.register_forward_pre_hook(check_norm) for norm in norms]
    try:
        return model.eval()(image)
    except (RuntimeError, AssertionError) as error:
        if isinstance(error, RuntimeError) and not re.search("size|shape", str(error)):
            raise
        raise UserError(
            f"{arch} cannot take images of {size} pixels.\nUse a larger --image-size, or the one "
            "that the network was designed for, as --train-size and --start-size too."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
