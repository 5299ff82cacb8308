"""A miniature ImageNet in its published layouts."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
from scipy.io import savemat

from tests.support.pictures import picture, write_classes

WNIDS = ["n01440764", "n01751748", "n15075141"]
DEVKIT_IDS = {"n01440764": 449, "n01751748": 490, "n15075141": 889}
VAL_WNIDS = [WNIDS[label] for label in (1, 0, 2, 2, 1, 0, 0)]
VAL_NAMES = [f"ILSVRC2012_val_{number:08d}.JPEG" for number in range(1, len(VAL_WNIDS) + 1)]


def write_flat(root):
    write_classes(Path(root, "train"), 4, WNIDS, suffix=".JPEG")
    Path(root, "val").mkdir()
    for number, (name, wnid) in enumerate(zip(VAL_NAMES, VAL_WNIDS, strict=True)):
        picture(number, label=WNIDS.index(wnid)).save(Path(root, "val", name))
    return Path(root)


def write_devkit(root):
    (data := Path(root, "ILSVRC2012_devkit_t12", "data")).mkdir(parents=True)
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "num_children")]
    rows = [(number, wnid, "crane", 0) for wnid, number in DEVKIT_IDS.items()]
    savemat(
        data / "meta.mat", {"synsets": np.array([*rows, (1001, "n00001740", "all", 2)], fields)}
    )
    truth = data / "ILSVRC2012_validation_ground_truth.txt"
    truth.write_text("".join(f"{DEVKIT_IDS[wnid]}\n" for wnid in VAL_WNIDS))
    return truth


def kaggle_table(names=VAL_NAMES, wnids=VAL_WNIDS):
    rows = [f"{n[:-5]},{w} 1 2 30 40 {w} 5 6 70 80 \n" for n, w in zip(names, wnids, strict=True)]
    return "ImageId,PredictionString\n" + "".join(reversed(rows))


def write_tars(flat, root):
    """The three files of the original download."""
    Path(root).mkdir()
    with tarfile.open(Path(root, "ILSVRC2012_img_train.tar"), "w") as outer:
        for wnid in reversed(WNIDS):
            _tar(inner := Path(root, f"{wnid}.tar"), Path(flat, "train", wnid))
            outer.add(inner, inner.name)
            inner.unlink()
    _tar(Path(root, "ILSVRC2012_img_val.tar"), Path(flat, "val"))
    devkit = write_devkit(root).parents[1]
    shutil.make_archive(str(devkit), "gztar", root, devkit.name)
    shutil.rmtree(devkit)
    return Path(root)


def _tar(path, folder):
    with tarfile.open(path, "w") as tar:
        for file in sorted(folder.iterdir(), reverse=True):
            tar.add(file, file.name)
