"""The run's optimizer: parameter groups from the settings, and state by parameter name."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from ringdance import models
from ringdance.config.settings import Settings
from ringdance.models import PatchWhitening
from ringdance.optim.muon import Muon
from ringdance.optim.sutskever import SutskeverSGD
from ringdance.parallel import AccumAdam, AccumAdamW

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm)


class Optimizer:
    """One or two torch optimizers behind one rate.

    Only tensors are saved. Rates, momentum and decay always come from the settings, so a resumed
    run cannot disagree with what it announced. A parameter in `pieces` is stepped only there.
    """

    def __init__(
        self, model: nn.Module, settings: Settings, pieces: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        stepped: dict[Tensor, Tensor] = {p: (pieces or {}).get(p, p) for p in trained.values()}
        self._parameters = {name: stepped[parameter] for name, parameter in trained.items()}
        with_muon = settings.optimizer == "muon"
        self.filters: list[Tensor] = []
        groups: dict[tuple[float, float, bool], list[Tensor]] = defaultdict(list)
        has_own_rate = settings.classifier_lr_factor != 1
        classifiers = models.architecture(settings.arch).classifiers if has_own_rate else ()
        for name, parameter in trained.items():
            owner, _, role = name.rpartition(".")
            in_norm = isinstance(model.get_submodule(owner), _NORMS)
            whitens = isinstance(model.get_submodule(owner), PatchWhitening)
            if with_muon and parameter.ndim == 4:
                self.filters.append(parameter)
                continue
            factor = settings.shift_lr_factor if (in_norm or whitens) and role == "bias" else 1.0
            decays = settings.decay_norms_and_biases or not (in_norm or role == "bias")
            decay = settings.weight_decay / factor if decays else 0.0
            factor *= settings.classifier_lr_factor if owner in classifiers else 1.0
            groups[factor, decay, whitens].append(stepped[parameter])
        share = settings.muon_sgd_lr_factor if with_muon else 1.0
        described = [
            {"params": members, "lr_factor": factor * share, "weight_decay": decay, "fades": fades}
            for (factor, decay, fades), members in groups.items()
        ]
        self.main = _torch_optimizer(described, settings)
        of_muon = [stepped[parameter] for parameter in self.filters]
        self.muon = Muon(of_muon, lr=0.0, momentum=settings.muon_momentum) if of_muon else None
        self.parts = [self.main, *([self.muon] if self.muon else [])]

    def set_rate(self, rate: float, whitening_share: float = 1.0) -> None:
        for part in self.parts:
            for group in part.param_groups:
                share = whitening_share if group.get("fades") else 1.0
                group["lr"] = rate * group.get("lr_factor", 1.0) * share

    def step(self, rate: float | None = None) -> None:
        if rate is not None:
            self.set_rate(rate)
        for part in self.parts:
            part.step()

    def _owners(self) -> dict[Tensor, torch.optim.Optimizer]:
        return {p: part for part in self.parts for g in part.param_groups for p in g["params"]}

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        owners = self._owners()
        return {
            name: {key: value for key, value in state.items() if value is not None}
            for name, parameter in self._parameters.items()
            if (state := owners[parameter].state.get(parameter))
        }

    def load_state_dict(self, saved: dict[str, dict[str, Tensor]]) -> None:
        owners = self._owners()
        for part in self.parts:
            part.state.clear()
        for name, state in saved.items():
            parameter = self._parameters[name]
            owners[parameter].state[parameter] = {
                key: value.to(parameter.device, copy=True)
                if key == "step"
                else laid_out_as(parameter, value)
                for key, value in state.items()
            }


def optimizer_copies(settings: Settings) -> int:
    """How many times the weights its state takes."""
    moments = {"adam": 2, "adamw": 2, "accumadam": 3, "accumadamw": 3}
    return moments.get(settings.optimizer, settings.momentum > 0)


def laid_out_as(parameter: Tensor, value: Tensor) -> Tensor:
    """Fused kernels walk raw memory, so state needs the very strides of its parameter."""
    theirs, ours = ((t.shape, t.stride(), t.dtype, t.device) for t in (parameter, value))
    return value if theirs == ours else torch.empty_like(parameter).copy_(value)


def _torch_optimizer(groups: list[dict[str, Any]], settings: Settings) -> torch.optim.Optimizer:
    if settings.optimizer in ("sgd", "muon"):
        nesterov = settings.nesterov and settings.momentum > 0
        return torch.optim.SGD(groups, momentum=settings.momentum, nesterov=nesterov, fused=True)
    if settings.optimizer == "sutskever":
        return SutskeverSGD(groups, settings.momentum)
    betas = (settings.adam_beta1, settings.adam_beta2)
    if settings.optimizer in ("accumadam", "accumadamw"):
        windowed = AccumAdamW if settings.optimizer == "accumadamw" else AccumAdam
        return windowed(groups, betas=betas, eps=settings.adam_eps, window=settings.adam_window)
    kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, betas=betas, eps=settings.adam_eps, fused=True)
