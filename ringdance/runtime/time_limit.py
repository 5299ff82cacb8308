"""How much time Slurm has left for the job."""

import contextlib
import os
import subprocess
import time

from ringdance.config.durations import parse_duration

_SQUEUE_SECONDS = 10


def _slurm_job() -> str | None:
    """Return this job's ID in the form that squeue takes, or None outside Slurm."""
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    # One task of an array has the array's own job ID, which to squeue means all of its tasks.
    if array and task:
        return f"{array}_{task}"
    return os.environ.get("SLURM_JOB_ID")


def slurm_seconds_left() -> float | None:
    """Return the seconds until Slurm ends this job, or None if there is no known limit.

    squeue is asked first: it knows of a changed limit, and Slurm before 23.02 sets no variable.
    """
    job = _slurm_job()
    if not job:
        return None
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        command = ["squeue", "--noheader", "--jobs", job, "--format", "%L"]
        asked = subprocess.run(command, capture_output=True, text=True, timeout=_SQUEUE_SECONDS)
        if "UNLIMITED" in asked.stdout:
            return None
        return parse_duration(asked.stdout)
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if not end.isdigit() or int(end) == 0:
        return None
    return int(end) - time.time()
