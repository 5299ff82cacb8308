import os
import pty
import subprocess
from pathlib import Path

import pytest

from ringdance.runs.console import Console
from ringdance.runs.progress import Progress, Scores
from tests.support.cifar_files import write_cifar
from tests.support.launch import MAIN, MAIN_HOROVOD, PYTHON, Outcome, horovodrun, launch
from tests.support.runs import load, records, summary


def test_the_run_folder(lenet):
    lenet("--out run")
    files = "best.pt config.toml last.pt metrics.jsonl previous.pt summary.json tensorboard"
    assert sorted(os.listdir("run")) == [".lock", *files.split()]
    found = summary("run")
    expected = {"status": "finished", "world_size": 1, "global_batch_size": 50, "peak_lr": 0.05}
    assert found.items() >= (expected | {"steps": 20, "format_version": 1}).items()
    assert found["images_per_second"] * found["train_seconds"] == pytest.approx(1000)
    assert 0 < found["data_wait_fraction"] < 1
    assert found["best_top1"] == max(record["val"]["top1"] for record in records("run", "epoch"))
    assert {"ringdance", "torch", "python"} <= found["versions"].keys()


def test_a_warm_up_longer_than_the_run_is_announced(lenet):
    assert "outlasts the run" in lenet("--out run --warmup-epochs 4 --warmup-start-factor 0").out
    assert records("run")[-1]["lr"] == pytest.approx(0.05 * 1.9 / 4)


def test_65_images_of_2_classes_at_batch_64(call, tmp_path):
    data = write_cifar(tmp_path, 65, 3, classes=["cat", "dog"])
    call(data, "-a quicknet -b 64 --epochs 2 --out run").succeeded()
    assert load("run")["model"]["classifier.weight"].shape[0] == 2
    assert (summary("run")["steps"], summary("run")["val"]["top5"]) == (2, 100)


def test_leftover_batches_do_not_disturb_accumulation(call, cifar):
    call(cifar, "-a lenet -b 53 --batches-per-allreduce 4 --epochs 3 --out run").succeeded()
    assert [record["step"] for record in records("run", "epoch")] == [2, 4, 6]


def test_the_demo_data_is_learnt(call):
    call("--dataset demo --recipe cifar-quick --epochs 1 -b 50 --out run").succeeded()
    assert summary("run")["val"]["top1"] > 90


def test_synthetic_data_takes_its_shape_from_the_flags(call):
    flags = "--dataset synthetic --num-classes 37 --image-size 80 --synthetic-samples 8"
    call(flags, "-b 4 --epochs 1 -j 2 --out run").succeeded()
    saved = load("run")
    assert (saved["settings"]["stem"], saved["model"]["conv1.weight"].shape[-1]) == ("large", 7)
    assert saved["model"]["fc.weight"].shape[0] == 37


@pytest.mark.slow
@pytest.mark.long
def test_ranks_write_plain_lines_once(cifar):
    flags = "-a lenet -b 32 --epochs 2 --out run"
    outcome = launch(horovodrun(2), MAIN_HOROVOD, cifar, flags, env={"OMP_NUM_THREADS": None})
    lines = outcome.succeeded().out.splitlines()
    assert not {"\r", "\x1b"} & set(outcome.out + outcome.err)
    for phrase in (
        "2 (Horovod on MPI)",
        "global batch 64 = 2 ranks x 1 pass x 32",
        "peak lr 0.05 (0.1 at batch 128, linear scaling to 64)",
        "epoch 1/2",
        "epoch 2/2",
        "finished at step 16",
    ):
        assert sum(phrase in line for line in lines) == 1, phrase


@pytest.mark.slow
def test_a_batch_job_gets_flushed_plain_lines(cifar):
    """Standard input is closed, and the job is killed once its first line has reached the pipe."""
    command = Outcome.words([PYTHON, MAIN, cifar, "-a lenet --epochs 9999 --log-every 99999"])
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    options = {"stdout": subprocess.PIPE, "preexec_fn": lambda: os.close(0), "env": environment}
    with subprocess.Popen(command, **options) as job:
        seen = b""
        while b"epoch 1/" not in seen and (chunk := job.stdout.read1()):
            seen += chunk
        job.kill()
    assert b"epoch 1/" in seen
    assert len(seen) < 4096
    assert b"\r" not in seen
    assert not Path("checkpoints/cifar10-lenet/summary.json").exists()


@pytest.mark.slow
def test_a_terminal_gets_a_bar(cifar):
    screen, terminal = pty.openpty()
    command = Outcome.words([PYTHON, MAIN, cifar, "-a lenet -b 50 --epochs 1"])
    assert subprocess.run(command, stdout=terminal, stderr=terminal, timeout=300).returncode == 0
    shown = os.read(screen, 2**16).decode()
    assert "\repoch 1/1 " in shown
    assert "0/10 [" in shown
    assert "step 1/10" not in shown


@pytest.mark.slow
def test_a_reader_that_leaves_does_not_end_the_run(cifar):
    command = Outcome.words([PYTHON, MAIN, cifar, "-a lenet --epochs 1 --out run"])
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as job:
        job.stdout.close()
    assert (job.returncode, summary("run")["status"]) == (0, "finished")


def test_each_epoch_shows_the_wait_for_data_and_a_long_one_gets_a_hint(capsys):
    progress = Progress(10, 5).after_epoch(Scores(1, 1, 100, 100, 0))
    console = Console(epochs=3, with_bar=False, has_loader=True)
    for share in (0.02, 0.6, 0.7):
        record = {"train": {"loss": 1, "top1": 1}, "images_per_second": 1}
        console.epoch(progress, record | {"data_wait_fraction": share})
    low, high, hint, again = capsys.readouterr().out.splitlines()
    assert ["data wait 2%" in low, "data wait 60%" in high, "data wait 70%" in again] == [True] * 3
    assert "raise -j" in hint
