"""The checks of a GPU host: their runner, their report, and their rehearsal on CPUs."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.gpu_check import runner, weights
from benchmarks.gpu_check.parts import HOROVODRUN, PARTS, Check
from benchmarks.gpu_check.results import Results, Row
from benchmarks.gpu_check.trial import Finding, Trial
from parallel import SoloGroup
from ringdance.data import uploads
from tests.support.launch import PYTHON, launch
from utils import UserError


def report():
    return json.loads(Path("out/gpu-check.json").read_text())


def passes(trial):
    return Finding(True, "It passed.", {"process": os.getpid()})


def falls_back(trial):
    """Only on rank 1, and with the product's own warning."""
    with trial.fast_paths():
        uploader = uploads.Uploader(torch.device("cpu"))
    if trial.group.rank == 1:
        uploader._stream.copy = lambda source: (source + 1, None)
    uploader.upload(torch.zeros(1))
    return passes(trial)


def crashes(trial):
    if trial.group.rank == 1:
        raise RuntimeError("CUDA error: an illegal memory access")
    trial.group.barrier()


def hangs(trial, file):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(file).write_text(f"{os.getpid()} {child.pid}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


def own(function, *arguments, **options):
    return Check(function.__name__, f"{__name__}:{function.__name__}", arguments, **options)


@pytest.mark.long
def test_a_fallback_a_crash_and_a_hang_hide_no_other_row(capsys):
    nccl, allreduce = PARTS["horovod"][:2]
    on_ranks = [own(function, launcher=HOROVODRUN) for function in (falls_back, passes, crashes)]
    alone = [
        own(passes)._replace(name="before"),
        own(hangs, str(Path("pids").absolute()), seconds=2),
        own(passes)._replace(name="after"),
    ]
    parts = {"ranks": [nccl, allreduce, *on_ranks], "alone": alone}
    assert runner.run_parts(parts, Path("out"), "cpu") == 1

    rows = {row["name"]: row for row in report()["rows"]}
    failed = [name for name, row in rows.items() if not row["ok"]]
    assert (len(rows), failed) == (8, ["falls_back", "crashes", "hangs"])
    assert "gradients travel through the host" in rows["NCCL"]["detail"]
    assert rows["allreduce"]["values"]["largest_difference"] < 1e-9
    assert "falls back to blocking copies" in rows["falls_back"]["detail"]
    assert "RuntimeError: CUDA error: an illegal memory access" in rows["crashes"]["detail"]
    assert "did not end within 2 s" in rows["hangs"]["detail"]
    assert "in crashes" in Path("out/gpu-check.log").read_text()

    assert rows["falls_back"]["values"] != rows["passes"]["values"]  # Rank 1's, and rank 0's.
    hung, child = map(int, Path("pids").read_text().split())
    assert rows["before"]["values"]["process"] == hung != rows["after"]["values"]["process"]
    for process in psutil.process_iter(["status"]):
        assert process.pid not in (hung, child) or process.info["status"] == psutil.STATUS_ZOMBIE

    assert report()["rehearsal"] and all(row["rehearsal"] for row in rows.values())
    assert report()["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    table = capsys.readouterr().out
    assert table.startswith("REHEARSAL") and "3 of 8 rows failed" in table


def test_a_step_that_is_slightly_wrong_fails_its_row(monkeypatch):
    monkeypatch.setattr(weights, "_small_images", lambda _: "--dataset demo -a lenet -b 4")
    train = Trial.train
    monkeypatch.setattr(Trial, "train", lambda trial, flags: train(trial, f"{flags} --lr 0.10001"))
    trial = Trial(SoloGroup(), "cpu", Path("log"), Path())
    finding = weights.on_small_images(trial, "--lr 0.1 --warmup-epochs 0 --stop-after-steps 2")
    assert not finding.ok and "The limit is 1e-09" in finding.detail


def test_hung_checks_leave_time_for_the_last_one_within_the_part(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for checks in PARTS.values():
        now[0] = 0.0
        part = runner._Part("part", checks, runner.Workspace(Path()), None, "cuda", began=0)
        for number, check in enumerate(checks):
            limit = part._time_limit(check)
            assert limit >= 30
            now[0] += limit
            del part._waiting[number]
        assert now[0] <= runner.PART_SECONDS < 9 * 60


def test_calls_merge_into_one_report_that_begins_with_the_install():
    def call(part, ok):
        results = Results(Path("out"), "cuda")
        results.begin_part(part, ["first", "second"])
        results.record(Row(part, "first", ok, "detail"))
        return results

    Path("out").mkdir()
    call("one", False)
    Path("out/install.json").write_text('{"ok": true, "seconds": 3, "detail": "built"}')
    call("other", True)
    results = call("one", True)
    rows = [(row["part"], row["ok"]) for row in report()["rows"]]
    # A row that a killed call did not reach counts as failed.
    assert rows == [
        ("install", True),
        ("other", True),
        ("other", False),
        ("one", True),
        ("one", False),
    ]
    assert (report()["format_version"], report()["rehearsal"], results.ok) == (1, False, False)
    with pytest.raises(UserError, match="must not be mixed"):
        Results(Path("out"), "cpu")
    Path("out/install.json").write_text("{")
    assert "cannot be read" in Results(Path("out"), "cuda").rows[0]["detail"]
    Path("out/gpu-check.json").write_text("[]")
    with pytest.raises(UserError, match="is no report"):
        Results(Path("out"), "cuda")


@pytest.mark.slow
def test_without_a_gpu_nothing_passes_and_an_unknown_part_is_refused():
    outcome = launch(PYTHON, "-m benchmarks.gpu_check compile --out out")
    assert outcome.code == 1 and "torch sees no GPU" in outcome.out
    assert [row["ok"] for row in report()["rows"]] == [False, False]
    outcome = launch(PYTHON, "-m benchmarks.gpu_check nccl")
    assert outcome.code == 2 and "there is no part nccl; choose from single" in outcome.err


@pytest.mark.long
@pytest.mark.parametrize("part", PARTS)
def test_the_rehearsal_passes(part):
    launch(PYTHON, "-m benchmarks.gpu_check --device cpu --out out", part).succeeded()
    assert [row["name"] for row in report()["rows"]] == [check.name for check in PARTS[part]]
