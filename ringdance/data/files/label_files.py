"""The labels of a flat folder of images: ImageNet's devkit, meta.bin, or a table."""

import io
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ringdance.data.files.class_map import WNID
from ringdance.data.files.file_names import is_hidden
from ringdance.data.files.listing import subfolders
from ringdance.data.files.zips import Place, ZipPath, read_place, real_place
from ringdance.disk import limits
from ringdance.disk.archives import DamagedArchive, open_zip, read_members
from ringdance.disk.reading import open_file, read_file, within_memory
from ringdance.utils import UserError, decode_text, printable

_DEVKIT = "ILSVRC2012_devkit_t12"
# Within one folder, the first that exists is taken.
_PLACES = (
    "val_annotations.txt",
    "LOC_val_solution.csv",
    *(_DEVKIT, f"dev/{_DEVKIT}", "devkit", f"{_DEVKIT}.tar.gz", f"{_DEVKIT}.tar"),
    "meta.bin",
)
_IMAGE_NUMBER = re.compile(r"(?:.*/)?ilsvrc2012_val_(\d{8})(?:\.\w+)?", re.IGNORECASE)
_GROUND_TRUTH = "validation_ground_truth.txt"
_SYNSET_FILES = ("meta.mat", "meta_clsloc.mat")
# An editor may have put quotes or separators around the one number in each line.
_CELL = re.compile(r'[^\s;,|"]+')


def find_label_file(images: Place) -> Place | None:
    """In or beside `images`. Kaggle's table lies four levels up."""
    whole = images if isinstance(images, ZipPath) else images.absolute()
    for folder in (whole, real_place(images)):
        for _ in range(5 if folder.parent.name == "CLS-LOC" else 2):
            for place in _PLACES:
                for spelling in (place, place.lower()):
                    if (folder / spelling).exists():
                        return folder / spelling
            folder = folder.parent
    return None


def read_labels(path: Place, names: Sequence[str], classes: Collection[str]) -> list[str]:
    """The class of each of the files `names`. A table may use `classes`, or wnids."""
    table = None
    if path.is_dir() or path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        labels = _by_number(_devkit_wnids(path), names)
    elif path.suffix.lower() == ".bin":
        labels = _by_number(_meta_bin_wnids(_on_disk(path)), names)
    else:
        # Not at the top: it imports pyarrow, which other data does not need.
        from ringdance.data.tables.val_labels import ValTable

        with within_memory(str(path)):
            table = ValTable(path, names, classes)
            labels = table.labels()
    if None in labels:
        first = labels.index(None)
        cause = table.why_unlabelled(first) if table else "it has no row for that image."
        raise UserError(
            f"{path} gives no known class for {labels.count(None):,} of the {len(names):,} "
            f"validation images, such as {printable(names[first])}: {cause}\n"
            "Correct the labels, name others with --val-labels, or move those images elsewhere."
        )
    return [label for label in labels if label is not None]


def _damaged(path: Place, cause: str) -> UserError:
    return UserError(
        f"The labels in {path} cannot be used: {cause}.\n"
        "Copy the original again, or name another file with --val-labels."
    )


def _on_disk(path: Place) -> Path:
    if isinstance(path, ZipPath):
        raise UserError(
            f"{path} cannot be read within a zip.\nUnpack that file, and name it with --val-labels."
        )
    return path


def _by_number(wnids: Sequence[str], names: Sequence[str]) -> list[str | None]:
    """By the number in the name, so that a missing or a stray file shifts no label."""
    matches = map(_IMAGE_NUMBER.fullmatch, names)
    numbers = (int(match[1]) if match else 0 for match in matches)
    return [wnids[number - 1] if 0 < number <= len(wnids) else None for number in numbers]


def _devkit_wnids(path: Place) -> list[str]:
    """Line k of the ground truth is image k's ID in meta.mat, which is not the class's index."""
    files = _devkit_files(path)
    truth = next((files[name] for name in files if name.endswith(_GROUND_TRUTH)), None)
    synsets = next((files[name] for name in _SYNSET_FILES if name in files), None)
    if truth is None or synsets is None:
        lacking = f"ILSVRC2012_{_GROUND_TRUTH}" if truth is None else "meta.mat"
        raise _damaged(path, f"it lacks data/{lacking}")
    wnids = _read_synsets(path, synsets)
    lines = decode_text(truth, ("latin_1",)).splitlines()
    rows = list(filter(None, map(_CELL.findall, lines)))
    wrong = next((row for row in rows if len(row) > 1 or row[0] not in wnids), None)
    if wrong:
        raise _damaged(path, f"the ground truth has {' '.join(wrong)[:40]!r} in place of an ID")
    return [wnids[row[0]] for row in rows]


def _devkit_files(path: Place) -> Mapping[str, bytes]:
    def is_wanted(name: str) -> bool:
        return not is_hidden(name) and (name in _SYNSET_FILES or name.endswith(_GROUND_TRUTH))

    if path.is_dir():
        folders = [*(inner / "data" for inner in subfolders(path)), path, path / "data"]
        found = [file for folder in folders if folder.is_dir() for file in folder.iterdir()]
        return {file.name: _read(file) for file in found if is_wanted(file.name)}
    try:
        members = read_members(_on_disk(path), is_wanted, limits.DEVKIT_FILE)
    except DamagedArchive as error:
        raise _damaged(path, "it is not a whole tar archive") from error
    return {member.name: content for member, content in members.items()}


def _read(file: Place) -> bytes:
    """Unlike a table, a file of the devkit may not be a pipe."""
    if isinstance(file, ZipPath):
        return read_place(file, limits.DEVKIT_FILE)
    return read_file(file, limits.DEVKIT_FILE)


def _read_synsets(path: Place, content: bytes) -> dict[str, str]:
    from scipy.io import loadmat

    try:
        synsets = loadmat(io.BytesIO(content), squeeze_me=True)["synsets"]
        return {str(int(synset[0])): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # A damaged file raises nearly any exception.
        raise _damaged(path, "its meta.mat holds no synsets") from error


def _meta_bin_wnids(path: Path) -> list[str]:
    import torch

    with open_file(path) as file:
        limits.DEVKIT_FILE.check(path.stat().st_size, path)
        try:
            if zipfile.is_zipfile(file):
                open_zip(file, path).close()  # For its limits, since torch has none.
            file.seek(0)
            _, wnids = torch.load(file, weights_only=True)
            return [WNID.findall(wnid)[0] for wnid in wnids]
        except limits.Refused:
            raise
        except Exception as error:
            raise _damaged(path, "it is not the meta.bin that torchvision writes") from error
