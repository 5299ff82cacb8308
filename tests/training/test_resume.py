import os
import shutil
from pathlib import Path

import pytest
import torch

from ringdance.runs.folder import RunFolder
from ringdance.runs.progress import Scores
from ringdance.training import trainer
from tests.support.cifar_files import write_cifar
from tests.support.runs import (
    assert_bit_equal,
    assert_same_weights,
    load,
    records,
    snapshot,
    summary,
)


@pytest.mark.parametrize("steps", [0, 4, 10, 19, 20])
def test_a_stop_at_any_step_changes_nothing(call, lenet, steps):
    lenet("--log-every 3 --out unbroken")
    lenet("--log-every 3 --out run --stop-after-steps", steps)
    status = "finished" if steps == 20 else "stopped"
    assert (summary("run")["status"], summary("run")["steps"]) == (status, steps)
    call("--resume run").succeeded()
    assert_bit_equal("run", "unbroken")
    for resumed, unbroken in zip(records("run"), records("unbroken"), strict=True):
        assert resumed["train"] == pytest.approx(unbroken["train"])


def test_a_finished_run_trains_nothing_until_it_gets_more_epochs(call, lenet):
    lenet("--out run")
    before = Path("run/last.pt").read_bytes(), summary("run")
    assert "nothing was left to train" in call("--resume run").succeeded().out
    assert (Path("run/last.pt").read_bytes(), summary("run")) == before
    longer = call("--resume run --epochs 3 --lr 0.02 --stop-after-steps 20").succeeded()
    assert "--epochs changes from 2 to 3" in longer.out
    assert "--lr changes from 0.05 to 0.02" in longer.out
    call("--resume run").succeeded()
    assert (summary("run")["steps"], summary("run")["peak_lr"]) == (30, 0.02)
    assert 0 < records("run")[-1]["lr"] < 0.001


def test_resume_alone_takes_the_newest_run(call, lenet, cifar):
    for _ in range(2):
        lenet("--stop-after-steps 1")
    os.utime("checkpoints/cifar10-lenet-2/last.pt", (0, 0))
    call("--resume --stop-after-steps 2").succeeded()
    call("--resume", cifar, "--stop-after-steps 3").succeeded()  # The flag swallows DATA.
    assert summary("checkpoints/cifar10-lenet")["steps"] == 3
    assert summary("checkpoints/cifar10-lenet-2")["steps"] == 1


@pytest.mark.parametrize(
    "flags", ["-r run", "-r run/last.pt", "-r --out run", "-r run --out ./run/"]
)
def test_ways_to_name_the_run(call, lenet, flags):
    lenet("--out run --stop-after-steps 1")
    call(flags).succeeded()
    assert summary("run")["steps"] == 20
    assert os.listdir() == ["run"]


def test_auto_resume_starts_and_then_continues(lenet):
    lenet("--out unbroken")
    lenet("--out run --auto-resume --stop-after-steps 5")
    assert "at step 5" in lenet("--out run --auto-resume").out
    assert_bit_equal("run", "unbroken")


def test_going_on_in_another_folder_leaves_the_first_alone(call, lenet):
    lenet("--out unbroken")
    lenet("--out first --stop-after-steps 12")
    before = snapshot("first")
    call("--resume first --out second --stop-after-steps 13").succeeded()
    assert load("second", "best.pt")["progress"]["step"] == 10
    call("--resume second").succeeded()
    assert_bit_equal("second", "unbroken")
    call("--resume first --out unbroken").refused("already holds a run")
    shutil.copy("first/last.pt", "copied.pt")
    call("--resume copied.pt").succeeded()
    assert summary("checkpoints/cifar10-lenet")["val"] == summary("unbroken")["val"]
    assert snapshot("first") == before


def test_a_run_is_overwritten_only_when_asked(call, lenet, cifar):
    lenet("--out run")
    Path("run/notes.txt").write_text("mine")
    before = snapshot("run")
    call(cifar, "-a lenet --out run").refused("--overwrite", "--resume")
    call(cifar, "-a lenet --out run --overwrite -b 999").refused("no step")
    call("--resume run -a resnet18").refused("cannot change")
    assert snapshot("run") == before
    lenet("--out run --overwrite --stop-after-steps 1")
    assert [record["step"] for record in records("run")] == [1]
    assert not Path("run/best.pt").exists()
    assert Path("run/notes.txt").exists()


@pytest.mark.parametrize("file", ["best.pt", "config.toml"])
def test_auto_resume_destroys_no_leftover(call, cifar, file):
    Path("run").mkdir()
    Path("run", file).write_text("precious")
    call(cifar, "-a lenet --out run --auto-resume").refused(file)
    assert Path("run", file).read_text() == "precious"


@pytest.mark.parametrize("flags", ["", "--overwrite", "--auto-resume", "--resume"])
def test_a_second_live_run_is_refused(call, lenet, cifar, flags):
    lenet("--out run --stop-after-steps 1")
    live, before = RunFolder(Path("run")), snapshot("run")
    live.lock()
    call(cifar, "-a lenet --out run", flags).refused("Another job is running")
    call("--resume run --evaluate").succeeded()
    assert snapshot("run") == before


