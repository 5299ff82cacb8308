"""A network that gives embeddings: what its classifier gets."""

from typing import cast

from torch import Tensor, nn

from ringdance import models
from ringdance.parallel import unit_rows
from ringdance.runtime.precision import at_least_float32
from ringdance.utils import UserError

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)


class Embedder(nn.Module):
    """Runs the `network` of the name `arch`, and gives the input of its layer `classifier`.

    With `normalise`, each embedding has the length 1.
    """

    def __init__(
        self, network: nn.Module, classifier: str, arch: str, normalise: bool = True
    ) -> None:
        super().__init__()
        self.network, self.normalise = network, normalise
        self._arch, self._classifier = arch, classifier
        if not classifier:
            raise no_classifier(arch)
        self._has_channels_first = isinstance(network.get_submodule(classifier), _CONVOLUTIONS)

    def forward(self, images: Tensor) -> Tensor:
        """Return the embeddings (N x D), in at least float32."""
        seen: list[Tensor] = []
        classifier = self.network.get_submodule(self._classifier)
        with classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.network(images)
        if not seen:
            raise no_classifier(self._arch)
        features = seen[-1]
        if features.ndim > 2:  # The classifier is applied at each position, and pooled afterwards.
            features = features.movedim(1, -1) if self._has_channels_first else features
            features = features.flatten(1, -2).mean(1)
        return unit_rows(features) if self.normalise else at_least_float32(features)

    def drop_classifiers(self) -> None:
        """Take the layers that have a row for each class out of the network, for good."""
        names = [self._classifier]
        if models.is_built_in(self._arch):
            names += models.architecture(self._arch).further_classifiers
        for name in names:
            self.network.set_submodule(name, _Zeros(self.network.get_submodule(name)))


class _Zeros(nn.Module):
    """Gives zeros in the shape of a classifier's output, which the network may go on to use."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self._axis = 1 if isinstance(classifier, _CONVOLUTIONS) else -1
        self._class_count = len(cast(Tensor, classifier.weight))

    def forward(self, inputs: Tensor) -> Tensor:
        shape = list(inputs.shape)
        shape[self._axis] = self._class_count
        return inputs.new_zeros(shape)


def no_classifier(arch: str) -> UserError:
    """Return the error for a network in which no layer gives the logits."""
    return UserError(
        f"No classifier is found in {models.short_name(arch)}, and embeddings are that layer's "
        "input.\nEnd the network in an nn.Linear with one output for each class."
    )
