"""Temperature scaling (Guo et al., 2017): the one divisor of logits that fits held-out labels."""

import math

import torch.nn.functional as F
from torch import Tensor

_WIDEST_FACTOR = 1000.0


def best_temperature(
    logits: Tensor, targets: Tensor, weights: Tensor | None = None
) -> tuple[float, float]:
    """Return the temperature with the lowest mean cross-entropy, and that cross-entropy.

    `targets` are classes (N), or 0 and 1 for each class (N x C). `weights` have their shape.
    """
    from scipy.optimize import minimize_scalar

    logits = logits.double()
    # As in Platt's method, N images that are all right show a confidence of only (N + 1) / (N + 2).
    doubt = 1 / (len(logits) + 2)

    def loss_at(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        if targets.ndim == 1:
            smoothing = doubt * logits.shape[1] / (logits.shape[1] - 1)
            each = F.cross_entropy(scaled, targets, reduction="none", label_smoothing=smoothing)
        else:
            softened = targets.double().clamp(doubt, 1 - doubt)
            each = F.binary_cross_entropy_with_logits(scaled, softened, reduction="none")
        return (each if weights is None else each * weights).mean().item()

    bound = math.log(_WIDEST_FACTOR)
    found = minimize_scalar(loss_at, bounds=(-bound, bound), options={"xatol": 1e-4})
    return math.exp(found.x), float(found.fun)
