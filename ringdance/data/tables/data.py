"""The way into this package: data whose labels come from a table."""

from pathlib import Path

from ringdance.data.files.file_list import FileData
from ringdance.data.files.zips import as_place
from ringdance.data.tables.layout import find_layout
from ringdance.data.tables.options import TableOptions
from ringdance.utils import UserError, printable


def read_table_data(
    path: Path | None,
    options: TableOptions,
    *,
    train_dir: Path | None = None,
    val_dir: Path | None = None,
    test_dir: Path | None = None,
    val_labels: Path | None = None,
    val_only: bool = False,
    search: bool = True,
) -> FileData | None:
    """Read the images that a table labels. Returns None if the data is not labelled by a table.

    Without `search`, a table is used only if `path` is one, or if `options` name it or a column.
    With `val_only`, the data need not be fit for training. Raises OSError for an unreadable file.
    """
    layout = find_layout(path, options, train_dir, val_dir, test_dir, val_labels, search)
    data = None
    if layout:
        # Not at the top: it imports pyarrow, which other data does not need.
        from ringdance.data.tables.labelling import label_images

        data = label_images(layout, options, val_only)
    folder = train_dir or path or val_dir
    # Read as class folders, the images would quietly keep the labels of --ignore-labels.
    if data is None and options.typed_flags and folder and as_place(folder).is_dir():
        raise UserError(
            f"{options.typed_flags[0]} goes with a table of labels, and none is used for "
            f"{printable(str(folder))}.\nName the table with --labels, or leave out the flag."
        )
    return data
