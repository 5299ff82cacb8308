"""What a run's small files say, while it trains or after. It reads no checkpoint, and no torch."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringdance.disk import limits
from ringdance.disk.reading import parse_json, parse_toml, read_file, within_memory
from ringdance.utils import UserError, decode_text, printable, try_lock, warn

Record = dict[str, Any]
_FILES = ("config.toml", "metrics.jsonl", "summary.json", "last.pt")
# In a record or the summary. A number that was NaN is stored as null.
_NUMBERS = (
    *("epoch", "epochs", "lr", "grad_norm", "best_top1"),
    *("images_per_second", "data_wait_fraction", "consensus_distance"),
)
_SECTIONS = ("train", "val", "val_tta", "test", "logged")
_COUNTS = ("count", "correct1")  # In a validation's section, beside its scores.
_LAST_STEP = 2**63 - 1  # As far as TensorBoard counts.


def is_run(folder: Path) -> bool:
    """Tell whether `folder` holds any of a run's files."""
    return any(os.path.isfile(folder / name) for name in _FILES)


def setting_text(value: Any) -> str:
    """Write a setting's value as its flag or config.toml takes it, with all its digits."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, list | tuple):
        return str(value)
    items = []
    for item in value:
        parts = item if isinstance(item, list | tuple) else [item]  # As the pairs of --lr-knots.
        items.append(":".join(map(str, parts)))
    return ",".join(items)


def read_records(path: Path) -> list[Record]:
    """Read the valid records of a metrics.jsonl, or none if it is missing. May raise OSError."""
    with contextlib.suppress(FileNotFoundError), within_memory(path):
        return parse_records(read_file(path, limits.METRICS_FILE))
    return []


def parse_records(content: bytes) -> list[Record]:
    """Return the valid records of metrics.jsonl. A kill or a full disk may have cut a line."""
    records = []
    for line in content.splitlines():
        with contextlib.suppress(ValueError, limits.Refused):
            record = parse_json(line, "metrics.jsonl")
            if _is_record(record):
                records.append(record)
    return records


def _is_record(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    step, time = record.get("step"), record.get("time")
    return (
        type(step) is int
        and 0 <= step <= _LAST_STEP
        and isinstance(time, int | float)
        and math.isfinite(time)
        and isinstance(record.get("kind"), str)
        and all(_has_its_type(key, value) for key, value in record.items())
    )


def _has_its_type(key: str, value: Any) -> bool:
    """A field that no reader relies on may hold anything."""
    if key in _SECTIONS:
        return isinstance(value, dict) and all(map(_is_number, value.values()))
    if key == "own_metrics":
        return isinstance(value, list)
    if key == "best":
        return _describes_best_model(value)
    if key in ("interval", "test_interval"):
        return value is None or _is_interval(value)
    return key not in _NUMBERS or _is_number(value)


def _describes_best_model(best: Any) -> bool:
    return (
        isinstance(best, dict)
        and isinstance(best.get("metric"), str)
        and _is_number(best.get("value", ""))
        and all(_has_its_type(key, best.get(key)) for key in ("epoch", "interval", "val"))
    )


def _is_interval(value: Any) -> bool:
    return isinstance(value, list) and [type(end) in (int, float) for end in value] == [True, True]


def _is_number(value: Any) -> bool:
    return value is None or type(value) in (int, float)


def _read_summary(path: Path) -> Record:
    """Read summary.json, without the fields that are of the wrong type."""
    summary = parse_json(read_file(path, limits.SUMMARY_FILE), path)
    if not isinstance(summary, dict):
        return {}
    return {k: value for k, value in summary.items() if value is None or _has_its_type(k, value)}


@contextlib.contextmanager
def _unless_damaged() -> Iterator[None]:
    try:
        yield
    except limits.Refused as error:
        warn(f"{printable(error.filename)} is left out: {error.strerror}.")
    except (OSError, ValueError):
        pass  # A live run has no summary yet, and a killed one may lack any file.


@dataclass(frozen=True)
class RunRecords:
    """A run's settings, records and summary. A missing or damaged file leaves its part empty."""

    path: Path
    settings: Record
    records: list[Record]
    summary: Record

    @classmethod
    def read(cls, path: Path) -> "RunRecords":
        """Read the run in the folder `path`. Raises a `UserError` if there is none."""
        if not is_run(path):
            problem = "holds no run" if os.path.isdir(path) else "is no folder"
            raise UserError(
                f"{path} {problem}.\nName each run's own folder. `ringdance runs` lists the runs."
            )
        settings, records, summary = {}, [], {}
        with _unless_damaged():
            config = path / "config.toml"  # Users edit it, to give it to --config.
            settings = parse_toml(decode_text(read_file(config, limits.CONFIG_FILE)), config)
        with _unless_damaged():
            records = read_records(path / "metrics.jsonl")
        with _unless_damaged():
            summary = _read_summary(path / "summary.json")
        return cls(path, settings, records, summary)

    @property
    def epochs(self) -> list[Record]:
        """The records of the finished epochs, which have the validation scores."""
        return [record for record in self.records if record["kind"] == "epoch"]

    @property
    def status(self) -> str:
        """The summary's status. Without a summary, the lock tells `running` from `aborted`."""
        if "status" in self.summary:
            return str(self.summary["status"])
        with contextlib.suppress(OSError), (self.path / ".lock").open("r+b") as lock:
            if not try_lock(lock):
                return "running"
        return "aborted"

    @property
    def epochs_done(self) -> float:
        """How many epochs are trained, which may be a fraction."""
        logged = self.records[-1].get("epoch") if self.records else None
        return self.summary.get("epochs") or logged or 0

    @property
    def network(self) -> str | None:
        """The network's name, without the configuration that follows one of transformers."""
        name = self.settings.get("arch")
        if isinstance(name, str) and name.startswith("transformers:"):
            return name.partition("(")[0]
        return name

    @property
    def progress(self) -> str:
        """The trained and the planned epochs, as in `2.5/10`."""
        return f"{round(self.epochs_done, 2):g}/{self.settings.get('epochs', '?')}"

    def last_scores(self, section: str = "val") -> dict[str, float | None]:
        """Return the latest scores of `val` or `val_tta` by name. One that was NaN is None."""
        epochs = self.epochs
        latest = epochs[-1] if epochs else self.summary
        scores = latest.get(section) or {}
        return {name: value for name, value in scores.items() if name not in _COUNTS}

    @property
    def best_top1(self) -> float | None:
        """The score of best.pt if the summary has it. A record's model may have been lost."""
        if self.summary.get("best_top1") is not None:
            return self.summary["best_top1"]
        found = [(self.summary.get("val") or {}).get("top1")]
        found += [record.get("val", {}).get("top1") for record in self.epochs]
        return max((score for score in found if score is not None), default=None)

    @property
    def changed_at(self) -> float:
        """When one of the run's files was last written, in seconds since 1970."""
        times = [0.0]
        for name in _FILES:
            with contextlib.suppress(OSError):  # A live run replaces its files.
                times.append((self.path / name).stat().st_mtime)
        return max(times)
