"""Small pictures of identities. Validation and the test have others than training."""

import numpy as np
from PIL import Image

TINY = "--recipe embedding -a lenet --image-size 32 --crop-padding 1 --warp 0.05 --epochs 2"
TINY += " --global-batch-size 14 --precision fp32 --val-batch-size 8"


def write_identities(folder, numbers, count=5):
    """Each identity is a coarse pattern under noise."""
    for number in numbers:
        generator = np.random.default_rng(number)
        pattern = generator.integers(60, 196, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
        (folder / f"id{number:03d}").mkdir(parents=True)
        for image in range(count):
            noise = generator.integers(-60, 60, (8, 8, 3)).repeat(4, 0).repeat(4, 1)
            file = folder / f"id{number:03d}" / f"{number}-{image}.png"
            Image.fromarray((pattern + noise).astype(np.uint8)).save(file)
    return folder


def write_open_set(folder):
    """14 identities for training, 7 for validation and 4 for the test. Their names interleave."""
    write_identities(folder / "train", range(1, 29, 2))
    write_identities(folder / "val", range(0, 14, 2))
    write_identities(folder / "test", range(14, 22, 2))
    return folder
