"""When the job's time is up: by --time-limit, or by Slurm."""

import contextlib
import os
import re
import subprocess
import time

_UNITS = {"s": 1, "m": 60, "": 60, "h": 3600, "d": 86400}
_SQUEUE_SECONDS = 10


def parse_duration(text: str) -> float:
    """Seconds, from a number with a unit or from any of Slurm's forms. A bare number is minutes."""
    if found := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([smhd]?)", text := text.strip()):
        return float(found[1]) * _UNITS[found[2]]
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise ValueError("it must be as 90s, 30m, 1.5h or 2d, or in Slurm's form, as 1-12:00:00")
    parts = list(map(float, found[2].split(":")))
    units = (60, 1) if len(parts) == 2 and not found[1] else (3600, 60, 1)
    days = float(found[1] or 0)
    return days * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))


def _slurm_job() -> str | None:
    """One task of an array has the array's number, which to Slurm's commands means all tasks."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    if array and task:
        return f"{array}_{task}"
    return os.environ.get("SLURM_JOB_ID")


def slurm_seconds_left() -> float | None:
    """squeue knows of a changed limit, and of Slurm before 23.02, which sets no variable."""
    job = _slurm_job()
    if not job:
        return None
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        command = ["squeue", "--noheader", "--jobs", job, "--format", "%L"]
        asked = subprocess.run(command, capture_output=True, text=True, timeout=_SQUEUE_SECONDS)
        return None if "UNLIMITED" in asked.stdout else parse_duration(asked.stdout)
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(end) - time.time() if end.isdigit() and int(end) else None
