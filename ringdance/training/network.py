"""The run's network: built, checked against the input, and made equal on all ranks."""

import re

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

import models
from parallel import Group, convert_sync_batch_norm
from parallel.group import broadcast_tensors
from ringdance.data.batches import Batches
from ringdance.training.failures import together
from ringdance.training.initial_weights import model_errors
from ringdance.training.precision import weight_type
from ringdance.training.start import Start
from utils import UserError


def build_network(
    start: Start, batches: Batches, group: Group, device: torch.device, will_train: bool
) -> nn.Module:
    settings = start.resolved.settings
    with together(group), model_errors():
        model = models.create_model(
            settings.arch,
            settings.num_classes,
            settings.stem,
            settings.seed,
            image_size=settings.image_size,
            zero_init_residual=settings.zero_init_residual,
            classifier_std=settings.classifier_std,
        )
    model.to(device, weight_type(settings.precision))
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    with together(group), model_errors():
        if start.checkpoint:
            try:
                models.load_weights(model, start.checkpoint["model"])
            except ValueError as error:
                raise UserError(
                    f"The checkpoint's weights do not fit {settings.arch}: {error}.\n"
                    "Resume an unchanged checkpoint."
                ) from error
        elif initial := start.initial:
            models.apply_weights(model, settings.arch, initial.weights, initial.keep_classifier)
        elif group.rank == 0:
            models.initialise_from_data(model, batches.first_inputs, settings.image_size)
        alone = not settings.sync_bn or group.size == 1
        lone_samples = will_train and alone and 1 in batches.plan.pass_sizes
        image, sizes = batches.first_inputs(1), batches.train_sizes
        _check_input(model, image, settings.arch, lone_samples)
        for size in (
            {sizes.start, sizes.final} - {settings.image_size} if sizes and will_train else ()
        ):
            _check_input(model, image.new_zeros(1, 3, size, size), settings.arch, lone_samples)
    broadcast_tensors(group, model.state_dict().values())
    return convert_sync_batch_norm(model, group) if settings.sync_bn else model


@torch.no_grad()
def _check_input(model: nn.Module, image: Tensor, arch: str, lone_samples: bool) -> None:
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
        model.eval()(image)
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
