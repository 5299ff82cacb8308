"""The four published layouts of CIFAR, and finding one in a folder or an archive."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ringdance.data.files.listing import is_hidden
from ringdance.disk import limits
from ringdance.disk.archives import DamagedArchive, is_tar, read_members
from ringdance.disk.reading import open_file, read_file
from ringdance.disk.walking import is_folder
from ringdance.utils import UserError


@dataclass(frozen=True)
class Layout:
    dataset: str
    train_files: tuple[str, ...]
    val_file: str
    names_file: str

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train_files, self.val_file, self.names_file)

    @property
    def is_binary(self) -> bool:
        return self.val_file.endswith(".bin")


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
LAYOUTS = (
    Layout("cifar10", _BATCHES, "test_batch", "batches.meta"),
    Layout("cifar10", tuple(f"{n}.bin" for n in _BATCHES), "test_batch.bin", "batches.meta.txt"),
    Layout("cifar100", ("train",), "test", "meta"),
    Layout("cifar100", ("train.bin",), "test.bin", "fine_label_names.txt"),
)
_KNOWN_FILES = {name for layout in LAYOUTS for name in layout.files}
_ARCHIVE_NAME = re.compile(r"cifar[-_ ]?(100?)(?!\d).*\.(tar|tgz|gz|bz2|xz|zip)$", re.IGNORECASE)
_SEARCH_DEPTH = 2


@dataclass(frozen=True)
class Copy:
    """A layout's files at `place`. `read` gives one file's bytes."""

    layout: Layout
    place: Path
    present: Collection[str]
    read: Callable[[str], bytes]

    @property
    def missing(self) -> list[str]:
        return [name for name in self.layout.files if name not in self.present]


def find_copy(path: Path, dataset: str | None) -> Copy | None:
    """The copy of `dataset` (None: either) that `path` is or holds. Unpacked ones come first."""
    copies, archives = _survey(path) if path.is_dir() else (_in_archive(path), [])
    kinds = {copy.layout.dataset for copy in copies} | {kind for kind, _ in archives}
    if dataset is None and len(kinds) > 1:
        raise UserError(
            f"{path} holds both CIFAR-10 and CIFAR-100.\n"
            "Choose with --dataset cifar10 or --dataset cifar100."
        )
    is_one_copy = path.is_file() or any(copy.place == path for copy in copies)
    if dataset and kinds and dataset not in kinds and is_one_copy:
        raise UserError(
            f"{path} holds {kinds.pop()}, not {dataset}.\nCorrect --dataset, or name other data."
        )
    copies = [copy for copy in copies if dataset in (None, copy.layout.dataset)]
    for kind, archive in archives:
        if dataset in (None, kind) and all(copy.missing for copy in copies):
            copies += [copy for copy in _in_archive(archive) if copy.layout.dataset == kind]
    best = min(copies, key=lambda copy: len(copy.missing), default=None)
    if best and best.missing:
        raise UserError(
            f"{best.place} lacks {', '.join(best.missing)}.\n"
            "Copy or unpack the data set again, or name the packed archive itself."
        )
    return best


def names_cifar(name: str) -> bool:
    return "cifar" in name.lower() or name in _KNOWN_FILES - {"train", "test"}


def looks_like_cifar(path: Path) -> bool:
    """A quick guess from names and first bytes."""
    with contextlib.suppress(OSError):
        if path.is_dir():
            return any(_survey(path))
        # A zip only by its name, because a checkpoint is a zip file too.
        return path.suffix.lower() == ".zip" or is_tar(path)
    return False


def _survey(folder: Path) -> tuple[list[Copy], list[tuple[str, Path]]]:
    """The unpacked copies in and below `folder`, and the archives with their data set."""
    copies, archives = [], []
    for place, names in _walk(folder, _SEARCH_DEPTH):
        copies += _in_folder(place, names)
        matches = {name: _ARCHIVE_NAME.search(name) for name in names}
        archives += [(f"cifar{match[1]}", place / name) for name, match in matches.items() if match]
    return copies, archives


def _walk(folder: Path, depth: int) -> Iterator[tuple[Path, list[str]]]:
    with os.scandir(folder) as listing:
        entries = sorted((e for e in listing if not is_hidden(e.name)), key=lambda e: e.name)
    yield folder, [entry.name for entry in entries if _is_file(entry)]
    for entry in entries:
        # Below the first level only by name: a neighbour may be a data set of a million files.
        is_candidate = depth == _SEARCH_DEPTH or "cifar" in entry.name.lower()
        if depth and is_candidate and is_folder(entry):
            with contextlib.suppress(PermissionError):
                yield from _walk(Path(entry.path), depth - 1)


def _is_file(entry: os.DirEntry[str]) -> bool:
    # os.path.isfile does not raise on a link to itself, but it costs a call to the system.
    return os.path.isfile(entry) if entry.is_symlink() else entry.is_file()


def _copies(place: Path, names: Collection[str], read: Callable[[str], bytes]) -> list[Copy]:
    # One file named "test" or "meta" is no sign of CIFAR.
    layouts = [layout for layout in LAYOUTS if len(set(layout.files) & set(names)) > 1]
    return [Copy(layout, place, names, read) for layout in layouts]


def _in_folder(folder: Path, names: list[str]) -> list[Copy]:
    return _copies(folder, names, lambda name: read_file(folder / name, limits.CIFAR_FILE))


def _in_archive(archive: Path) -> list[Copy]:
    """Reads into memory and unpacks nothing, so the archive's folder may be read-only."""
    try:
        members = read_members(archive, _KNOWN_FILES.__contains__, limits.CIFAR_FILE)
    except DamagedArchive as error:
        with open_file(archive) as file:
            is_page = file.read(200).lstrip().startswith(b"<")
        cause = "it is a web page" if is_page else error
        raise UserError(
            f"{archive} is not a whole tar or zip archive ({cause}).\n"
            "If it is meant to be CIFAR, fetch it again. Otherwise name the folder of the data set."
        ) from error
    folders: dict[PurePosixPath, dict[str, bytes]] = {}
    for member, content in members.items():
        folders.setdefault(member.parent, {})[member.name] = content
    return [
        copy
        for folder, files in folders.items()
        for copy in _copies(archive / folder, set(files), files.pop)
    ]
