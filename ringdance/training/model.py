"""The run's network: built, checked against the input, and made equal on all ranks."""

import contextlib
import re

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ringdance import models
from ringdance.config.frames import train_frames
from ringdance.config.settings import Overrides, Settings, flag
from ringdance.data.batches import Batches
from ringdance.data.pixels.frames import Frame
from ringdance.features.embedding import Embedder
from ringdance.models import ghost_groups
from ringdance.parallel import (
    Group,
    ShardedLinear,
    ShardedLogits,
    broadcast_tensors,
    distribute_state_dict,
)
from ringdance.registry.plugins import users_code_failed
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.runs.earlier_norms import (
    keep_earlier_ghost_norms,
    report_activations_in_norms,
    report_lost_activations,
)
from ringdance.runs.heads import classifier_name, has_embedding_head, needs_linear_end
from ringdance.runs.initial_head import load_without_classifier, stored_classifier
from ringdance.runs.initial_weights import model_errors
from ringdance.runs.networks import create_network, load_stored_weights
from ringdance.runtime.activities import BUILDING, during
from ringdance.runtime.failures import fail_together
from ringdance.runtime.precision import weight_type
from ringdance.training.converting.conversions import convert_norms
from ringdance.training.head_state import HeadState, move_head
from ringdance.training.plan import RunPlan
from ringdance.training.sharded_head import (
    cannot_shard,
    check_sharding,
    initialise,
    make_head,
    refuse_oversized_head,
)
from ringdance.utils import UserError, warn


@during(BUILDING)
def build_model(plan: RunPlan, batches: Batches, group: Group, device: torch.device) -> nn.Module:
    """Make the run's network. All ranks call it, and rank 0's has the weights to start from."""
    settings, initial = plan.settings, plan.initial
    is_sharded = settings.enable_model_parallel
    keeps_classifier = group.broadcast_object(bool(initial and initial.keep_classifier))
    is_plain = group.broadcast_object(not initial or initial.has_plain_classifier)
    with fail_together(group), model_errors():
        refuse_oversized_head(settings, group, device, plan.will_train)
        is_custom = models.architecture(settings.arch).custom
    with fail_together(group), model_errors():
        # Under shards, a classifier of one class holds the place, unless weights must fill it.
        # A user's network always brings the first weights of its classifier.
        is_whole = not is_sharded or is_custom or (initial and keeps_classifier and is_plain)
        model = _create(plan, settings.num_classes if is_whole else 1, device)
        if initial and is_plain and not has_embedding_head(settings):
            models.apply_weights(
                model, settings.arch, initial.weights, initial.keep_classifier, settings.input_size
            )
        elif initial:
            load_without_classifier(model, settings, initial.weights)
        elif group.rank == 0 and not plan.checkpoint:
            models.initialise_from_data(model, batches.first_inputs, settings.input_size)
        dense = check_sharding(model, settings, group) if is_sharded else None
    if is_custom:
        _refuse_differing_networks(model, settings.arch, group)
    if dense:
        head = make_head(dense, settings, group)
        model.set_submodule(classifier_name(settings), head)
        if (keeps_classifier and is_plain) or is_custom:
            distribute_state_dict(head, dense.state_dict())
        elif not (plan.checkpoint or keeps_classifier):
            initialise(head, settings)
    if keeps_classifier and not is_plain:
        _load_initial_classifier(model, plan, group)
    if plan.checkpoint:
        _load(model, plan.checkpoint, plan, group)
    return model


@during(BUILDING)
def broadcast_parameters(model: nn.Module, group: Group) -> None:
    """Give every rank rank 0's parameters and buffers. A sharded classifier stays as it is."""
    heads = [layer for layer in model.modules() if isinstance(layer, ShardedLinear)]
    shards = {parameter for head in heads for parameter in head.parameters()}
    tensors = (*model.parameters(), *model.buffers())
    broadcast_tensors(group, [tensor for tensor in tensors if tensor not in shards])


