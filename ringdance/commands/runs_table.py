"""The columns of `ringdance runs`: their values, their order, and their text as a table or CSV."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ringdance.inference.tables import as_text
from ringdance.runs.comparison import (
    chosen_columns,
    differing_columns,
    setting_columns,
    short_texts,
)
from ringdance.runs.records import USUAL_SCORES, RunRecords, setting_text
from ringdance.utils import UserError, did_you_mean, printable

# In the table, "data" is the data set's name, and to --sort, "loss" is the validation loss.
_TITLES_OF_SETTINGS = {"data": "data_path", "loss": "loss_function"}
_SETTINGS_IN_EVERY_TABLE = ("epochs", "arch", "dataset")
_OTHER_SORT_KEYS = {"best": "best_top1", "score": "best_top1", "name": "run", "time": "changed"}


class Column(NamedTuple):
    """One value for each run. CSV has the `name` and the `values`, and the table the other two."""

    name: str
    values: list[Any]
    title: str
    texts: list[str]
    highest_first: bool = False


class RunsTable:
    """The listed runs, with the oldest change first until they are sorted."""

    def __init__(self, runs: Sequence[RunRecords]) -> None:
        self._runs = sorted(runs, key=lambda run: run.changed_at)
        self._order = list(range(len(runs)))
        self._usual = _usual_columns(self._runs)
        self._scores = _score_columns(self._runs)
        self._settings = {
            name: Column(
                name, values, _TITLES_OF_SETTINGS.get(name, name), short_texts(name, values)
            )
            for name, values in setting_columns(self._runs).items()
        }
        self._sorted_by: list[Column] = []

    def sort(self, key: str, reverse: bool = False) -> None:
        """Order the runs by a column or a setting. Runs that lack its value always come last."""
        column = self._find(key)
        self._sorted_by = [column]
        known = [index for index in self._order if _is_known(column.values[index])]
        unknown = [index for index in self._order if not _is_known(column.values[index])]
        known.sort(key=lambda index: _rank(column.values[index]), reverse=column.highest_first)
        if reverse:
            known.reverse()
        self._order = known + unknown

    def table_lines(self) -> list[str]:
        """Return the usual columns, further metrics, and the settings that tell the runs apart."""
        metrics = [
            column
            for column in self._scores
            if column.title not in USUAL_SCORES and not column.title.startswith("tta_")
        ]
        chosen = [self._settings[name] for name in chosen_columns(self._runs)]
        further = {column.name: column for column in (*metrics, *chosen, *self._sorted_by)}
        for name in (*_SETTINGS_IN_EVERY_TABLE, *(column.name for column in self._usual)):
            further.pop(name, None)
        columns = [*self._usual, *further.values()]
        rows = [[printable(column.title) for column in columns]]
        rows += [[printable(column.texts[index]) for column in columns] for index in self._order]
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    def csv_lines(self) -> list[str]:
        """Return the usual columns, all scores and all settings that differ, with every digit."""
        names = ["epochs", *differing_columns(self._runs)]
        settings = [self._settings[name] for name in names if name in self._settings]
        speed = _speed_columns(self._runs)
        every = (*self._usual, *self._scores, *speed, *settings, *self._sorted_by)
        columns = {column.name: column for column in every}.values()
        rows = [[column.name for column in columns]]
        rows += [[column.values[index] for column in columns] for index in self._order]
        return list(map(_csv_line, rows))

    def _find(self, key: str) -> Column:
        columns = [*self._usual, *self._scores, *_speed_columns(self._runs)]
        columns += self._settings.values()
        # Of two columns with one spelling, the earlier wins, and a title wins over a name.
        by_key = {_plain(column.name): column for column in reversed(columns)}
        by_key |= {_plain(column.title): column for column in reversed(columns)}
        spelling = key.lower().replace("-", "_")
        for candidate in (key, _OTHER_SORT_KEYS.get(spelling, key)):
            if _plain(candidate) in by_key:
                return by_key[_plain(candidate)]
        from ringdance.config.files import SETTING_OF_KEY  # It is slow to import.

        if SETTING_OF_KEY.get(spelling) in self._settings:
            return self._settings[SETTING_OF_KEY[spelling]]
        known = [word for column in columns for word in (column.name, column.title)]
        scores = ", ".join(["best_top1", *(column.title for column in self._scores)])
        raise UserError(
            printable(f"These runs have no column or setting {key}.{did_you_mean(key, known)}")
            + f"\n--sort takes a column's heading, a setting such as lr, or {printable(scores)}."
        )


def _column(
    name: str,
    title: str,
    values: list[Any],
    show: Callable[[Any], str] = str,
    is_score: bool = False,
) -> Column:
    texts = ["-" if value is None else show(value) for value in values]
    return Column(name, values, title, texts, highest_first=is_score)


def _usual_columns(runs: Sequence[RunRecords]) -> list[Column]:
    epochs_done = [run.epochs_done for run in runs]
    best = [run.best_top1 for run in runs]
    changed = [datetime.fromtimestamp(run.changed_at).astimezone() for run in runs]
    return [
        _column("run", "run", [str(run.path) for run in runs]),
        _column("status", "status", [run.status for run in runs]),
        Column("epochs_done", epochs_done, "epochs", [run.progress for run in runs]),
        _column("best_top1", "best top-1", best, "{:.2f}%".format, is_score=True),
        _column("arch", "network", [run.settings.get("arch") for run in runs]),
        _column("dataset", "data", [run.settings.get("dataset") for run in runs]),
        _column("changed", "changed", changed, "{:%Y-%m-%d %H:%M}".format),
    ]


def _score_columns(runs: Sequence[RunRecords]) -> list[Column]:
    """The scores of each run's latest validation. Of all but the loss, more counts as better."""
    columns = []
    for section, prefix, always in (("val", "", USUAL_SCORES), ("val_tta", "tta_", ())):
        of_runs = [run.last_scores(section) for run in runs]
        found = [name for scores in of_runs for name in scores]
        for name in dict.fromkeys([*always, *found]):
            values = [scores.get(name) for scores in of_runs]
            columns.append(
                _column(f"{section}_{name}", prefix + name, values, "{:.4g}".format, name != "loss")
            )
    return columns


def _speed_columns(runs: Sequence[RunRecords]) -> list[Column]:
    speeds = [run.summary.get("images_per_second") for run in runs]
    return [_column("images_per_second", "images_per_second", speeds, "{:.0f}".format, True)]


def _plain(key: str) -> str:
    """Make `best top-1`, `best-top1` and `best_top1` the same."""
    return re.sub(r"[-_ ]", "", key.lower())


def _is_known(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is not None and not is_nan


def _rank(value: Any) -> tuple[int, Any]:
    """Return a key that orders any values, since an edited config.toml can mix their types."""
    if isinstance(value, int | float):
        return 0, value
    if isinstance(value, list):
        return 1, [_rank(item) for item in value]
    if isinstance(value, datetime):
        return 0, value.timestamp()
    # Numbers within names are padded, so that seed-2 comes before seed-10. Decimals are not.
    return 2, re.sub(r"(?<![.\d])\d+", lambda digits: digits[0].zfill(20), str(value))


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    if isinstance(value, float):
        return repr(value)
    return as_text(setting_text(value))


def _csv_line(values: list[Any]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_cell, values))
    return line.getvalue().removesuffix("\r\n")
