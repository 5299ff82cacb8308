"""Killing a command, or failing it, at each of its operations on files in the working folder.

Each try is a forked copy of the test's process, so that nothing is imported again. Python's audit
events give the operations. Writes have no event, so they are cut short or failed at their fsync.
"""

import errno
import itertools
import os
import random
import shutil
import signal
import stat
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest

FAULTS = ("kill", "fail")
# For whole commands, where a sweep takes long. The usual run fails their parts, such as `Staging`.
COMMAND_FAULTS = ("kill", pytest.param("fail", marks=pytest.mark.long))
_EVENTS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.truncate")
_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS)
_CRASHED = 99
_SECONDS = 120


@dataclass
class Ending:
    """`operation` is the one that was hit, or empty if the command had fewer."""

    code: int
    output: str
    operation: str


def _arm(fault, number, chance, note):
    here, count = os.getcwd(), itertools.count()

    def reach(operation, cut_short=lambda: None):
        if next(count) != number:
            return
        os.write(note, operation.encode(errors="replace"))
        if fault == "kill":
            cut_short()
            os.kill(os.getpid(), signal.SIGKILL)
        code = chance.choice(_ERRORS)
        raise OSError(code, os.strerror(code))

    def audit(event, arguments):
        is_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (is_writing or event in _EVENTS) or isinstance(arguments[0], int):
            return
        path = os.fsdecode(arguments[1 if event in ("os.link", "os.symlink") else 0])
        if Path(os.path.abspath(path)).is_relative_to(here):
            reach(f"{event} {path}")

    def fsync(descriptor):
        path, status = os.readlink(f"/proc/self/fd/{descriptor}"), os.fstat(descriptor)
        if Path(path).is_relative_to(here) and not stat.S_ISDIR(status.st_mode):
            length = chance.randrange(status.st_size + 1)
            reach(f"write {path}", lambda: os.ftruncate(descriptor, length))

    os.fsync = fsync
    sys.addaudithook(audit)


def run_with_fault(command, fault, number, seed=0):
    """Calls `command()`, which returns an exit code, with a fault at the operation `number`."""
    with tempfile.TemporaryFile("w+", buffering=1) as output, tempfile.TemporaryFile() as note:
        with warnings.catch_warnings(action="ignore"):  # Of the test runner's own threads.
            child = os.fork()
        if child == 0:
            code = _CRASHED
            try:
                sys.stdout = sys.stderr = output
                signal.alarm(_SECONDS)
                _arm(fault, number, random.Random(f"{seed} {number}"), note.fileno())
                code = command()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return Ending(code, output.read(), os.pread(note.fileno(), 4096, 0).decode())


def after_each_fault(command, fault, seed=0):
    """Yields an `Ending` for each operation, with the working folder as that fault has left it.

    The folder is put back before each try. A failure must end in a message, or be got over.
    """
    with tempfile.TemporaryDirectory() as scratch:
        before = shutil.copytree(".", Path(scratch, "before"), symlinks=True)
        for number in itertools.count():
            ending = run_with_fault(command, fault, number, seed)
            if not ending.operation:
                assert ending.code == 0, ending
                assert number > 0, "the command wrote nothing"
                return
            assert "Traceback" not in ending.output, ending
            if fault == "kill":
                assert ending.code == -signal.SIGKILL, ending
            else:
                assert ending.code == 0 or "error: " in ending.output, ending
            yield ending
            _restore(before)


def _restore(before):
    for entry in Path().iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    shutil.copytree(before, ".", symlinks=True, dirs_exist_ok=True)
