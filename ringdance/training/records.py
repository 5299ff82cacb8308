"""What a run's small files say, while it trains or after. It reads no checkpoint, and no torch."""

import contextlib
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils import UserError, decode_text, try_lock

Record = dict[str, Any]
_FILES = ("config.toml", "metrics.jsonl", "summary.json", "last.pt")


def is_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


def parse_records(content: bytes) -> list[Record]:
    """Of metrics.jsonl. A kill or a full disk may have cut a line."""
    records = []
    for line in content.splitlines():
        with contextlib.suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and {"step", "time", "kind"} <= record.keys():
                records.append(record)
    return records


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
            problem = "holds no run" if path.is_dir() else "is no folder"
            raise UserError(f"{path} {problem}.\n`ringdance runs` lists the runs.")
        settings, records, summary = {}, [], {}
        with contextlib.suppress(OSError, ValueError):
            settings = tomllib.loads(decode_text((path / "config.toml").read_bytes()))
        with contextlib.suppress(OSError):
            records = parse_records((path / "metrics.jsonl").read_bytes())
        with contextlib.suppress(OSError, ValueError, TypeError):
            summary = dict(json.loads((path / "summary.json").read_bytes()))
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
        found = [self.summary.get("best_top1"), (self.summary.get("val") or {}).get("top1")]
        found += [record.get("val", {}).get("top1") for record in self.epochs]
        return max((score for score in found if score is not None), default=None)

    @property
    def changed_at(self) -> float:
        return max(file.stat().st_mtime for name in _FILES if (file := self.path / name).exists())
