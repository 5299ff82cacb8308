"""Stores a large classifier's tensors in files beside a checkpoint, by ranges of rows.

Each save writes new folders before the checkpoint that names them, and afterwards deletes those
that no checkpoint names. So replacing the checkpoint replaces the whole set at once. Only rank 0
uses this module.
"""

import contextlib
import os
import re
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from ringdance.disk.archives import DamagedArchive, open_zip, reading_archive
from ringdance.disk.reading import open_file
from ringdance.runs.checkpoint_layout import HEAD_FOLDER
from ringdance.utils import UserError, atomic_write

Key = tuple[str, ...]
"""The path of a tensor in a checkpoint, such as ("optimizer", "fc.weight", "momentum_buffer")."""
Entry = dict[str, Any]
"""Describes one file by its tensor's `key`, its `rows`, its name `file`, `bytes` and `crc32`."""

_FOLDER = re.compile(HEAD_FOLDER)


class HeadWriter:
    """Writes the classifier's files of a save. `entries` become the checkpoint's `head_files`."""

    def __init__(self, run: Path, step: int) -> None:
        self.entries: list[Entry] = []
        self._run, self._prefix = run, f"head-{step}-{secrets.token_hex(4)}"

    def write(self, key: Key, rows: range, values: Tensor) -> None:
        """Write these `rows` of the tensor `key` to a new file, and add it to `entries`."""
        # The weights have a folder of their own, because best.pt keeps them and not the rest.
        kind = "model" if key[0] == "model" else "state"
        folder = f"{self._prefix}-{kind}"
        name = ".".join(key)
        file = f"{folder}/{name}.{rows.start:09d}-{rows.stop:09d}.safetensors"
        content = safetensors.torch.save({name: values})
        (self._run / folder).mkdir(exist_ok=True)
        with atomic_write(self._run / file) as output:
            output.write(content)
        entry = {"key": list(key), "rows": [rows.start, rows.stop], "file": file}
        self.entries.append(entry | {"bytes": len(content), "crc32": zlib.crc32(content)})


class HeadFiles:
    """Reads the classifier's files below `run`. Those in `folders` are held open until `close`.

    A run that is still training deletes a checkpoint's files two saves later, but an open file
    stays readable.
    """

    def __init__(self, run: Path, folders: Iterable[Path] = ()) -> None:
        self.run = run
        self._open: dict[str, BinaryIO] = {}
        most_open = _most_open_files()
        for folder in sorted(folders):
            with contextlib.suppress(OSError):  # A file that is needed is reported when it is read.
                for file in sorted(folder.glob("*.safetensors")):
                    if file.is_file() and len(self._open) < most_open:
                        self._open[f"{folder.name}/{file.name}"] = file.open("rb")

    def holds(self, entries: Iterable[Entry]) -> bool:
        """Return whether all of these files are open or exist."""
        return all(self._size(entry) is not None for entry in entries)

    def check_sizes(self, entries: Iterable[Entry]) -> None:
        """Raise a `UserError` if one of these files is missing or has the wrong size."""
        for entry in entries:
            size = self._size(entry)
            if size is None:
                raise self._damaged(entry, "is missing")
            if size != entry["bytes"]:
                raise self._damaged(entry, "is not of the size that was saved")

    def read(self, entry: Entry) -> bytes:
        """Return a file's content, after checking its size and its checksum."""
        self.check_sizes([entry])
        try:
            file = self._open.get(entry["file"])
            if file:
                file.seek(0)
                content = file.read()
            else:
                content = (self.run / entry["file"]).read_bytes()
        except OSError as error:
            raise self._damaged(entry, f"cannot be read: {error.strerror}") from error
        if zlib.crc32(content) != entry["crc32"]:
            raise self._damaged(entry, "fails its checksum")
        return content

    def verify(self, entries: Iterable[Entry]) -> None:
        """Raise a `UserError` if one of these files is missing or damaged."""
        for entry in entries:
            self.read(entry)

    def copy(self, entries: Iterable[Entry], other_run: Path) -> None:
        """Copy these files into the folder of another run."""
        for entry in entries:
            target = other_run / entry["file"]
            target.parent.mkdir(exist_ok=True)
            with atomic_write(target) as output:
                output.write(self.read(entry))

    def close(self) -> None:
        """Close the files that are held open."""
        for file in self._open.values():
            file.close()
        self._open.clear()

    def _size(self, entry: Entry) -> int | None:
        path = self.run / entry["file"]
        file = self._open.get(entry["file"])
        with contextlib.suppress(OSError):
            if file:
                return os.fstat(file.fileno()).st_size
            if path.is_file():
                return path.stat().st_size
        return None

    def _damaged(self, entry: Entry, cause: str) -> UserError:
        return UserError(
            f"{self.run / entry['file']}, a part of the checkpoint's classifier, {cause}.\n"
            "If the run is still training, it has saved since: try again, or name its best.pt. "
            f"Otherwise restore the file, or go back with --resume {self.run / 'previous.pt'}."
        )


