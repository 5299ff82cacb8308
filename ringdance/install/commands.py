"""Running the programs that the installer needs, and saying why one failed."""

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ringdance.utils import cache_home

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

# How gcc, clang, nvcc, the linker, cmake, pip and mamba begin an error. The bare word is not
# enough: it is also in -Werror, in strerror, and in the names of Horovod's own files.
_ERROR_LINE = re.compile(
    r"[\d)]: (fatal |catastrophic )?error\b|: (fatal )?error: |^\s*(CMake Error|nvcc fatal|ERROR: )"
    r"|^(error|critical) +libmamba"
    r"|undefined reference to|multiple definition of|\bld: cannot find|^\s*\w+Error: "
)
_LINES_OF_AN_ERROR = 8
_LONGEST_LINE = 240


class InstallError(Exception):
    """The installation cannot go on. The message gives the cause and the remedy."""


def cache_root() -> Path:
    """The folder in which the installer keeps what it has fetched and built."""
    try:
        return cache_home()
    except OSError as error:
        raise InstallError(
            f"The installer has no place for its cache: {error.strerror}.\n"
            "Set HOME or XDG_CACHE_HOME to a folder that you can write."
        ) from error


def first_error(log: str) -> str:
    """The log's first error with the lines that explain it, or else the log's end."""
    lines = [line for line in log.splitlines() if line.strip()]
    shown = lines[-_LINES_OF_AN_ERROR:]
    for number, line in enumerate(lines):
        if _ERROR_LINE.search(line):
            shown = lines[number : number + _LINES_OF_AN_ERROR]
            break
    return "\n".join(_shortened(line) for line in shown)


def _shortened(line: str) -> str:
    """A compiler's line begins with a long path and ends with the cause, so cut the middle."""
    if len(line) <= _LONGEST_LINE:
        return line
    return f"{line[:20]} ... {line[25 - _LONGEST_LINE :]}"


def ask(
    command: Sequence[str | Path], text: str = "", environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run `command` with `text` as its input. A missing program fails with code 127."""
    try:
        return subprocess.run(
            command, input=text, capture_output=True, text=True, errors="replace", env=environment
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def run_or_explain(
    command: Sequence[str | Path],
    failure: str,
    remedy: str,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Run `command` quietly, and return its output."""
    done = ask(command, environment=environment)
    if done.returncode:
        raise InstallError(f"{failure}:\n{first_error(done.stderr or done.stdout)}\n{remedy}")
    return done.stdout
