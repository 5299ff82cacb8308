"""Features on disk. Each network has a folder of parts, and a part never changes."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.features.keys import KEY_BYTES
from ringdance.utils import Busy, atomic_write, cache_home, chunks, warn

FORMAT_VERSION = 1


class FeatureCache:
    """Holds the features of the network with this `digest`, by the images' keys.

    Jobs may share it. If it cannot be used, there is one warning and nothing is kept.
    """

    def __init__(self, digest: str) -> None:
        self._folder: Path | None = None
        try:
            self._folder = cache_home() / f"features-{FORMAT_VERSION}" / digest
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._give_up(error)

    def fill(self, keys: Sequence[bytes], values: Tensor) -> NDArray[np.bool_]:
        """Copy the stored features of `keys` into the rows of `values`. Returns which are found."""
        found = np.zeros(len(keys), bool)
        wanted = defaultdict(list)
        for row, key in enumerate(keys):
            wanted[key].append(row)
        for path in sorted(self._folder.glob("*.safetensors")) if self._folder else ():
            try:
                with safetensors.safe_open(path, "pt") as part:
                    stored_keys = part.get_tensor("keys")
                    listed = enumerate(chunks(stored_keys.numpy().tobytes(), KEY_BYTES))
                    pairs = [(row, at) for at, key in listed for row in wanted.get(key, ())]
                    if not pairs:
                        continue
                    stored = part.get_tensor("features")
                if path.stem != _checksum(stored_keys, stored):
                    raise safetensors.SafetensorError("wrong checksum")
            except OSError:
                continue
            except safetensors.SafetensorError:
                with contextlib.suppress(OSError):
                    path.unlink()  # It is damaged, so its features are computed again.
                continue
            rows, places = np.array(pairs).T
            values[rows], found[rows] = stored[places], True
        return found

    def add(self, keys: Sequence[bytes], values: Tensor) -> None:
        """Store one row of `values` for each of `keys`."""
        if self._folder is None or not keys:
            return
        key_bytes = torch.frombuffer(bytearray(b"".join(keys)), dtype=torch.uint8)
        path = self._folder / f"{_checksum(key_bytes, values)}.safetensors"
        try:
            with atomic_write(path) as file:
                file.write(safetensors.torch.save({"keys": key_bytes, "features": values}))
        except Busy:
            pass  # Another job is writing the same part.
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        warn(
            f"features cannot be kept in {self._folder or 'the cache'} ({error.strerror}), so "
            "each call computes them anew. Set XDG_CACHE_HOME to a folder with room."
        )
        self._folder = None


def _checksum(keys: Tensor, values: Tensor) -> str:
    digest = hashlib.sha256(keys.numpy().data)
    digest.update(values.numpy().data)
    return digest.hexdigest()[: 2 * KEY_BYTES]
