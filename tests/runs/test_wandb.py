"""The real wandb, offline, and stand-ins for one that fails or hangs."""

import socket
from pathlib import Path

import psutil
import pytest

from ringdance.runs import wandb_log
from tests.support.runs import load, records, summary

pytestmark = pytest.mark.slow


def logged(folder):
    """Each offline part's run id and steps, from the records in wandb's own file."""
    from wandb.proto.wandb_internal_pb2 import Record

    parts = []
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        content, at, pending, found = file.read_bytes(), 7, b"", []
        while at + 7 <= len(content):  # LevelDB's log format, in blocks of 32 KiB.
            length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            pending += content[at + 7 : at + 7 + length]
            at += 7 + length
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):
                found.append(Record.FromString(pending))
                pending = b""
        run_id = next(record.run.run_id for record in found if record.HasField("run"))
        parts.append((run_id, [r.history.step.num for r in found if r.HasField("history")]))
    return parts


@pytest.fixture(autouse=True)
def _wandb_stays_in_the_tests_folder(monkeypatch, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        yield


def test_a_resume_goes_on_in_the_same_wandb_run(lenet):
    lenet("--wandb offline --log-every 4 --stop-after-steps 13 --out run")
    lenet("--resume run")
    (first_id, first), (second_id, second) = logged("run")
    assert first_id == second_id == load("run")["run_id"]
    assert first + second == [record["step"] for record in records("run")]


def test_without_a_login_training_goes_on(lenet, monkeypatch, tmp_path):
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    assert lenet("--wandb online --out run").err.count("goes on without wandb") == 1
    assert summary("run")["status"] == "finished"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('no wandb')", "[wandb]"),
        ("import os; os.abort()", "SIGABRT"),
        ("import time; time.sleep(999)", "did not finish"),
    ],
)
def test_no_failure_of_the_logger_ends_training(lenet, monkeypatch, tmp_path, source, cause):
    (tmp_path / "wandb.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(wandb_log, "_CLOSING_SECONDS", 1 if "sleep" in source else 60)
    before = psutil.Process().children()
    assert cause in lenet("--wandb offline --out run").err
    assert summary("run")["status"] == "finished"
    assert set(psutil.Process().children()) <= set(before)
