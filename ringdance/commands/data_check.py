"""Show a data set's classes and counts, and name every file that is broken or is a copy."""

import argparse
from typing import TYPE_CHECKING

from ringdance.commands.data_options import add_source_arguments, progress, source_of, worker_count
from ringdance.utils import UserError, printable, say

if TYPE_CHECKING:
    from ringdance.data.files.copies import Keys
    from ringdance.data.files.file_list import FileData
    from ringdance.data.readers.source import Source
    from ringdance.data.splits import Data

add_arguments = add_source_arguments

_USUAL_IMAGE_SIZE = 224  # Only its being square matters to the note on cropping.


def run(options: argparse.Namespace) -> int:
    """Print the counts, try to decode every file, and return the exit code."""
    from ringdance.data.crop_notes import crop_notes
    from ringdance.data.pixels.views import Rendering
    from ringdance.data.readers.pixel_range import with_pixel_range
    from ringdance.data.readers.source import find_files

    source = source_of(options)
    files = find_files(source)
    if files is None:
        from ringdance.data.readers.sources import load_data

        say(_counts(load_data(source)))
        return 0
    source, files = with_pixel_range(source, files)
    say(_counts(files))
    if not len(files.val):
        say(_line("note", "a run holds out its validation images from these (--val-fraction)"))
    rendering = Rendering(_USUAL_IMAGE_SIZE, _USUAL_IMAGE_SIZE, decoding=source.decoding)
    for note in crop_notes(files, rendering):
        say(_line("note", note))
    keys, problems = _scan(source, files, worker_count(options))
    _show_copies(files, keys)
    problems += _changed_pack_files(source)
    for problem in problems:
        say(_line("broken", problem))
    if problems:
        raise UserError(
            f"{len(problems):,} file(s) are broken.\n"
            "Replace them, or move them elsewhere. Training passes over a few: see --max-broken."
        )
    say(f"All {len(keys):,} images can be decoded.")
    return 0


def _line(heading: str, text: str) -> str:
    return f"{heading:<10}{printable(text)}"


def _counts(data: "Data") -> str:
    from ringdance.data.splits import class_counts, sizes_text

    columns = [("train", 9, data.train), ("val", 7, data.val)]
    if len(data.test):
        columns.append(("test", 7, data.test))
    lines = [f"{'label':>7}", *(f"{label:>7}" for label in range(len(data.classes)))]
    for heading, width, split in columns:
        cells = [heading, *(f"{count:,}" for count in class_counts(data, split).tolist())]
        lines = [f"{line} {cell:>{width}}" for line, cell in zip(lines, cells, strict=True)]
    names = ["class", *map(printable, data.classes)]
    return "\n".join(
        [
            *(f"{line}  {name}" for line, name in zip(lines, names, strict=True)),
            _line("data", f"{data.name}: {sizes_text(data)}"),
            *(_line("note", note) for note in data.notes),
        ]
    )


def _scan(source: "Source", files: "FileData", workers: int) -> tuple["Keys", list[str]]:
    """Decode all files. Returns the keys of their content, and a line for each broken one."""
    import numpy as np

    from ringdance.data.files.scan import scan_files

    splits = (files.train, files.val, files.test)
    keys, problems = [np.zeros(len(split), np.int64) for split in splits], []
    with progress("checked", sum(map(len, splits))) as advance:
        for split, keys_of_split in zip(splits, keys, strict=True):
            for sample, found in enumerate(scan_files(split, source.decoding, workers, advance)):
                keys_of_split[sample] = found.key
                if found.cause:
                    problems.append(f"{split.location(sample)}: {found.cause}")
    return np.concatenate(keys), problems


def _show_copies(files: "FileData", keys: "Keys") -> None:
    from ringdance.data.files.copies import copies, copy_notes

    for equal in copies(files, keys):
        say(_line("copies", " = ".join(map(str, equal))))
    for note in copy_notes(files, keys):
        say(_line("note", note))


def _changed_pack_files(source: "Source") -> list[str]:
    from ringdance.data.packs.manifest import checksum, read_manifest
    from ringdance.data.readers.source import reading

    pack = source.pack
    if pack is None:
        return []
    with reading(source):
        return [
            f"{pack / name}: its checksum has changed since it was packed"
            for name, expected in read_manifest(pack).files.items()
            if checksum(pack / name) != expected
        ]
