"""What a checkpoint holds: taking it from the live run, and putting it back."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ringdance import models
from ringdance.data.batches import Batches
from ringdance.data.images import ImageData
from ringdance.parallel import Group, ShardedLogits
from ringdance.runs.background_write import BackgroundWrite
from ringdance.runs.checkpoint_file import Checkpoint, best_part, portable, write_checkpoint
from ringdance.runs.earlier_norms import count_converted_norms
from ringdance.runs.folder import RunFolder
from ringdance.runs.head_files import remove_unused_folders
from ringdance.runs.progress import Progress
from ringdance.runtime.failures import fail_together
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.known_errors import explained
from ringdance.training.head_state import HeadState
from ringdance.training.plan import RunPlan
from ringdance.training.step import TrainStep, diverged
from ringdance.training.train_metrics import TrainMetrics
from ringdance.utils import UserError

_PROBE_IMAGES = 4


@dataclass(frozen=True)
class Checkpoints:
    """All ranks call each method. Only rank 0 has a `folder`, and writes."""

    folder: RunFolder | None
    start: RunPlan
    batches: Batches
    strategy: TrainStep
    report: TrainMetrics
    group: Group
    writer: BackgroundWrite = field(default_factory=BackgroundWrite)

    def restore(self) -> None:
        """Set up all but the model's shared weights, which the network already has."""
        position = [self.start.resolved.settings.seed, self.group.rank, self.start.progress.step]
        torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))
        self.strategy.steps_taken = self.start.progress.step
        if self.start.checkpoint is not None:
            with _loading_training_state():
                self._load(self.start.checkpoint)

    def _load(self, checkpoint: Checkpoint) -> None:
        device = self.strategy.device
        for section in ("optimizer", "live_model"):
            if head := self._head:
                head.load(checkpoint, section, self.start.stored_head)
        self.strategy.load_state_dict(checkpoint)
        self.report.load_state_dict(checkpoint["report"])
        if "live_model" in checkpoint:  # The average has already started from "model".
            models.load_weights(self.strategy.model, checkpoint["live_model"])
        if len(checkpoint["ranks"]) == self.group.size:
            own = self.group.scatter_object(checkpoint["ranks"])
            before = checkpoint["settings"].get("strategy", "allreduce")
            self.strategy.load_own_state(own, before == self.start.resolved.settings.strategy)
            torch.set_rng_state(own["random"]["cpu"])
            if device.type == "cuda" and "cuda" in own["random"]:
                torch.cuda.set_rng_state(own["random"]["cuda"], device)

    @property
    def _head(self) -> HeadState | None:
        return HeadState.of(self.strategy.model, self.start.resolved.settings, self.group)

    def save(self, progress: Progress, in_background: bool = False) -> None:
        """In the background, it returns once rank 0 has a copy in host memory."""
        with HEARTBEAT.doing("saving", patient=True):
            with fail_together(self.group):
                self.writer.finish()
            self._save(progress, in_background)

    def _save(self, progress: Progress, in_background: bool) -> None:
        ranks = self.group.gather_object(self._own_state())
        report, live = self.report.state_dict(), self._live_model()
        with self.strategy.evaluation_model() as model:
            scored = self._scored_model(model, progress)
            content: Checkpoint = (
                scored | self.strategy.state_dict() | live | {"report": report, "ranks": ranks}
            )
            if (head := self._head) and head.needs_collecting:
                head.collect(content, self.folder, progress.step)
            with fail_together(self.group):
                if self.folder:
                    self._refuse_diverged(model, content["model"], progress)
                    content = portable(content, copy=in_background)
                    write = functools.partial(_write, self.folder, content, progress.is_best)
                    if in_background:
                        self.writer.start(write)
                    else:
                        write()

    def _scored_model(self, model: nn.Module, progress: Progress) -> Checkpoint:
        resolved, data = self.start.resolved, self.batches.data
        return {
            "model": model.state_dict(),
            "classes": data.classes,
            "preprocessing": self.start.preprocessing.describe(),
            "settings": resolved.settings.model_dump(exclude_none=True),
            "rate_rule": resolved.rate_rule,
            "derivation": resolved.derivation,
            "progress": progress.state_dict(),
            "data_digest": data.digest,
            "run_id": self.start.run_id,
            "converted_norms": count_converted_norms(model),
            "decoded_size": data.image_size if isinstance(data, ImageData) else None,
        }

    def _live_model(self) -> Checkpoint:
        """The weights that training goes on from, if they are not the scored ones."""
        if not self.strategy.average:
            return {}
        with self.strategy.pooled_model() as model:
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
            return {"live_model": {n: buffers.get(n, t) for n, t in model.state_dict().items()}}

    def _own_state(self) -> dict[str, Any]:
        random = {"cpu": torch.get_rng_state()}
        if self.strategy.device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self.strategy.device)
        # A copy: the live tensors are pooled and swapped before the file is written.
        return portable(self.strategy.own_state() | {"random": random}, copy=True)

    @torch.no_grad()
    def _refuse_diverged(self, model: nn.Module, state: Checkpoint, progress: Progress) -> None:
        # Skipped steps keep exploded weights finite, so the outputs must be tried as well.
        output = model(self.batches.first_inputs(_PROBE_IMAGES))
        output = output.features if isinstance(output, ShardedLogits) else output
        if not all(tensor.isfinite().all() for tensor in (*state.values(), output)):
            raise diverged(progress.step)


@contextlib.contextmanager
def _loading_training_state() -> Iterator[None]:
    """Explain a failure to load the parts whose layout depends on the network and the strategy."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if explained(error):  # Such as lack of memory.
            raise
        detail = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(
            f"The checkpoint's training state does not fit its own settings ({detail}).\n"
            "Name an unchanged checkpoint, or start a new run from this one with --weights."
        ) from error


def _write(folder: RunFolder, content: Checkpoint, is_best: bool) -> None:
    with folder.writing():
        if is_best:
            write_checkpoint(folder.best, best_part(content))
        write_checkpoint(folder.last, content, folder.previous)
        if not folder.is_staged:
            note_last_save(folder.last, content["progress"]["step"])
        remove_unused_folders(folder.path)


def note_last_save(file: Path, step: int) -> None:
    """For the watchdog, which says what is kept as soon as a signal comes."""
    HEARTBEAT.last_save = f"step {step} in {file}"
