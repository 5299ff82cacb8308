"""From DATA and the flags to the files that may be tables, and the folders of their images."""

from dataclasses import dataclass, field
from pathlib import Path

from ringdance.data.files.zips import Place, as_place, real_place
from ringdance.data.tables import finding
from ringdance.data.tables.options import TableOptions
from ringdance.data.tables.split_codes import TEST, VAL
from ringdance.utils import UserError, printable


@dataclass(frozen=True)
class Layout:
    """`named` is the table that the user has named, and `found` are those that lie in the data.

    `folder` holds the images, but for those of the splits that `held_out` has folders for. If it
    `is_guessed`, it is merely where the table lies. Without `is_required`, data for which no table
    serves may still be read as folders.
    """

    folder: Place | None
    held_out: dict[int, Place] = field(default_factory=dict)
    named: Place | None = None
    found: list[Place] = field(default_factory=list)
    val_labels: Place | None = None
    is_guessed: bool = False
    is_required: bool = True


def find_layout(
    path: Path | None,
    options: TableOptions,
    train_dir: Path | None,
    val_dir: Path | None,
    test_dir: Path | None,
    val_labels: Path | None,
    search: bool,
) -> Layout | None:
    """Return None if the data is not labelled by a table. This reads no file's content."""
    data, train, val, test, val_table = (
        as_place(each) if each else None
        for each in (path, train_dir, val_dir, test_dir, val_labels)
    )
    named = None
    if data and not data.is_dir():
        if not (data.is_file() and finding.is_table_name(data.name)):
            return None
        named, data = data, None
    folders = [place for place in (data, train, val, test) if place]
    is_required = bool(named or options.labels or options.typed_columns)
    if not (is_required or search) or not all(folder.is_dir() for folder in folders):
        if is_required:
            wrong = next(folder for folder in folders if not folder.is_dir())
            raise UserError(
                f"{printable(str(wrong))} is not a folder or a zip, and a table labels only the "
                "images in those.\nUnpack it, or correct the path."
            )
        return None

    folder = train or data
    is_guessed = folder is None and bool(named or (options.labels and not folders))
    if options.labels:
        if named:
            raise UserError(
                f"Both DATA and --labels name a table.\nName the images' folder as DATA, such as "
                f"{printable(str(named.parent))}."
            )
        named = finding.locate(options.labels, folders)
    if named and is_guessed:
        folder = named.parent.parent if finding.holds_tables_only(named.parent) else named.parent
        folders.append(folder)

    found = _tables_in(folders, but=[place for place in (named, val_table) if place])
    if not is_required:
        first = folder or val
        if not found or first is None or any(map(finding.is_imagenet_table, found)):
            return None
        if (val_table and not folder) or not finding.has_images(first):
            return None
        if not options.multi_label and finding.is_class_tree(first):
            return None
    elif not (named or found):
        where = printable(str(folders[0])) if folders else "the data"
        raise UserError(
            f"{options.typed_flags[0]} goes with a table of labels, and {where} has none.\n"
            "Name the table with --labels, or leave out the flag."
        )
    held_out = {split: place for split, place in ((VAL, val), (TEST, test)) if place}
    return Layout(folder, held_out, named, found, val_table, is_guessed, is_required)


def _tables_in(folders: list[Place], but: list[Place]) -> list[Place]:
    """Each table once, however the folders lie in one another."""
    tables: dict[Place, Place] = {}
    for folder in folders:
        for table in finding.tables_in(folder):
            # Tables may be links to one file, as in Hugging Face's cache.
            tables.setdefault(real_place(table.parent) / table.name, table)
    for place in but:
        tables.pop(real_place(place.parent) / place.name, None)
    return list(tables.values())