@during(BUILDING)
def prepare_model(model: nn.Module, plan: RunPlan, batches: Batches, group: Group) -> None:
    """Try the network on an image, and convert its BatchNorm layers. All ranks call it."""
    settings, checkpoint = plan.settings, plan.checkpoint
    with fail_together(group):
        if plan.will_train and settings.freeze == "backbone":
            _freeze_backbone(model, settings.arch)
        elif plan.will_train and settings.tune_blocks:
            _freeze_first_blocks(model, settings.tune_blocks)
        _check_inputs(model, plan, batches, group)
        if settings.ema_decay or settings.ema_span:
            _refuse_infinite_buffers(model, settings.arch)
        if checkpoint and group.rank == 0:
            report_lost_activations(model, checkpoint, plan.will_train)
        if plan.initial and plan.initial.weights.has_earlier_sync_norms:
            report_activations_in_norms(model, settings.arch, refuse=False)
        # In evaluation, every kind of BatchNorm uses its running statistics alone.
        if plan.will_train and not keep_earlier_ghost_norms(model, checkpoint, settings, group):
            convert_norms(model, settings, group, plan.preprocessing.tensor_shape)
        if plan.will_train and settings.drop_path:
            blocks = models.add_drop_path(model, settings.drop_path, batches.first_inputs(1))
            if not blocks and group.rank == 0:
                warn("--drop-path has no effect: no residual block is found in the network.")


def _freeze_backbone(model: nn.Module, arch: str) -> None:
    classifiers = models.architecture(arch).classifiers
    if not classifiers:
        raise UserError(
            f"No classifier is found in {arch}, so --freeze backbone would leave nothing to train."
            "\nEnd the network in an nn.Linear with one output for each class."
        )
    models.freeze_all_but(model, classifiers)


def _freeze_first_blocks(model: nn.Module, trained_count: int) -> None:
    layers = models.last_layers(model, trained_count)
    if layers != [""]:  # The network has no more blocks than that.
        models.freeze_all_but(model, layers)


def warn_of_idle_settings(plan: RunPlan, typed: Overrides) -> None:
    """Name the settings that do nothing to a user's network. Call it after `build_model`."""
    settings = plan.settings
    chosen = models.architecture(settings.arch)
    if not (chosen.custom and plan.will_train):
        return
    for name in ("zero_init_residual", "classifier_std"):
        if typed.get(name):
            warn(f"{flag(name)} has no effect, since {settings.arch} sets its own first weights.")
    if settings.classifier_lr_factor != 1 and not chosen.classifier:
        warn(f"--classifier-lr-factor has no effect: no classifier is found in {settings.arch}.")


def _train_shapes(plan: RunPlan) -> list[tuple[int, ...]]:
    """The shapes (C x H x W) of the first and the last training images."""
    settings = plan.settings
    if not plan.will_train:
        return []
    if plan.preprocessing.tensor_shape:
        return [plan.preprocessing.tensor_shape]
    return [(3, *frame.shape) for frame in sorted(set(train_frames(settings)))]


def _create(plan: RunPlan, class_count: int, device: torch.device) -> nn.Module:
    dtype, val_shape = weight_type(plan.settings.precision), plan.preprocessing.input_shape
    model = create_network(
        plan.settings, class_count, device, dtype, val_shape, _train_shapes(plan)
    )
    models.use_channels_last(model)
    arch = plan.settings.arch
    if not plan.will_train and models.architecture(arch).custom:
        _let_a_step_hold(model, arch)
    if plan.will_train and models.transformers_models.is_name(arch):
        # A size that does not work is explained later, when the network is tried on an image.
        with contextlib.suppress(RuntimeError, ValueError):
            models.freeze_unused(model, torch.zeros(1, *val_shape, dtype=dtype, device=device))
    return model


def _let_a_step_hold(model: nn.Module, arch: str) -> None:
    """Validation goes through a `TrainStep`, whose optimizer refuses a wholly frozen network."""
    weights = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    if not weights:
        raise UserError(f"{arch} has no parameters.\nGive the network that was trained.")
    for parameter in weights:
        parameter.requires_grad_()


