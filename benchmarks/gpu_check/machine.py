"""The hardware and the versions, for the report."""

import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks.measure import ROOT, cpu_name

_PACKAGES = ("ringdance", "torch", "torchvision", "horovod", "mpi4py", "triton", "pillow")
_TIMEOUT_SECONDS = 60
# In a process of its own, since a bad driver can make it hang or crash.
_ASK_TORCH = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
found = {"gpus": [torch.cuda.get_device_name(n) for n in range(count)], "cuda": torch.version.cuda}
if count:
    found["cudnn"] = str(torch.backends.cudnn.version())
    found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
print(json.dumps(found))
"""


def describe(device: str) -> dict[str, Any]:
    """Returns `hardware` and `versions`. What cannot be found out is None."""
    from_torch = {}
    if device == "cuda":
        from_torch = json.loads(_first_line([sys.executable, "-c", _ASK_TORCH]) or "{}")
    hardware = {
        "gpus": from_torch.pop("gpus", []),
        "cpu": cpu_name(),
        "cpus": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
    }
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    commands = {
        "driver": ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"],
        "mpi": ["mpirun", "--version"],
        "commit": ["git", "describe", "--always", "--dirty"],
    }
    tools = {name: _first_line(command) for name, command in commands.items()}
    return {"hardware": hardware, "versions": versions | from_torch | tools}


def _first_line(command: Sequence[str]) -> str | None:
    try:
        done = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip().partition("\n")[0]
