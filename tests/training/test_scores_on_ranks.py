"""The scores are the same on 1, 2 and 3 ranks, also where a rank gets no batch."""

import pytest
import torch

from parallel import SoloGroup
from ringdance.registry import METRICS
from tests.objectives.reference import assert_as_scikit_learn, hard_cases, own_estimates
from tests.support.launch import mpirun, on_ranks
from tests.support.runs import assert_close, load, summary, train
from tests.training.test_scores import SMALL, write_multi_label, write_three_splits
from tests.training.test_sharded_runs import treat_the_head_as_large

# Validation and the test split have two or three batches.
COMMON = f"{SMALL} --precision fp64 --epochs 2"
SINGLE = "single --test-dir single/test"
RUNS = {
    "plain": f"{SINGLE} --best-metric auc",
    "multi": "multi/labels.csv --multi-label --group-column subject --tta flip",
    "sharded": f"{SINGLE} --enable-model-parallel --strategy zero --ema-decay 0.5",
}


class Falling:
    def __init__(self):
        self.calls = 0

    def sums(self, logits, targets):
        return torch.ones(1)

    def compute(self, total):
        self.calls += 1
        return -self.calls


def score(group):
    found = {}
    for name, case in hard_cases().items():
        estimates, thresholds = own_estimates(*case, group)
        found[name] = {score: each.value for score, each in estimates.items()}, thresholds
    torch.save(found, f"{group.size}-{group.rank}.pt")
    for name, flags in RUNS.items():
        if group.size != 2 or name == "multi":
            train(group, COMMON, flags, f"--out {name}-{group.size}")


def score_on_two_and_three(world):
    pair = world.split(int(world.rank < 2))
    if pair.size == 2:
        score(pair)
    score(world)
    train(world, COMMON, RUNS["multi"], "--out moved --stop-after-steps 4")

    # Here best.pt is not the last model, and each rank has its own weights and statistics.
    with METRICS.holding("falling", Falling):
        flags = "-a quicknet --strategy gossip --best-metric falling --patience 1"
        train(world, COMMON, SINGLE, flags, "--out gossip")
    # Nor here, where the learning rate ruins the model, and the classifier lies in files.
    treat_the_head_as_large()
    train(world, COMMON, RUNS["sharded"], "--best-metric loss --out large --stop-after-steps 3")
    train(world, "--resume large --lr 5")


@pytest.mark.slow
def test_one_two_and_three_ranks_give_scikit_learns_scores(call):
    write_three_splits("single")
    write_multi_label("multi")
    score(SoloGroup())
    on_ranks(mpirun(3), score_on_two_and_three).succeeded()
    call("--resume moved").succeeded()
    alone = torch.load("1-0.pt")
    for name, (scores, thresholds) in alone.items():
        assert_as_scikit_learn(scores, *hard_cases()[name], thresholds)
    for rank in ("2-0", "2-1", "3-0", "3-1", "3-2"):
        assert torch.load(f"{rank}.pt") == alone

    runs = [(f"{name}-3", name) for name in RUNS] + [("multi-2", "multi"), ("moved", "multi")]
    for run, name in runs:
        first = summary(f"{name}-1")
        for part in first.keys() & {"val", "val_tta", "test"}:
            assert summary(run)[part] == pytest.approx(first[part], abs=1e-9, rel=0)
        assert summary(run)["best"]["epoch"] == first["best"]["epoch"]
        assert summary(run)["best"]["interval"] == pytest.approx(first["best"]["interval"])
        assert summary(run)["test_interval"] == pytest.approx(first["test_interval"])
    assert_close(load("multi-3")["thresholds"], load("multi-1")["thresholds"], 1e-9)
    assert summary("sharded-3")["test"].keys() & {"auc", "macro_f1"} == {"macro_f1"}

    for run in ("gossip", "large"):
        assert summary(run)["best"]["epoch"] < summary(run)["epochs"]
        call(f"-e --resume {run}/best.pt --val-dir single/test --out {run}-scored").succeeded()
        expected = summary(f"{run}-scored")["val"]
        assert {name: summary(run)["test"][name] for name in expected} == pytest.approx(expected)
