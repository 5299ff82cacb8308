"""Image files and class folders for tests."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.trainer_input import training_batches
from tests.support.launch import ROOT, Outcome

CLASSES = ("ant", "bee", "cat")
PHOTOGRAPHS = ROOT.parent / "shared" / "data" / "imagenet-sample"
needs_photographs = pytest.mark.skipif(
    not PHOTOGRAPHS.is_dir(), reason="ImageNet's sample photographs are not beside the checkout"
)
# Quick on large images, and exact: no BatchNorm.
TINY = "-a lenet --image-size 32 --global-batch-size 6 --val-batch-size 4 --lr 0.01"


def picture(seed, size=(120, 90), label=0):
    """Smooth, and without any symmetry. Its label's channel is the brightest."""
    coarse = np.random.default_rng(seed).integers(0, 150, (5, 7, 3), np.uint8)
    coarse[..., label % 3] += 100
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_classes(folder, count, classes=CLASSES, seed=0, size=None, suffix=".jpg"):
    for label, name in enumerate(classes):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image = picture([seed, label, number], size or (100 + 7 * number, 130 - number), label)
            image.save(Path(folder, name, f"{label}_{number:02d}{suffix}"))
    return Path(folder)


def write_splits(folder, train=12, val=5, **options):
    write_classes(Path(folder, "train"), train, seed=0, **options)
    write_classes(Path(folder, "val"), val, seed=1, **options)
    return Path(folder)


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    return file


def batches_of(data, *flags):
    return training_batches(Path(data), *Outcome.words([TINY, *flags]))


def everything(data, *flags, epoch=0):
    """All that a run on `data` would be fed in an epoch."""
    batches = batches_of(data, *flags)
    try:
        train = [one for batch in batches.train(epoch, 0) for one in batch.passes]
        splits = {"train": train, "val": list(batches.val())}
    finally:
        batches.close()
    joined = {
        name: list(map(torch.cat, zip(*passes, strict=True))) for name, passes in splits.items()
    }
    return batches.data.classes, joined


def assert_same_feed(first, second):
    assert first[0] == second[0]
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
