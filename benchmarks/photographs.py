"""For the benchmarks on photographs: a data set of them, and torchvision's way to load it."""

from pathlib import Path

import torch
from torchvision import datasets, transforms

from ringdance.data.files.listing import is_image_name
from ringdance.data.transforms.augment import IMAGENET_MEAN, IMAGENET_STD

_MOST_PHOTOGRAPHS = 1000


def lay_out(photographs: Path, folder: Path, count: int) -> Path:
    """`count` training images in class folders, which link to the images below `photographs`."""
    found = sorted(file for file in photographs.resolve().rglob("*") if is_image_name(file.name))
    if len(found) < 2:
        raise SystemExit(f"{photographs} holds no photographs.")
    found = found[:: -(-len(found) // _MOST_PHOTOGRAPHS)]
    for split, total in (("train", count), ("val", 2)):
        for number in range(total):
            original = found[number % len(found)]
            link = folder / split / f"{number % len(found):04d}" / f"{number}{original.suffix}"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(original)
    return folder


def image_folder(data: Path, as_bytes: bool = False) -> torch.utils.data.Dataset:
    """As in pytorch/examples. `as_bytes` leaves the normalising to the device."""
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    floats = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    steps += [transforms.PILToTensor()] if as_bytes else floats
    return datasets.ImageFolder(data / "train", transforms.Compose(steps))
