"""Which of the tables in the data are used: one, or one for each split or folder."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from ringdance.data.files.zips import Place
from ringdance.data.tables import columns, words
from ringdance.data.tables.cells import quoted
from ringdance.data.tables.finding import is_surely_table
from ringdance.data.tables.flags import is_flag_column
from ringdance.data.tables.images import Images, parts_of
from ringdance.data.tables.label_columns import LabelColumns, label_columns, possible_labels
from ringdance.data.tables.options import TableOptions
from ringdance.data.tables.reading import read_tables
from ringdance.data.tables.split_codes import EVAL, NONE, TEST, TRAIN, UNLABELLED, VAL, split_of
from ringdance.data.tables.table import Column, Table
from ringdance.utils import UserError, printable, some_of

HELD_OUT = (VAL, TEST, EVAL)
_MOST_NAMED = 20
_FEWEST_PLACEHOLDERS = 20


@dataclass(frozen=True)
class Choice:
    """A table that names images. `split` is what its name or its folder says."""

    table: Table
    image: Column
    split: int


class Chooser:
    """Sifts tables. It keeps why each was passed over, and the errors that it held back."""

    def __init__(self, images: Images, options: TableOptions) -> None:
        self._images, self._options = images, options
        self._passed_over: list[str] = []
        self.failure: UserError | None = None
        self.training_failure: UserError | None = None

    @property
    def notes(self) -> list[str]:
        if not self._passed_over:
            return []
        return [f"tables that are passed over: {some_of(self._passed_over, _MOST_NAMED)}"]

    def pass_over(self, table: Table | Place, reason: str = "") -> None:
        name = printable(str(table))
        self._passed_over.append(f"{name} ({reason})" if reason else name)

    def read(self, places: list[Place]) -> list[Table]:
        """Read the tables that were found in the data, any of which may be something else."""
        tables = []
        for place in places:
            if "submission" in place.name.lower() or split_of(place.stem) == UNLABELLED:
                self.pass_over(place, "predictions")
                continue
            try:
                tables += read_tables(place, self._options.typed_columns)
            except UserError as error:
                if is_surely_table(place) and self.split_of(place) != NONE:
                    raise
                if is_surely_table(place):
                    self.failure = self.failure or error
                self.pass_over(place, "no table of labels")
        return tables

    def split_of(self, place: Place, sheet: str = "") -> int:
        """Return the split that a table's name says, or else the folder that it lies in."""
        folder = parts_of(place.parent)
        inner: tuple[str, ...] = ()
        for pool in reversed(self._images.pools):
            root = parts_of(pool.place)
            if folder[: len(root)] == root:
                if pool.split:
                    return pool.split
                inner = folder[len(root) :]
                break
        return split_of(sheet, place.stem, *inner)

    def candidates(self, tables: list[Table], is_named: bool = False) -> list[Choice]:
        """Keep the tables that name images, and may label them."""
        found = []
        is_alone = len(tables) == 1 and (is_named or is_surely_table(tables[0].place))
        for table in tables:
            try:
                found.append(self._candidate(table, is_alone))
            except _Unfit as unfit:
                if is_named or is_surely_table(table.place):
                    self.failure = self.failure or unfit.error
                if self.split_of(table.place, table.sheet) == TRAIN:
                    self.training_failure = self.training_failure or unfit.error
                if not table.place.name.lower().startswith(("readme", "licen")):
                    self.pass_over(table, unfit.reason)
        return found

    def _candidate(self, table: Table, is_alone: bool) -> Choice:
        options = self._options
        if not len(table):
            raise _Unfit("empty", UserError(f"{table} has no rows.\nName another with --labels."))
        try:
            if options.image_column:
                columns.typed_column(table, options.image_column, "--image-column")
        except UserError as error:
            raise _Unfit("lacks --image-column", error) from None
        image = columns.image_column(table, self._images, options.image_column)
        if image is None or not (is_alone or self._names_images(table, image)):
            raise _Unfit("names no image", names_no_image(table, image, self._images))
        if options.label_column or not possible_labels(table, [image]):
            try:
                label_columns(table, [image], options)
            except UserError as error:
                if not self._images.naming(image.sample):  # --image-column has taken the labels.
                    raise _Unfit(
                        "names no image", names_no_image(table, image, self._images)
                    ) from None
                raise _Unfit("no labels", error) from None
        return Choice(table, image, self.split_of(table.place, table.sheet))

    def _names_images(self, table: Table, image: Column) -> bool:
        count = self._images.naming(image.sample)
        if is_surely_table(table.place) or len(table) > 4 * len(self._images):
            return count > 0
        return 4 * count > len(pc.unique(image.sample))  # A text may mention a file or two.

    def choose(self, found: list[Choice]) -> list[Choice]:
        """Return the tables to use, with those for training first. Asks where that is unclear."""
        if len(found) == 1:
            return found
        held_out = [choice for choice in found if choice.split in HELD_OUT]
        main = [choice for choice in found if choice not in held_out]
        group = self._options.group_column
        if group:
            main = self._prefer(main, [choice for choice in main if choice.table.find(group)])
        headers = [_headers(choice) for choice in held_out]
        training = [choice for choice in main if choice.split == TRAIN]
        main = self._prefer(main, [choice for choice in training if _headers(choice) in headers])
        if any(choice.split == VAL for choice in held_out):
            is_apart = [c for c in main if "trainval" not in words.letters(c.table.place.stem)]
            main = self._prefer(main, is_apart)
        for split in (NONE, *HELD_OUT):
            rivals = [choice for choice in held_out if choice.split == split] if split else main
            if not self._are_for_different_folders(rivals):
                raise _which_table(rivals)
        return [*main, *sorted(held_out, key=lambda choice: choice.split)]

    def _prefer(self, choices: list[Choice], preferred: list[Choice]) -> list[Choice]:
        for choice in choices:
            if preferred and choice not in preferred:
                self.pass_over(choice.table)
        return preferred or choices

    def _are_for_different_folders(self, choices: list[Choice]) -> bool:
        if len(choices) < 2:
            return True
        folders = [self._images.below(choice.table.place.parent) for choice in choices]
        return all(each.any() for each in folders) and np.sum(folders, axis=0).max() == 1


