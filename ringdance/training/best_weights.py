"""Putting best.pt's model in the place of the live one for a while, to score the test split."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from ringdance.config.settings import Settings
from ringdance.parallel import Group
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.runs.folder import RunFolder
from ringdance.runs.networks import load_stored_weights
from ringdance.runs.open_checkpoint import OpenCheckpoint, open_checkpoint
from ringdance.runtime.failures import fail_together
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.training.head_state import HeadState, move_head, take_out_head
from ringdance.training.model import broadcast_parameters
from ringdance.training.step import TrainStep
from ringdance.utils import RunError, UserError, first_line


@contextlib.contextmanager
def best_weights(
    step: TrainStep, settings: Settings, group: Group, folder: RunFolder | None
) -> Iterator[list[float] | None]:
    """Give every rank's model the weights of best.pt in rank 0's `folder`, within this context.

    It gives that model's thresholds, if it has any. All ranks enter it.
    """
    with step.evaluation_model() as model, torch.no_grad():
        tensors = [*model.parameters(), *model.buffers()]
        live = [tensor.to("cpu", copy=True) for tensor in tensors]  # A GPU may have no room.
        try:
            with HEARTBEAT.doing("loading best.pt", patient=True):
                thresholds = _load(model, settings, group, folder)
            yield thresholds
        finally:
            for tensor, values in zip(tensors, live, strict=True):
                tensor.copy_(values)


def _load(
    model: nn.Module, settings: Settings, group: Group, folder: RunFolder | None
) -> list[float] | None:
    content, stored_head = Checkpoint(), None
    with contextlib.ExitStack() as open_files:
        with fail_together(group):
            if folder:
                opened = _open_best(folder)
                open_files.callback(opened.head_files.close)
                content = opened.content
                stored_head = take_out_head(content, folder.best, settings, opened.head_files)
        head = HeadState.of(model, settings, group)
        if head:
            if stored_head:
                move_head(content, head.name, stored_head)
            head.load(content, "model", stored_head)
    with fail_together(group):
        if folder:
            load_stored_weights(model, settings.arch, content["model"], str(folder.best))
    broadcast_parameters(model, group)
    return group.broadcast_object(content.get("thresholds"))


def _open_best(folder: RunFolder) -> OpenCheckpoint:
    try:
        return open_checkpoint(folder.best)
    except UserError as error:
        raise RunError(
            f"The test split cannot be scored: {first_line(error).rstrip('.')}.\n"
            "The run is saved. Resume it, which puts the best model that is left into best.pt."
        ) from error
