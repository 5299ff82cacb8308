"""Networks as users write them, for inputs of 8 x 8 pixels."""

import types

import torch
import torch.nn.functional as F
from torch import nn


class Plain(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(8 * 4 * 4, num_classes)

    def forward(self, images):
        features = self.features(images)
        return self.head(features.view(len(features), -1))


class Quirky(nn.Module):
    """Has most of what makes a network awkward, but draws no random numbers in a pass."""

    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.stem.requires_grad_(False).eval()
        self.detached = nn.Conv2d(8, 8, 1)
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.module = nn.LazyLinear(16)
        self.tied, self.twin, self.late = (nn.Linear(16, 16) for _ in range(3))
        self.twin.weight = self.tied.weight
        self.out = nn.Linear(16, num_classes)
        self.auxiliary = nn.Linear(16, num_classes)
        self.register_buffer("passes", torch.tensor(0))
        self.register_buffer("scale", torch.rand(8, 1, 1) + 0.5, persistent=False)

    def forward(self, images):
        with torch.no_grad():
            features = self.detached(self.stem(images)) * self.scale
        features = F.max_pool2d(self.conv(features), 2)
        features = self.twin(self.tied(self.module(features.view(len(features), -1)).tanh()))
        if self.training:
            self.passes += 1
            if self.passes % 3 == 2:
                features = features + self.late(features)
        return {"logits": self.out(features), "auxiliary": self.auxiliary(features)}


class Routed(Plain):
    """Only a rare image reaches `expert`, so in a step some ranks use it and others do not."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.expert = nn.Linear(3 * 8 * 8, num_classes)

    def forward(self, images):
        logits, is_rare = super().forward(images), images[:, 0, 0, 0] > 1.5
        if is_rare.any():
            logits = logits + is_rare[:, None] * self.expert(images.flatten(1))
        return logits


class Normed(nn.Module):
    """Has BatchNorm, dropout and no linear layer, and returns an object."""

    def __init__(self, num_classes, dropout=0.3):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16).eval(), nn.ReLU()),
            *(nn.Dropout(dropout), nn.Conv2d(16, num_classes, 1), nn.AdaptiveAvgPool2d(1)),
        )

    def forward(self, images):
        return types.SimpleNamespace(logits=self.layers(images).squeeze())


def normed_without_dropout(num_classes):
    return Normed(num_classes, dropout=0)
