"""Small data sets in CIFAR's layouts."""

import pickle
import tarfile

import numpy as np

FOLDERS = {
    ("cifar10", False): "cifar-10-batches-py",
    ("cifar10", True): "cifar-10-batches-bin",
    ("cifar100", False): "cifar-100-python",
    ("cifar100", True): "cifar-100-binary",
}


def pictures(count, classes, seed):
    """Images (N x 3 x 32 x 32) whose colour tells their label, under noise."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    colours = np.random.default_rng(0).integers(150, size=(classes, 3, 1, 1))
    return (colours[labels] + random.integers(100, size=(count, 3, 32, 32))).astype(
        np.uint8
    ), labels


def write_cifar(parent, train=530, val=101, dataset="cifar10", binary=False, classes=None):
    """Returns the folder. Training images are `pictures(..., seed=1)`, validation has seed 2."""
    is_ten = dataset == "cifar10"
    names = classes or [f"class{index}" for index in range(10 if is_ten else 100)]
    folder = parent / FOLDERS[dataset, binary]
    folder.mkdir(parents=True)
    train_files = [f"data_batch_{n}" for n in range(1, 6)] if is_ten else ["train"]
    parts = (np.array_split(array, len(train_files)) for array in pictures(train, len(names), 1))
    files = dict(zip(train_files, zip(*parts, strict=True), strict=True))
    files["test_batch" if is_ten else "test"] = pictures(val, len(names), 2)
    prefix = "" if is_ten else "fine_"
    for name, (images, labels) in files.items():
        rows = images.reshape(-1, 3072)
        if binary:
            columns = [labels, rows] if is_ten else [labels // 5, labels, rows]
            np.column_stack(columns).astype(np.uint8).tofile(folder / f"{name}.bin")
        else:
            content = {"data": rows, f"{prefix}labels": labels.tolist(), "coarse_labels": []}
            (folder / name).write_bytes(pickle.dumps(content))
    if binary:
        file = folder / ("batches.meta.txt" if is_ten else "fine_label_names.txt")
        file.write_text("\n".join(names) + "\n\n")
    else:
        file = folder / ("batches.meta" if is_ten else "meta")
        file.write_bytes(pickle.dumps({f"{prefix}label_names": names}))
    return folder


def pack(folder, archive):
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        tar.add(folder, folder.name)
    return archive
