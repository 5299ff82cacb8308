"""One optimizer step, on CPUs and GPUs alike: forward, loss, backward, reduce, clip and step."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ringdance import strategies
from ringdance.config.settings import Invocation, Settings
from ringdance.data import uploads
from ringdance.data.batches import Batch
from ringdance.data.loaders.prefetch import Prefetcher
from ringdance.data.seeding import seed_step
from ringdance.optim.ema import Average
from ringdance.optim.whitening_bias import WhiteningBias
from ringdance.parallel import Group, ShardedLinear
from ringdance.runtime.activities import BUILDING, COMPILING, UPDATING, during, loading
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.precision import autocast
from ringdance.training.guards.guard_check import GuardChoice
from ringdance.training.guards.overflow import HostGuard, SkipCounter, clip_factor
from ringdance.training.loss import TrainingLoss
from ringdance.training.norm_statistics import NormStatistics
from ringdance.training.unused_parameters import UnusedParameters


class StepOutcome(NamedTuple):
    """What one step gave on this rank.

    `sums` (4, float64) are the loss, the right answers, the samples, and the labels among the best
    five. They are zero if the step is skipped. `skipped` is of the step `steps_late` before this
    one. `gradient_norm` is taken before clipping.
    """

    sums: Tensor
    skipped: bool
    steps_late: int = 0
    gradient_norm: float | Tensor = math.nan


class TrainStep:
    """Turns a batch into the next weights. All ranks make one, and call each method."""

    @during(BUILDING)
    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        group: Group,
        steps_per_epoch: int = 1,
        call: Invocation | None = None,
        loss: TrainingLoss | None = None,
        strategy: type[strategies.Strategy] | None = None,
    ) -> None:
        self.model = model.train()
        self.loss = loss or TrainingLoss(label_smoothing=settings.label_smoothing)
        self.steps_taken = 0
        self.is_compiled = False
        self.statistics: NormStatistics | None = None
        """BatchNorm's, if they have been measured for the model that is scored."""
        self._settings, self._group = settings, group
        is_averaged = settings.ema_decay or settings.ema_span
        self.average = Average(model, settings.lookahead) if is_averaged else None

        # A sharded classifier reduces and steps itself, so the strategy does not get it.
        self.head = next((m for m in model.modules() if isinstance(m, ShardedLinear)), None)
        shards = set(self.head.parameters()) if self.head else set()
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad and p not in shards}
        self.device = next(iter(trained.values())).device
        if strategy is None:
            strategy = strategies.choose_strategy(settings, call or Invocation(), group.size)
        setup = strategies.Setup(model, trained, settings, group, steps_per_epoch)
        self.strategy = strategy(setup)
        self._unused = UnusedParameters(setup, self.strategy)
        self.optimizer = self.strategy.optimizer

        self.skips = SkipCounter(settings.precision == "fp16", self.strategy.skips_together)
        on_host = HostGuard(model, self.strategy, self.head, clips=bool(settings.clip_grad_norm))
        self._guards = GuardChoice(on_host, model, self.strategy, self.skips, group)
        self._whitening_bias = WhiteningBias(model, settings.whitening_bias_epochs, steps_per_epoch)
        self._compiled_cases: set[tuple[int, bool]] = set()
        self._prefetcher: Prefetcher[Batch] | None = None

    def step(self, batch: Batch, rate: float) -> StepOutcome:
        """Take one optimizer step on this rank's part of `batch`, at the learning rate `rate`."""
        scale, largest_norm = self.skips.scale, self._settings.clip_grad_norm
        # Each sample weighs the same, however the batch is cut into ranks and micro-batches.
        sample_weight = scale * self.strategy.loss_factor / batch.global_size
        sums = torch.zeros(4, dtype=torch.float64, device=self.device)
        with self._begin_step(batch, rate):
            for micro_batch in batch.passes:
                if micro_batch is batch.passes[-1]:
                    # In this backward pass, each gradient starts its allreduce once it is ready.
                    self.strategy.expect_last_pass()
                with self.autocast():
                    logits = self.strategy.forward(micro_batch.inputs)
                    loss, of_micro_batch = self.loss(logits, micro_batch)
                self._whitening_bias.anchored(loss * sample_weight).backward()
                sums += of_micro_batch
            if self._prefetcher:
                self._prefetcher.prefetch()  # The GPU is still busy with backward now.

            # Reduce: wait until the gradients are summed over the ranks.
            self._unused.find()
            self.strategy.finish_reduction(scale)

            # Clip and step: the guard multiplies the gradients by `factor`, and calls the
            # optimizer's step unless they are not finite.
            guard = self._guards.choose(scale, largest_norm)
            norm = guard.gradient_norm() / scale
            factor = clip_factor(norm, largest_norm) / scale
            with during(UPDATING):
                skipped = guard.step_unless_overflow(norm, factor, sums)
        was_skipped = self.skips.count(guard.read_skip(skipped, scale))
        return StepOutcome(sums, was_skipped, guard.steps_late, norm)

    def _begin_step(self, batch: Batch, lr: float) -> contextlib.AbstractContextManager[Any]:
        """Set the learning rate and clear the gradients. Returns the context for the step."""
        seed_step(self._settings.seed, self._group.rank, self.steps_taken)
        share = self._settings.head_sample_rate
        if self.head and share < 1:
            labels = torch.cat([target for one in batch.passes for target, _ in one.targets])
            self.head.sample_classes(labels, share, self._settings.seed << 32 | self.steps_taken)
        whitening_share = self._whitening_bias.begin_step(self.steps_taken)
        self.optimizer.set_rate(lr, whitening_share)
        self.strategy.begin_step(self.steps_taken)
        self._guards.begin_step()
        self._unused.begin_step()
        self.steps_taken += 1

        # Each new image size is compiled anew, which the watchdog must not take for a stall.
        case = (batch.passes[0].inputs.shape[-1], whitening_share > 0)
        if not self.is_compiled or case in self._compiled_cases:
            return contextlib.nullcontext()
        self._compiled_cases.add(case)
        return HEARTBEAT.doing(COMPILING, patient=True)

    @property
    def skipped_steps(self) -> int:
        """How many steps this rank has skipped in the whole run."""
        return self.skips.skipped_steps

    @property
    def runs_behind_host(self) -> bool:
        """Whether the device works through a queue, which runs empty whenever the host waits."""
        return self.device.type in uploads.DEVICES

    def prefetching(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Give the same batches. On a GPU, each step fetches the next while backward runs."""
        prefetcher = Prefetcher(loading(batches))
        if self.runs_behind_host:
            self._prefetcher = prefetcher
        try:
            yield from prefetcher
        finally:
            if self._prefetcher is prefetcher:
                self._prefetcher = None

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Compute in the run's precision within this context."""
        return autocast(self._settings.precision, self.device)

    @contextlib.contextmanager
    def evaluation_model(self) -> Iterator[nn.Module]:
        """Give the model that is scored and saved, which is the moving average if there is one."""
        with contextlib.ExitStack() as swaps:
            if self.average:
                swaps.enter_context(self.average.in_place_of_the_model())
            model = swaps.enter_context(self.pooled_model())
            if self.statistics and self.statistics.step == self.steps_taken:
                self.statistics.put_into(model)  # `pooled` gives each rank its own back.
            yield model

    @contextlib.contextmanager
    def pooled_model(self) -> Iterator[nn.Module]:
        """Give all ranks one model, with the mean of their buffers and of weights that differ.

        Afterwards each rank has its own again.
        """
        try:
            with self.strategy.pooled():
                yield self.model.eval()
        finally:
            self.model.train()

    def state_dict(self) -> dict[str, Any]:
        """Return what serves any number of ranks, apart from the model."""
        counts = self._skip_counts()
        if not self.strategy.skips_together:
            counts = max(self._group.allgather_object(counts), key=lambda c: c["skipped_steps"])
        return self.strategy.state_dict() | counts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict` that any number of ranks has saved."""
        self.strategy.load_state_dict(state)
        self.skips.load_state_dict(state)

    def own_state(self) -> dict[str, Any]:
        """Return what only this rank has. The tensors are the live ones."""
        own = {"buffers": dict(self.model.named_buffers())} | self.strategy.own_state()
        differing = self.strategy.own_weights
        if differing:
            own["weights"] = differing
        if self.average and self.average.buffers:
            own["averaged_buffers"] = self.average.buffers
        if self.average and differing:
            own["averaged_weights"] = {name: self.average.weights[name] for name in differing}
        if not self.strategy.skips_together:
            own["skips"] = self._skip_counts()
        return own

    @torch.no_grad()
    def load_own_state(self, own: dict[str, Any], same_strategy: bool) -> None:
        """Go on from this rank's `own_state`, after `load_state_dict`."""
        live: dict[str, Mapping[str, Tensor]] = {"buffers": dict(self.model.named_buffers())}
        if self.average:
            live["averaged_buffers"] = self.average.buffers
        if same_strategy:
            live["weights"] = self.strategy.own_weights
            live["averaged_weights"] = self.average.weights if self.average else {}
            self.strategy.load_own_state(own)
            self.skips.load_state_dict(own.get("skips", self._skip_counts()))
        for section, tensors in live.items():
            for name in tensors.keys() & own.get(section, {}).keys():
                tensors[name].copy_(own[section][name])

    def _skip_counts(self) -> dict[str, Any]:
        self.skips.count(self._guards.current.read_skip())  # A GPU's last step is still unread.
        return self.skips.state_dict()
