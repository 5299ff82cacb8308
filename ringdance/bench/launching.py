"""Starts one measurement under the user's launcher, and reads its result."""

import importlib.util
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ringdance.utils import RunError, UserError

MARK = "ringdance-bench: "
_TAG = re.compile(r"\[\d+(,\d+)?\]<std(out|err)>:")
_HOROVODRUN = "from horovod.runner.launch import run_commandline; run_commandline()"
_SHOWN_LINES = 25
# The script is started by its path. With -m, a utils.py in the working folder would hide ours.
_SCRIPT = Path(__file__).with_name("rank.py")


def launch_words(launcher: str | None, ranks: int) -> list[str]:
    """Return the command that starts a Python script on `ranks` ranks, up to the script.

    `launcher` is horovodrun, mpirun, torchrun, or a command with {ranks} in it.
    """
    python, count = sys.executable, str(ranks)
    if not launcher:
        launcher = "horovodrun" if importlib.util.find_spec("horovod") else "torchrun"
    horovodrun = [python, "-P", "-c", _HOROVODRUN]
    torchrun = [python, "-m", "torch.distributed.run"]
    named = {
        "horovodrun": [*horovodrun, "-np", count, "-H", f"localhost:{count}", python],
        "mpirun": ["mpirun", "-np", count, "--bind-to", "none", python],
        "torchrun": [*torchrun, "--standalone", "--nproc-per-node", count],
    }
    if launcher in named:
        return named[launcher] if ranks > 1 else [python]
    try:
        words = shlex.split(launcher)
    except ValueError:
        words = []
    if not any("{ranks}" in word for word in words):
        raise UserError(
            f"--launcher {launcher} is neither a known name nor a command with {{ranks}} in it.\n"
            "Give horovodrun, mpirun, torchrun, or a line such as 'srun --mpi=pmix -n {ranks}'."
        )
    words = [word.replace("{ranks}", count) for word in words]
    if words[0].endswith("torchrun"):
        return words  # torchrun takes a script, where the other launchers take a program.
    return [*words, python]


def measure(launch: Sequence[str], what: str, steps: int, flags: Sequence[str]) -> dict[str, Any]:
    """Run one measurement with the command `launch`, and return the result that rank 0 prints.

    `what` is "training" or "input", and `flags` are the trainer's.
    """
    command = [*launch, str(_SCRIPT), what, str(steps), *flags]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise UserError(
            f"{command[0]} cannot be started: {error.strerror}.\nChoose another --launcher."
        ) from error
    # horovodrun tags each write with its rank, and may cut a long one in two.
    printed = _TAG.sub("", done.stdout)
    if done.returncode == 0 and MARK in printed:
        after_mark = printed.partition(MARK)[2]
        result, _ = json.JSONDecoder().raw_decode(after_mark)  # Other output may follow it.
        return result
    errors = _TAG.sub("", done.stderr)
    message = re.search(r"^error: (.*\n.*)", errors, re.MULTILINE)
    if message and done.returncode == UserError.exit_code:
        raise UserError(message[1])
    if message:
        raise RunError(message[1])
    shown = "\n".join((printed + errors).splitlines()[-_SHOWN_LINES:])
    raise RunError(f"This failed: {shlex.join(command)}\n{shown}")
