"""Runs on each host while a launch lasts: passes the ranks' reports on, and ends their processes.

The ranks may live only while the supervisor keeps in touch. So after a cut, the supervisor knows
by when the far side has stopped, and can then go on without it.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from ringdance.elastic.copies import remove_markers
from ringdance.elastic.messages import Message, await_message, send_message
from ringdance.runtime.ancestry import is_launcher
from ringdance.runtime.launch_reports import Report, report_folder_prefix

MARK_VARIABLE = "RINGDANCE_LAUNCH_MARK"
"""Every process of a launch has it, as `mark` gives it."""
COPYING = "copying"


def mark(launch_id: str, part: int | str) -> str:
    """Return the mark of an attempt's processes, or with `COPYING` of those that read the run."""
    return f"{launch_id}/{part}"


def guard(run: Path, launch_id: str, lease_seconds: float) -> None:
    """Answer each of the supervisor's orders, until it hangs up or is silent for `lease_seconds`.

    An order names the present `attempt`, and says whether it `may_run` and whether it `must_save`.
    """
    # When a host shuts down, its ranks get these too, and need their time to save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    obeyed: Message | None = None
    latest: Message | None = None
    signalled: set[int] = set()
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=report_folder_prefix()))
        cleanup.callback(remove_markers, run)
        cleanup.callback(_end_all, launch_id, lease_seconds)
        answered = ordered = time.monotonic()
        deadline = answered + lease_seconds
        while order := await_message(sys.stdin.fileno(), deadline):
            # From before the supervisor can have sent this order, however long it has travelled.
            deadline = answered + lease_seconds
            spared = {mark(launch_id, COPYING)}
            if order["may_run"]:
                spared.add(mark(launch_id, order["attempt"]))
            if order != latest:
                latest, ordered = order, time.monotonic()
            if order != obeyed:
                has_killed = _kill(launch_id, spared)
                # A hung driver or disk can keep a killed process listed, but it runs no more.
                if not has_killed or time.monotonic() > ordered + lease_seconds:
                    obeyed = order
            ranks = [_read_report(file) for file in Path(folder).glob(f"{order['attempt']}-*.json")]
            if order["must_save"]:
                _ask_to_save(ranks, signalled)
            answered = time.monotonic()
            send_message(sys.stdout.buffer, {"obeyed": obeyed, "ranks": ranks, "folder": folder})


def _read_report(file: Path) -> Message:
    report = Report(*json.loads(file.read_text()))
    is_alive = False
    with contextlib.suppress(psutil.Error):
        is_alive = psutil.Process(report.process).status() != psutil.STATUS_ZOMBIE
    if not is_alive:  # Its last words may have come after the first reading.
        report = Report(*json.loads(file.read_text()))
    return {"report": report, "is_alive": is_alive, "age": time.time() - file.stat().st_mtime}


def _ask_to_save(ranks: list[Message], signalled: set[int]) -> None:
    """A rank writes its first report only once it catches the signal."""
    for process in {rank["report"].process for rank in ranks if rank["is_alive"]} - signalled:
        signalled.add(process)
        with contextlib.suppress(OSError):
            os.kill(process, signal.SIGUSR1)


def _kill(launch_id: str, spared: set[str]) -> bool:
    """Kill the launch's processes whose mark is not `spared`. Returns whether there were any."""
    doomed = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            own = process.environ().get(MARK_VARIABLE, "")
            if own.startswith(mark(launch_id, "")) and own not in spared:
                doomed.append(process)
                parent = process.parent()
                if parent and is_launcher(parent.cmdline()):  # An MPI's daemon has no mark.
                    doomed.append(parent)
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return bool(doomed)


def _end_all(launch_id: str, most_seconds: float) -> None:
    deadline = time.monotonic() + most_seconds
    while _kill(launch_id, set()) and time.monotonic() < deadline:
        time.sleep(0.1)
