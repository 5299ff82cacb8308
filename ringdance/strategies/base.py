"""The part of a step that differs between strategies."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ringdance.config.settings import Settings
from ringdance.optim.optimizers import Optimizer
from ringdance.parallel import Group, mean_over_ranks

State = dict[str, Any]


class Setup(NamedTuple):
    """`parameters` are those to combine: all that are trained, but for a sharded classifier's."""

    model: nn.Module
    parameters: Mapping[str, Tensor]
    settings: Settings
    group: Group
    steps_per_epoch: int


class Strategy(ABC):
    """A step is `begin_step`, the passes, `finish_reduction`, and then `update` or `skip`.

    All ranks call each method.
    """

    optimizer: Optimizer
    skips_together = True
    """Whether the ranks judge one gradient, and so skip the same steps."""
    steps_plainly = False
    """Whether after `finish_reduction` a step of `optimizer` is all that is left to do."""
    lead_steps = 0
    """How many steps a rank may be ahead of the slowest."""
    loss_factor = 1
    """On a loss that is divided by the global batch."""

    def __init__(self, setup: Setup) -> None:
        self._model, self._named, self._settings, self._group, _ = setup
        self.parameters = list(setup.parameters.values())
        self.own_weights: Mapping[str, Tensor] = {}
        """The parameters that differ between the ranks."""
        self._bucket_bytes = int(setup.settings.bucket_mb * 2**20)

    @abstractmethod
    def begin_step(self, steps_taken: int) -> None: ...

    def expect_last_pass(self) -> None:  # noqa: B027
        """The coming pass completes the gradients."""

    def forward(self, inputs: Tensor) -> Any:
        return self._model(inputs)

    def finish_reduction(self, scale: float = 1.0) -> None:  # noqa: B027
        """Wait until the ranks' gradients are combined. They are `scale` times too large."""

    def gradient_norm(self) -> float:
        """Return the norm of the gradient that `update` would use, with the loss scale in it."""
        return gradient_norm(self.parameters)

    def update(self, factor: float) -> None:
        """Take the optimizer's step, with the gradient times `factor`."""
        scale_gradients(self.parameters, factor)
        self.optimizer.step()

    def skip(self) -> None:  # noqa: B027
        """In place of `update`, for a gradient that is not finite."""

    def pooled(self) -> contextlib.AbstractContextManager[Any]:
        """Within it, all ranks have one model. Afterwards each has its own again."""
        return self._mean_statistics()

    @contextlib.contextmanager
    def _mean_statistics(self) -> Iterator[None]:
        statistics = [buffer for buffer in self._model.buffers() if buffer.is_floating_point()]
        own = [buffer.clone() for buffer in statistics]
        copy_all(statistics, mean_over_ranks(self._group, statistics))
        try:
            yield
        finally:
            copy_all(statistics, own)

    def distance(self) -> float | None:
        """Of the ranks' weights from their mean, if they can differ."""
        return None

    def state_dict(self) -> State:
        """What serves any number of ranks. Only rank 0 can rely on the values."""
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.optimizer.load_state_dict(state["optimizer"])

    def own_state(self) -> State:
        """What this rank needs beyond `state_dict`, to go on exactly."""
        return {}

    def load_own_state(self, own: State) -> None:  # noqa: B027
        """`own` was saved under the same strategy."""


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    # One type at a time, which is one kernel launch on a GPU.
    for dtype in {target.dtype for target in targets}:
        into, origin = ([t for t in side if t.dtype == dtype] for side in (targets, sources))
        torch._foreach_copy_(into, origin)


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def gradient_norm(parameters: Iterable[Tensor]) -> float:
    return nn.utils.get_total_norm(gradients_of(parameters), foreach=True).item()


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    if factor != 1 and (gradients := gradients_of(parameters)):
        torch._foreach_mul_(gradients, factor)


def outline_of_all(
    state: Mapping[str, Mapping[str, Tensor]], group: Group
) -> dict[str, dict[str, Tensor | None]]:
    """Each entry that any rank's optimizer `state` has: the largest count, or None for a tensor."""
    own = {n: {k: None if v.ndim else v.cpu() for k, v in of.items()} for n, of in state.items()}
    outline: dict[str, dict[str, Tensor | None]] = {}
    for of_one_rank in group.allgather_object(own):
        for name, entries in of_one_rank.items():
            for key, count in entries.items():
                known = outline.setdefault(name, {}).get(key)
                outline[name][key] = count if known is None or count is None else known.max(count)
    return outline
