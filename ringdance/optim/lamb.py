"""LAMB (You et al. 2020): Adam's step, rescaled for each layer to the norm of its weights."""

from typing import Any

import torch

from ringdance.config.settings import Settings
from ringdance.registry.optimizer_spec import OptimizerSpec
from ringdance.utils import require


def _build(groups: list[dict[str, Any]], settings: Settings) -> torch.optim.Optimizer:
    require("--optimizer lamb", "timm", "timm")
    from timm.optim.lamb import Lamb

    # By itself, timm rescales only where the decay is not zero, so --wd 0 would give plain Adam.
    groups = [group | {"always_adapt": group["decays"]} for group in groups]
    betas = (settings.adam_beta1, settings.adam_beta2)
    # timm would also clip the gradient's norm to 1, which is for --clip-grad-norm to decide.
    return Lamb(groups, betas=betas, eps=settings.adam_eps, max_grad_norm=None)


LAMB = OptimizerSpec(
    _build,
    defaults={
        "reference_lr": 5e-3,
        "reference_batch_size": 512,
        "lr_scaling": "sqrt",
        "weight_decay": 0.01,
        "decay_norms_and_biases": False,  # They are then not rescaled either.
        "adam_eps": 1e-6,
    },
    state_copies=2,
    elementwise=False,
    steps_by_bucket=False,  # Each call advances the step count, which is in the groups.
    steps_sharded_head=False,
    built_in=True,
)
