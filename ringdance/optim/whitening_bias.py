"""The bias of a whitening layer, which learns only in a run's first epochs."""

from torch import Tensor, nn

from ringdance.models import PatchWhitening


class WhiteningBias:
    """Fades out the bias's learning rate. At zero, backward can skip the largest feature map."""

    def __init__(self, model: nn.Module, epochs: float | None, steps_per_epoch: int) -> None:
        self._layers = [
            m for m in model.modules() if isinstance(m, PatchWhitening) and m.bias is not None
        ]
        self._steps = None if epochs is None else epochs * steps_per_epoch

    def begin_step(self, steps_taken: int) -> float:
        """Return its learning rate, as a share of that of the norms' biases."""
        if self._steps is None:
            return 1.0
        share = 1 - steps_taken / self._steps if steps_taken < self._steps else 0.0
        for layer in self._layers:
            layer.learns_bias = share > 0
        return share

    def anchored(self, loss: Tensor) -> Tensor:
        """Return `loss` with a zero gradient for a resting bias, as DDP waits for all of them."""
        for layer in self._layers:
            if not layer.learns_bias and layer.bias is not None:
                loss = loss + 0 * layer.bias.sum()
        return loss
