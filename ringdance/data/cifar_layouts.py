"""The four published layouts of CIFAR, and finding one in a folder or an archive."""

import contextlib
import gzip
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ringdance.data.files.listing import is_hidden
from utils import UserError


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
_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
    RuntimeError,  # zipfile's, for encryption and unknown compression
)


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
    with contextlib.suppress(OSError, *_ARCHIVE_ERRORS):
        if path.is_dir():
            return any(_survey(path))
        return path.suffix.lower() == ".zip" or tarfile.is_tarfile(path)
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
    yield folder, [entry.name for entry in entries if entry.is_file()]
    for entry in entries:
        # Below the first level only by name: a neighbour may be a data set of a million files.
        if depth and entry.is_dir() and (depth == _SEARCH_DEPTH or "cifar" in entry.name.lower()):
            with contextlib.suppress(PermissionError):
                yield from _walk(Path(entry.path), depth - 1)


def _copies(place: Path, names: Collection[str], read: Callable[[str], bytes]) -> list[Copy]:
    # One file named "test" or "meta" is no sign of CIFAR.
    layouts = [layout for layout in LAYOUTS if len(set(layout.files) & set(names)) > 1]
    return [Copy(layout, place, names, read) for layout in layouts]


def _in_folder(folder: Path, names: list[str]) -> list[Copy]:
    return _copies(folder, names, lambda name: (folder / name).read_bytes())


def _in_archive(archive: Path) -> list[Copy]:
    folders: dict[PurePosixPath, dict[str, bytes]] = {}
    try:
        for member, content in _known_members(archive):
            folders.setdefault(member.parent, {})[member.name] = content
    except _ARCHIVE_ERRORS as error:
        with archive.open("rb") as file:
            is_page = file.read(200).lstrip().startswith(b"<")
        cause = "it is a web page" if is_page else str(error).partition("\n")[0].rstrip(":")
        raise UserError(
            f"{archive} is not a whole tar or zip archive ({cause}).\n"
            "Delete it and fetch it again, or name the folder that holds the data set."
        ) from error
    return [
        copy
        for folder, files in folders.items()
        for copy in _copies(archive / folder, set(files), files.pop)
    ]


def _known_members(archive: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Reads into memory and unpacks nothing, so the archive's folder may be read-only."""
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(archive) as zipped:
            for name in zipped.namelist():
                if PurePosixPath(name).name in _KNOWN_FILES and not name.endswith("/"):
                    yield PurePosixPath(name), zipped.read(name)
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            path = PurePosixPath(member.name)
            if (
                member.isfile()
                and path.name in _KNOWN_FILES
                and (content := tar.extractfile(member))
            ):
                yield path, content.read()
        # A compressed stream's checksum is tested only at its very end.
        while tar.fileobj and tar.fileobj.read(2**20):
            pass
