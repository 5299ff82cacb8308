"""How much time Slurm has left for the job."""

import contextlib
import os
import subprocess
import time

from ringdance.config.durations import parse_duration

_SQUEUE_SECONDS = 10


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
