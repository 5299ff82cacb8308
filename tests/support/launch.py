"""Starting real processes and ranks, and making sure that none is left."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
MAIN, MAIN_HOROVOD = ROOT / "main.py", ROOT / "main_horovod.py"
PYTHON = [Path(sys.executable)]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @staticmethod
    def words(arguments):
        """Text is split at spaces; paths and numbers stay whole; lists are flattened."""
        words = []
        for argument in arguments:
            if isinstance(argument, list):
                words += Outcome.words(argument)
            else:
                words += argument.split() if isinstance(argument, str) else [str(argument)]
        return words

    def succeeded(self):
        assert self.code == 0, self.out + self.err
        return self

    def refused(self, *phrases, code=2):
        """One message, with each phrase, a remedy on a further line, and no traceback."""
        assert self.code == code, self.out + self.err
        assert self.err.count("error: ") == 1, self.err
        assert "Traceback" not in self.err
        assert len(self.err.partition("error: ")[2].strip().splitlines()) > 1, self.err
        for phrase in phrases:
            assert phrase in self.err
        return self


def horovodrun(ranks, *flags):
    return [BIN / "horovodrun", "-np", ranks, "-H", f"localhost:{ranks}", *flags, PYTHON]


def mpirun(ranks, *flags):
    return ["mpirun --allow-run-as-root --oversubscribe -np", ranks, *flags, PYTHON]


def _processes_of(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("RINGDANCE_TEST_JOB") == mark:
                found.append(process)
    return found


def launch(*arguments, env=None, timeout=400):
    """Runs a command to its end. `env` adds variables, or removes those that are None."""
    mark = uuid.uuid4().hex
    variables = os.environ | {"PYTHONPATH": str(ROOT), "RINGDANCE_TEST_JOB": mark} | (env or {})
    try:
        done = subprocess.run(
            Outcome.words(arguments),
            env={name: value for name, value in variables.items() if value is not None},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
            start_new_session=True,
        )
        deadline = time.monotonic() + 15
        while _processes_of(mark) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not _processes_of(mark), "the job left processes behind"
    finally:
        for process in _processes_of(mark):
            with contextlib.suppress(psutil.Error):
                process.kill()
    return Outcome(done.returncode, done.stdout.decode(), done.stderr.decode())


def on_ranks(launcher, function, *arguments, env=None):
    """Calls `function(group, *arguments)` on real ranks. One launch can check many things."""
    target = [function.__module__, function.__name__]
    return launch(launcher, "-m tests.support.rank_main", target, *arguments, env=env)


def shadowing(tmp_path, **modules):
    """Variables under which these modules stand in front of the installed ones."""
    for name, source in modules.items():
        file = tmp_path / "shadow" / name.replace("__", "/") / "__init__.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    return {"PYTHONPATH": str(tmp_path / "shadow")}
