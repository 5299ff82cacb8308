"""LARS (You et al. 2017): SGD with each layer's gradient rescaled to the norm of its weights."""

from typing import Any

import torch

from ringdance.config.settings import Settings
from ringdance.optim.sgd import momentum_copies
from ringdance.registry.optimizer_spec import OptimizerSpec
from ringdance.utils import require

_TRUST_COEFFICIENT = 0.001
"""The norm of a rescaled gradient, as a share of the norm of the layer's weights."""


def _build(groups: list[dict[str, Any]], settings: Settings) -> torch.optim.Optimizer:
    require("--optimizer lars", "timm", "timm")
    from timm.optim.lars import Lars

    # By itself, timm rescales only where the decay is not zero, so --wd 0 would give plain SGD.
    groups = [group | {"always_adapt": group["decays"]} for group in groups]
    nesterov = settings.nesterov and settings.momentum > 0
    return Lars(
        groups, momentum=settings.momentum, nesterov=nesterov, trust_coeff=_TRUST_COEFFICIENT
    )


LARS = OptimizerSpec(
    _build,
    defaults={
        "reference_lr": 1.2,
        "reference_batch_size": 256,
        "lr_scaling": "sqrt",
        "weight_decay": 1e-4,
        "decay_norms_and_biases": False,  # They are then not rescaled either.
    },
    state_copies=momentum_copies,
    elementwise=False,
    steps_by_bucket=True,
    steps_sharded_head=False,
    built_in=True,
)
