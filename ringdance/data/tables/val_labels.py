"""The table of --val-labels, which gives each of a list of images one of the known classes."""

from collections import Counter
from collections.abc import Collection, Sequence

from ringdance.data.files.class_map import WNID, are_numbers
from ringdance.data.files.file_names import composed, is_image_name
from ringdance.data.files.zips import Place
from ringdance.data.tables import file_keys, words
from ringdance.data.tables.cells import are_image_names, texts_of, tidied
from ringdance.data.tables.columns import rank_for_files
from ringdance.data.tables.flags import is_flag_column, ones
from ringdance.data.tables.label_columns import holds_numbers, say_the_same
from ringdance.data.tables.reading import read_tables
from ringdance.data.tables.table import SAVE_AS_UTF8, Column
from ringdance.utils import UserError, did_you_mean, printable, some_of

_LONGEST_CELL_SHOWN = 80
# These number the classes if their values repeat, and otherwise the rows.
_NUMBERS = ("id", "idx", "index", "no", "nr", "number")


class ValTable:
    """Finds the columns once, by their headers and by what they hold.

    Without `classes`, any name is a class. A wnid always is.
    """

    def __init__(self, place: Place, names: Sequence[str], classes: Collection[str]) -> None:
        self._names, self._classes = names, set(classes)
        self._by_value = {n.lstrip("0"): n for n in classes} if are_numbers(classes) else {}
        if len(self._by_value) < len(self._classes):
            self._by_value = {}
        tables = read_tables(place)
        self._table, self._rows = tables[0], [list[int]() for _ in names]
        self._others: list[Column] = []
        best = (False, 0, 0)
        for table in tables:
            for column in table.columns:
                rows = _rows_of(names, column)
                count = sum(map(bool, rows))
                # Where files and classes are both numbers, only an extension tells them apart.
                has_extensions = bool(are_image_names(column.sample).any())
                score = (has_extensions, count, rank_for_files(column))
                if count and score > best:
                    best, self._table, self._rows = score, table, rows
                    self._others = [c for c in table.columns if c is not column and len(c.sample)]

    def labels(self) -> list[str | None]:
        """Return each image's class, or None. Raises `UserError` if one has two."""
        columns = self._label_columns()
        labels = []
        for name, rows in zip(self._names, self._rows, strict=True):
            found = {cells[row]: row for row in rows for cells in columns if cells[row]}
            if len(found) > 1:
                (one, row), (other, _) = list(found.items())[:2]
                raise UserError(
                    printable(f"In {self._table.cite(row)}, {name} is both {one} and {other}.")
                    + "\nGive each image one row, and remove other columns that could be a class, "
                    'or give the right one the header "label".'
                )
            labels.append(next(iter(found), None))
        return labels

    def why_unlabelled(self, image: int) -> str:
        """Return a sentence on an image for which `labels` has None."""
        table = self._table
        advice = "" if table.is_unicode else f" The table is not UTF-8. {SAVE_AS_UTF8}"
        if not self._rows[image]:
            return f"it has no row for that image.{advice}"
        row = self._rows[image][0]
        named = [column for column in self._others if words.label_rank(column.header)]
        cells = [printable(c[row][:_LONGEST_CELL_SHOWN]) for c in named or self._others if c[row]]
        subject = f"its row {table.row_numbers[row]} has"
        if not cells:
            return f"{subject} {'no label' if named else 'nothing but the name'}."
        if len(named) == 1:
            subject = f"in the column {named[0]}, {subject}"
        if not self._classes:
            return f'{subject} {some_of(cells)}. Give the right column the header "label".'
        by_lower_case = {name.lower(): name for name in self._classes}
        suggestion = did_you_mean(cells[0], self._classes)
        if cells[0].lower() in by_lower_case:
            suggestion = f" Did you mean {by_lower_case[cells[0].lower()]}?"
        if not suggestion:
            suggestion = f" The classes are {printable(some_of(sorted(self._classes)))}."
        cause = f"{subject} {some_of(cells)}, and no training class has such a name."
        return f"{cause}{suggestion}{advice}"

    def _label_columns(self) -> list[list[str | None]]:
        """For each column that is taken, the class in each row."""
        flags = [c for c in self._others if c.header in self._classes and is_flag_column(c)]
        if len(flags) > 1:
            return [[c.header if is_one else None for is_one in ones(c)] for c in flags]
        classes = {column: self._classes_in(column, any_name=False) for column in self._others}
        rows = [row for own in self._rows for row in own]
        counts = {column: sum(bool(classes[column][row]) for row in rows) for column in classes}
        fitting = [column for column in self._others if counts[column]]
        if not fitting and not self._classes:
            possible = _best_named(self._others) or self._others
            return [self._classes_in(possible[0], any_name=True)] if len(possible) == 1 else []
        taken = _best_named(fitting) or list(filter(self._may_be_label, fitting))
        # A column in which only some cells happen to be classes, as a row's number, is not taken.
        most = max((counts[column] for column in taken), default=0)
        whole = [c for c in taken if counts[c] == most or counts[c] == c.is_filled[rows].sum()]
        return [classes[column] for column in whole]

    def _may_be_label(self, column: Column) -> bool:
        """Numbers, such as an annotator's, may be classes by chance, so they need more."""
        if len(self._others) == 1 or not self._table.header_width or not holds_numbers(column):
            return True
        values = len(column.coded.values)
        is_class_id = words.letters(column.header) in _NUMBERS and values < len(self._table)
        if not column.header or (words.is_bookkeeping(column.header) and not is_class_id):
            return False
        named = _best_named(self._others)
        if named:
            return any(say_the_same(column, other) for other in named)
        return values > 1 or len(self._table) == 1

    def _classes_in(self, column: Column, any_name: bool) -> list[str | None]:
        values = column.coded.values
        pairs = zip(values.to_pylist(), tidied(values).to_pylist(), strict=True)
        classes = [tidy or None if any_name else self._class(cell, tidy) for cell, tidy in pairs]
        return [classes[code] for code in column.coded.codes.tolist()]

    def _class(self, cell: str, tidy: str) -> str | None:
        for name in (composed(cell), tidy):
            if name in self._classes:
                return name
        if tidy.isdigit():
            return self._by_value.get(tidy.lstrip("0"))
        cell_words = composed(cell).split()
        if cell_words and WNID.fullmatch(cell_words[0]):  # Kaggle's is followed by a box.
            return cell_words[0]
        # In a plain list, the words after a name may be columns of their own.
        known = self._classes.intersection(cell_words) if self._table.is_plain_list else set()
        return known.pop() if len(known) == 1 else None


