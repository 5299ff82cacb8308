"""What a checkpoint holds: taking it from the live run, and putting it back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

import models
from parallel import Group
from ringdance.data.batches import Batches
from ringdance.training.checkpoint_file import Checkpoint, portable, write_checkpoint
from ringdance.training.failures import together
from ringdance.training.progress import Progress
from ringdance.training.report import Report
from ringdance.training.run_folder import RunFolder
from ringdance.training.start import Start
from ringdance.training.strategy import DIVERGENCE_REMEDY, Strategy
from utils import RunError

_PROBE_IMAGES = 4


@dataclass(frozen=True)
class Checkpoints:
    """All ranks call each method. Only rank 0 has a `folder`, and writes."""

    folder: RunFolder | None
    start: Start
    batches: Batches
    strategy: Strategy
    report: Report
    group: Group

    def restore(self) -> None:
        """Set up all but the model's shared weights, which the network already has."""
        checkpoint, device = self.start.checkpoint, self.strategy.device
        position = [self.start.resolved.settings.seed, self.group.rank, self.start.progress.step]
        torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))
        if checkpoint is None:
            return
        self.strategy.load_state_dict(checkpoint)
        self.report.load_state_dict(checkpoint["report"])
        if "live_model" in checkpoint:  # The average has already started from "model".
            models.load_weights(self.strategy.model, checkpoint["live_model"])
        if len(checkpoint["ranks"]) == self.group.size:
            own = checkpoint["ranks"][self.group.rank]
            for name, buffer in self.strategy.model.named_buffers():
                buffer.copy_(own["buffers"][name])
            if self.strategy.average:
                for name, buffer in own.get("averaged_buffers", {}).items():
                    self.strategy.average.buffers[name].copy_(buffer)
            torch.set_rng_state(own["random"]["cpu"])
            if device.type == "cuda" and "cuda" in own["random"]:
                torch.cuda.set_rng_state(own["random"]["cuda"], device)
        checkpoint.clear()  # Or each rank would hold a second model and optimizer to the end.

    def save(self, progress: Progress) -> None:
        ranks = self.group.gather_object(self._own_state())
        report, live = self.report.state_dict(), self._live_model()
        with self.strategy.evaluation_model() as model, together(self.group):
            if self.folder is None:
                return
            self._refuse_diverged(model, progress)
            weights = portable(self._scored_model(model, progress))
            rest = {**self.strategy.state_dict(), **live, "report": report, "ranks": ranks}
            with self.folder.writing():
                if progress.is_best:
                    write_checkpoint(self.folder.best, weights)
                write_checkpoint(self.folder.last, weights | portable(rest), self.folder.previous)

    def _scored_model(self, model: nn.Module, progress: Progress) -> Checkpoint:
        resolved = self.start.resolved
        return {
            "model": model.state_dict(),
            "classes": self.batches.data.classes,
            "preprocessing": self.start.preprocessing.describe(),
            "settings": resolved.settings.model_dump(exclude_none=True),
            "rate_rule": resolved.rate_rule,
            "derivation": resolved.derivation,
            "progress": progress.state_dict(),
            "data_digest": self.batches.data.digest,
            "run_id": self.start.run_id,
        }

    def _live_model(self) -> Checkpoint:
        """The weights that training goes on from, if they are not the scored ones."""
        if not self.strategy.average:
            return {}
        with self.strategy.pooled_model() as model:
            state = model.state_dict() if self.folder else {}
            return {"live_model": {name: t.to("cpu", copy=True) for name, t in state.items()}}

    def _own_state(self) -> dict[str, Any]:
        random = {"cpu": torch.get_rng_state()}
        if self.strategy.device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self.strategy.device)
        buffers = {name: buffer.clone() for name, buffer in self.strategy.model.named_buffers()}
        average = self.strategy.average
        averaged = {n: b.clone() for n, b in average.buffers.items()} if average else {}
        own = {"buffers": buffers, "random": random}
        return portable(own | {"averaged_buffers": averaged} if averaged else own)

    @torch.no_grad()
    def _refuse_diverged(self, model: nn.Module, progress: Progress) -> None:
        # Skipped steps keep exploded weights finite, so the outputs must be tried as well.
        tensors = [*model.state_dict().values(), model(self.batches.first_inputs(_PROBE_IMAGES))]
        if not all(tensor.isfinite().all() for tensor in tensors):
            cause = f"At step {progress.step} the model gives NaN or infinity, so it is not saved."
            raise RunError(f"{cause}\n{DIVERGENCE_REMEDY}")
