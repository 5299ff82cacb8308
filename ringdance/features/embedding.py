"""A network that gives embeddings: what its classifier would have got."""

from typing import NoReturn

from torch import Tensor, nn

from ringdance import models
from ringdance.parallel import unit_rows
from ringdance.runtime.precision import at_least_float32
from ringdance.utils import UserError


class _ReachedClassifier(Exception):
    """Ends a forward pass. Its argument is the classifier's input."""


def _stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> NoReturn:
    # Whatever a network does after its classifier is left out too, and no logit is computed.
    raise _ReachedClassifier(inputs[0])


class Embedder(nn.Module):
    """Runs the `network` of the name `arch` up to its layer `classifier`.

    With `normalise`, each embedding has the length 1.
    """

    def __init__(
        self, network: nn.Module, classifier: str, arch: str, normalise: bool = True
    ) -> None:
        super().__init__()
        self.network, self.normalise = network, normalise
        self._arch, self._classifier = arch, classifier
        if not self._classifier:
            raise no_classifier(arch)
        layer = network.get_submodule(self._classifier)
        self._has_channels_first = isinstance(layer, nn.Conv1d | nn.Conv2d)

    def forward(self, images: Tensor) -> Tensor:
        """Return the embeddings (N x D), in at least float32."""
        features = self._classifier_input(images)
        if features.ndim > 2:  # The classifier is applied at each position, and pooled afterwards.
            features = features.movedim(1, -1) if self._has_channels_first else features
            features = features.flatten(1, -2).mean(1)
        return unit_rows(features) if self.normalise else at_least_float32(features)

    def _classifier_input(self, images: Tensor) -> Tensor:
        try:
            with self.network.get_submodule(self._classifier).register_forward_pre_hook(_stop):
                self.network(images)
        except _ReachedClassifier as reached:
            return reached.args[0]
        raise no_classifier(self._arch)


def no_classifier(arch: str) -> UserError:
    """Return the error for a network in which no layer gives the logits."""
    return UserError(
        f"No classifier is found in {models.short_name(arch)}, and embeddings are that layer's "
        "input.\nEnd the network in an nn.Linear with one output for each class."
    )
