"""A person at a terminal: the progress bar under horovodrun, and what Ctrl-C keeps."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import time

import pytest

from tests.support.launch import (
    MAIN_HOROVOD,
    ROOT,
    Job,
    Outcome,
    horovodrun,
    mpirun,
    wait_until,
)
from tests.support.matrix import with_programs
from tests.support.runs import load, summary

pytestmark = pytest.mark.slow

RESNET_50 = (
    "--dataset synthetic -a resnet50 --image-size 96 --num-classes 1000 --synthetic-samples 4000"
    " -b 2 --cpu-kernels off --out run"
)
# It takes longer to stop than any launcher would wait, as a rank with a large model does.
SLOW_TO_STOP = """
import signal, sys, time
def stop(*_):
    time.sleep(float(sys.argv[1]))
    open("saved", "w").close()
    sys.exit(75)
signal.signal(signal.SIGINT, stop)
print("\\rworking\\r", end="", flush=True)
time.sleep(120)
"""


class Terminal:
    """A command in the foreground of a terminal of its own."""

    def __init__(self, *arguments, env=None):
        self._screen, terminal = pty.openpty()
        self.shown = ""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *Outcome.words(arguments)],
            # A test run in a script's background ignores SIGINT, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
        )
        os.close(terminal)

    def read_until(self, pattern, count=1, seconds=300):
        deadline = time.monotonic() + seconds
        while len(re.findall(pattern, self.shown)) < count:
            assert time.monotonic() < deadline and self._read(), self.shown

    def _read(self):
        """Returns whether the terminal is still open."""
        try:
            if select.select([self._screen], [], [], 1)[0]:
                self.shown += os.read(self._screen, 2**16).decode(errors="replace")
        except OSError:
            return False
        return True

    def press_ctrl_c(self):
        os.write(self._screen, b"\x03")

    def finish(self, seconds=120):
        wait_until(lambda: not self._read(), seconds, pause=0)
        return self.process.wait(seconds)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self._screen)


def test_horovodrun_shows_a_bar_and_ctrl_c_saves_a_resnet_50():
    with Terminal(horovodrun(2), MAIN_HOROVOD, RESNET_50) as terminal:
        terminal.read_until(r"\repoch 1/90 [^\r]* \d+/1000 \[[\d:]+ left, loss")
        terminal.press_ctrl_c()
        assert terminal.finish() == 75, terminal.shown
    assert "<stdout>" not in terminal.shown and "<stderr>" not in terminal.shown
    step = load("run")["progress"]["step"]
    assert step > 0 and summary("run")["status"] == "interrupted"
    assert f"interrupted by SIGINT, saved at step {step}" in terminal.shown


@pytest.mark.installs
@pytest.mark.parametrize(
    ("mpi", "flags", "seconds"),
    [
        pytest.param("openmpi=5.0.11", "", 3, id="openmpi5"),
        pytest.param("mpich", "", 3, id="mpich", marks=pytest.mark.long),
        pytest.param(None, "--gloo", 6, id="gloo"),
    ],
)
def test_each_launcher_shows_an_unfinished_line_and_waits_after_ctrl_c(mpi, flags, seconds):
    variables = with_programs(mpi) if mpi else None
    with Terminal(horovodrun(2, flags), ("-c", SLOW_TO_STOP, seconds), env=variables) as terminal:
        terminal.read_until("working", count=2)
        terminal.press_ctrl_c()
        assert terminal.finish() == (1 if flags else 75), terminal.shown
    assert os.path.exists("saved")
    assert not re.search(r"\[[\d,]+\]|Traceback", terminal.shown.partition("^C")[0])
    assert "Traceback" not in terminal.shown


def test_a_second_ctrl_c_ends_ranks_that_do_not_stop():
    with Terminal(horovodrun(2), ("-c", SLOW_TO_STOP, 100)) as terminal:
        terminal.read_until("working", count=2)
        terminal.press_ctrl_c()
        time.sleep(2.5)
        terminal.press_ctrl_c()
        assert terminal.finish(seconds=30) not in (0, 75)
    assert not os.path.exists("saved")


@pytest.mark.installs
@pytest.mark.parametrize("mpi", [pytest.param(None, marks=pytest.mark.long), "openmpi=5.0.11"])
def test_under_plain_mpirun_a_rank_says_at_once_what_is_kept(mpi):
    """The rank is in a step that outlasts mpirun's patience."""
    script = (
        "import time, main, ringdance\n"
        "class Slow:\n def on_step(self, run): print('in a step', flush=True); time.sleep(100)\n"
        "ringdance.register_callback('slow', Slow)\n"
        "main.main('--dataset demo -a lenet --callbacks slow --out run'.split())"
    )
    with Job(mpirun(1), ("-c", script), env=with_programs(mpi) if mpi else None) as job:
        wait_until(lambda: "in a step" in job.texts()[0] or job.launcher.poll() is not None)
        job.launcher.send_signal(signal.SIGINT)
        outcome = job.finish(30)
    assert "--resume goes on from step 0 in run/last.pt" in outcome.err, outcome.out + outcome.err
