"""Sorting a network's parameters by how the settings treat them."""

from typing import NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ringdance import models
from ringdance.config.settings import Settings
from ringdance.models import PatchWhitening

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm)


class Treatment(NamedTuple):
    """How one group of parameters differs from the run's learning rate and weight decay.

    If it `fades`, it is a whitening layer's bias, whose learning rate falls to zero early.
    """

    lr_factor: float = 1.0
    decay_divisor: float = 1.0
    decays: bool = True
    fades: bool = False

    def weight_decay(self, of_run: float) -> float:
        """Return this group's weight decay."""
        return of_run / self.decay_divisor if self.decays else 0.0


def treatments(model: nn.Module, settings: Settings) -> dict[str, Treatment]:
    """Return the treatment of each trained parameter, by its name."""
    classifiers: tuple[str, ...] = ()
    if settings.classifier_lr_factor != 1:
        classifiers = models.architecture(settings.arch).classifiers
    depths = models.depths_from_output(model) if settings.layer_decay != 1 else {}
    found = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        layer_name, _, role = name.rpartition(".")
        layer = model.get_submodule(layer_name)
        is_norm, whitens = isinstance(layer, _NORMS), isinstance(layer, PatchWhitening)
        bias_factor = 1.0
        if (is_norm or whitens) and role == "bias":
            bias_factor = settings.shift_lr_factor
        lr_factor = bias_factor
        # A projection to the embedding is as new as the classifier, and lies in its place.
        if any(name.startswith(f"{classifier}.") for classifier in classifiers):
            lr_factor *= settings.classifier_lr_factor
        else:
            lr_factor *= settings.layer_decay ** depths.get(name, 0)
        decays = settings.decay_norms_and_biases or not (is_norm or role == "bias")
        found[name] = Treatment(lr_factor, bias_factor, decays, whitens)
    return found
