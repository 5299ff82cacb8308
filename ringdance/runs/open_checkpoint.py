"""Reads a checkpoint together with its classifier's files, even while its run is training."""

import os
from dataclasses import dataclass
from pathlib import Path

from ringdance.disk.paths import real_path
from ringdance.runs.checkpoint_file import Checkpoint, read_checkpoint
from ringdance.runs.head_files import HeadFiles, folders_named_by

_ATTEMPTS = 5


@dataclass(frozen=True)
class OpenCheckpoint:
    """Holds the `content` of the checkpoint at `path`, and the files of a large classifier.

    The `head_files` stay readable until they are closed, even if the run deletes them.
    """

    path: Path
    content: Checkpoint
    head_files: HeadFiles

    @property
    def step(self) -> int:
        """The number of steps that the run had taken when it saved this checkpoint."""
        return self.content["progress"]["step"]


def open_checkpoint(path: Path) -> OpenCheckpoint:
    """Read `path`, as `read_checkpoint` does, and open the files that it names."""
    attempts_left = _ATTEMPTS
    while True:
        # The files come first, since a live run may delete them while the checkpoint loads.
        version = _version(path)
        head_files = open_head_files(path)
        try:
            content = read_checkpoint(path)
        except BaseException:
            head_files.close()
            raise
        attempts_left -= 1
        is_complete = head_files.holds(content.get("head_files", ()))
        if is_complete or _version(path) == version or not attempts_left:
            return OpenCheckpoint(path, content, head_files)
        head_files.close()  # The run saved a new checkpoint between the two reads. Try again.


def open_head_files(checkpoint: Path) -> HeadFiles:
    """Open the classifier's files, which lie beside the checkpoint or beside its link's target."""
    for file in (checkpoint, real_path(checkpoint)):
        try:
            folders = folders_named_by(file)
        except OSError:  # Reading the checkpoint will report it.
            break
        if folders:
            return HeadFiles(file.parent, folders)
    return HeadFiles(checkpoint.parent)


def _version(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the file is replaced, or None if it cannot be read."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
