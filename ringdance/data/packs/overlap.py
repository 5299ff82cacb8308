"""Keeping a new pack apart from the data that it is made of."""

import os
from collections.abc import Iterable
from pathlib import Path

from ringdance.data.files.file_list import FileList
from ringdance.data.files.links import all_links, is_in_folders
from ringdance.data.packs.ownership import HIDDEN_NAMES, own_files
from ringdance.disk.paths import real_path, refuse_overlap
from ringdance.utils import UserError, printable

_REMEDY = "Name a folder for the pack that is apart from the data."


def refuse_inputs(target: Path, inputs: Iterable[Path]) -> None:
    """Raise `UserError` if `target` is or lies in an input, or if packing would replace one."""
    replaced = {_identity(file) for file in own_files(target)} - {None}
    cleared = [real_path(target / name) for name in HIDDEN_NAMES]
    for place in inputs:
        refuse_overlap(target, [place], _REMEDY)
        if _identity(place) in replaced or any(map(real_path(place).is_relative_to, cleared)):
            raise UserError(
                f"The input {printable(str(place))} belongs to the pack in "
                f"{printable(str(target))}, and would be replaced.\n{_REMEDY}"
            )


def refuse_listed_inputs(target: Path, files: FileList) -> None:
    """Do as `refuse_inputs` for a split's archives or folders, and for the links in those."""
    if files.archive:
        refuse_inputs(target, [Path(files.archive)])
        return
    if not is_in_folders(files):
        refuse_inputs(target, [Path(files.root, name) for name in files.containers])
        return
    refuse_inputs(target, [Path(files.root)])
    real_target = real_path(target)
    for link in all_links(files):
        destination = real_path(link)
        if destination.is_relative_to(real_target) or real_target.is_relative_to(destination):
            raise UserError(
                f"The data reaches into {printable(str(target))} through the link "
                f"{printable(str(link))}.\n{_REMEDY}"
            )


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
