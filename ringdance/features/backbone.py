"""A network as a backbone that gives features, and a linear classifier on them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ringdance import models
from ringdance.runtime.precision import at_least_float32, autocast
from ringdance.utils import UserError


class Backbone:
    """Gives the inputs of `model`'s classifier. `image` (1 x C x H x W) is used to try that."""

    def __init__(self, model: nn.Module, arch: str, precision: str, image: Tensor) -> None:
        self.model, self._precision = model, precision
        self.is_users = models.architecture(arch).custom
        layers = models.architecture(arch).classifiers
        if len(layers) != 1:
            raise _not_linear(arch)
        self.classifier_name = layers[0]
        classifier = model.get_submodule(self.classifier_name)
        if not isinstance(classifier, nn.Linear | nn.Conv2d):
            raise _not_linear(arch)
        self.classifier = classifier
        self.width = classifier.weight.shape[1]
        features, logits = self._run(image, "fp32")
        is_flat = features.shape == (1, self.width)
        if not (is_flat and torch.allclose(self.logits(features), logits, 1e-2, 1e-2)):
            raise _not_linear(arch)

    def features(self, inputs: Tensor) -> Tensor:
        """Return the features (N x D) of a batch."""
        return self._run(inputs, self._precision)[0]

    def logits(self, features: Tensor) -> Tensor:
        """Return what the whole network would give for the images with these `features`."""
        return F.linear(features, self.classifier.weight.flatten(1), self.classifier.bias)

    @torch.no_grad()
    def set_classifier(self, weight: Tensor, bias: Tensor) -> None:
        """Give the classifier this `weight` (C x D) and, if it has one, `bias` (C)."""
        self.classifier.weight.copy_(weight.reshape(self.classifier.weight.shape))
        if self.classifier.bias is not None:
            self.classifier.bias.copy_(bias)

    @torch.no_grad()
    def _run(self, inputs: Tensor, precision: str) -> tuple[Tensor, Tensor]:
        seen = [inputs.new_empty(len(inputs), 0)]
        hook = self.classifier.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
        was_training = self.model.training
        try:
            with autocast(precision, inputs.device):
                logits = self.model.eval()(inputs)
        finally:
            hook.remove()
            self.model.train(was_training)
        return at_least_float32(seen[-1].flatten(1)), logits


def _not_linear(arch: str) -> UserError:
    return UserError(
        f"The logits of {models.short_name(arch)} are not those of one linear layer on a vector of "
        "features, so it cannot be probed.\nUse --recipe finetune, or other --weights."
    )
