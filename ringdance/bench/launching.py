"""Starting one measurement under the user's launcher, and reading its result."""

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
# By its path: with -m, a utils.py in the working folder would hide ours.
_SCRIPT = Path(__file__).with_name("rank.py")


def launch_words(launcher: str | None, ranks: int) -> list[str]:
    """What goes before the script. `launcher` is a name, or a command with {ranks} in it."""
    python, count = sys.executable, str(ranks)
    launcher = launcher or ("horovodrun" if importlib.util.find_spec("horovod") else "torchrun")
    named = {
        "horovodrun": [
            python,
            "-P",
            "-c",
            _HOROVODRUN,
            "-np",
            count,
            "-H",
            f"localhost:{count}",
            python,
        ],
        "mpirun": ["mpirun", "-np", count, "--bind-to", "none", python],
        "torchrun": [
            python,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node",
            count,
        ],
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
    return words if words[0].endswith("torchrun") else [*words, python]


def measure(launch: Sequence[str], what: str, steps: int, flags: Sequence[str]) -> dict[str, Any]:
    """`what` is training or input."""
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
        return json.JSONDecoder().raw_decode(printed.partition(MARK)[2])[0]
    complaints = _TAG.sub("", done.stderr)
    if message := re.search(r"^error: (.*\n.*)", complaints, re.MULTILINE):
        raise (UserError if done.returncode == UserError.exit_code else RunError)(message[1])
    shown = "\n".join((printed + complaints).splitlines()[-_SHOWN_LINES:])
    raise RunError(f"This failed: {shlex.join(command)}\n{shown}")
