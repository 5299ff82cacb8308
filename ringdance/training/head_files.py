"""A large classifier's tensors in files beside a checkpoint, by ranges of rows. For rank 0 alone.

Each save writes new folders before the checkpoint that names them, and deletes those that no
checkpoint names after it. So replacing the checkpoint replaces the whole set at once.
"""

import contextlib
import re
import secrets
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from utils import UserError, atomic_write

Key = tuple[str, ...]
"""The path of a tensor in a checkpoint, such as ("optimizer", "fc.weight", "momentum_buffer")."""
Entry = dict[str, Any]

_FOLDER = re.compile(r"head-\d+-[0-9a-f]{8}-(model|state)")


class HeadWriter:
    """`entries` go into the checkpoint as `head_files`."""

    def __init__(self, run: Path, step: int) -> None:
        self.entries: list[Entry] = []
        self._run, self._prefix = run, f"head-{step}-{secrets.token_hex(4)}"

    def write(self, key: Key, rows: range, values: Tensor) -> None:
        # best.pt keeps the model's folder alone.
        folder, name = f"{self._prefix}-{'model' if key[0] == 'model' else 'state'}", ".".join(key)
        file = f"{folder}/{name}.{rows.start:09d}-{rows.stop:09d}.safetensors"
        content = safetensors.torch.save({name: values})
        (self._run / folder).mkdir(exist_ok=True)
        with atomic_write(self._run / file) as output:
            output.write(content)
        entry = {"key": list(key), "rows": [rows.start, rows.stop], "file": file}
        self.entries.append(entry | {"bytes": len(content), "crc32": zlib.crc32(content)})


class StoredHead:
    """A checkpoint's classifier: some tensors held whole, and others in files below `run`."""

    def __init__(self, whole: dict[Key, Tensor], entries: list[Entry], run: Path) -> None:
        self.whole, self._entries, self._run = whole, entries, run
        self.keys = list(dict.fromkeys([*whole, *(tuple(entry["key"]) for entry in entries)]))
        for entry in entries:
            if not (path := run / entry["file"]).is_file():
                raise self._damaged(path, "is missing")
            if path.stat().st_size != entry["bytes"]:
                raise self._damaged(path, "is not of the size that was saved")

    def _damaged(self, path: Path, cause: str) -> UserError:
        return UserError(
            f"{path}, a part of the checkpoint's classifier, {cause}.\n"
            f"Restore it from a copy, or go back with --resume {self._run / 'previous.pt'}."
        )

    def rows(self, key: Key, rows: range) -> Tensor:
        if key in self.whole:
            return self.whole[key][rows.start : rows.stop]
        parts = []
        for entry in self._entries:
            start, stop = entry["rows"]
            if tuple(entry["key"]) == key and start < rows.stop and rows.start < stop:
                parts.append(self._read(entry)[max(0, rows.start - start) : rows.stop - start])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _read(self, entry: Entry) -> Tensor:
        path = self._run / entry["file"]
        try:
            content = path.read_bytes()
        except OSError as error:
            raise self._damaged(path, f"cannot be read: {error.strerror}") from error
        if zlib.crc32(content) != entry["crc32"]:
            raise self._damaged(path, "fails its checksum")
        (values,) = safetensors.torch.load(content).values()
        return values


def head_folders(run: Path) -> list[Path]:
    return [folder for folder in run.glob("head-*") if _FOLDER.fullmatch(folder.name)]


def folders_named_by(checkpoint: Path) -> list[Path]:
    """By a search of its pickle, since unpickling millions of class names takes long."""
    if not (folders := head_folders(checkpoint.parent)):
        return []
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(checkpoint) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
        return [f for f in folders if any(f.name.encode() in content for content in pickles)]
    return []


def remove_unused_folders(run: Path) -> None:
    """A user's own copies of a checkpoint in the run's folder keep their files too."""
    used = {folder for checkpoint in run.glob("*.pt") for folder in folders_named_by(checkpoint)}
    for folder in set(head_folders(run)) - used:
        shutil.rmtree(folder)
