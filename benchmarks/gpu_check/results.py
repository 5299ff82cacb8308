"""gpu-check.json, which gathers the rows of all calls, and its table."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from utils import UserError, atomic_write

FORMAT_VERSION = 1
_LONGEST_DETAIL = 150
_REHEARSAL = "REHEARSAL on CPUs with small sizes. It shows nothing about a GPU."


@dataclass
class Row:
    """`values` are the figures behind `detail`."""

    part: str
    name: str
    ok: bool
    detail: str
    seconds: float = 0
    values: dict[str, Any] = field(default_factory=dict)


class Results:
    """The file is written after every change, so a call that is killed keeps its rows."""

    def __init__(self, folder: Path, device: str) -> None:
        self.path = folder / "gpu-check.json"
        self._device, self._is_rehearsal = device, device == "cpu"
        self._machine: dict[str, Any] = {}
        self.rows = self._earlier_rows()
        install = folder / "install.json"
        if install.exists():
            self.rows = [row for row in self.rows if row["part"] != "install"]
            self.rows.insert(0, self._entry(_install_row(install)))

    def _earlier_rows(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        remedy = "Delete that file, or give another --out."
        try:
            earlier = json.loads(self.path.read_text())
            version, device, rows = earlier["format_version"], earlier["device"], earlier["rows"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path} is no report of this check.\n{remedy}") from error
        if version != FORMAT_VERSION:
            raise UserError(f"{self.path} has the unknown format {version}.\n{remedy}")
        if device != self._device:
            raise UserError(
                f"{self.path} holds rows of --device {device}, which must not be mixed with those "
                f"of --device {self._device}.\n{remedy}"
            )
        return rows

    def _entry(self, row: Row) -> dict[str, Any]:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        extra = {"seconds": round(row.seconds, 1), "rehearsal": self._is_rehearsal, "time": now}
        return asdict(row) | extra

    @property
    def ok(self) -> bool:
        return all(row["ok"] for row in self.rows)

    def describe_machine(self, machine: dict[str, Any]) -> None:
        """`machine` has the entries `hardware` and `versions`."""
        self._machine = machine

    def begin_part(self, part: str, names: list[str]) -> None:
        """Replaces the part's earlier rows. The new ones count as failed until they have run."""
        self.rows = [row for row in self.rows if row["part"] != part]
        self.rows += [self._entry(Row(part, name, False, "It has not run.")) for name in names]
        self._write()

    def record(self, row: Row) -> None:
        keys = [(entry["part"], entry["name"]) for entry in self.rows]
        self.rows[keys.index((row.part, row.name))] = self._entry(row)
        self._write()

    def _write(self) -> None:
        report = {
            "format_version": FORMAT_VERSION,
            "device": self._device,
            "rehearsal": self._is_rehearsal,
            "ok": self.ok,
            **self._machine,
            "rows": self.rows,
        }
        with atomic_write(self.path) as file:
            file.write(json.dumps(report, indent=2).encode())

    def table(self) -> str:
        gpus = self._machine.get("hardware", {}).get("gpus") or ["no GPU"]
        lines = [_REHEARSAL if self._is_rehearsal else f"On {', '.join(gpus)}:"]
        passed = "rehearsed" if self._is_rehearsal else "ok"
        width = max(len(row["name"]) for row in self.rows)
        for row in self.rows:
            result = passed if row["ok"] else "FAILED"
            detail = " ".join(row["detail"].split())
            if len(detail) > _LONGEST_DETAIL:
                detail = f"{detail[:_LONGEST_DETAIL]}..."
            label = f"{row['part']:<10} {row['name']:<{width}}"
            lines.append(f"{label} {result:<9} {row['seconds']:4.0f} s  {detail}")
        failed = sum(not row["ok"] for row in self.rows)
        lines.append(f"{failed} of {len(self.rows)} rows failed. The full report is {self.path}.")
        return "\n".join(lines)


def _install_row(file: Path) -> Row:
    try:
        install = json.loads(file.read_text())
        ok, detail = install["ok"] is True, str(install["detail"])
        return Row("install", "install", ok, detail, float(install["seconds"]))
    except (ValueError, KeyError, TypeError) as error:
        return Row("install", "install", False, f"{file} cannot be read: {error!r}.")
