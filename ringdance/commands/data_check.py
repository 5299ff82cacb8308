"""Show a data set's classes and counts, and name every file that cannot be decoded."""

import argparse
from typing import TYPE_CHECKING

from ringdance.commands.data_options import add_source_arguments, progress, source_of, worker_count
from ringdance.utils import UserError, printable, say

if TYPE_CHECKING:
    from ringdance.data.files.file_list import FileData
    from ringdance.data.readers.source import Source
    from ringdance.data.splits import Data

add_arguments = add_source_arguments


def run(options: argparse.Namespace) -> int:
    """Print the counts, try to decode every file, and return the exit code."""
    from ringdance.data.readers.source import find_files

    source = source_of(options)
    files = find_files(source)
    if files is None:
        from ringdance.data.readers.sources import load_data

        say(_counts(load_data(source)))
        return 0
    say(_counts(files))
    problems = _problems(source, files, worker_count(options))
    for problem in problems:
        say(f"broken    {printable(problem)}")
    if problems:
        raise UserError(
            f"{len(problems):,} file(s) are broken.\n"
            "Replace them, or move them elsewhere. Training passes over a few: see --max-broken."
        )
    say(f"All {len(files.train) + len(files.val):,} images can be decoded.")
    return 0


def _counts(data: "Data") -> str:
    import numpy as np

    train, val = (
        np.bincount(np.asarray(split.labels), minlength=len(data.classes))
        for split in (data.train, data.val)
    )
    rows = zip(train, val, map(printable, data.classes), strict=True)
    return "\n".join(
        [
            f"{'label':>7} {'train':>9} {'val':>7}  class",
            *(f"{label:>7} {t:>9,} {v:>7,}  {name}" for label, (t, v, name) in enumerate(rows)),
            f"data      {printable(data.name)}: {len(data.train):,} training and "
            f"{len(data.val):,} validation images, {len(data.classes):,} classes",
            *(f"note      {printable(note)}" for note in data.notes),
        ]
    )


def _problems(source: "Source", files: "FileData", workers: int) -> list[str]:
    from ringdance.data.files.scan import broken_files
    from ringdance.data.packs.manifest import checksum, read_manifest
    from ringdance.data.readers.source import reading

    problems = []
    with progress("checked", len(files.train) + len(files.val)) as advance:
        for split in (files.train, files.val):
            found = broken_files(split, source.decoding, workers, advance)
            problems += [f"{location}: {cause}" for location, cause in found]
    pack = source.pack
    if pack:
        with reading(source):
            for name, expected in read_manifest(pack).files.items():
                if checksum(pack / name) != expected:
                    problems.append(f"{pack / name}: its checksum has changed since it was packed")
    return problems