def _most_open_files() -> int:
    if sys.platform == "win32":  # There an open file cannot be deleted, and the run would fail.
        return 0
    import resource

    # A resume holds the files of up to three checkpoints.
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft_limit // 4


class StoredHead:
    """Reads a checkpoint's classifier, whose tensors are `whole` or in files below `run`.

    `files` are those files, if they were opened with the checkpoint.
    """

    def __init__(
        self,
        whole: dict[Key, Tensor],
        entries: list[Entry],
        run: Path,
        files: HeadFiles | None = None,
    ) -> None:
        self.whole = whole
        self._entries = entries
        self._files = files or HeadFiles(run)
        keys_in_files = [tuple(entry["key"]) for entry in entries]
        # A tensor may have several files, and is listed once.
        self.keys = list(dict.fromkeys([*whole, *keys_in_files]))
        self._files.check_sizes(entries)

    def rows(self, key: Key, rows: range) -> Tensor:
        """Return these rows of the tensor `key`. Only the files that hold them are read."""
        if key in self.whole:
            return self.whole[key][rows.start : rows.stop]
        parts = []
        for entry in self._entries:
            start, stop = entry["rows"]
            overlaps = start < rows.stop and rows.start < stop
            if tuple(entry["key"]) == key and overlaps:
                rows_in_file = slice(max(0, rows.start - start), rows.stop - start)
                parts.append(self._read(entry)[rows_in_file])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _read(self, entry: Entry) -> Tensor:
        (values,) = safetensors.torch.load(self._files.read(entry)).values()
        return values


def head_folders(run: Path) -> list[Path]:
    """Return all folders of classifier files in a run's folder."""
    return [folder for folder in run.glob("head-*") if _FOLDER.fullmatch(folder.name)]


def folders_named_by(checkpoint: Path) -> list[Path]:
    """Return the folders of classifier files that a checkpoint refers to.

    It searches the pickle's bytes for their names, since unpickling millions of class names is
    slow.
    """
    folders = head_folders(checkpoint.parent)
    if not (folders and checkpoint.is_file()):
        return []
    try:
        with open_file(checkpoint) as file, reading_archive(checkpoint):
            archive = open_zip(file, checkpoint)
            names = [name for name in archive.namelist() if name.endswith("data.pkl")]
            pickles = list(map(archive.read, names))
    except DamagedArchive:
        return []
    return [
        folder for folder in folders if any(folder.name.encode() in content for content in pickles)
    ]


def remove_unused_folders(run: Path) -> None:
    """Delete the folders of classifier files that no checkpoint in the run's folder refers to.

    A user's own copies of a checkpoint in that folder count too.
    """
    checkpoints = [*run.glob("*.pt"), *run.glob("best.pt.other*"), *run.glob("best.pt.damaged*")]
    used = {folder for checkpoint in checkpoints for folder in folders_named_by(checkpoint)}
    for folder in set(head_folders(run)) - used:
        # On NFS, a file that a reader holds open stays as a hidden one. The next save tries again.
        shutil.rmtree(folder, ignore_errors=True)