class _Unfit(Exception):
    """A table is passed over for `reason`. If no other serves, `error` is the user's."""

    def __init__(self, reason: str, error: UserError) -> None:
        self.reason, self.error = reason, error


def names_no_image(table: Table, image: Column | None, images: Images) -> UserError:
    shown = [image] if image else table.columns[:6]
    cells = ", ".join(quoted(column[0]) for column in shown)
    example = images.shown(int(images.is_used[images.folder_of].argmax()))
    return UserError(
        f"{table} names none of the images in {images}: its row {table.row_numbers[0]} has "
        f"{cells}, and the files have names such as {example}.\n"
        "Name the images' folder as DATA, the table with --labels, and its column of file names "
        "with --image-column."
    )


def _headers(choice: Choice) -> list[str]:
    return [words.letters(column.header) for column in choice.table.columns]


def _which_table(rivals: list[Choice]) -> UserError:
    remedy = f"Choose one, as with --labels {printable(rivals[0].table.place.name)}."
    if len({choice.table.place for choice in rivals}) == 1:
        remedy = "Save the right sheet as a file of its own, and name that with --labels."
    elif rivals[0].split in HELD_OUT:
        remedy = "Move the wrong ones elsewhere, or choose one table with --labels FILE."
    names = some_of([str(choice.table) for choice in rivals], _MOST_NAMED)
    return UserError(f"The labels may be those of any of these tables: {names}.\n{remedy}")


def held_out_labels(
    choice: Choice,
    taken: list[Column | None],
    like: Choice,
    labels: LabelColumns,
    options: TableOptions,
) -> LabelColumns | None:
    """Find the columns that match the `labels` of the table `like`. None if there are no labels."""
    table = choice.table
    headers = {words.letters(column.header) for column in labels.columns} - {""}
    same = [c for c in table.columns if words.letters(c.header) in headers and len(c.sample)]
    possible = possible_labels(table, taken)
    if same and labels.are_flags:
        # Roboflow has a column only for the classes that occur in a split.
        new = [c for c in possible if words.letters(c.header) not in _headers(like)]
        return LabelColumns([*same, *filter(is_flag_column, new)], are_flags=True)
    is_named = any(words.label_rank(column.header) for column in possible)
    are_flags = labels.are_flags and all(map(is_flag_column, possible))
    if same:
        found = LabelColumns(same)
    elif possible and (is_named or are_flags or not (table.header_width and headers)):
        found = label_columns(table, taken, options)
    else:
        return None
    values = found.columns[0].coded.values.to_pylist() if len(found.columns) == 1 else []
    is_constant = len(values) == 1 and (values == ["-1"] or len(table) >= _FEWEST_PLACEHOLDERS)
    return None if is_constant and choice.split == TEST else found
