"""One optimizer step: accumulation, reduction, loss scaling and clipping, in that order."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ringdance.config.settings import Invocation, Settings
from ringdance.data import uploads
from ringdance.data.batches import Batch
from ringdance.data.loaders.prefetch import Prefetcher
from ringdance.optim.ema import Average
from ringdance.optim.whitening_bias import WhiteningBias
from ringdance.parallel import Group, ShardedLinear
from ringdance.runtime.activities import BUILDING, COMPILING, UPDATING, during, loading
from ringdance.runtime.failures import AgreedFailure
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.precision import LossScale, autocast
from ringdance.strategies import make_strategy
from ringdance.strategies.base import Setup, copy_all, gradient_norm
from ringdance.training.device_guard import DeviceGuard, SkipResult, Snapshot
from ringdance.training.guard_check import GuardCheck
from ringdance.training.loss import loss_and_sums
from ringdance.utils import RunError, printable, warn

# More than it takes the loss scale to fall from its largest value to one.
MOST_SKIPS_IN_A_ROW = 30
DIVERGENCE_REMEDY = (
    "Try a lower --lr, a longer --warmup-epochs, --clip-grad-norm, or --precision fp32."
)


class StepOutcome(NamedTuple):
    """`sums` (4, float64): this rank's loss, correct answers, samples, and labels in the best five.

    They are zero if the step is skipped.
    `skipped` is of the step `steps_late` before this one.
    """

    sums: Tensor
    skipped: bool
    steps_late: int = 0


class TrainStep:
    """Turns a batch into the next weights. What `--strategy` changes in that is its `exchange`."""

    @during(BUILDING)
    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        group: Group,
        steps_per_epoch: int = 1,
        call: Invocation | None = None,
    ) -> None:
        self.model = model.train()
        self.loss_scale = LossScale() if settings.precision == "fp16" else None
        is_averaged = settings.ema_decay or settings.ema_span
        self.average = Average(model, settings.lookahead) if is_averaged else None
        self.skipped_steps = 0
        self._skips_in_a_row = 0
        self._settings, self._group = settings, group
        self.steps_taken = 0
        self.head = next((m for m in model.modules() if isinstance(m, ShardedLinear)), None)
        shards = set(self.head.parameters()) if self.head else set()
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad and p not in shards}
        self.device = next(iter(trained.values())).device
        self.strategy = make_strategy(
            Setup(model, trained, settings, group, steps_per_epoch), call or Invocation()
        )
        self.optimizer = self.strategy.optimizer
        self._whitening_bias = WhiteningBias(model, settings.whitening_bias_epochs, steps_per_epoch)
        self._buffers = list(model.buffers())
        self._buffers_before = [buffer.clone() for buffer in self._buffers]
        is_plain = self.strategy.steps_plainly and not self.head
        is_gated = is_plain and DeviceGuard.serves(self.optimizer, self.device)
        self._gate = DeviceGuard(self.optimizer, self.strategy.parameters) if is_gated else None
        self.is_compiled = False
        self._compiled_cases: set[tuple[int, bool]] = set()
        self._prefetcher: Prefetcher[Batch] | None = None

    @property
    def runs_behind_host(self) -> bool:
        """Whether the device works through a queue, which runs empty whenever the host waits."""
        return self.device.type in uploads.DEVICES

    def prefetching(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Gives the same batches. On a GPU, each step fetches the next while backward runs."""
        prefetcher = Prefetcher(loading(batches))
        if self.runs_behind_host:
            self._prefetcher = prefetcher
        try:
            yield from prefetcher
        finally:
            if self._prefetcher is prefetcher:
                self._prefetcher = None

    def step(self, batch: Batch, rate: float) -> StepOutcome:
        scale = self.loss_scale.value if self.loss_scale else 1.0
        if self.head and (share := self._settings.head_sample_rate) < 1:
            labels = torch.cat([target for one in batch.passes for target, _ in one.targets])
            self.head.sample_classes(labels, share, self._settings.seed << 32 | self.steps_taken)
        whitening_share = self._whitening_bias.begin_step(self.steps_taken)
        self.optimizer.set_rate(rate, whitening_share)
        self.strategy.begin_step(self.steps_taken)
        self.steps_taken += 1
        with self._time_to_compile((batch.passes[0].inputs.shape[-1], whitening_share > 0)):
            if self._gate:
                return self._step_through(self._gate, batch, scale)
            return self._step_and_judge(batch, scale)

    def _time_to_compile(self, case: tuple[int, bool]) -> contextlib.AbstractContextManager[Any]:
        if not self.is_compiled or case in self._compiled_cases:
            return contextlib.nullcontext()
        self._compiled_cases.add(case)
        return HEARTBEAT.doing(COMPILING, patient=True)

    def _step_and_judge(self, batch: Batch, scale: float) -> StepOutcome:
        copy_all(self._buffers_before, self._buffers)
        sums = self._compute_gradients(batch, scale)
        self.strategy.finish_reduction(scale)
        return self._judge(sums, self.strategy.gradient_norm(), scale)

    def _judge(self, sums: Tensor, of_others: float, scale: float) -> StepOutcome:
        """Steps or skips. `of_others` is the gradient's norm without a sharded classifier."""
        limit = self._settings.clip_grad_norm
        of_head = self.head.gradient_norm(exact=bool(limit)) if self.head else 0.0
        norm = math.hypot(of_others, of_head) / scale
        if skipped := not math.isfinite(norm):
            self.strategy.skip()
            # A forward pass that overflowed would poison BatchNorm's statistics for good.
            copy_all(self._buffers, self._buffers_before)
            if self.head:
                self.head.zero_grad()
            sums.zero_()
        else:
            factor = (min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / scale
            with during(UPDATING):
                self.strategy.update(factor)
                if self.head:
                    self.head.step(self.optimizer.main, factor)
        return StepOutcome(sums, self._count(SkipResult(skipped, scale)))

    def _step_through(self, gate: DeviceGuard, batch: Batch, scale: float) -> StepOutcome:
        """The same step, with no value read on the host."""
        if gate.checks_left:
            copy_all(self._buffers_before, self._buffers)
        buffers = Snapshot(self._buffers)
        sums = self._compute_gradients(batch, scale)
        self.strategy.finish_reduction()
        if gate.checks_left and not self._passes_check(gate, scale):
            self._count(gate.swap_verdict())
            self._gate = None
            return self._judge(sums, gradient_norm(self.strategy.parameters), scale)
        with during(UPDATING):
            skipped = gate.update(scale, self._settings.clip_grad_norm, buffers)
        earlier = self._count(gate.swap_verdict(skipped, scale))
        return StepOutcome(sums.masked_fill_(skipped, 0), earlier, steps_late=1)

    def _passes_check(self, gate: DeviceGuard, scale: float) -> bool:
        """The answer is the same on all ranks, since the two ways differ in their rounding."""
        limit = self._settings.clip_grad_norm
        check = GuardCheck(self.optimizer, self.strategy.parameters, scale, limit)
        results = self._group.allgather_object((check.fault(), check.is_complete))
        for rank, (fault, _) in enumerate(results):
            if fault:
                if self._group.rank == 0:
                    warn(
                        f"the step that skips on the device failed its self-check on rank {rank}: "
                        f"{fault}. The run falls back to reading each gradient's norm on the "
                        "host, which is slower."
                    )
                return False
        if all(is_complete for _, is_complete in results):
            gate.checks_left -= 1
        return True

    def _compute_gradients(self, batch: Batch, scale: float) -> Tensor:
        sums = torch.zeros(4, dtype=torch.float64, device=self.device)
        smoothing = self._settings.label_smoothing
        for number, one_pass in enumerate(batch.passes, 1):
            if number == len(batch.passes):
                self.strategy.expect_last_pass()
            with self.autocast():
                output = self.strategy.forward(one_pass.inputs)
                loss, of_pass = loss_and_sums(output, one_pass, smoothing)
            # Each sample weighs the same, however the batch was cut.
            weight = scale * self.strategy.loss_factor / batch.global_size
            self._whitening_bias.anchored(loss * weight).backward()
            sums += of_pass
        if self._prefetcher:
            # The device is busy with backward now. After the wait for the sums it would be idle.
            self._prefetcher.prefetch()
        return sums

    def _count(self, verdict: SkipResult | None) -> bool:
        """Returns whether that step was skipped."""
        if verdict is None:
            return False
        self.skipped_steps += verdict.skipped
        # A late verdict may be on a scale that has been lowered already.
        if self.loss_scale and verdict.scale > self.loss_scale.value:
            return verdict.skipped
        if self.loss_scale:
            self.loss_scale.update(overflowed=verdict.skipped)
        self._skips_in_a_row = self._skips_in_a_row + 1 if verdict.skipped else 0
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            cause = f"The gradient was NaN or infinite in {self._skips_in_a_row} steps in a row."
            error = _divergence(cause)
            raise AgreedFailure(error) if self.strategy.skips_together else error
        return verdict.skipped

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
        """One model for all ranks, from their BatchNorm statistics and any weights that differ.

        All ranks must enter. Afterwards each has its own again.
        """
        try:
            with self.strategy.pooled():
                yield self.model.eval()
        finally:
            self.model.train()

    def state_dict(self) -> dict[str, Any]:
        """What serves any number of ranks, apart from the model. All ranks call it."""
        counts = self._skip_counts()
        if not self.strategy.skips_together:
            counts = max(self._group.allgather_object(counts), key=lambda c: c["skipped_steps"])
        return self.strategy.state_dict() | counts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.strategy.load_state_dict(state)
        self._load_skip_counts(state)

    def own_state(self) -> dict[str, Any]:
        """What only this rank has. The tensors are the live ones."""
        own = {"buffers": dict(self.model.named_buffers())} | self.strategy.own_state()
        if self.average and self.average.buffers:
            own["averaged_buffers"] = self.average.buffers
        if differing := self.strategy.own_weights:
            own["weights"] = differing
            if self.average:
                own["averaged_weights"] = {name: self.average.weights[name] for name in differing}
        return own if self.strategy.skips_together else own | {"skips": self._skip_counts()}

    @torch.no_grad()
    def load_own_state(self, own: dict[str, Any], same_strategy: bool) -> None:
        live: dict[str, Mapping[str, Tensor]] = {"buffers": dict(self.model.named_buffers())}
        if self.average:
            live["averaged_buffers"] = self.average.buffers
        if same_strategy:
            live["weights"] = self.strategy.own_weights
            live["averaged_weights"] = self.average.weights if self.average else {}
            self.strategy.load_own_state(own)
            self._load_skip_counts(own.get("skips", self._skip_counts()))
        for section, tensors in live.items():
            for name in tensors.keys() & own.get(section, {}).keys():
                tensors[name].copy_(own[section][name])

    def _skip_counts(self) -> dict[str, Any]:
        if self._gate:
            self._count(self._gate.swap_verdict())
        return {
            "loss_scale": self.loss_scale and asdict(self.loss_scale),
            "skipped_steps": self.skipped_steps,
            "skips_in_a_row": self._skips_in_a_row,
        }

    def _load_skip_counts(self, state: dict[str, Any]) -> None:
        if self.loss_scale and state["loss_scale"]:
            self.loss_scale = LossScale(**state["loss_scale"])
        self.skipped_steps, self._skips_in_a_row = state["skipped_steps"], state["skips_in_a_row"]


def diverged(step: int) -> RunError:
    cause = f"At step {step} the model gives NaN or infinity, so it is not saved."
    if step == 0:
        return RunError(
            f"{cause}\nNo step was taken, so check what the model starts from: --weights, "
            "--classifier-std, --std and --precision."
        )
    return _divergence(cause)


def _divergence(cause: str) -> RunError:
    """Only the rank that writes checkpoints knows whether there is one."""
    if not HEARTBEAT.last_save:
        return RunError(f"{cause}\n{DIVERGENCE_REMEDY}")
    return RunError(
        f"{cause}\n{DIVERGENCE_REMEDY} The last good checkpoint is untouched: --resume goes on "
        f"from {printable(HEARTBEAT.last_save)}."
    )
