"""Running a command under a cap on memory and time.

Each call is a forked copy of the test's process, so it costs milliseconds and nothing that is
already imported is imported again. Run the command once without a cap to import what it needs.
"""

import contextlib
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass

import psutil

GIB = 2**30
_CRASHED = 99


@dataclass
class Capped:
    """`output` is stdout and stderr together. `grown_bytes` is the most memory it added."""

    code: int
    output: str
    timed_out: bool
    grown_bytes: int

    def ended_clearly(self):
        """Asserts success, or an error of a cause line and a remedy line."""
        assert not self.timed_out, f"it hangs:\n{self.output[-2000:]}"
        assert "Traceback" not in self.output, self.output[-4000:]
        assert self.code in (0, 1, 2), f"exit code {self.code}:\n{self.output[-2000:]}"
        if self.code:
            assert "error: " in self.output, self.output[-2000:]
            is_from_argparse = "usage: " in self.output
            lines = self.output.partition("error: ")[2].strip().splitlines()
            assert len(lines) >= 2 or is_from_argparse, self.output[-2000:]
        return self

    def refused(self, *words):
        """Asserts a clear error that has all the `words`."""
        self.ended_clearly()
        assert self.code, self.output[-2000:]
        for word in words:
            assert str(word) in self.output, self.output[-2000:]
        return self

    def succeeded(self):
        self.ended_clearly()
        assert self.code == 0, self.output[-2000:]
        return self


def run_capped(command, memory_bytes=GIB, seconds=60):
    """Calls `command()`, which returns an exit code, with `memory_bytes` more than is in use."""
    memory = psutil.Process().memory_info()
    with tempfile.TemporaryFile("w+", buffering=1, errors="backslashreplace") as output:
        with warnings.catch_warnings(action="ignore"):  # Of the test runner's own threads.
            child = os.fork()
        if child == 0:
            _be_the_child(command, output, memory.vms + memory_bytes)
        timed_out = not _ends_within(child, seconds)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # With any workers that it has started.
        _, status, usage = os.wait4(child, 0)
        output.seek(0)
        grown_bytes = max(0, usage.ru_maxrss * 1024 - memory.rss)
        return Capped(os.waitstatus_to_exitcode(status), output.read(), timed_out, grown_bytes)


def _be_the_child(command, output, address_space_bytes):
    code = _CRASHED
    try:
        os.setpgid(0, 0)
        sys.stdout = sys.stderr = output
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes, address_space_bytes))
        code = command()
    except SystemExit as exit:
        code = exit.code
    except BaseException:
        traceback.print_exc()
    finally:
        output.flush()
        os._exit(code if isinstance(code, int) else _CRASHED)


def _ends_within(child, seconds):
    """It leaves the child to be collected, so that no other process can get its id."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return True
        time.sleep(0.005)
    return False
