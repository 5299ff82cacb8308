"""Checks of whole runs under local steps and gossip. They share the launches of test_strategies."""

from unittest import mock

import pytest
import torch

from parallel import own_weights
from ringdance.training.trainer import Trainer
from tests.support.runs import assert_close, load, summary, train

SMALL = "-a quicknet --image-size 16 --precision fp64 --global-batch-size 12 --lr 0.2 --quiet"


def check_the_mean_is_reduced_once_in_an_epoch(group, data):
    """For the plain view, the further views, the distance and the checkpoint together."""
    counts, runs_of = [], own_weights.runs_of

    def counting(*arguments):
        counts.append(1)
        return runs_of(*arguments)

    with mock.patch.object(own_weights, "runs_of", counting):
        train(group, data, SMALL, "--strategy gossip --tta flip --epochs 2 --out once")
    assert len(counts) == 1 + 2  # The first is for the checkpoint of step 0.


def check_the_statistics_are_the_averaged_models(group, data):
    """The last norm's running mean is that of what the saved model gives it on the last epoch."""
    seen, save = [], Trainer.save

    def look_and_save(trainer):
        save(trainer)
        if not trainer.progress.step:
            return
        with trainer.step.evaluation_model() as model, torch.no_grad():
            kept = {name: buffer.clone() for name, buffer in model.named_buffers()}
            norms = [(n, m) for n, m in model.named_modules() if hasattr(m, "running_mean")]
            name, norm = norms[-1]
            inputs = []
            hook = norm.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
            model.train()
            for batch in trainer.batches.train(0, 0):
                model(batch.passes[0].inputs)
            hook.remove()
        mean = group.sum_(torch.cat(inputs).mean((0, 2, 3))) / group.size
        assert_close(kept[f"{name}.running_mean"], mean, 1e-9)
        seen.append((name, mean))

    with mock.patch.object(Trainer, "save", look_and_save):
        train(group, data, SMALL, "--strategy local --local-steps 2 --epochs 1 --out measured")
    ((name, mean),), saved = seen, load("measured")
    assert_close(saved["model"][f"{name}.running_mean"], mean, 1e-9)
    of_ranks = torch.stack([own["buffers"][f"{name}.running_mean"] for own in saved["ranks"]])
    assert (of_ranks.mean(0) - mean).abs().max() > 1e-3
    train(group, "--resume measured -e --out scored --quiet")
    assert summary("scored")["val"] == pytest.approx(summary("measured")["val"], rel=1e-9)
