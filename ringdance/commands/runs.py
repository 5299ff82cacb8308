"""List runs with their status, progress and best score."""

import argparse
import os
import time
from pathlib import Path

from ringdance.commands.data_options import path
from ringdance.disk import staging
from ringdance.disk.walking import levels
from ringdance.runs.records import RunRecords, is_run
from ringdance.utils import UserError, printable, say

_DEPTH = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="*", type=path, metavar="DIR", help="default: checkpoints")


def _runs_below(top: Path) -> list[Path]:
    folders = [folder for level in levels(top, _DEPTH, _subfolders) for folder in level]
    return list(filter(is_run, folders))


def _subfolders(folder: Path) -> list[Path]:
    """Empty for a run, for one that is not yet published, and for an unreadable folder."""
    if is_run(folder) or folder.name == staging.DEFAULT_NAME:
        return []
    try:
        return sorted(filter(os.path.isdir, folder.iterdir()))
    except OSError:
        return []


def run(options: argparse.Namespace) -> int:
    if absent := [folder for folder in options.folders if not os.path.isdir(folder)]:
        raise UserError(
            f"{printable(str(absent[0]))} is no folder.\nName a folder that holds runs."
        )
    folders = options.folders or [Path("checkpoints")]
    present = filter(os.path.isdir, folders)
    runs = [RunRecords.read(found) for folder in present for found in _runs_below(folder)]
    if not runs:
        say(f"There are no runs in {', '.join(map(str, folders))}.")
        return 0
    rows = [["run", "status", "epochs", "best top-1", "network", "data", "changed"]]
    rows += [_cells(found) for found in sorted(runs, key=lambda found: found.changed_at)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _cells(found: RunRecords) -> list[str]:
    best = "-" if found.best_top1 is None else f"{found.best_top1:.2f}%"
    about = [found.settings.get(name, "-") for name in ("arch", "dataset")]
    changed = time.strftime("%Y-%m-%d %H:%M", time.localtime(found.changed_at))
    cells = [found.path, found.status, found.progress, best, *about, changed]
    return [printable(str(cell)) for cell in cells]
