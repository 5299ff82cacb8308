"""A user's code within the loop: at its start, after each step and epoch, and at its end."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ringdance.config.settings import Settings
from ringdance.data.batches import Batch
from ringdance.parallel import Group
from ringdance.registry import CALLBACKS
from ringdance.registry.plugins import instantiated
from ringdance.runs.history import Record
from ringdance.runs.progress import Progress
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.stop import StopController
from ringdance.training.plan import RunPlan
from ringdance.training.step import StepOutcome, TrainStep
from ringdance.training.train_metrics import TrainMetrics
from ringdance.utils import UserError, warn

_EVENTS = ("on_start", "on_step", "on_epoch", "on_end")


class RunState:
    """What a callback sees of the run on this rank, and how it logs or asks to stop."""

    model: nn.Module
    """The network that is being trained. Its frozen parameters cannot be unfrozen."""
    optimizers: list[torch.optim.Optimizer]
    """Its optimizer, and under Muon a second one. ringdance sets their learning rates."""
    settings: Settings
    """The run's settings, by the names of their TOML keys."""
    group: Group
    """The ranks, with `rank` and `size`."""
    lr: float
    """The learning rate of the latest step."""
    batch: Batch | None
    """In `on_step`, this rank's part of the step's batch."""
    record: Record
    """In `on_epoch`, the epoch's record as metrics.jsonl will have it."""
    folder: Path | None
    """The run's folder."""
    summary: dict[str, Any]
    """In `on_end`, what summary.json holds."""

    def __init__(
        self, plan: RunPlan, step: TrainStep, log: TrainMetrics, stop: StopController, group: Group
    ) -> None:
        self.model, self.settings, self.group = step.model, plan.settings, group
        self.optimizers, self.progress = step.optimizer.parts, plan.progress
        self.outcome: StepOutcome | None = None
        self.lr, self.batch, self.record, self.folder, self.summary = 0.0, None, {}, None, {}
        self._log, self._stop = log, stop

    @property
    def rank(self) -> int:
        """The number of this process among the ranks. Write files on rank 0 alone."""
        return self.group.rank

    @property
    def step(self) -> int:
        """How many steps the run has taken in all."""
        return self.progress.step

    @property
    def epoch(self) -> float:
        """How many epochs the run has trained, with the fraction of the current one."""
        return self.progress.epochs_done

    @property
    def val(self) -> dict[str, float]:
        """The latest validation's scores, such as `top1`. It is empty before the first one."""
        return self.progress.val.as_dict() if self.progress.val else {}

    @property
    def loss(self) -> float:
        """This rank's mean loss in the latest step, or NaN. Reading it waits for the GPU."""
        if self.outcome is None:
            return float("nan")
        loss, _, samples, _ = self.outcome.sums
        return (loss / samples).item()

    @property
    def grad_norm(self) -> float:
        """The gradient's norm before clipping in the latest step. Reading it waits for the GPU."""
        return float(self.outcome.gradient_norm) if self.outcome else float("nan")

    def log(self, **values: float | Tensor) -> None:
        """Add numbers to the next record, under `logged`. Rank 0's latest values are kept."""
        for name, value in values.items():
            self._log.logged[name] = float(value.detach() if isinstance(value, Tensor) else value)

    def stop(self) -> None:
        """Ask all ranks to save a checkpoint and stop. It is enough that one rank asks."""
        self._stop.ask()


class Callback:
    """Code that runs on every rank during training. Any object with one of these methods serves.

    A callback that also has `state_dict()` and `load_state_dict(state)` is saved and resumed.
    """

    def on_start(self, run: RunState) -> None:
        """Run before this call's first step. After a resume, the callback has its stored state."""

    def on_step(self, run: RunState) -> None:
        """Run after each optimizer step."""

    def on_epoch(self, run: RunState) -> None:
        """Run after each epoch and its validation, if it has one, before the checkpoint."""

    def on_end(self, run: RunState) -> None:
        """Run once training has finished or stopped, and all is saved."""


