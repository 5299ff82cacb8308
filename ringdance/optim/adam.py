"""Adam and AdamW by torch's fused kernels, and their forms for gossip, AccumAdam and AccumAdamW."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ringdance.config.settings import Settings
from ringdance.parallel import AccumAdam, AccumAdamW
from ringdance.registry.optimizer_spec import OptimizerSpec


def _build_fused(
    kind: type[torch.optim.Adam], groups: list[dict[str, Any]], settings: Settings
) -> torch.optim.Adam:
    betas = (settings.adam_beta1, settings.adam_beta2)
    return kind(groups, betas=betas, eps=settings.adam_eps, fused=True)


def _build_windowed(
    kind: type[AccumAdam], groups: list[dict[str, Any]], settings: Settings
) -> AccumAdam:
    betas = (settings.adam_beta1, settings.adam_beta2)
    return kind(groups, betas=betas, eps=settings.adam_eps, window=settings.adam_window)


ADAM = OptimizerSpec(
    partial(_build_fused, torch.optim.Adam),
    defaults={"reference_lr": 1e-3, "lr_scaling": "sqrt"},
    state_copies=2,
    elementwise=True,
    steps_by_bucket=True,
    steps_sharded_head=True,
    built_in=True,
)
ADAMW = replace(
    ADAM,
    build=partial(_build_fused, torch.optim.AdamW),
    defaults={**ADAM.defaults, "weight_decay": 0.05},
)
ACCUM_ADAM = replace(
    ADAM, build=partial(_build_windowed, AccumAdam), state_copies=3, steps_sharded_head=False
)
ACCUM_ADAMW = replace(
    ACCUM_ADAM, build=partial(_build_windowed, AccumAdamW), defaults=ADAMW.defaults
)
