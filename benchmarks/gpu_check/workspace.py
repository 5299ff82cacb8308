"""The files through which the runner and the ranks talk."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.parts import Check
from utils import atomic_write


@dataclass(frozen=True)
class Workspace:
    """A temporary folder for one part. A check's `number` is its place in that part."""

    root: Path

    def write_plan(self, checks: dict[int, Check]) -> None:
        """`checks` are those of the next launch."""
        (self.root / "plan.json").write_text(json.dumps(list(checks.items())))

    def read_plan(self) -> dict[int, Check]:
        entries = json.loads((self.root / "plan.json").read_text())
        return {number: Check(*fields) for number, fields in entries}

    def folder(self, number: int) -> Path:
        """The working folder of one check."""
        folder = self.root / f"check-{number}"
        folder.mkdir(exist_ok=True)
        return folder

    def log(self, number: int, rank: int) -> Path:
        return self.folder(number) / f"rank-{rank}.log"

    def logs(self, number: int) -> list[Path]:
        return sorted(self.folder(number).glob("rank-*.log"))

    def write_outcome(self, number: int, outcome: dict[str, Any]) -> None:
        """`outcome` has the `ok`, `detail` and `values` of a row."""
        with atomic_write(self.folder(number) / "outcome.json") as file:
            file.write(json.dumps(outcome).encode())

    def read_outcome(self, number: int) -> dict[str, Any] | None:
        file = self.folder(number) / "outcome.json"
        return json.loads(file.read_text()) if file.exists() else None
