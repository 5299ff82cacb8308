"""restarts.json, in which `ringdance launch` lists each restart of a run."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from ringdance.disk import limits
from ringdance.disk.reading import parse_json, read_file
from ringdance.utils import atomic_write

FILE_NAME = "restarts.json"
FORMAT_VERSION = 1


class Restart(TypedDict):
    """At the Unix `time`, `cause` ended the job. It went on from `step`, on so many `ranks`.

    `seconds_lost` runs from when the run was first at `step` until it took a step again.
    """

    time: float
    cause: str
    step: int
    ranks: int
    steps_lost: int
    seconds_lost: float


def read_restarts(run: Path) -> list[Restart]:
    """Return the valid entries in a run's folder. A missing or damaged file has none."""
    file = run / FILE_NAME
    try:
        entries = parse_json(read_file(file, limits.SUMMARY_FILE), file)["restarts"]
        return [entry for entry in entries if _is_restart(entry)]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _is_restart(entry: Any) -> bool:
    types = {name: type(entry.get(name)) for name in Restart.__annotations__ if type(entry) is dict}
    return types.pop("cause", None) is str and set(types.values()) <= {int, float}


def write_restarts(run: Path, restarts: Sequence[Restart]) -> None:
    """Replace the file in a run's folder. Raises OSError."""
    document = {"format_version": FORMAT_VERSION, "restarts": list(restarts)}
    with atomic_write(run / FILE_NAME) as file:
        file.write(f"{json.dumps(document, indent=2)}\n".encode())
