"""Running commands for a benchmark: their output, wall time and peak memory."""

import importlib.metadata
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
"""The variables that give any program ringdance's setting of the allocator."""
_TUNING_PREFIXES = ("OMP_", "OMPI_MCA_", "HOROVOD_", "MALLOC_", "MKL_NUM", "GLIBC_TUNABLES")


@dataclass(frozen=True)
class Measured:
    """`peak_mib` is the largest resident size that any one process reached."""

    output: str
    seconds: float
    peak_mib: float


def horovodrun(ranks: int) -> list[str]:
    launcher = str(Path(sys.executable).with_name("horovodrun"))
    return [launcher, "-np", str(ranks), "-H", f"localhost:{ranks}", sys.executable]


def measure(command: Sequence[object], variables: Mapping[str, str] | None = None) -> Measured:
    """Run `command` with no tuning variable but `variables`. Ends the benchmark if it fails."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_TUNING_PREFIXES)}
    words = [str(word) for word in command]
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment | {**(variables or {})},
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - began
        log.seek(0)
        output = log.read().decode(errors="replace")
    if process.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{output}")
    return Measured(output, seconds, usage.ru_maxrss / 1024)


def has_bf16() -> bool:
    return "_bf16" in Path("/proc/cpuinfo").read_text()


def tunings() -> list[str]:
    """The flags among which a tuned peer's fastest are found."""
    precisions = ("fp32", "bf16") if has_bf16() else ("fp32",)
    return [f"--precision {name}{more}" for name in precisions for more in ("", " --compile")]


def spread(values: Sequence[float], form: str) -> str:
    """The median and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def cpu_name() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def describe_machine(*names: str) -> str:
    names = names or ("torch", "horovod")
    packages = [f"{p} {importlib.metadata.version(p).split('+')[0]}" for p in names]
    cpu = f"{cpu_name()}, {len(os.sched_getaffinity(0))} CPUs"
    return f"{cpu}; Python {platform.python_version()}, {', '.join(packages)}"
