"""The last layer, drawn in seeded blocks of rows, so that any rows can be made on their own."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor, nn

BLOCK_ROWS = 1024


class ProjectedClassifier(nn.Sequential):
    """Takes a classifier's place: a `projection` to the embedding, and a `classifier` on that."""

    projection: nn.Linear
    classifier: nn.Module

    def __init__(self, projection: nn.Linear, classifier: nn.Module) -> None:
        super().__init__(OrderedDict(projection=projection, classifier=classifier))


def draw_block(block: int, rows: int, in_features: int, seed: int, std: float = 0.0) -> Tensor:
    """The first `rows` rows of a block. The last column is bias.

    They are drawn as nn.Linear would, or with `std` > 0 from a Gaussian and with zero bias.
    """
    block_seed = int(np.random.SeedSequence([seed, block]).generate_state(1)[0])
    generator = torch.Generator().manual_seed(block_seed)
    if std > 0:
        # The whole block, because normal_ draws its last values differently for each length.
        drawn = torch.empty(BLOCK_ROWS, in_features + 1).normal_(0, std, generator=generator)
        drawn[:, -1] = 0
        return drawn[:rows]
    bound = in_features**-0.5
    return torch.empty(rows, in_features + 1).uniform_(-bound, bound, generator=generator)


@torch.no_grad()
def fill_classifier(layer: nn.Linear | nn.Conv2d, seed: int, std: float = 0.0) -> None:
    """Give `layer` the weights of `draw_block`."""
    for block, weight in enumerate(layer.weight.flatten(1).split(BLOCK_ROWS)):
        drawn = draw_block(block, len(weight), weight.shape[1], seed, std)
        weight.copy_(drawn[:, :-1])
        if layer.bias is not None:
            layer.bias[block * BLOCK_ROWS :][: len(weight)] = drawn[:, -1]


def make_classifier(
    in_features: int, num_classes: int, bias: bool, seed: int, std: float = 0.0
) -> nn.Linear:
    """Make a linear classifier whose weights depend on the arguments alone."""
    classifier = nn.Linear(in_features, num_classes, bias)
    fill_classifier(classifier, seed, std)
    return classifier


def classifier_like(placeholder: nn.Module, num_classes: int, seed: int, std: float) -> nn.Module:
    """A classifier to put in its place. A few outside the zoo are 1x1 convolutions."""
    assert isinstance(placeholder, nn.Linear | nn.Conv2d)
    in_features, has_bias = placeholder.weight.shape[1], placeholder.bias is not None
    if isinstance(placeholder, nn.Linear):
        return make_classifier(in_features, num_classes, has_bias, seed, std)
    classifier = nn.Conv2d(in_features, num_classes, 1, bias=has_bias)
    fill_classifier(classifier, seed, std)
    return classifier
