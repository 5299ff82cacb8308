"""The base class of all strategies: the part of a step that differs between them."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ringdance.config.settings import Settings
from ringdance.optim.optimizers import Optimizer
from ringdance.parallel import Group, mean_over_ranks
from ringdance.runtime.failures import fail_together

State = dict[str, Any]

ALLREDUCE_FLAGS = ("--use-adasum", "--fp16-allreduce", "--gradient-predivide-factor")
"""The flags that change how allreduce sends gradients, and mean nothing to another way."""


class Setup(NamedTuple):
    """What a strategy is made from.

    `parameters` are those to combine: all that are trained, but for a sharded classifier's.
    """

    model: nn.Module
    parameters: Mapping[str, Tensor]
    settings: Settings
    group: Group
    steps_per_epoch: int


class Strategy:
    """Turns the ranks' gradients into the next weights.

    A step is `begin_step`, forward and backward for each micro-batch, `finish_reduction`, and then
    `update` or `skip`. All ranks call each method, in the same order. The loss is already divided
    by the global batch, so the sum of the ranks' gradients is the gradient of the batch.

    To add a strategy, override at least `finish_reduction`, and give the class to
    `ringdance.register_strategy`. The class attributes and class methods tell the rest of
    ringdance about it.
    """

    own_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that only this strategy reads. To give one with another strategy is an error."""
    conflicts: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ALLREDUCE_FLAGS, "this strategy combines the gradients in its own way"
    )
    """The flags that it cannot work with, alone or with one value, each with the reason."""
    sums_gradients: ClassVar[bool] = True
    """Whether gradients travel between the ranks. Horovod and the compiler are tuned for that."""
    waits_for_small_sums: ClassVar[bool] = False
    """Whether each step has small blocking sums. The opening lines then say how they travel."""
    slices_parameters: ClassVar[bool] = False
    """Whether each rank's optimizer gets only its equal share of the weights, as flat slices."""

    skips_together = True
    """Whether the ranks judge one gradient, and so skip the same steps."""
    steps_plainly = False
    """Whether after `finish_reduction` a step of `optimizer` is all that is left to do."""
    lead_steps = 0
    """How many steps a rank may be ahead of the slowest. With 0, each step waits for all ranks."""
    needs_new_statistics = False
    """Whether BatchNorm's statistics must be measured anew for the weights that `pooled` gives."""
    loss_factor = 1
    """A factor on the loss. A strategy that averages where others sum sets the number of ranks."""

    def __init__(self, setup: Setup) -> None:
        self.model, self.settings, self.group = setup.model, setup.settings, setup.group
        self.named_parameters = setup.parameters
        self.parameters = list(setup.parameters.values())
        self.own_weights: Mapping[str, Tensor] = {}
        """The parameters that differ between the ranks. A checkpoint holds each rank's."""
        self.bucket_bytes = int(setup.settings.bucket_mb * 2**20)

    @classmethod
    def check_ranks(cls, group: Group) -> None:
        """Raise `UserError` if the strategy cannot run on these ranks. Only rank 0 calls it."""

    @classmethod
    def lr_boost(cls, settings: Settings, rank_count: int) -> tuple[float, str] | None:
        """Return a factor on the recipe's learning rate and what it is for, if one is due."""
        return None

    @classmethod
    def optimizer_share(cls, rank_count: int) -> float:
        """Return the share of the optimizer's state that each rank holds."""
        return 1 / rank_count if cls.slices_parameters else 1.0

    def describe(self) -> str | None:
        """Return the strategy's line at the start of a run, or None to leave it out."""
        return self.settings.strategy

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        """The run's optimizer. It is made when the strategy is complete."""
        with fail_together(self.group):
            return self._make_optimizer()

    def _make_optimizer(self) -> Optimizer:
        return Optimizer(self.model, self.settings)

    def begin_step(self, steps_taken: int) -> None:
        """Clear the gradients. `steps_taken` counts the whole run, also after a resume."""
        for parameter in self.parameters:
            parameter.grad = None

    def expect_last_pass(self) -> None:
        """Note that the coming backward pass completes the gradients, which may then leave."""

    def forward(self, inputs: Tensor) -> Any:
        """Return the model's output for one micro-batch."""
        return self.model(inputs)

    def finish_reduction(self, scale: float = 1.0) -> None:
        """Combine the ranks' gradients, and leave the result in each parameter's `grad`.

        They are `scale` times too large, and must stay so. One that is NaN or infinite on any
        rank must leave NaN or infinity on all, so that all skip the step.
        """

    def gradient_norm(self) -> float:
        """Return the norm of the gradient that `update` would use, with the loss scale in it."""
        return gradient_norm(self.parameters)

    def update(self, factor: float) -> None:
        """Take the optimizer's step, with the gradient times `factor`, which unscales and clips."""
        scale_gradients(self.parameters, factor)
        self.optimizer.step()

    def skip(self) -> None:
        """Do what is due in place of `update`, when the gradient is NaN or infinite."""

    def between_steps(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the run validates and saves, and changes no weight."""
        return contextlib.nullcontext()

    def pooled(self) -> contextlib.AbstractContextManager[Any]:
        """Give all ranks one model within this context, to be validated or saved.

        Afterwards each has its own again. By default only the buffers differ, and are averaged.
        """
        return self._mean_statistics()

    @contextlib.contextmanager
    def _mean_statistics(self) -> Iterator[None]:
        statistics = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        own = [buffer.clone() for buffer in statistics]
        copy_all(statistics, mean_over_ranks(self.group, statistics))
        try:
            yield
        finally:
            copy_all(statistics, own)

    def distance(self) -> float | None:
        """Return the distance of the ranks' weights from their mean, if they can differ."""
        return None

    def state_dict(self) -> State:
        """Return the state that serves any number of ranks. Rank 0's is saved.

        Its keys are sections of the checkpoint. A new strategy adds its own as "strategy".
        """
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: State) -> None:
        """Go on from a `state_dict`, which another strategy on other ranks may have saved."""
        self.optimizer.load_state_dict(state["optimizer"])

    def own_state(self) -> State:
        """Return what this rank needs beyond `state_dict` to go on exactly, such as a residual."""
        return {}

    def load_own_state(self, own: State) -> None:
        """Go on from `own_state`. It is called only for the same strategy and number of ranks."""


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each of the `sources` into its target."""
    # One type at a time, which is one kernel launch on a GPU.
    for dtype in {target.dtype for target in targets}:
        into = [target for target in targets if target.dtype == dtype]
        origin = [source for source in sources if source.dtype == dtype]
        torch._foreach_copy_(into, origin)


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the gradients of those parameters that have one."""
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def gradient_norm(parameters: Iterable[Tensor]) -> float:
    """Return the norm of all gradients together."""
    return nn.utils.get_total_norm(gradients_of(parameters), foreach=True).item()


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    """Multiply the gradients by `factor`, in place."""
    if factor == 1:
        return
    gradients = gradients_of(parameters)
    if gradients:
        torch._foreach_mul_(gradients, factor)