def _best_named(columns: list[Column]) -> list[Column]:
    rank = max((words.label_rank(column.header) for column in columns), default=0)
    return [column for column in columns if rank and words.label_rank(column.header) == rank]


def _rows_of(names: Sequence[str], column: Column) -> list[list[int]]:
    """Return the rows that name each file: by its name without the extension, or else loosely."""
    paths = file_keys.split_paths(column.cells)
    by_key: dict[str, list[int]] = {}
    for row, name in enumerate(paths.names.to_pylist()):
        by_key.setdefault(_key(name), []).append(row)
    rows = [by_key.get(_key(name), []) for name in names]
    left = [image for image, own in enumerate(rows) if not own]
    if not left:
        return rows
    taken = {row for own in rows for row in own}
    by_key = {}
    for row, key in enumerate(file_keys.bare(file_keys.without_upload_prefix(paths)).to_pylist()):
        if row not in taken:
            by_key.setdefault(key, []).append(row)
    texts = texts_of([names[image].encode(errors="replace").decode() for image in left])
    keys = file_keys.bare(texts).to_pylist()
    counts = Counter(keys)
    for image, key in zip(left, keys, strict=True):
        if counts[key] == 1:  # A row for 17 cannot tell 017.jpg from 0017.jpg.
            rows[image] = by_key.get(key, [])
    return rows


def _key(name: str) -> str:
    name = composed(name).rpartition("/")[2].lower()
    return name.rpartition(".")[0] if is_image_name(name) else name
