"""What identifies an image's features: the network with its preprocessing, and the image."""

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ringdance.data.files.file_list import FileList
from ringdance.data.images import Split
from ringdance.data.splits import Samples

KEY_BYTES = 16


def network_digest(model: nn.Module, classifier: str, description: Mapping[str, Any]) -> str:
    """Digest the weights before the `classifier`, and a `description` of all else that matters."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, tensor in model.state_dict().items():
        if name.rpartition(".")[0] != classifier:
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[: 2 * KEY_BYTES]


def image_keys(split: Samples) -> list[bytes] | None:
    """Return a key for each image that changes when it does. A user's `Dataset` has none.

    Labels and splits play no part, so correcting a label or drawing other splits costs nothing.
    """
    if isinstance(split, FileList):
        version = functools.cache(_version_of)  # The members of an archive share one.
        locations = map(split.location, range(len(split)))
        return [_key(ascii((at, version(at.path))).encode()) for at in locations]
    if isinstance(split, Split):
        pool = [_key(image.tobytes()) for image in split.images.cpu().numpy()]
        return [pool[sample % len(pool)] for sample in range(len(split))]
    return None


def _version_of(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()  # The loader reports it as broken.
    # Tools that copy a file over another may keep the time of its content, but not the ctime.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _key(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:KEY_BYTES]
