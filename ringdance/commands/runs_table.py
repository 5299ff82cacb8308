"""The list that `ringdance runs` gives: its order, and its text as a table or CSV."""

import csv
import io
import math
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ringdance.commands.runs_columns import (
    PREFIXES,
    Column,
    best_columns,
    interval_columns,
    score_columns,
    speed_columns,
    usual_columns,
)
from ringdance.inference.tables import as_text
from ringdance.runs.best_scores import BestScores, asked_scores, best_metrics
from ringdance.runs.comparison import (
    chosen_columns,
    differing_columns,
    setting_columns,
    short_texts,
)
from ringdance.runs.records import RunRecords, setting_text
from ringdance.utils import UserError, did_you_mean, printable, warn

# In the table, "data" is the data set's name, and to --sort, "loss" is the validation loss.
_TITLES_OF_SETTINGS = {"data": "data_path", "loss": "loss_function"}
_SETTINGS_IN_EVERY_TABLE = ("epochs", "arch", "dataset")
_OTHER_SORT_KEYS = {"name": "run", "time": "changed"}
# These sort each run by its own best metric, on the validation or the test images.
_SPLIT_OF_SORT_KEY = {"best": "val", "score": "val", "test": "test"}


class RunsTable:
    """The listed runs, with the oldest change first until they are sorted."""

    def __init__(self, runs: Sequence[RunRecords]) -> None:
        self._runs = sorted(runs, key=lambda run: run.changed_at)
        self._order = list(range(len(runs)))
        self._best = [BestScores.of(run) for run in self._runs]
        self._metrics = best_metrics(self._runs)
        self._best_columns = best_columns(self._runs, self._best)
        self._usual = usual_columns(self._runs, self._best_columns["best_top1"])
        self._scores = score_columns(self._runs, self._best)
        self._settings = {
            name: Column(
                name, values, _TITLES_OF_SETTINGS.get(name, name), short_texts(name, values)
            )
            for name, values in setting_columns(self._runs).items()
        }
        self._sorted_by: list[Column] = []

    def sort(self, key: str, reverse: bool = False) -> None:
        """Order the runs by a column or a setting. Runs that lack its value always come last."""
        split = _SPLIT_OF_SORT_KEY.get(key.lower())
        if split:
            known = self._by_own_metric(split)
        else:
            column = self._find(key)
            self._sorted_by = [column]
            known = [index for index in self._order if _is_known(column.values[index])]
            known.sort(key=lambda index: _rank(column.values[index]), reverse=column.highest_first)
        if reverse:
            known.reverse()
        self._order = known + sorted(set(self._order) - set(known))

    def _by_own_metric(self, split: str) -> list[int]:
        """Order the runs that have a score of their best metric. Different ones are not mixed."""
        if split == "test" and not any(best.test for best in self._best):
            raise UserError(
                "None of these runs has a test score.\nSort by best, or train with a test split."
            )
        values = [best.score(split, best.metric) for best in self._best]
        known = [index for index in self._order if _is_known(values[index])]
        known.sort(key=lambda index: self._best[index].sort_key(values[index], self._metrics))
        metrics = list(dict.fromkeys(self._best[index].metric for index in known))
        if len(metrics) > 1:
            names = printable(", ".join(metrics))
            warn(
                f"the runs go by different metrics ({names}), so each metric's runs are sorted "
                f"apart. To compare all by one, give --sort {PREFIXES[split]}_{metrics[0]}."
            )
        return known

    def table_lines(self) -> list[str]:
        """Return the usual columns, further metrics, and the settings that tell the runs apart."""
        asked = [f"val_{name}" for name in asked_scores(self._runs)]
        metrics = [column for column in self._scores if column.name in asked]
        names = [f"{prefix}_{name}" for prefix in PREFIXES.values() for name in self._metrics]
        best = [self._best_columns[name] for name in names if name in self._best_columns]
        place = self._usual.index(self._best_columns["best_top1"])
        usual = [*self._usual[:place], *best, *self._usual[place + 1 :]]
        chosen = [self._settings[name] for name in chosen_columns(self._runs)]
        further = {column.name: column for column in (*metrics, *chosen, *self._sorted_by)}
        for name in (*_SETTINGS_IN_EVERY_TABLE, *(column.name for column in usual)):
            further.pop(name, None)
        columns = [*usual, *further.values()]
        rows = [[printable(column.title) for column in columns]]
        rows += [[printable(column.texts[index]) for column in columns] for index in self._order]
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    def csv_lines(self) -> list[str]:
        """Return the usual columns, all scores and all settings that differ, with every digit."""
        names = ["epochs", *differing_columns(self._runs)]
        settings = [self._settings[name] for name in names if name in self._settings]
        speed = speed_columns(self._runs)
        best = [*self._best_columns.values(), *interval_columns(self._best)]
        every = (*self._usual, *self._scores, *speed, *settings, *best, *self._sorted_by)
        columns = {column.name: column for column in every}.values()
        rows = [[column.name for column in columns]]
        rows += [[column.values[index] for column in columns] for index in self._order]
        return list(map(_csv_line, rows))

    def _find(self, key: str) -> Column:
        columns = [*self._usual, *self._scores, *speed_columns(self._runs)]
        columns += [*self._settings.values(), *self._best_columns.values()]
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
        scores = ", ".join(["best", "test", *(column.title for column in self._scores)])
        raise UserError(
            printable(f"These runs have no column or setting {key}.{did_you_mean(key, known)}")
            + f"\n--sort takes a column's heading, a setting such as lr, or {printable(scores)}."
        )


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