class Callbacks:
    """The callbacks of one call, in the order in which they were named."""

    def __init__(
        self,
        names: Sequence[str],
        plan: RunPlan,
        step: TrainStep,
        log: TrainMetrics,
        stop: StopController,
        group: Group,
    ) -> None:
        self._by_name = {name: _find(name) for name in names}
        self._run, self._stop = RunState(plan, step, log, stop, group), stop
        self._frozen = {n: p for n, p in step.model.named_parameters() if not p.requires_grad}
        self._may_warn = group.rank == 0

    def on_start(self, folder: Path | None) -> None:
        """Tell the callbacks that training begins or goes on. All ranks call it."""
        self._run.folder = folder
        if self._by_name:
            with HEARTBEAT.doing("running callbacks", patient=True):
                self._call("on_start")
                self._stop.agree_now()

    def on_step(self, progress: Progress, lr: float, batch: Batch, outcome: StepOutcome) -> None:
        """Tell the callbacks of a step."""
        if self._by_name:
            run = self._run
            run.progress, run.lr, run.batch, run.outcome = progress, lr, batch, outcome
            self._call("on_step")
            run.batch = None

    def on_epoch(self, progress: Progress, record: Record) -> None:
        """Tell the callbacks of an epoch's end. All ranks call it."""
        if self._by_name:
            self._run.progress, self._run.record = progress, record
            with HEARTBEAT.doing("running callbacks", patient=True):
                self._call("on_epoch")
                self._stop.agree_now()

    def on_end(self, progress: Progress, summary: dict[str, Any]) -> None:
        """Tell the callbacks that training is over."""
        self._run.progress, self._run.summary = progress, summary
        with HEARTBEAT.doing("running callbacks", patient=True):
            self._call("on_end")

    def _call(self, event: str) -> None:
        for callback in self._by_name.values():
            if hasattr(callback, event):
                getattr(callback, event)(self._run)
        if not self._run.model.training:  # A callback has scored it.
            self._run.model.train()
        self._keep_frozen()

    def _keep_frozen(self) -> None:
        """The optimizer and the strategy hold only the parameters that were trainable at first."""
        for name, parameter in self._frozen.items():
            if not parameter.requires_grad:
                continue
            parameter.requires_grad_(False)
            if self._may_warn:
                self._may_warn = False
                warn(
                    f"a callback has unfrozen {name}, but it stays frozen for the whole run. "
                    "To train more layers, start a second run with weights= of this one."
                )

    def state_dict(self) -> dict[str, Any]:
        """Return the state of those callbacks that have one."""
        states = {}
        for name, callback in self._by_name.items():
            if hasattr(callback, "state_dict"):
                states[name] = _storable(callback.state_dict(), name)
        return states

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Give each callback its stored state. One that is new to the run starts afresh."""
        for name in self._by_name.keys() & state.keys():
            self._by_name[name].load_state_dict(state[name])


def _find(name: str) -> Any:
    callback = instantiated(CALLBACKS.get(name), f"the callback {name}")
    if not any(hasattr(callback, event) for event in _EVENTS):
        raise UserError(
            f"The callback {name} has none of the methods {', '.join(_EVENTS)}.\n"
            "Give a class or an object that has at least one, each with the argument run."
        )
    for method in dir(callback):
        if method.startswith("on_") and callable(getattr(callback, method)):
            _check_method(callback, method, name)
    if hasattr(callback, "state_dict") and not hasattr(callback, "load_state_dict"):
        raise UserError(
            f"The callback {name} has a state_dict, but no load_state_dict to resume it.\n"
            "Add that method."
        )
    return callback


def _check_method(callback: Any, method: str, name: str) -> None:
    if method not in _EVENTS:
        raise UserError(
            f"The callback {name} has a method {method}, which ringdance would never call.\n"
            f"Name it one of {', '.join(_EVENTS)}, or without on_ if it is a helper."
        )
    try:
        inspect.signature(getattr(callback, method)).bind(None)
    except TypeError:
        raise UserError(
            f"The method {method} of the callback {name} does not take one argument.\n"
            f"Write it as def {method}(self, run)."
        ) from None


def _storable(value: Any, name: str) -> Any:
    """A checkpoint is read without running code, so any other type would make it unreadable."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return {_storable(key, name): _storable(item, name) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_storable(item, name) for item in value)
    if type(value) not in (bool, int, float, str, type(None), Tensor, nn.Parameter):
        raise UserError(
            f"The state of the callback {name} holds a {type(value).__name__}, which a checkpoint "
            "cannot.\nReturn only numbers, text, tensors, and lists and dicts of them."
        )
    return value
