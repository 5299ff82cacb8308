"""A stored run's model with its validation images, for tools that look at each answer."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ringdance.config.settings import Overrides
from ringdance.data.batches import MicroBatch
from ringdance.runtime.precision import at_least_float32
from ringdance.training.run import open_alone
from ringdance.training.trainer import Trainer


@contextlib.contextmanager
def open_for_validation(checkpoint: Path, typed: Overrides) -> Iterator[Trainer]:
    """Load a checkpoint's whole model and its data in this process alone. Nothing is written.

    `typed` are settings that replace the run's own, and the user's code that may be imported.
    """
    # One process holds all classes, and the answers need none of the run's further metrics.
    whole_model = {"enable_model_parallel": False, "metrics": ()}
    flags = typed | whole_model | {"resume": str(checkpoint), "evaluate": True}
    with open_alone(flags) as trainer:
        yield trainer


def validation_logits(trainer: Trainer) -> Iterator[tuple[MicroBatch, Tensor]]:
    """Yield each validation batch with the model's logits for it (N x classes)."""
    with trainer.step.evaluation_model() as model:
        for batch in trainer.batches.val():
            with torch.no_grad(), trainer.step.autocast():
                logits = at_least_float32(model(batch.inputs))
            yield batch, logits