def test_evaluating_leaves_the_run_alone(call, lenet):
    lenet("--out run")
    before, val = snapshot("run"), summary("run")["val"]
    assert f"({val['correct1']}/101)" in call("-e --resume run").succeeded().out
    call("-e --resume run --out scored").succeeded()
    assert (summary("scored")["status"], summary("scored")["val"]) == ("evaluated", val)
    call("-e --resume run/best.pt --out scored").succeeded()
    assert summary("scored")["val"]["top1"] == summary("run")["best_top1"]
    call("--resume run/best.pt").refused("weights alone")
    assert snapshot("run") == before


def test_other_data_is_refused_unless_it_fits(call, lenet, cifar, tmp_path):
    lenet("--out run --stop-after-steps 1")
    renamed = write_cifar(tmp_path / "a", classes=list("abcdefghij"))
    shorter = write_cifar(tmp_path / "b", 400, 30)
    call(renamed, "--resume run").refused("classes")
    call(shorter, "--resume run").refused("400 training images")
    assert "/30)" in call(shorter, "--resume run -e").succeeded().out
    moved = Path(shutil.copytree(cifar, tmp_path / "moved"))
    assert "DATA changes" in call(moved, "--resume run").succeeded().out


def score_in_turn(monkeypatch, *top1s):
    scores = (Scores(100, top1, float(top1), 100.0, 1.0) for top1 in top1s)
    monkeypatch.setattr(trainer, "evaluate", lambda *_: next(scores))


@pytest.mark.parametrize("loses_last", [False, True])
def test_a_worse_model_never_replaces_the_best(call, lenet, monkeypatch, loses_last):
    score_in_turn(monkeypatch, 80, 70, 70)
    lenet("--out run --stop-after-steps 10")
    best = Path("run/best.pt").read_bytes()
    if loses_last:
        os.truncate("run/last.pt", 100)
    call("--resume run").succeeded()
    assert Path("run/best.pt").read_bytes() == best
    assert (summary("run")["best_top1"], summary("run")["val"]["top1"]) == (80, 70)


@pytest.mark.parametrize("desired", ["0.57", "57"])
def test_desired_accuracy_ends_the_run(call, lenet, monkeypatch, desired):
    score_in_turn(monkeypatch, 56, 57)
    assert "reached" in lenet("--out run --epochs 5 --desired-acc", desired).out
    call("--resume run").succeeded()
    assert (summary("run")["status"], summary("run")["steps"]) == ("finished", 20)


def test_every_file_loads_without_code_and_describes_itself(lenet):
    lenet("--out run")
    assert sorted(file.name for file in Path("run").glob("*.pt")) == [
        "best.pt",
        "last.pt",
        "previous.pt",
    ]
    for name in ("best.pt", "last.pt", "previous.pt"):
        saved = load("run", name)
        assert saved["format_version"] == 1
        assert saved["classes"] == [f"class{index}" for index in range(10)]
        assert all(tensor.is_contiguous() for tensor in saved["model"].values())
        assert saved["preprocessing"] == {
            "image_size": 32,
            "resize": 32,
            "crop": 32,
            "interpolation": "bilinear",
            "antialias": True,
            "mean": [0.4914, 0.4822, 0.4465],
            "std": [0.2470, 0.2435, 0.2616],
            "exif_rotation": True,
            "background": [255, 255, 255],
            "resize_mode": "crop",
            "image_width": 32,
            "pixel_range": None,
            "reading_version": 2,
        }


def test_files_from_elsewhere(call, lenet):
    lenet("--out run")
    saved = load("run")
    wrapped = {f"module.{key}": value for key, value in saved["model"].items()}
    torch.save(saved | {"model": wrapped}, "wrapped.pt")
    call("-e --resume wrapped.pt --out scored").succeeded()
    assert summary("scored")["val"] == summary("run")["val"]
    for content, phrase in (
        (saved | {"model": {}}, "is missing"),
        (saved | {"format_version": 2}, "Update ringdance"),
        (saved | {"settings": saved["settings"] | {"novelty": 1}}, "Update ringdance"),
        (saved | {"args": Path("needs code to load")}, "not a ringdance checkpoint"),
        ({"state_dict": wrapped}, "not a ringdance checkpoint"),
    ):
        torch.save(content, "other.pt")
        call("--resume other.pt").refused(phrase)
    assert not Path("checkpoints").exists()


def test_a_run_of_the_first_release_resumes_and_repeats(call):
    stored = Path(__file__).with_name("run_of_format_1")
    shutil.copytree(stored, "resumed")
    call("--resume resumed").succeeded()
    call("--config", stored / "config.toml", "--out repeated").succeeded()
    assert_same_weights("resumed", "repeated", 1e-5)  # Its first steps are from another machine.
    assert [record["step"] for record in records("resumed")] == [1, 8, 16]
