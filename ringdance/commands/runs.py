"""List runs with their status, progress, scores and the settings that differ."""

import argparse
import os
import sys
from pathlib import Path

from ringdance.commands.data_options import path
from ringdance.commands.outputs import add_output_arguments, check_output, writing
from ringdance.commands.protected import files_named_by, refuse_inputs
from ringdance.commands.runs_table import RunsTable
from ringdance.commands.streams import is_stream
from ringdance.disk import staging
from ringdance.disk.walking import levels
from ringdance.runs.records import RunRecords, is_run
from ringdance.utils import UserError, printable, say, write_line

EXAMPLES = """\
  ringdance runs
  ringdance runs checkpoints/sweep --sort best
  ringdance runs checkpoints/sweep --sort best_macro_f1
  ringdance runs checkpoints/sweep --sort lr --reverse -o sweep.csv"""

_DEPTH = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "folders",
        nargs="*",
        type=path,
        metavar="DIR",
        help="Look for runs in these folders, three levels deep. The default is checkpoints.",
    )
    parser.add_argument(
        "--sort",
        default="changed",
        metavar="KEY",
        help="Sort by a column, a score or a setting, such as best, test, best_auc, loss or lr. "
        "Scores put the best run first, and all others the lowest value. The default is changed.",
    )
    parser.add_argument("--reverse", action="store_true", help="Reverse the order.")
    add_output_arguments(parser, "Write a .csv file, with all scores and all their digits.")
    parser.add_argument(
        "--format",
        choices=["table", "csv"],
        help="Choose the format. The default is a table on stdout, and CSV with -o.",
    )


def run(options: argparse.Namespace) -> int:
    """Print or write the list, and return the exit code."""
    out = options.out
    if out:
        needs_ending = not (options.format or is_stream(out))
        check_output(out, options.overwrite, (".csv",) if needs_ending else ())
    runs = _find_runs(options.folders)
    table = RunsTable(runs)
    default_format = "csv" if out else "table"
    is_csv = (options.format or default_format) == "csv"
    if runs:
        table.sort(options.sort, options.reverse)
    else:
        places = ", ".join(map(str, options.folders)) or "checkpoints"
        say(f"There are no runs in {places}.", sys.stderr if is_csv or out else None)
        if not (is_csv or out):
            return 0
    lines = table.csv_lines() if is_csv else table.table_lines()
    if out:
        for found in runs:
            refuse_inputs(out, files_named_by(found.settings))
        _write(lines, out, options.overwrite)
    else:
        _print(lines)
    return 0


def _find_runs(named: list[Path]) -> list[RunRecords]:
    for folder in named:
        if not os.path.isdir(folder):
            raise UserError(
                f"{printable(str(folder))} is no folder.\nName a folder that holds runs."
            )
    tops = filter(os.path.isdir, named or [Path("checkpoints")])
    return [RunRecords.read(found) for top in tops for found in _runs_below(top)]


def _runs_below(top: Path) -> list[Path]:
    folders = [folder for level in levels(top, _DEPTH, _subfolders) for folder in level]
    return list(filter(is_run, folders))


def _subfolders(folder: Path) -> list[Path]:
    """List a folder's subfolders, but not those of a run, published or not."""
    if is_run(folder) or folder.name == staging.DEFAULT_NAME:
        return []
    try:
        return sorted(filter(os.path.isdir, folder.iterdir()))
    except OSError:
        return []


def _write(lines: list[str], out: Path, overwrite: bool) -> None:
    with writing(out, overwrite) as file:
        if file.isatty():
            lines = list(map(printable, lines))
        file.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)
    say(printable(f"Wrote {out}."), sys.stderr)


def _print(lines: list[str]) -> None:
    """A program that reads the rows gets every name as it is. A terminal would obey some."""
    if sys.stdout is None:
        return
    if sys.stdout.isatty():
        lines = list(map(printable, lines))
    write_line("\n".join(lines))
    sys.stdout.flush()  # write_line passes over a full disk, but rows must not be lost.
