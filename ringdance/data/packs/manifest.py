"""What a pack consists of, and opening one. docs/packs.md describes the format."""

import hashlib
import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt

from ringdance.data.digests import split_digest
from ringdance.data.files.file_list import FileData, FileList
from ringdance.data.files.folders import TEST_PICKS_BEST
from ringdance.data.files.list_cache import read_list
from ringdance.data.label_sets import LabelSets
from ringdance.disk import limits
from ringdance.disk.paths import real_path
from ringdance.disk.reading import cannot_read, open_file, parse_json, read_file
from ringdance.utils import UserError

FORMAT_VERSION = 2
PLAIN_VERSION = 1
"""The version of a pack without groups and label sets, which every release reads correctly."""
MANIFEST = "ringdance-pack.json"
UNFINISHED = ".unfinished"
SPLITS = ("train", "val")

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Checksum(BaseModel):
    bytes: NonNegativeInt
    sha256: str


class Manifest(BaseModel):
    """`plan` is a digest of what was packed and how. `files` has all files but this one."""

    format_version: int = PLAIN_VERSION
    name: str
    classes: list[str]
    short_side: int | None
    plan: str
    files: dict[FileName, Checksum]
    label_sets: list[list[NonNegativeInt]] | None = None
    val_is_test: bool = False

    @property
    def identity(self) -> str:
        content = json.dumps([self.classes, [entry.sha256 for entry in self.files.values()]])
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def index_name(split: str) -> str:
    return f"{split}.index.npz"


def checksum(path: Path) -> Checksum:
    with open_file(path) as file:
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        return Checksum(bytes=file.tell(), sha256=digest.hexdigest())


def is_pack(folder: Path) -> bool:
    """Finished or not."""
    return any((folder / name).exists() for name in (MANIFEST, UNFINISHED, index_name("train")))


def damaged(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} {cause}.\nCopy the pack again, or remake it: ringdance data pack DATA "
        f"{path.parent} --overwrite"
    )


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists() and (folder / UNFINISHED).exists():
        raise UserError(
            f"The pack {folder} is unfinished.\n"
            "Run the same `ringdance data pack` again: it goes on where it stopped."
        )
    try:
        content = parse_json(read_file(path, limits.PACK_MANIFEST), path)
        version = content["format_version"]
        if version not in (PLAIN_VERSION, FORMAT_VERSION):
            raise UserError(
                f"{path} has format_version {version!r}, and this ringdance reads "
                f"{PLAIN_VERSION} and {FORMAT_VERSION}.\nUpdate ringdance."
            )
        return Manifest.model_validate(content)
    except FileNotFoundError as error:
        raise damaged(path, "is missing") from error
    except limits.Refused as error:
        raise cannot_read(error, path, error.remedy) from error
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, "is damaged") from error


def open_pack(folder: Path) -> FileData:
    """The sizes of all files are checked, and the content of the indexes."""
    folder, manifest = real_path(folder), read_manifest(folder)
    for name, expected in manifest.files.items():
        if not (folder / name).is_file():
            raise damaged(folder / name, "is missing")
        size = (folder / name).stat().st_size
        if size != expected.bytes:
            raise damaged(folder / name, f"has {size:,} bytes, not {expected.bytes:,}")
    train, val = (_read_index(folder / index_name(split), manifest) for split in SPLITS)
    side = manifest.short_side
    notes: tuple[str, ...] = ()
    if side:
        notes += (f"the pack's images are downsized to a shorter side of {side} px",)
    test = FileList.of()
    if index_name("test") in manifest.files:
        test = _read_index(folder / index_name("test"), manifest)
    label_sets = _label_sets(folder / MANIFEST, manifest)
    if manifest.val_is_test:
        notes += (TEST_PICKS_BEST,)
    return FileData(
        name=manifest.name,
        classes=manifest.classes,
        train=train,
        val=val,
        notes=notes,
        digest=split_digest(train, label_sets),
        test=test,
        label_sets=label_sets,
        val_is_test=manifest.val_is_test,
    )


def _label_sets(path: Path, manifest: Manifest) -> LabelSets | None:
    sets = manifest.label_sets
    if sets is None:
        return None
    if any(number >= len(manifest.classes) for members in sets for number in members):
        raise damaged(path, "has labels that are no class")
    return LabelSets.of(sets)


def _read_index(path: Path, manifest: Manifest) -> FileList:
    if path.name not in manifest.files or checksum(path) != manifest.files[path.name]:
        raise damaged(path, "is damaged, or from another pack")
    try:
        files, classes = read_list(path, str(path.parent))
    except ValueError as error:
        raise damaged(path, "is damaged") from error
    if classes != manifest.classes:
        raise damaged(path.with_name(MANIFEST), "names other classes than were packed")
    if not set(files.containers) <= set(manifest.files):
        raise damaged(path.with_name(MANIFEST), "lacks shards that were packed")
    if files.labels.max(initial=-1) >= len(manifest.label_sets or classes):
        raise damaged(path, "has labels that are no class")
    return files
