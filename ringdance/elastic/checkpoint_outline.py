"""Reads a checkpoint's position and checks its files, without the seconds that torch needs."""

import collections
import pickle
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

from ringdance.disk.archives import DamagedArchive, open_zip, reading_archive
from ringdance.disk.reading import open_file


class Position(NamedTuple):
    """How far a checkpoint is in its run. Validation raises only `epoch`."""

    step: int
    epoch: int
    run_id: str

    @property
    def progress(self) -> tuple[int, int]:
        """What positions are sorted by."""
        return self.step, self.epoch

    def is_after(self, other: "Position") -> bool:
        """Whether this one is further in the run."""
        return self.progress > other.progress


class Outline(NamedTuple):
    """`head_files` has the checksum of each file of a large classifier, by its relative name."""

    position: Position
    head_files: dict[str, int]


class _WithoutTensors(pickle.Unpickler):
    """It imports and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        return collections.OrderedDict if name == "OrderedDict" else lambda *_: None

    def persistent_load(self, pid: Any) -> None:
        return None


def read_outline(file: IO[bytes], path: Path) -> Outline:
    """Raises `DamagedArchive` if `file` is no checkpoint. It does not check the tensors."""
    with reading_archive(path):
        archive = open_zip(file, path)
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        content = _WithoutTensors(archive.open(name)).load()
        progress, run_id = content["progress"], content.get("run_id", "")
        position = Position(int(progress["step"]), int(progress["epoch"]), str(run_id))
        head_files = {entry["file"]: entry["crc32"] for entry in content.get("head_files", ())}
        if not all(map(is_head_file, head_files)):
            raise DamagedArchive("it names a file outside its run")
    return Outline(position, head_files)


def is_head_file(name: str) -> bool:
    """Whether a relative name is that of a large classifier's file."""
    folder, _, file = name.partition("/")
    return folder.startswith("head-") and file.endswith(".safetensors") and "/" not in file


def whole_outline(path: Path) -> Outline | None:
    """Return the outline of a checkpoint, or None if any part of it is missing or damaged."""
    try:
        with open_file(path) as file, reading_archive(path):
            if open_zip(file, path).testzip():
                return None
            outline = read_outline(file, path)
        for name, checksum in outline.head_files.items():
            if zlib.crc32((path.parent / name).read_bytes()) != checksum:
                return None
    except (FileNotFoundError, DamagedArchive):
        return None
    return outline
