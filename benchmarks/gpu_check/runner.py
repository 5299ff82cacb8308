"""Launching the checks within their time limits. After a crash or a hang, the rest start afresh."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check import machine
from benchmarks.gpu_check.parts import Check
from benchmarks.gpu_check.processes import launched, launcher_words
from benchmarks.gpu_check.results import Results, Row
from benchmarks.gpu_check.workspace import Workspace
from benchmarks.measure import ROOT
from utils import UserError, say

PART_SECONDS = 500
"""What is left of nine minutes is for describing the machine and for ending processes."""

# A check that hangs must leave so much of the part's time to each one after it.
_RESERVED_SECONDS = 30
_CLOSING_SECONDS = 10
_POLL_SECONDS = 0.1
_RANK_TAG = re.compile(r"^\[[\w,]+\](<std(out|err)>)?: ?", re.MULTILINE)
# One of ringdance's messages, or the last line of a traceback.
_ERROR_LINE = re.compile(r"^(error( on rank .*?\))?|[\w.]*(Error|Exception)): \S.*", re.MULTILINE)


def run_parts(parts: dict[str, list[Check]], out: Path, device: str) -> int:
    """Adds the parts' rows to the report in `out`, and prints its table. Returns the exit code."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "gpu-check.log").touch()
    except OSError as error:
        raise UserError(
            f"The results cannot be written to {out}: {error.strerror}.\nGive another --out."
        ) from error
    results = Results(out, device)
    began = time.monotonic()
    description = machine.describe(device)
    results.describe_machine(description)
    for name, checks in parts.items():
        results.begin_part(name, [check.name for check in checks])
        if device == "cuda" and not description["hardware"]["gpus"]:
            detail = "torch sees no GPU. Run `ringdance doctor`, or rehearse with --device cpu."
            for check in checks:
                results.record(Row(name, check.name, False, detail))
            continue
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
            _Part(name, checks, Workspace(Path(scratch)), results, device, began).run()
        began = time.monotonic()
    say(results.table())
    return 0 if results.ok else 1


def _variables(device: str) -> dict[str, str]:
    """The user's environment, with this checkout and this Python's programs first."""
    # All ranks are on this host, which may have no other interface.
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
    if device == "cpu":  # Threads would only slow down the small sizes of a rehearsal.
        variables["OMP_NUM_THREADS"] = "1"
    variables |= os.environ
    for name, first in (("PYTHONPATH", ROOT), ("PATH", Path(sys.executable).parent)):
        variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
    return variables


class _Part:
    def __init__(
        self,
        name: str,
        checks: list[Check],
        workspace: Workspace,
        results: Results,
        device: str,
        began: float,
    ) -> None:
        self._name, self._workspace, self._results, self._device = name, workspace, results, device
        self._waiting = dict(enumerate(checks))
        self._deadline = began + PART_SECONDS
        self._launcher_log = workspace.root / "launcher.log"
        self._launcher_bytes_read = 0

    def run(self) -> None:
        while self._waiting:
            _, neighbours = next(itertools.groupby(self._waiting.items(), lambda c: c[1].launcher))
            self._launch(dict(neighbours))

    def _launch(self, checks: dict[int, Check]) -> None:
        """Runs `checks` in one launch, as far as the first that crashes or hangs."""
        self._workspace.write_plan(checks)
        self._launcher_log.touch()
        launcher, root = checks[min(checks)].launcher, self._workspace.root
        worker = ["-m", f"{__package__}.worker", str(root), self._device, launcher]
        command = [*launcher_words(launcher, ranks=2), *worker]
        with contextlib.ExitStack() as stack:
            try:
                process = stack.enter_context(
                    launched(command, root, _variables(self._device), self._launcher_log)
                )
            except OSError as error:
                for number, check in checks.items():
                    detail = f"{command[0]} cannot be started: {error.strerror}. Install it first."
                    self._record(number, Row(self._name, check.name, False, detail), "")
                return
            for number in checks:
                if not self._follow(number, process):
                    return
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_CLOSING_SECONDS)

    def _follow(self, number: int, process: "subprocess.Popen[bytes]") -> bool:
        """Waits for one check, and records it. Returns whether the ranks can go on."""
        check, began = self._waiting[number], time.monotonic()
        limit = self._time_limit(check)
        while True:
            exit_code = process.poll()  # First, so that an outcome just before the exit is seen.
            outcome = self._workspace.read_outcome(number)
            seconds = time.monotonic() - began
            if outcome or exit_code is not None or seconds >= limit:
                break
            time.sleep(_POLL_SECONDS)
        output = self._output(number)
        if outcome:
            row = Row(self._name, check.name, seconds=seconds, **outcome)
        elif exit_code is None:
            detail = f"It did not end within {limit:.0f} s. See gpu-check.log."
            row = Row(self._name, check.name, False, detail, seconds)
        else:
            detail = f"Exit code {exit_code}. {_cause_in(output)}"
            row = Row(self._name, check.name, False, detail, seconds)
        self._record(number, row, output)
        return outcome is not None

    def _time_limit(self, check: Check) -> float:
        left = max(0.0, self._deadline - time.monotonic())
        spare = left - _RESERVED_SECONDS * (len(self._waiting) - 1)
        return min(check.seconds, max(spare, left / len(self._waiting)))

    def _output(self, number: int) -> str:
        """What the ranks printed during this check, and the launcher since the check before."""
        from_launcher = self._launcher_log.read_bytes()[self._launcher_bytes_read :]
        self._launcher_bytes_read += len(from_launcher)
        sections = {log.stem: log.read_bytes() for log in self._workspace.logs(number)}
        sections["launcher"] = from_launcher
        return "".join(
            f"--- {source}\n{text.decode(errors='replace').rstrip()}\n"
            for source, text in sections.items()
            if text.strip()
        )

    def _record(self, number: int, row: Row, output: str) -> None:
        del self._waiting[number]
        self._results.record(row)
        with self._results.path.with_suffix(".log").open("a", encoding="utf-8") as log:
            log.write(f"\n===== {row.part}: {row.name}\n{output}--- result\n{row.detail}\n")
        verdict = "passed" if row.ok else "FAILED"
        say(f"{row.part}: {row.name} {verdict} after {row.seconds:.0f} s", sys.stderr)


def _cause_in(output: str) -> str:
    """The first error that is printed, since the later ones mostly follow from it."""
    error = _ERROR_LINE.search(_RANK_TAG.sub("", output))
    if error:
        return error[0]
    lines = [line for line in output.splitlines() if line.strip("- ")]
    return " ".join(lines[-3:])
