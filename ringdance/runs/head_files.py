"""A large classifier's tensors in files beside a checkpoint, by ranges of rows. For rank 0 alone.

Each save writes new folders before the checkpoint that names them, and deletes those that no
checkpoint names after it. So replacing the checkpoint replaces the whole set at once.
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

_FOLDER = re.compile(HEAD_FOLDER)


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


class HeadFiles:
    """The classifier's files below `run`. Those in `folders` are held open until `close`.

    A live run deletes a checkpoint's files two saves later, and an open file outlasts its name.
    """

    def __init__(self, run: Path, folders: Iterable[Path] = ()) -> None:
        self._run = run
        self._open: dict[str, BinaryIO] = {}
        most_open = _most_open_files()
        for folder in sorted(folders):
            with contextlib.suppress(OSError):  # A file that is needed is reported when it is read.
                for file in sorted(folder.glob("*.safetensors")):
                    if file.is_file() and len(self._open) < most_open:
                        self._open[f"{folder.name}/{file.name}"] = file.open("rb")

    def holds(self, entries: Iterable[Entry]) -> bool:
        """Whether all these files can be read."""
        return all(self._size(entry) is not None for entry in entries)

    def check_sizes(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            size = self._size(entry)
            if size is None:
                raise self._damaged(entry, "is missing")
            if size != entry["bytes"]:
                raise self._damaged(entry, "is not of the size that was saved")

    def read(self, entry: Entry) -> bytes:
        """The file's content, which has passed its checksum."""
        self.check_sizes([entry])
        try:
            if file := self._open.get(entry["file"]):
                file.seek(0)
                content = file.read()
            else:
                content = (self._run / entry["file"]).read_bytes()
        except OSError as error:
            raise self._damaged(entry, f"cannot be read: {error.strerror}") from error
        if zlib.crc32(content) != entry["crc32"]:
            raise self._damaged(entry, "fails its checksum")
        return content

    def verify(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.read(entry)

    def copy(self, entries: Iterable[Entry], other_run: Path) -> None:
        for entry in entries:
            target = other_run / entry["file"]
            target.parent.mkdir(exist_ok=True)
            with atomic_write(target) as output:
                output.write(self.read(entry))

    def close(self) -> None:
        for file in self._open.values():
            file.close()
        self._open.clear()

    def _size(self, entry: Entry) -> int | None:
        path, file = self._run / entry["file"], self._open.get(entry["file"])
        with contextlib.suppress(OSError):
            if file:
                return os.fstat(file.fileno()).st_size
            if path.is_file():
                return path.stat().st_size
        return None

    def _damaged(self, entry: Entry, cause: str) -> UserError:
        return UserError(
            f"{self._run / entry['file']}, a part of the checkpoint's classifier, {cause}.\n"
            "If the run is still training, it has saved since: try again, or name its best.pt. "
            f"Otherwise restore the file, or go back with --resume {self._run / 'previous.pt'}."
        )


def _most_open_files() -> int:
    if sys.platform == "win32":  # There an open file cannot be deleted, and the run would fail.
        return 0
    import resource

    # A resume holds the files of up to three checkpoints.
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


class StoredHead:
    """A checkpoint's classifier: some tensors held whole, and others in files below `run`.

    `files` are those files, if they were opened with the checkpoint.
    """

    def __init__(
        self,
        whole: dict[Key, Tensor],
        entries: list[Entry],
        run: Path,
        files: HeadFiles | None = None,
    ) -> None:
        self.whole, self._entries, self._files = whole, entries, files or HeadFiles(run)
        self.keys = list(dict.fromkeys([*whole, *(tuple(entry["key"]) for entry in entries)]))
        self._files.check_sizes(entries)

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
        (values,) = safetensors.torch.load(self._files.read(entry)).values()
        return values


def head_folders(run: Path) -> list[Path]:
    return [folder for folder in run.glob("head-*") if _FOLDER.fullmatch(folder.name)]


def folders_named_by(checkpoint: Path) -> list[Path]:
    """By a search of its pickle, since unpickling millions of class names takes long."""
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
    return [f for f in folders if any(f.name.encode() in content for content in pickles)]


def remove_unused_folders(run: Path) -> None:
    """A user's own copies of a checkpoint in the run's folder keep their files too."""
    checkpoints = [*run.glob("*.pt"), *run.glob("best.pt.other*"), *run.glob("best.pt.damaged*")]
    used = {folder for checkpoint in checkpoints for folder in folders_named_by(checkpoint)}
    for folder in set(head_folders(run)) - used:
        # On NFS, a file that a reader holds open stays as a hidden one. The next save tries again.
        shutil.rmtree(folder, ignore_errors=True)
