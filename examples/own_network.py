"""Train your own network on your own Dataset.

    python examples/own_network.py
    horovodrun -np 2 python examples/own_network.py

Every rank runs this whole script. If it is stopped, the same command resumes the run.
"""

import math

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import ringdance


class Stripes(Dataset[tuple[Tensor, int]]):
    """Grey images of stripes, whose direction is the class."""

    def __init__(self, count: int, is_training: bool) -> None:
        self.classes = ["vertical", "rising", "horizontal", "falling"]
        self.targets = [index % 4 for index in range(count)]
        self.is_training = is_training

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = self.targets[index]
        angle, pixels = label * math.pi / 4, torch.arange(24.0)
        image = torch.sin(pixels * math.cos(angle) + pixels[:, None] * math.sin(angle) + index)
        if self.is_training:
            # ringdance seeds each sample, so this noise is the same on any number of ranks.
            image += torch.randn_like(image)
        return image[None], label


def small_network(num_classes: int) -> nn.Module:
    """Two convolutions and a linear classifier."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, num_classes),
    )


def main() -> None:
    result = ringdance.train(
        Stripes(960, is_training=True),
        val=Stripes(200, is_training=False),
        model=small_network,
        optimizer="adamw",
        lr=0.01,
        epochs=3,
        warmup_epochs=0.5,
        global_batch_size=32,
        out="checkpoints/stripes",
        auto_resume=True,
    )
    if result.rank == 0:
        print(f"top-1: {result.summary['val']['top1']:.1f}%")


if __name__ == "__main__":
    main()
