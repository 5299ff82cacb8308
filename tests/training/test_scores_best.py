"""Which model becomes best.pt, when patience ends a run, and what the closing lines warn of."""

import math
import os
import shutil
from pathlib import Path

import pytest
import torch

import ringdance
from parallel import SoloGroup
from ringdance.runs.progress import Progress, Scores
from ringdance.runs.scores import Best, Criterion
from ringdance.training import trainer
from ringdance.training.closing import score_warnings
from tests.objectives.reference import draw, own_estimates
from tests.support.pictures import picture
from tests.support.runs import load, summary

ONE_STEP_EPOCHS = "--dataset synthetic --synthetic-samples 4 -a lenet -b 4 --epochs 9 --out run"


def score_in_turn(monkeypatch, *f1s_and_losses):
    scores = (Scores(100, 50, 50.0, 99.0, loss, {"macro_f1": f1}) for f1, loss in f1s_and_losses)
    monkeypatch.setattr(trainer, "evaluate", lambda *_: next(scores))


def best_epochs(criterion, *values_and_losses):
    progress, found = Progress(10, 5), []
    for value, loss in values_and_losses:
        progress = progress.after_epoch(Scores(9, 1, value, 99, loss), None, criterion)
        found.append(progress.best.epoch)
    return found


def test_a_tie_goes_to_the_lower_loss_unless_the_run_is_of_an_earlier_release():
    scores = [(math.nan, 1), (50, 2), (50, 1), (50, 1), (49, 0), (math.nan, 0), (51, 9)]
    assert best_epochs(Criterion(breaks_ties=True), *scores) == [1, 2, 3, 3, 3, 3, 7]
    assert best_epochs(None, *scores) == [1, 2, 2, 2, 2, 2, 7]


def test_patience_counts_through_resumes_and_may_be_raised(call, monkeypatch):
    score_in_turn(monkeypatch, (50, 3), (60, 3), (55, 1), (60, 2), (59, 1), (70, 1), (1, 1))
    call(ONE_STEP_EPOCHS, "--best-metric macro_f1 --patience 3 --stop-after-steps 3").succeeded()
    assert "--patience 3 has run out" in call("--resume run").succeeded().out
    assert "nothing was left to train" in call("--resume run").succeeded().out
    found = summary("run")
    assert (found["status"], found["epochs"]) == ("finished", 5)
    assert (found["best"]["epoch"], found["best"]["value"]) == (4, 60)  # It has won the tie.
    assert load("run", "best.pt")["progress"]["val"] == found["best"]["val"]
    call("--resume run --best-metric top1").refused("--best-metric macro_f1", "cannot change")
    assert "has run out" not in call("--resume run --patience 4 --epochs 7").succeeded().out
    assert (summary("run")["epochs"], summary("run")["best"]["epoch"]) == (7, 6)


def test_a_lost_best_model_is_replaced_by_the_same_score(call, monkeypatch):
    score_in_turn(monkeypatch, (1, 1.0), (1, 2.0), (1, 3.0))
    call(ONE_STEP_EPOCHS, "--best-metric loss --patience 2").succeeded()
    assert summary("run")["best"]["epoch"] == 1
    Path("run/best.pt").unlink()
    assert "scored 1.0000 is not available" in call("--resume run").succeeded().err
    found = summary("run")
    assert (found["epochs"], found["best"]["epoch"], found["best"]["value"]) == (3, 2, 2)


def test_patience_is_the_same_when_best_pt_is_ahead_of_the_resumed_checkpoint(call, monkeypatch):
    score_in_turn(monkeypatch, (50, 1), (40, 1), (60, 1), (60, 1), (1, 1), (1, 1))
    call(ONE_STEP_EPOCHS, "--best-metric macro_f1 --patience 2 --stop-after-steps 3").succeeded()
    os.truncate("run/last.pt", 100)
    call("--resume run").succeeded()
    assert (summary("run")["epochs"], summary("run")["best"]["epoch"]) == (5, 3)


def test_a_stored_run_keeps_its_rule(call, monkeypatch):
    shutil.copytree(Path(__file__).with_name("run_of_format_1"), "run")
    score_in_turn(monkeypatch, (1, 2.0), (1, 1.0))
    call("--resume run").succeeded()
    assert (summary("run")["best"]["epoch"], summary("run")["best_top1"]) == (1, 50)


def test_a_users_metric_may_be_better_when_lower():
    errors = iter([9, 9, 3, 1, 2])  # The first two are for the metric's trial.

    def error(logits, targets):
        return torch.full_like(targets, next(errors))

    error.lower_is_better = True
    data = {"dataset": "synthetic", "synthetic_samples": 4, "batch_size": 4, "model": "lenet"}
    flags = {"best_metric": "error", "patience": 1, "val_batch_size": 9999, "out": "run"}
    found = ringdance.train(metrics={"error": error}, **data, **flags).summary
    assert (found["epochs"], found["best"]["epoch"], found["best"]["value"]) == (3, 2, 1)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--best-metric macro-f1", "Did you mean macro_f1"),
        ("--best-metric exact_match", "is for --multi-label"),
        ("--best-metric auc --enable-model-parallel", "no rank holds all logits"),
    ],
)
def test_a_score_that_the_run_lacks_is_refused_before_training(call, flags, phrase):
    call(ONE_STEP_EPOCHS, flags).refused(phrase)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("label", "flags", "phrase"),
    [("a", "--best-metric auc", "the same label"), ("", "--multi-label", "has a label")],
)
def test_so_is_one_that_the_validation_labels_leave_undefined(call, label, flags, phrase):
    rows = ["file,labels,split"]
    for number, cells in enumerate(["a,train", "b,train", f"{label},val", f"{label},val"]):
        picture(number, (32, 32), number).save(f"{number}.png")
        rows.append(f"{number}.png,{cells}")
    Path("labels.csv").write_text("\n".join(rows))
    call("labels.csv -a lenet -b 2 -j 0", flags).refused("cannot pick best.pt", phrase)


def warnings_for(logits, targets, metric):
    estimates, _ = own_estimates(logits, targets, SoloGroup())
    values = {name: estimate.value for name, estimate in estimates.items()}
    scores = Scores.from_dict(values | {"count": len(logits), "correct1": 0})
    for name, (_, interval, baseline) in estimates.items():
        scores.intervals[name] = interval
        if baseline is not None:
            scores.baselines[name] = baseline
    return " ".join(score_warnings(Best(Criterion(metric), 1, scores, 1), targets.ndim == 2))


@pytest.mark.parametrize("metric", ["top1", "loss", "balanced_accuracy", "macro_f1", "auc", "map"])
def test_the_warnings(metric):
    logits, labels = draw(600, 3, skill=3)
    assert warnings_for(logits, labels, metric) == ""
    assert "too small to choose by" in warnings_for(logits[:30], labels[:30], metric)
    constant = torch.tensor([[1.0, 0, 0]] * 600)
    assert "no better than always answering the largest" in warnings_for(constant, labels, metric)
    logits, targets = draw(600, 3, skill=3, multi_label=True)
    assert warnings_for(logits, targets, metric) == ""
    assert "no better than chance" in warnings_for(logits * 0, targets, metric)


def test_the_warnings_are_in_the_closing_lines_and_the_summary(call):
    outcome = call(ONE_STEP_EPOCHS, "--epochs 1").succeeded()
    assert summary("run")["warnings"] and not outcome.err
    assert all(warning in outcome.out for warning in summary("run")["warnings"])
