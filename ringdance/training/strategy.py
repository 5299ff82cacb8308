"""One optimizer step: accumulation, reduction, loss scaling and clipping, in that order."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel import AdasumReducer, GradientReducer, Group, ShardedLinear, ShardedLogits
from parallel.group import mean_over_ranks
from ringdance.data.batches import Batch
from ringdance.training.averaging import Average
from ringdance.training.failures import AgreedFailure
from ringdance.training.optimizers import Optimizer
from ringdance.training.precision import LossScale, at_least_float32, autocast
from ringdance.training.settings import Settings
from utils import RunError

# More than it takes the loss scale to fall from its largest value to one.
MOST_SKIPS_IN_A_ROW = 30
DIVERGENCE_REMEDY = (
    "The last good checkpoint is untouched. Resume it with a lower --lr, a longer "
    "--warmup-epochs, --clip-grad-norm, or --precision fp32."
)


class StepOutcome(NamedTuple):
    """`sums` (3, float64): this rank's loss, correct answers and samples. Zero if skipped."""

    sums: Tensor
    skipped: bool


class Strategy:
    """Turns a batch into the next weights, the same on all ranks."""

    def __init__(self, model: nn.Module, settings: Settings, group: Group) -> None:
        self.model = model.train()
        self.optimizer = Optimizer(model, settings)
        self.loss_scale = LossScale() if settings.precision == "fp16" else None
        self.average = Average(model) if settings.ema_decay or settings.ema_span else None
        self.skipped_steps = 0
        self._skips_in_a_row = 0
        self._settings, self._group = settings, group
        self.steps_taken = 0
        self.head = next((m for m in model.modules() if isinstance(m, ShardedLinear)), None)
        shards = set(self.head.parameters()) if self.head else set()
        self._parameters = [p for p in model.parameters() if p.requires_grad and p not in shards]
        self.device = self._parameters[0].device
        self._reducer = _make_reducer(self._parameters, settings, group)
        self._buffers = list(model.buffers())
        self._buffers_before = [buffer.clone() for buffer in self._buffers]

    def step(self, batch: Batch, rate: float) -> StepOutcome:
        scale = self.loss_scale.value if self.loss_scale else 1.0
        _copy_all(self._buffers_before, self._buffers)
        if self.head and (share := self._settings.head_sample_rate) < 1:
            labels = torch.cat([target for one in batch.passes for target, _ in one.targets])
            self.head.sample_classes(labels, share, self._settings.seed << 32 | self.steps_taken)
        self.steps_taken += 1
        sums = self._compute_gradients(batch, scale)
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        limit = self._settings.clip_grad_norm
        of_head = self.head.gradient_norm(exact=bool(limit)) if self.head else 0.0
        norm = math.hypot(nn.utils.get_total_norm(gradients, foreach=True).item(), of_head) / scale
        # The gradient is already reduced, so all ranks take the same branch.
        skipped = not math.isfinite(norm)
        if self.loss_scale:
            self.loss_scale.update(overflowed=skipped)
        if skipped:
            self._skip()
            return StepOutcome(sums.zero_(), skipped=True)
        factor = (min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / scale
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        self.optimizer.step(rate)
        if self.head:
            self.head.step(self.optimizer.main, factor)
        self._skips_in_a_row = 0
        return StepOutcome(sums, skipped=False)

    def _compute_gradients(self, batch: Batch, scale: float) -> Tensor:
        sums = torch.zeros(3, dtype=torch.float64, device=self.device)
        smoothing = self._settings.label_smoothing
        self._reducer.begin_step()
        for number, one_pass in enumerate(batch.passes, 1):
            inputs, labels = one_pass
            with self.autocast():
                loss, answers = _loss(self.model(inputs), one_pass.targets, smoothing)
            if number == len(batch.passes):
                self._reducer.expect_last_pass()
            # Each sample weighs the same, however the batch was cut.
            (loss * (scale / batch.global_size)).backward()
            sums[0] += loss.detach()
            sums[1] += (answers == labels).sum()
            sums[2] += len(labels)
        self._reducer.finish_step()
        return sums

    def _skip(self) -> None:
        # A forward pass that overflowed would poison BatchNorm's statistics for good.
        _copy_all(self._buffers, self._buffers_before)
        if self.head:
            self.head.zero_grad()
        self.skipped_steps += 1
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            cause = f"The gradient was NaN or infinite in {self._skips_in_a_row} steps in a row."
            raise AgreedFailure(RunError(f"{cause}\n{DIVERGENCE_REMEDY}"))

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self._settings.precision, self.device)

    @contextlib.contextmanager
    def evaluation_model(self) -> Iterator[nn.Module]:
        """The model that is scored and saved: the moving average, if there is one."""
        swapped = self.average.in_place_of_the_model() if self.average else contextlib.nullcontext()
        with swapped, self.pooled_model() as model:
            yield model

    @contextlib.contextmanager
    def pooled_model(self) -> Iterator[nn.Module]:
        """The model with the ranks' mean of the BatchNorm statistics.

        All ranks must enter. Afterwards each has its own statistics again.
        """
        statistics = [buffer for buffer in self._buffers if buffer.is_floating_point()]
        _copy_all(self._buffers_before, self._buffers)
        _copy_all(statistics, mean_over_ranks(self._group, statistics))
        try:
            yield self.model.eval()
        finally:
            self.model.train()
            _copy_all(self._buffers, self._buffers_before)

    def state_dict(self) -> dict[str, Any]:
        """What all ranks share, apart from the model."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "loss_scale": self.loss_scale and asdict(self.loss_scale),
            "skipped_steps": self.skipped_steps,
            "skips_in_a_row": self._skips_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.loss_scale and state["loss_scale"]:
            self.loss_scale = LossScale(**state["loss_scale"])
        self.skipped_steps, self._skips_in_a_row = state["skipped_steps"], state["skips_in_a_row"]


def diverged(step: int) -> RunError:
    cause = f"At step {step} the model gives NaN or infinity, so it is not saved."
    return RunError(f"{cause}\n{DIVERGENCE_REMEDY}")


def _loss(
    output: Tensor | ShardedLogits, targets: list[tuple[Tensor, float]], smoothing: float
) -> tuple[Tensor, Tensor]:
    """The sum over the samples, and each one's best class."""
    if isinstance(output, ShardedLogits):
        scored = output.score(targets, smoothing)
        return scored.losses.sum(), scored.best[:, 0]
    logits = at_least_float32(output)
    losses = (
        share * F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        for labels, share in targets
    )
    return functools.reduce(torch.add, losses), logits.argmax(1)


def _make_reducer(
    parameters: list[nn.Parameter], settings: Settings, group: Group
) -> GradientReducer:
    if settings.use_adasum:
        return AdasumReducer(parameters, group, settings.fp16_allreduce)
    return GradientReducer(
        parameters,
        group,
        bucket_bytes=int(settings.bucket_mb * 2**20),
        compress=settings.fp16_allreduce,
        predivide_factor=settings.gradient_predivide_factor,
    )


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    # One type at a time, which is one kernel launch on a GPU.
    for dtype in {target.dtype for target in targets}:
        into, origin = ([t for t in side if t.dtype == dtype] for side in (targets, sources))
        torch._foreach_copy_(into, origin)
