"""What each rank runs: the checks of one launch, one after another."""

import contextlib
import faulthandler
import functools
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.gpu_check.parts import ONE_PROCESS, Check
from benchmarks.gpu_check.trial import Finding, Trial
from benchmarks.gpu_check.workspace import Workspace
from parallel import Group
from ringdance.runtime.failures import AgreedFailure
from ringdance.runtime.joining import join_as_launched, join_torch
from ringdance.runtime.supervisor import Join, supervised
from utils import say

# The warnings of fast paths that gave way to plain ones: ringdance's, SyncBatchNorm's and dynamo's.
_FALLBACK = re.compile(
    r"warning: .*(falls back|slower|is not checked).*|SyncBatchNorm uses slower.*|WON'T CONVERT.*"
)
# A check that lasts longer prints where its threads are, which explains a hang.
_STACK_DUMP_SECONDS = 60


@contextlib.contextmanager
def _printing_to(log: Path) -> Iterator[None]:
    """Takes in what libraries and child processes print too.

    After an error it stays in force, so that the traceback gets into the same log.
    """
    originals = {number: os.dup(number) for number in (1, 2)}
    with log.open("ab") as file:
        for number in originals:
            os.dup2(file.fileno(), number)
    yield
    sys.stdout.flush()
    for number, original in originals.items():
        os.dup2(original, number)
        os.close(original)


@contextlib.contextmanager
def _dumping_stacks() -> Iterator[None]:
    """Not by faulthandler's own timer, which reads the stacks while they change, and can crash."""
    ended = threading.Event()

    def dump() -> None:
        while not ended.wait(_STACK_DUMP_SECONDS):
            say("The check is still running. Its threads are here:", sys.stderr)
            faulthandler.dump_traceback()

    threading.Thread(target=dump, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _run(check: Check, trial: Trial) -> Finding:
    """An error on all ranks is a finding. Any other ends the launch, as a collective may hang."""
    try:
        finding: Finding = pkgutil.resolve_name(check.function)(trial, *check.arguments)
    except AgreedFailure as failure:
        finding = Finding(False, f"error: {failure}")
    fallback = _FALLBACK.search(trial.output())
    if fallback:
        detail = f"A fast path fell back: {fallback[0]} {finding.detail}"
        finding = Finding(False, detail, finding.values)
    findings = trial.group.allgather_object(finding)
    return next((of_rank for of_rank in findings if not of_rank.ok), findings[0])


def _work(group: Group, workspace: Workspace, device: str) -> None:
    for number, check in workspace.read_plan().items():
        log = workspace.log(number, group.rank)
        with contextlib.chdir(workspace.folder(number)), _printing_to(log), _dumping_stacks():
            finding = _run(check, Trial(group, device, log, workspace.root))
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # A kernel's error belongs to this check.
                torch.cuda.empty_cache()
            group.barrier()
        if group.rank == 0:
            workspace.write_outcome(number, vars(finding))


def main() -> int:
    root, device, launcher = sys.argv[1:]
    faulthandler.enable()
    join: Join = functools.partial(join_as_launched, flags={"device": device})
    if launcher == ONE_PROCESS:
        join = functools.partial(join_torch, None, None, False)
    work = functools.partial(_work, workspace=Workspace(Path(root)), device=device)
    return supervised(join, work, stall_seconds=0)


if __name__ == "__main__":
    sys.exit(main())
