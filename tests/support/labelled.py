"""A folder of pictures with tables of their labels."""

from pathlib import Path

import numpy as np

from tests.support.pictures import CLASSES, picture


def write_labelled(folder, count=60, size=(80, 70)):
    """`one.csv` gives uneven classes and subjects, and `many.csv` any number of classes."""
    folder, random = Path(folder), np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    one, many = ["file,label,subject"], [",".join(["file", *CLASSES])]
    for number in range(count):
        label = (0, 0, 0, 1, 0, 0, 1, 2)[number % 8]
        picture(number, size, label).save(folder / "images" / f"{number:03d}.png")
        one.append(f"{number:03d}.png,{CLASSES[label]},s{number // 3}")
        flags = random.random(3) < (0.6, 0.3, 0.15)
        many.append(",".join([f"{number:03d}.png", *map(str, flags.astype(int))]))
    (folder / "one.csv").write_text("\n".join(one))
    (folder / "many.csv").write_text("\n".join(many))
    return folder
