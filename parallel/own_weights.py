"""What gossip and local steps share: each rank has its own weights, and the model is their mean."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .buckets import runs_of
from .group import Group, mean_over_ranks

_MEAN_BYTES = 8 * 2**20  # Means are taken in double precision, so not of the whole model at once.


class OwnWeights(ABC):
    """Weights that differ between the ranks. All ranks call each method."""

    def __init__(self, parameters: Iterable[Tensor], group: Group) -> None:
        self._group = group
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._known_means: dict[int, list[tuple[Tensor, Tensor]]] | None = None

    @abstractmethod
    def settle(self) -> None:
        """Wait for what is in flight, as is due before the program ends. It changes no result."""

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Promise that no weight changes within this context, so that the mean is reduced once."""
        self._known_means = {}
        try:
            yield
        finally:
            self._known_means = None

    @torch.no_grad()
    def _means(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter with its mean."""
        if self._group.size == 1:
            return []
        known = {} if self._known_means is None else self._known_means
        # A moving average puts other tensors in the parameters' place, and has a mean of its own.
        which = self._parameters[0].data_ptr()
        if which not in known:
            known[which] = [
                pair
                for run in runs_of(self._parameters, _MEAN_BYTES)
                for pair in zip(run, mean_over_ranks(self._group, run), strict=True)
            ]
        return known[which]

    @torch.no_grad()
    def distance(self) -> float:
        """The root mean square of the ranks' distances to the mean weights."""
        square = torch.zeros(1, dtype=torch.float64)
        for own, mean in self._means():
            square += (own - mean).norm().item() ** 2
        return (self._group.sum_(square).item() / self._group.size) ** 0.5

    @contextlib.contextmanager
    def averaged(self, model: nn.Module) -> Iterator[nn.Module]:
        """`model` with the ranks' mean weights and pooled statistics, and afterwards as it was."""
        self.settle()
        buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        pooled = pooled_statistics(model, buffers, self._group)
        replaced: list[tuple[Tensor, Tensor]] = []
        try:
            for tensor, mean in (*self._means(), *zip(buffers, pooled, strict=True)):
                replaced.append((tensor, tensor.data))
                tensor.data = torch.empty_like(tensor).copy_(mean)
            yield model
        finally:
            for tensor, own in replaced:
                tensor.data = own


def pooled_statistics(model: nn.Module, buffers: Sequence[Tensor], group: Group) -> list[Tensor]:
    """The means of `buffers`. A running variance also gets the variance of the ranks' means."""
    means = dict(zip(buffers, mean_over_ranks(group, buffers), strict=True))
    norms = [m for m in model.modules() if getattr(m, "running_var", None) is not None]
    statistics = [(m.get_buffer("running_mean"), m.get_buffer("running_var")) for m in norms]
    spreads = mean_over_ranks(group, [(own - means[own]).square() for own, _ in statistics])
    for (_, variance), spread in zip(statistics, spreads, strict=True):
        means[variance] += spread
    return list(means.values())
