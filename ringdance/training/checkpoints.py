"""What a checkpoint holds: taking it from the live run, and putting it back."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import nn

from ringdance import models
from ringdance.data.batches import Batches
from ringdance.parallel import Group, ShardedLogits
from ringdance.runs.checkpoint_file import Checkpoint, portable
from ringdance.runs.earlier_norms import count_converted_norms
from ringdance.runs.progress import Progress
from ringdance.runtime.failures import fail_together
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.known_errors import explained
from ringdance.training.guards.overflow import diverged
from ringdance.training.head_state import HeadState
from ringdance.training.output import NoOutput, write_checkpoints
from ringdance.training.plan import BULKY_SECTIONS, RunPlan
from ringdance.training.step import TrainStep
from ringdance.utils import UserError, first_line

_PROBE_IMAGES = 4


class Stateful(Protocol):
    """A part of a run that saves its own state, in a section of the checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state, as tensors and plain values. All ranks call it."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from rank 0's state."""


class Checkpointer:
    """Saves and restores the model, the `step` and the other `parts`. All ranks call each method.

    `parts` are named by their sections. To save something new, add it there.
    """

    def __init__(
        self,
        plan: RunPlan,
        batches: Batches,
        step: TrainStep,
        parts: Mapping[str, Stateful],
        group: Group,
        output: NoOutput,
    ) -> None:
        self._plan, self._batches, self._step, self._parts = plan, batches, step, parts
        self._group, self._output = group, output

    def restore(self) -> None:
        """Seed this rank, and load all of a resumed run but the weights, which the model has."""
        plan = self._plan
        position = [plan.settings.seed, self._group.rank, plan.progress.step]
        torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))
        self._step.steps_taken = plan.progress.step
        if plan.checkpoint is not None:
            self._broadcast_training_state(plan.checkpoint)
            with _loading_training_state():
                self._load_shared_state(plan.checkpoint)
                # What is each rank's own, such as BatchNorm's statistics, suits no other number.
                if len(plan.checkpoint["ranks"]) == self._group.size:
                    self._load_own_state(plan.checkpoint)

    def _broadcast_training_state(self, checkpoint: Checkpoint) -> None:
        """As objects, so that the optimizer's state reaches every rank bit for bit."""
        sections = cast(dict[str, Any], checkpoint)
        names = sections.keys() & (BULKY_SECTIONS - {"model"})
        sections.update(self._group.broadcast_object({name: sections[name] for name in names}))

    def _load_shared_state(self, checkpoint: Checkpoint) -> None:
        head = self._head()
        if head:
            head.load(checkpoint, "optimizer", self._plan.stored_head)
            head.load(checkpoint, "live_model", self._plan.stored_head)
        sections = cast(dict[str, Any], checkpoint)
        self._step.load_state_dict(sections)
        for name, part in self._parts.items():
            if name in sections:
                part.load_state_dict(sections[name])
        if "live_model" in checkpoint:  # The average has already started from "model".
            models.load_weights(self._step.model, checkpoint["live_model"])

    def _load_own_state(self, checkpoint: Checkpoint) -> None:
        own, device = self._group.scatter_object(checkpoint["ranks"]), self._step.device
        stored_strategy = checkpoint["settings"].get("strategy", "allreduce")
        self._step.load_own_state(own, stored_strategy == self._plan.settings.strategy)
        torch.set_rng_state(own["random"]["cpu"])
        if device.type == "cuda" and "cuda" in own["random"]:
            torch.cuda.set_rng_state(own["random"]["cuda"], device)

    def _head(self) -> HeadState | None:
        return HeadState.of(self._step.model, self._plan.settings, self._group)

    def save(self, progress: Progress, in_background: bool = False) -> None:
        """Gather the run's state, which rank 0 writes. It changes nothing in the live run.

        In the background, it returns once rank 0 has a copy in host memory.
        """
        with HEARTBEAT.doing("saving", patient=True):
            with fail_together(self._group):
                self._output.writer.finish()
            training_state = self._training_state()
            with self._step.evaluation_model() as model:
                content = self._scored_model(model, progress)
                cast(dict[str, Any], content).update(self._step.state_dict() | training_state)
                head = self._head()
                if head and head.needs_collecting:
                    head.collect(content, self._output.checkpoint_folder, progress.step)
                with fail_together(self._group):
                    if self._group.rank == 0:
                        self._refuse_diverged(model, content, progress)
                    write_checkpoints(self._output, content, progress.is_best, in_background)

    def _training_state(self) -> dict[str, Any]:
        """The sections that must be taken before the model is swapped for the scored one."""
        sections: dict[str, Any] = {"ranks": self._group.gather_object(self._own_state())}
        for name, part in self._parts.items():
            state = part.state_dict()
            if state:
                sections[name] = state
        if self._step.average:  # Training goes on from other weights than the scored ones.
            with self._step.pooled_model() as model:
                live = model.state_dict()
                for name, buffer in model.named_buffers():
                    if name in live:
                        live[name] = buffer.clone()
                sections["live_model"] = live
        return sections

    def _own_state(self) -> dict[str, Any]:
        random = {"cpu": torch.get_rng_state()}
        if self._step.device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self._step.device)
        # A copy: the live tensors are pooled and swapped before the file is written.
        return portable(self._step.own_state() | {"random": random}, copy=True)

    def _scored_model(self, model: nn.Module, progress: Progress) -> Checkpoint:
        resolved, data = self._plan.resolved, self._batches.data
        content = Checkpoint(
            model=model.state_dict(),
            classes=data.classes,
            preprocessing=self._plan.preprocessing.describe(),
            settings=resolved.settings.model_dump(exclude_none=True),
            rate_rule=resolved.rate_rule,
            derivation=resolved.derivation,
            data_digest=data.digest,
            run_id=self._plan.run_id,
            converted_norms=count_converted_norms(model),
            decoded_size=data.decoded_size,
        )
        cast(dict[str, Any], content).update(progress.sections())
        return content

    @torch.no_grad()
    def _refuse_diverged(self, model: nn.Module, content: Checkpoint, progress: Progress) -> None:
        # Skipped steps keep exploded weights finite, so the outputs must be tried as well.
        output = model(self._batches.first_inputs(_PROBE_IMAGES))
        if isinstance(output, ShardedLogits):
            output = output.features
        if not all(tensor.isfinite().all() for tensor in (*content["model"].values(), output)):
            raise diverged(progress.step)


@contextlib.contextmanager
def _loading_training_state() -> Iterator[None]:
    """Explain a failure to load the parts whose layout depends on the network and the strategy."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if explained(error):  # Such as lack of memory.
            raise
        detail = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(
            f"The checkpoint's training state does not fit its own settings ({detail}).\n"
            "Name an unchanged checkpoint, or start a new run from this one with --weights."
        ) from error