def _refuse_differing_networks(model: nn.Module, arch: str, group: Group) -> None:
    """Each rank has run the user's code by itself, and other shapes would make them hang."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    own = [(name, tensor.shape, tensor.requires_grad) for name, tensor in tensors]
    of_first_rank = group.broadcast_object(own)
    with fail_together(group):
        if own != of_first_rank:
            raise UserError(
                f"{arch} has other layers, or other frozen ones, than on rank 0.\n"
                "Build the same network on every rank, from the same version of its code."
            )


def _refuse_infinite_buffers(model: nn.Module, arch: str) -> None:
    for name, buffer in model.named_buffers():
        if buffer.isinf().any():
            raise UserError(
                f"{name} of {arch} has infinite values, which a moving average turns into NaN.\n"
                "Use a large finite value or a boolean mask, or train without a moving average."
            )


def _load(model: nn.Module, checkpoint: Checkpoint, plan: RunPlan, group: Group) -> None:
    head = HeadState.of(model, plan.settings, group)
    if head:
        if plan.stored_head:
            move_head(checkpoint, head.name, plan.stored_head)
        head.load(checkpoint, "model", plan.stored_head)
    with fail_together(group):
        if group.rank == 0:
            load_stored_weights(model, plan.settings.arch, checkpoint["model"])


def _load_initial_classifier(model: nn.Module, plan: RunPlan, group: Group) -> None:
    """Piece by piece, since it may be larger than any rank's memory."""
    head, stored = HeadState.of(model, plan.settings, group), None
    assert head
    with contextlib.ExitStack() as open_files:
        with fail_together(group):
            if plan.initial:
                opening = stored_classifier(model, plan.settings, plan.initial.weights)
                stored = open_files.enter_context(opening)
        head.load(Checkpoint(), "model", stored)


def _check_inputs(model: nn.Module, plan: RunPlan, batches: Batches, group: Group) -> None:
    settings = plan.settings
    lone_samples = False
    # Only a training run's batch is known to be no larger than its data.
    if plan.will_train and (not settings.sync_bn or group.size == 1):
        groups = [ghost_groups(n, settings.ghost_batch_size) for n in batches.plan.pass_sizes]
        lone_samples = any(1 in sizes for sizes in groups)
    image = batches.first_inputs(1)
    others = [image.new_zeros(1, *s) for s in _train_shapes(plan) if s != image.shape[1:]]
    for tried in (image, *others):
        try:
            output = _check_input(model, tried, settings.arch, lone_samples)
        except (TypeError, AttributeError) as error:  # It goes on computing with the logits.
            if not settings.enable_model_parallel:
                raise
            raise cannot_shard(settings.arch) from error
        # The shards take the classifier's place only if their logits are the network's output.
        if settings.enable_model_parallel and not isinstance(output, ShardedLogits):
            raise cannot_shard(settings.arch)
    if settings.margin != "none" and not settings.enable_model_parallel:
        _check_cosines(model, image, settings)
    if settings.open_set:
        with torch.no_grad():
            Embedder(model.eval(), classifier_name(settings), settings.arch)(image)


@torch.no_grad()
def _check_cosines(model: nn.Module, image: Tensor, settings: Settings) -> None:
    """The margin is put on the network's output, so nothing may change the classifier's."""
    cosines = []
    classifier = model.get_submodule(classifier_name(settings))
    with classifier.register_forward_hook(lambda _, __, output: cosines.append(output.clone())):
        logits = model.eval()(image)
    if not (cosines and torch.allclose(cosines[-1], logits, rtol=0, atol=0, equal_nan=True)):
        raise needs_linear_end(settings)


@torch.no_grad()
def _check_input(model: nn.Module, image: Tensor, arch: str, lone_samples: bool) -> object:
    """Try one image now, so that a size that cannot work is refused before anything is written."""
    size, name = Frame(*image.shape[-2:]), models.short_name(arch)

    def check_norm(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if lone_samples and inputs[0].numel() == inputs[0].shape[1]:
            raise UserError(
                f"At {size} pixels, BatchNorm in {name} would see a single value in a forward pass "
                "of one image.\nUse a larger batch or a larger --image-size."
            )

    layers = model.train().modules()
    norms = [layer for layer in layers if isinstance(layer, _BatchNorm) and layer.training]
    hooks = [norm.register_forward_pre_hook(check_norm) for norm in norms]
    try:
        return model.eval()(image)
    except (RuntimeError, AssertionError, ValueError) as error:
        if not isinstance(error, AssertionError) and not re.search("size|shape", str(error)):
            raise
        if models.architecture(arch).custom:
            raise users_code_failed(f"Running {arch} on a single image", error) from error
        if image.shape[1] != 3:
            raise UserError(
                f"{name} takes images of 3 channels, and the data's have {image.shape[1]}.\n"
                "Convert them to RGB, or give a network of your own."
            ) from error
        if not size.is_square:
            raise UserError(
                f"{name} cannot take images of {size} pixels.\nUse a larger --image-size, or a "
                "square one with --resize-mode squash or pad. A network that is built for one size "
                "takes no other --train-size or --start-size."
            ) from error
        raise UserError(
            f"{name} cannot take images of {size} pixels.\nUse a larger --image-size, or the one "
            "that the network was designed for, as --train-size and --start-size too."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
