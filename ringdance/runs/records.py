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
_SECTIONS = ("train", "val", "val_tta", "logged")
_LAST_STEP = 2**63 - 1  # As far as TensorBoard counts.


def is_run(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _FILES)


def read_records(path: Path) -> list[Record]:
    """The sound records of a metrics.jsonl, or none if it is missing. Raises OSError otherwise."""
    with contextlib.suppress(FileNotFoundError), within_memory(path):
        return parse_records(read_file(path, limits.METRICS_FILE))
    return []


def parse_records(content: bytes) -> list[Record]:
    """The sound records of metrics.jsonl. A kill or a full disk may have cut a line."""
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
    return key not in _NUMBERS or _is_number(value)


def _is_number(value: Any) -> bool:
    return value is None or type(value) in (int, float)


def _read_summary(path: Path) -> Record:
    """Without the fields that are of the wrong type."""
    summary = parse_json(read_file(path, limits.SUMMARY_FILE), path)
    if not isinstance(summary, dict):
        return {}
    return {k: value for k, value in summary.items() if value is None or _has_its_type(k, value)}


@contextlib.contextmanager
def _if_sound() -> Iterator[None]:
    try:
        yield
    except limits.Refused as error:
        warn(f"{printable(error.filename)} is left out: {error.strerror}.")
    except (OSError, ValueError):
        pass  # A live run has no summary yet, and a killed one may lack any file.


@dataclass(frozen=True)
class RunRecords:
    """A file that is missing or damaged leaves its part empty."""

    path: Path
    settings: Record
    records: list[Record]
    summary: Record

    @classmethod
    def read(cls, path: Path) -> "RunRecords":
        if not is_run(path):
            problem = "holds no run" if os.path.isdir(path) else "is no folder"
            raise UserError(f"{path} {problem}.\n`ringdance runs` lists the runs.")
        settings, records, summary = {}, [], {}
        with _if_sound():
            config = path / "config.toml"  # Users edit it, to give it to --config.
            settings = parse_toml(decode_text(read_file(config, limits.CONFIG_FILE)), config)
        with _if_sound():
            records = read_records(path / "metrics.jsonl")
        with _if_sound():
            summary = _read_summary(path / "summary.json")
        return cls(path, settings, records, summary)

    @property
    def epochs(self) -> list[Record]:
        return [record for record in self.records if record["kind"] == "epoch"]

    @property
    def status(self) -> str:
        """A call that ends well leaves a summary. Without one, the lock tells whether it lives."""
        if "status" in self.summary:
            return str(self.summary["status"])
        with contextlib.suppress(OSError), (self.path / ".lock").open("r+b") as lock:
            if not try_lock(lock):
                return "running"
        return "aborted"

    @property
    def progress(self) -> str:
        logged = self.records[-1].get("epoch") if self.records else None
        done: float = self.summary.get("epochs") or logged or 0
        return f"{round(done, 2):g}/{self.settings.get('epochs', '?')}"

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
        times = [0.0]
        for name in _FILES:
            with contextlib.suppress(OSError):  # A live run replaces its files.
                times.append((self.path / name).stat().st_mtime)
        return max(times)
