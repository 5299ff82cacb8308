"""Decoding CIFAR-10 and CIFAR-100, in their python and binary versions."""

import pickle
from typing import Any

import numpy as np
import torch

from ringdance.data.images import ImageData, Split
from ringdance.data.readers import safe_pickle
from ringdance.data.readers.cifar_layouts import Copy
from ringdance.disk.reading import within_memory
from ringdance.utils import UserError, decode_text

_PIXEL_BYTES = 3 * 32 * 32
_MEAN_AND_STD = {
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
}
_KEY_PREFIX = {"cifar10": "", "cifar100": "fine_"}
_LABEL_BYTES = {"cifar10": 1, "cifar100": 2}  # CIFAR-100 has the coarse label first.


def read_cifar(copy: Copy) -> ImageData:
    """Any number of images and classes is accepted; only the structure is checked."""
    layout = copy.layout
    with within_memory(copy.place):
        classes = _read_class_names(copy)
        train = _read_split(copy, layout.train_files, len(classes))
        val = _read_split(copy, (layout.val_file,), len(classes))
    mean, std = _MEAN_AND_STD[layout.dataset]
    return ImageData(layout.dataset, classes, mean, std, train, val)


def _damaged(copy: Copy, name: str, cause: str) -> UserError:
    return UserError(
        f"{copy.place / name} is not a valid {copy.layout.dataset} file: {cause}.\n"
        "Copy or download the data set again."
    )


def _text(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _is_nested(value: object) -> bool:
    return isinstance(value, list | tuple | dict | set | frozenset)


def _as_array(value: Any) -> np.ndarray:
    # A pickle can hold one list twice within each level, which makes a few bytes a vast array.
    first = value
    for _ in range(2):
        if isinstance(first, list | tuple) and first:
            first = first[0]
    if _is_nested(first) and first:
        raise ValueError("it has more than two dimensions")
    return np.asarray(value)


def _read_pickle(copy: Copy, name: str, *keys: str) -> list[Any]:
    try:
        content = safe_pickle.loads(copy.read(name))
    except pickle.UnpicklingError as error:
        raise _damaged(copy, name, str(error)) from error
    entries = {_text(k): v for k, v in content.items()} if isinstance(content, dict) else {}
    missing = [key for key in keys if key not in entries]
    if missing:
        raise _damaged(copy, name, f"it has no entry {missing[0]!r}")
    return [entries[key] for key in keys]


def _read_class_names(copy: Copy) -> list[str]:
    name = copy.layout.names_file
    if copy.layout.is_binary:
        try:
            lines = decode_text(copy.read(name)).splitlines()
        except UnicodeDecodeError as error:
            raise _damaged(copy, name, "it is not UTF-8 text") from error
        names: Any = [line.strip() for line in lines if line.strip()]
    else:
        (names,) = _read_pickle(copy, name, f"{_KEY_PREFIX[copy.layout.dataset]}label_names")
    if not isinstance(names, list | tuple) or len(names) < 2 or any(map(_is_nested, names)):
        raise _damaged(copy, name, "it does not list two or more class names")
    return [str(_text(entry)) for entry in names]


def _read_rows(copy: Copy, name: str) -> tuple[np.ndarray, np.ndarray]:
    """One file's pixels (N x 3072, plane after plane) and labels (N)."""
    dataset = copy.layout.dataset
    if copy.layout.is_binary:
        content, label_bytes = copy.read(name), _LABEL_BYTES[dataset]
        record_bytes = label_bytes + _PIXEL_BYTES
        if len(content) % record_bytes:
            cause = f"its {len(content):,} bytes are not whole records of {record_bytes:,}"
            raise _damaged(copy, name, cause)
        records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
        return records[:, label_bytes:], records[:, label_bytes - 1]
    entries = _read_pickle(copy, name, "data", f"{_KEY_PREFIX[dataset]}labels")
    try:
        rows, labels = map(_as_array, entries)
    except ValueError as error:
        raise _damaged(copy, name, "its images or labels are not a regular array") from error
    if rows.dtype != np.uint8 or rows.shape[1:] != (_PIXEL_BYTES,):
        cause = f"its images are {rows.dtype} of shape {rows.shape}, not rows of 3,072 bytes"
        raise _damaged(copy, name, cause)
    if labels.shape != (len(rows),):
        raise _damaged(copy, name, f"it has {len(rows):,} images and {labels.size:,} labels")
    if labels.size and labels.dtype.kind not in "iu":
        raise _damaged(copy, name, "its labels are not whole numbers")
    return rows, labels


def _read_split(copy: Copy, names: tuple[str, ...], class_count: int) -> Split:
    parts = [_read_rows(copy, name) for name in names]
    for name, (_, labels) in zip(names, parts, strict=True):
        wrong = labels[(labels < 0) | (labels >= class_count)]
        if len(wrong):
            named = f"{copy.layout.names_file} names {class_count} classes"
            raise _damaged(copy, name, f"it has the label {wrong[0]}, but {named}")
    labels = np.concatenate([labels.astype(np.int64) for _, labels in parts])
    if not len(labels):
        raise _damaged(copy, names[0], "it holds no images")
    images = np.empty((len(labels), 32, 32, 3), np.uint8)
    filled = 0
    while parts:  # Each file is let go once it is copied, which keeps the peak low.
        planes = parts.pop(0)[0].reshape(-1, 3, 32, 32)
        for channel in range(3):
            images[filled : filled + len(planes), ..., channel] = planes[:, channel]
        filled += len(planes)
    return Split(torch.from_numpy(images), torch.from_numpy(labels))
