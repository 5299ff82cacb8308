"""The last layer, drawn in seeded blocks of rows, so that any rows can be made on their own."""

import numpy as np
import torch
from torch import Tensor, nn

BLOCK_ROWS = 1024


def draw_block(block: int, rows: int, in_features: int, seed: int) -> Tensor:
    """The first `rows` rows of a block, as nn.Linear would draw them. The last column is bias."""
    block_seed = int(np.random.SeedSequence([seed, block]).generate_state(1)[0])
    bound = in_features**-0.5
    generator = torch.Generator().manual_seed(block_seed)
    return torch.empty(rows, in_features + 1).uniform_(-bound, bound, generator=generator)


@torch.no_grad()
def make_classifier(in_features: int, num_classes: int, bias: bool, seed: int) -> nn.Linear:
    classifier = nn.Linear(in_features, num_classes, bias)
    for block, weight in enumerate(classifier.weight.split(BLOCK_ROWS)):
        drawn = draw_block(block, len(weight), in_features, seed)
        weight.copy_(drawn[:, :-1])
        if bias:
            classifier.bias[block * BLOCK_ROWS :][: len(weight)] = drawn[:, -1]
    return classifier
