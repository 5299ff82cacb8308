"""The files that no output may become, even with --overwrite: a run's, a pack's, and inputs."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ringdance.disk.paths import is_same, lies_within, real_path
from ringdance.utils import UserError, printable

if TYPE_CHECKING:
    from ringdance.data.files.file_list import FileList

_RUN_FILES = (
    *("last.pt", "previous.pt", "best.pt"),
    *("config.toml", "metrics.jsonl", "summary.json", ".lock", ".ringdance-staging"),
)
# A run sets a checkpoint aside under a name such as last.pt.damaged-2.
_CHECKPOINT = re.compile(r".*\.pt(\.(damaged|other)(-\d+)?)?", re.IGNORECASE)
# These names are ringdance's wherever they occur.
_RUN_PARTS = re.compile(r"head-\d+-[0-9a-f]{8}-(model|state)|events\.out\.tfevents\..*\.ringdance")
_DATA_SETTINGS = ("data", "train_dir", "val_dir", "val_labels", "test_dir", "labels")


def refuse_own_files(file: Path) -> None:
    """Raise `UserError` if `file`, or what it links to, has a name that a run or a pack uses."""
    for path in (Path(os.path.abspath(file)), real_path(file.parent) / file.name, real_path(file)):
        if _is_runs(path):
            _refuse(file, "is a run's own checkpoint or record")
        if _is_packs(path):
            _refuse(file, "is a pack's own file")


def refuse_inputs(file: Path, inputs: Iterable[Path | str]) -> None:
    """Raise `UserError` if writing `file` would replace one of the `inputs`."""
    if not os.path.lexists(file):
        return
    is_archive = file.suffix.lower() == ".zip" and file.is_file()
    for place in inputs:
        if is_same(file, Path(place)):
            _refuse(file, f"is the input {place} itself")
        if is_archive and any(is_same(file, above) for above in Path(place).parents):
            _refuse(file, f"is the archive that holds the input {place}")


def refuse_among_pictures(file: Path, folders: Iterable[Path]) -> None:
    """Raise `UserError` if a later listing of one of the `folders` would include `file`."""
    from ringdance.data.files.listing import is_image_name

    if not is_image_name(file.name):
        return
    for folder in folders:
        if lies_within(file, folder):
            _refuse(file, f"lies among the images of {folder}, and would be read as one")


def files_named_by(settings: Mapping[str, Any]) -> list[Path]:
    """List the files and folders that the trainer's `settings` name as inputs."""
    names = [settings.get(name) for name in (*_DATA_SETTINGS, "weights", "resume")]
    return [Path(name) for name in names if name and isinstance(name, str)]


def refuse_training_data(file: Path, settings: Mapping[str, Any]) -> None:
    """Raise `UserError` if a run with these `settings` reads `file`, or would once it exists."""
    from ringdance.data.files.listing import is_image_name
    from ringdance.data.readers.source import Source, find_files, reading
    from ringdance.data.tables.options import TableOptions

    refuse_inputs(file, files_named_by(settings))
    if not is_image_name(file.name):
        return
    paths = {name: Path(settings[name]) for name in _DATA_SETTINGS if settings.get(name)}
    columns = {f.name: settings[f.name] for f in fields(TableOptions) if settings.get(f.name)}
    source = Source(
        paths.get("data"),
        settings.get("dataset"),
        train_dir=paths.get("train_dir"),
        val_dir=paths.get("val_dir"),
        val_labels=paths.get("val_labels"),
        test_dir=paths.get("test_dir"),
        class_folders=settings.get("class_folders") or "top",
        table=replace(TableOptions(**columns), labels=paths.get("labels")),
    )
    try:
        data = find_files(source)
    except UserError:
        return  # The job names that fault itself, and may run on hosts that have other disks.
    if data:
        with reading(source):
            # Images beside the training classes are left out. Those in a validation folder are not.
            _refuse_split(file, data.train, allow_beside_classes=True)
            _refuse_split(file, data.val, allow_beside_classes=False)
            _refuse_split(file, data.test, allow_beside_classes=False)


def _refuse_split(file: Path, files: "FileList", allow_beside_classes: bool) -> None:
    from ringdance.data.files.links import all_links, is_in_folders, linked_folders

    if not is_in_folders(files):
        return
    root = Path(files.root)
    class_folders = [name for name in files.containers if name and "/" not in name]
    is_beside_classes = len(class_folders) > 1 and is_same(file.parent, root)
    if not (allow_beside_classes and is_beside_classes and not file.is_symlink()):
        refuse_among_pictures(file, [root])
    refuse_among_pictures(file, linked_folders(files))
    refuse_inputs(file, all_links(files))


def _is_runs(path: Path) -> bool:
    if any(map(_RUN_PARTS.fullmatch, path.parts)):
        return True
    # A user's copy of a checkpoint, such as epoch-3.pt, counts too.
    if _is_checkpoint(path) and _holds_run(path.parent):
        return True
    return any(
        place.name.lower() in _RUN_FILES and _holds_run(place.parent)
        for place in (path, *path.parents)
    )


def _holds_run(folder: Path) -> bool:
    """One name is no sign of a run: an earlier output may well be called summary.json."""
    files = [folder / name for name in _RUN_FILES]
    return sum(os.path.exists(file) and not _is_export(file) for file in files) > 1


def _is_checkpoint(path: Path) -> bool:
    return bool(_CHECKPOINT.fullmatch(path.name)) and os.path.exists(path) and not _is_export(path)


def _is_export(path: Path) -> bool:
    return path.suffix.lower() == ".pt" and os.path.exists(f"{path}.json")


def _is_packs(path: Path) -> bool:
    from ringdance.data.packs.manifest import is_pack
    from ringdance.data.packs.ownership import HIDDEN_NAMES, is_pack_name

    return any(
        (is_pack_name(place.name.lower()) or place.name in HIDDEN_NAMES) and is_pack(place.parent)
        for place in (path, *path.parents)
    )


def _refuse(file: Path, reason: str) -> NoReturn:
    raise UserError(printable(f"{file} {reason}.") + "\nName another file with -o.")
