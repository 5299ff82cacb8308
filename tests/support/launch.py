"""Starting real processes and ranks, and making sure that none is left."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
MAIN, MAIN_HOROVOD = ROOT / "main.py", ROOT / "main_horovod.py"
PYTHON = [Path(sys.executable)]
# Only a hang should reach it. Beside a build of Horovod, a launch takes several times as long.
HANG_SECONDS = 900
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "HOROVOD_RANK", "RANK")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @staticmethod
    def words(arguments):
        """Text is split at spaces; paths and numbers stay whole; lists are flattened.

        The items of a tuple stay whole too.
        """
        words = []
        for argument in arguments:
            if isinstance(argument, list):
                words += Outcome.words(argument)
            elif isinstance(argument, tuple):
                words += map(str, argument)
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


def torchrun(ranks, module="torch.distributed.run"):
    address = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    return [PYTHON, "-m", module, address, "--nproc-per-node", ranks]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=200, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not so after {seconds} s"
        time.sleep(pause)


class Job:
    """A running command. `env` adds variables, or removes those that are None."""

    def __init__(self, *arguments, env=None):
        self._mark = uuid.uuid4().hex
        marks = {"PYTHONPATH": str(ROOT), "RINGDANCE_TEST_JOB": self._mark}
        variables = os.environ | marks | (env or {})
        # Files, since a pipe would stay open in whatever the command leaves behind.
        self._streams = [tempfile.TemporaryFile("ab+") for _ in range(2)]  # noqa: SIM115
        self.launcher = subprocess.Popen(
            Outcome.words(arguments),
            env={name: value for name, value in variables.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=self._streams[0],
            stderr=self._streams[1],
            start_new_session=True,
        )

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("RINGDANCE_TEST_JOB") == self._mark:
                    found.append(process)
        return found

    def ranks(self):
        """By their numbers."""
        found = {}
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                number = next(filter(None, map(process.environ().get, _RANK_VARIABLES)), None)
                if number and {str(MAIN), str(MAIN_HOROVOD)} & set(process.cmdline()[1:3]):
                    found[int(number)] = process
        return found

    def texts(self):
        return [os.pread(file.fileno(), 2**26, 0).decode() for file in self._streams]

    def finish(self, timeout=HANG_SECONDS, seconds_for_the_rest=15):
        try:
            code = self.launcher.wait(timeout)
            wait_until(lambda: not self.processes(), seconds_for_the_rest, pause=0.1)
        except (subprocess.TimeoutExpired, AssertionError):
            left = [process.as_dict(["cmdline", "status"]) for process in self.processes()]
            raise AssertionError(f"still running: {left}\n{''.join(self.texts())}") from None
        return Outcome(code, *self.texts())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.launcher.wait()
        for file in self._streams:
            file.close()


def launch(*arguments, env=None, timeout=HANG_SECONDS):
    """Runs a command to its end."""
    with Job(*arguments, env=env) as job:
        return job.finish(timeout)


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
