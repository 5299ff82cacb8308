"""A run's scores: in its files and lines, on the test split, and for multi-label data."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ringdance
from ringdance.registry import METRICS
from ringdance.training import evaluation
from ringdance.training.trainer import Trainer
from tests.objectives.reference import assert_as_scikit_learn
from tests.support.pictures import cut_short, picture, write_classes, write_splits
from tests.support.runs import assert_bit_equal, assert_close, load, observing, records, summary

SMALL = "-a lenet --image-size 32 --global-batch-size 12 --val-batch-size 8 --lr 0.05 -j 0"


class Recorder:
    """A metric that keeps what it is shown. Its score falls, so the first model stays the best."""

    def __init__(self):
        self.batches, self.passes = [], []

    def sums(self, logits, targets):
        self.batches.append((logits.clone(), targets.clone()))
        return torch.ones(1)

    def compute(self, total):
        self.passes.append([torch.cat(column) for column in zip(*self.batches, strict=True)])
        self.batches = []
        return -len(self.passes)


@pytest.fixture
def recorder():
    with METRICS.holding("recorded", recorder := Recorder()):
        yield recorder


def write_three_splits(folder):
    write_splits(folder, size=(32, 32), suffix=".png")
    write_classes(Path(folder, "test"), 4, seed=2, size=(32, 32), suffix=".png")
    return [Path(folder), "--test-dir", Path(folder, "test")]


def write_multi_label(folder):
    """36 training, 18 validation and 12 test images."""
    Path(folder).mkdir()
    rows = ["file,labels,split,subject"]
    for number, split in enumerate(["train"] * 36 + ["val"] * 18 + ["test"] * 12):
        picture(number, (32, 32), number).save(Path(folder, f"{number}.png"))
        labels = [("red", "green", "blue")[number % 3], *["odd"][: number % 2]]
        rows.append(f"{number}.png,{' '.join(labels)},{split},{number // 3}")
    Path(folder, "labels.csv").write_text("\n".join(rows))
    return [Path(folder, "labels.csv"), "--multi-label"]


def test_every_file_has_scikit_learns_scores(lenet, recorder):
    out = lenet("--out run --epochs 1 --metrics recorded,macro_f1 --tta flip").out
    found, (*_, plain, flipped) = summary("run"), recorder.passes
    assert_as_scikit_learn(found["val"], *plain)
    assert_as_scikit_learn(found["val_tta"], *flipped)
    assert records("run")[-1]["val"] == found["val"] == found["best"]["val"]
    events = EventAccumulator("run/tensorboard").Reload()
    assert events.Scalars("val/auc")[-1].value == pytest.approx(found["val"]["auc"])
    (line,) = [line for line in out.splitlines() if line.startswith("epoch 1/1")]
    assert "macro_f1" in line and "auc" not in line
    low, high = found["best"]["interval"]
    assert f"(95% confidence interval {low:.2f}% to {high:.2f}%)" in out.splitlines()[-1]


def test_a_users_metric_keeps_its_name(cifar, tool):
    metrics = {"auc": lambda logits, targets: torch.full_like(targets, 7), "f": "macro_f1"}
    flags = {"model": "lenet", "epochs": 1, "out": "run", "best_metric": "auc"}
    val = ringdance.train(cifar, metrics=metrics, **flags).summary["val"]
    assert (val["auc"], val["f"]) == (7, val["macro_f1"])
    tool("report run --curves-only -o page.html").succeeded()
    page = Path("page.html").read_text()
    assert "7.00%" not in page + tool("runs run").succeeded().out
    assert "Validation auc" in page and "Validation AUC, %" not in page
    with pytest.raises(ringdance.UserError, match="auc is your own"):
        ringdance.train(resume="run", epochs=2)
    with pytest.raises(ringdance.UserError, match="not the one that has picked"):
        ringdance.train(resume="run", epochs=2, metrics="auc")


def test_above_the_size_limit_auc_must_be_asked_for(call, lenet, monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_RANKED_VALUES", 1009)
    assert "auc and map are left out" in lenet("--out run --epochs 1").out
    assert summary("run")["val"].keys() & {"auc", "map", "macro_f1"} == {"macro_f1"}
    assert "left out" not in call("-e --resume run --metrics auc --out asked").succeeded().out
    assert {"auc", "map"} <= summary("asked")["val"].keys()


def test_the_test_split_is_scored_once_with_the_best_model(call, recorder):
    flags = [write_three_splits("data"), SMALL, "--best-metric recorded --ema-decay 0.5 --epochs 3"]
    call(flags, "--out run --stop-after-steps 4").succeeded()
    assert "test" not in summary("run")
    live = {}
    with observing(on_end=lambda run: live.update(run.model.state_dict())):
        out = call("--resume run").succeeded().out
    found = summary("run")
    assert (found["best"]["epoch"], found["test"]["count"]) == (1, 12)
    assert "test recorded" in out.splitlines()[-1]
    assert_as_scikit_learn(found["test"], *recorder.passes[-1])
    assert_close(live, load("run")["live_model"], 0)

    scored = len(recorder.passes)
    call("--resume run").succeeded()
    assert len(recorder.passes) == scored + 1  # The trial of the metric alone.
    assert summary("run")["test"] == found["test"]
    assert [r.get("test") for r in records("run", "epoch")] == [None, None, found["test"]]
    (event,) = EventAccumulator("run/tensorboard").Reload().Scalars("test/top1")
    assert event.value == pytest.approx(found["test"]["top1"])

    call("-e --resume run/best.pt --val-dir data/test --out scored").succeeded()
    assert summary("scored")["val"] | {"recorded": 0} == found["test"] | {"recorded": 0}
    assert "test" not in summary("scored")


def test_a_job_that_ends_before_the_test_leaves_it_to_the_resume(call, monkeypatch):
    flags = [write_three_splits("data"), SMALL, "--epochs 1"]
    call(flags, "--out unbroken").succeeded()
    test = Trainer.test
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "test", lambda t: signal.raise_signal(signal.SIGTERM) or test(t))
        assert call(flags, "--out run").code == 75
    assert summary("run")["status"] == "interrupted" and "test" not in summary("run")
    shutil.copytree("run", "killed")
    Path("killed/summary.json").unlink()
    for run in ("run", "killed"):
        call("--resume", run).succeeded()
        assert summary(run)["test"] == summary("unbroken")["test"]


def test_broken_images_count_in_no_score(call, own_photos, recorder):
    shutil.copytree(own_photos / "val", "held")
    cut_short(own_photos / "val/ant/0_01.jpg")
    cut_short(Path("held/bee/1_02.jpg"))
    flags = "--test-dir held --max-broken 2 --epochs 1 --metrics recorded --out run"
    assert "1_02.jpg is left out of the test" in call(own_photos, SMALL, flags).succeeded().err
    for split, seen in zip(("val", "test"), recorder.passes[-2:], strict=True):
        assert summary("run")[split]["count"] == len(seen[1]) == 14
        assert_as_scikit_learn(summary("run")[split], *seen)


@pytest.mark.parametrize("size", [(32, 32), (90, 70)], ids=["in memory", "files"])
def test_copies_of_an_image_in_one_group_do_not_narrow_the_interval(call, recorder, size):
    Path("data").mkdir()
    rows = ["file,label,split,subject"]
    for subject, split in enumerate(["train"] * 4 + ["val"] * 20 + ["test"] * 20):
        for copy in range(4 if subject == 5 else 3):
            picture(subject, size, subject).save(f"data/{subject}_{copy}.png")
            rows.append(f"{subject}_{copy}.png,{'ab'[subject % 2]},{split},{subject}")
    cut_short(Path("data/5_0.png"))
    Path("data/labels.csv").write_text("\n".join(rows))
    flags = "--group-column subject --best-metric loss --metrics recorded --max-broken 1 --epochs 1"
    call("data", SMALL, flags, "--out run").succeeded()
    intervals = summary("run")["best"]["interval"], summary("run")["test_interval"]
    for interval, seen in zip(intervals, recorder.passes[-2:], strict=True):
        losses = torch.nn.functional.cross_entropy(*seen, reduction="none")[::3].numpy()
        radius = stats.t.ppf(0.975, 19) * stats.sem(losses) / losses.mean()
        assert np.log(interval / losses.mean()) == pytest.approx([-radius, radius], rel=1e-3)


def test_multi_label_thresholds_are_chosen_on_validation_and_kept(call, recorder):
    flags = [write_multi_label("data"), SMALL, "--best-metric recorded --epochs 2"]
    call(flags, "--out run").succeeded()
    found, (*_, first, last, test) = summary("run"), recorder.passes
    of_best, of_last = load("run", "best.pt")["thresholds"], load("run")["thresholds"]
    assert of_best != of_last
    assert_as_scikit_learn(found["best"]["val"], *first, of_best)
    assert_as_scikit_learn(found["val"], *last, of_last)
    assert_as_scikit_learn(found["test"], *test, of_best)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(*last)
    assert found["val"]["loss"] == pytest.approx(loss.item())
    assert load("run")["format_version"] == 2

    torch.save(load("run") | {"thresholds": [0.0] * 4}, "all.pt")
    call("-e --resume all.pt --out scored").succeeded()
    assert_as_scikit_learn(summary("scored")["val"], *last, [0.0] * 4)
    torch.save(load("run") | {"thresholds": [0.5]}, "short.pt")
    call("-e --resume short.pt").refused("thresholds", "one for each class")


def test_a_multi_label_run_resumes_with_its_thresholds(call):
    flags = [write_multi_label("data"), SMALL, "--epochs 2"]
    call(flags, "--out unbroken").succeeded()
    call(flags, "--out run --stop-after-steps 1").succeeded()
    assert "counts from 0.5" in call("-e --resume run").succeeded().out
    call("--resume run --stop-after-steps 4").succeeded()
    call("--resume run").succeeded()
    assert "--resume has them" in call(flags, "-e --weights run").succeeded().out
    assert_bit_equal("run", "unbroken")
    assert load("run")["thresholds"] == load("unbroken")["thresholds"]
    for part in ("best", "test"):
        assert summary("run")[part] == summary("unbroken")[part]
    assert summary("run")["best"]["metric"] == "map"
