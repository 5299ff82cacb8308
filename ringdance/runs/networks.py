"""A run's network, from its settings and its checkpoint. Training and the tools both use this."""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ringdance import models
from ringdance.config.settings import Settings
from ringdance.registry import NETWORKS
from ringdance.registry.table import is_users_name
from ringdance.runs.heads import has_embedding_head, put_embedding_head
from ringdance.runs.initial_weights import model_errors
from ringdance.utils import UserError


def users_networks() -> contextlib.AbstractContextManager[None]:
    """Let `models` serve the networks that the user has registered, named or given."""
    return models.custom_networks(_find_users_network)


def _find_users_network(name: str) -> object:
    if is_users_name(name):
        return NETWORKS.get(name)  # It refuses a name that only a checkpoint has asked for.
    if name not in NETWORKS:
        return None
    if models.is_built_in(name):
        # A checkpoint stores only the name, so it would later load as the other network.
        raise UserError(
            f"A network of yours is registered as {name}, which is the name of a built-in one.\n"
            "Register yours under another name."
        )
    return NETWORKS.get(name)


def create_network(
    settings: Settings,
    class_count: int,
    device: torch.device,
    dtype: torch.dtype,
    val_shape: Sequence[int],
    train_shapes: Sequence[Sequence[int]] = (),
) -> nn.Module:
    """Make the network of `settings`. A user's is tried on inputs of these shapes (C x H x W)."""
    with model_errors():
        is_replaced = has_embedding_head(settings) and not models.architecture(settings.arch).custom
        model = models.create_model(
            settings.arch,
            1 if is_replaced else class_count,
            settings.stem,
            settings.seed,
            image_size=settings.input_size,
            zero_init_residual=settings.zero_init_residual,
            classifier_std=settings.classifier_std,
            inputs=models.Inputs(device, dtype, val_shape, train_shapes),
        )
    if has_embedding_head(settings):
        put_embedding_head(model, settings, class_count)
    return model


def load_stored_weights(
    model: nn.Module, arch: str, state: Mapping[str, Tensor], source: str = "the checkpoint"
) -> None:
    """Load a checkpoint's weights, or raise a `UserError` that says how they differ."""
    try:
        models.load_weights(model, state)
    except ValueError as error:
        remedy = "Name an unchanged checkpoint."
        if models.architecture(arch).custom:
            remedy = "Give the network that the run was trained with, as its code was then."
        raise UserError(f"The weights in {source} do not fit {arch}: {error}.\n{remedy}") from error
