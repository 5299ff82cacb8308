"""The run's optimizer: parameter groups from the settings, and state by parameter name."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ringdance.config.settings import Settings
from ringdance.optim.building import build_optimizer
from ringdance.optim.groups import Treatment, treatments
from ringdance.optim.muon import Muon
from ringdance.optim.state import Entries, OptimizerState, StateForm, check_storable
from ringdance.registry import find_optimizer


class Optimizer:
    """The torch optimizer that the settings name, and under Muon a second one for the filters.

    A parameter in `pieces` is stepped only in that slice of it. The learning rate, momentum and
    decay always come from the settings, so a resumed run cannot disagree with what it announced.
    """

    def __init__(
        self, model: nn.Module, settings: Settings, pieces: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        self.spec = find_optimizer(settings.optimizer)
        self.filters: list[Tensor] = []
        self._settings = settings
        self.stepped_tensors: dict[str, Tensor] = {}
        """Each trained parameter by its name, or this rank's piece of it."""
        pieces = pieces or {}
        groups: dict[Treatment, list[Tensor]] = {}
        for name, treatment in treatments(model, settings).items():
            parameter = model.get_parameter(name)
            stepped = pieces.get(parameter, parameter)
            self.stepped_tensors[name] = stepped
            if self.spec.uses_muon and parameter.ndim == 4:
                self.filters.append(parameter)
                continue
            members = groups.setdefault(treatment, [])
            if stepped.numel():  # An empty slice never has a gradient.
                members.append(stepped)

        self.main, self.own_values = build_optimizer(groups, settings)
        self.parts = [self.main]
        self.muon: Muon | None = None
        if self.spec.uses_muon:
            for group in self.main.param_groups:
                group["lr_factor"] *= settings.muon_sgd_lr_factor
        if self.filters:
            stepped_filters = [pieces.get(parameter, parameter) for parameter in self.filters]
            self.muon = Muon(stepped_filters, lr=0.0, momentum=settings.muon_momentum)
            self.parts.append(self.muon)
        self._states = [OptimizerState(part) for part in self.parts]

    def set_rate(self, rate: float, whitening_share: float = 1.0) -> None:
        """Set the learning rate. A whitening layer's bias gets only `whitening_share` of its."""
        for part in self.parts:
            for group in part.param_groups:
                share = whitening_share if group.get("fades") else 1.0
                group["lr"] = rate * group.get("lr_factor", 1.0) * share

    def step(self, rate: float | None = None) -> None:
        """Take one step, at the learning rate `rate` or else at the one that was set last."""
        if rate is not None:
            self.set_rate(rate)
        for part in self.parts:
            part.step()

    @functools.cached_property
    def state_form(self) -> StateForm:
        """How this optimizer keeps its state."""
        parameter = next(iter(self.stepped_tensors.values()))
        return StateForm(self._settings, parameter.dtype, parameter.device)

    def state_dict(self) -> dict[str, Entries]:
        """Return the state by the parameters' names. The tensors are the live ones."""
        by_parameter: dict[Tensor, Entries] = {}
        for state in self._states:
            by_parameter |= state.entries()
        named = {}
        for name, parameter in self.stepped_tensors.items():
            if by_parameter.get(parameter):
                named[name] = by_parameter[parameter]
                check_storable(named[name], self._settings.optimizer)
        return named

    def load_state_dict(self, saved: dict[str, Entries]) -> None:
        """Replace the state by one that `state_dict` gave, on any device and in any precision."""
        self._check_origin(saved)
        by_parameter = {}
        for name, entries in saved.items():
            parameter = self.stepped_tensors[name]
            by_parameter[parameter] = {
                key: self.state_form.placed(parameter, key, value) for key, value in entries.items()
            }
        for state in self._states:
            state.load(by_parameter)

    def _check_origin(self, saved: dict[str, Entries]) -> None:
        """Two optimizers of a user's can have one name, such as <lambda>."""
        keys = {key for entries in saved.values() for key in entries}
        if self.spec.built_in or not keys or not self.state_form.examples:
            return
        if keys.isdisjoint(self.state_form.examples):
            raise ValueError(f"its {', '.join(sorted(keys))} are the state of another optimizer")


def optimizer_copies(settings: Settings, device: torch.device | None = None) -> float:
    """Return how many times the size of the weights the optimizer's state takes."""
    copies = find_optimizer(settings.optimizer).state_copies
    if copies is None:
        return len(StateForm(settings, torch.float32, device or torch.device("cpu")).per_weight)
    return copies(settings) if callable(copies) else copies
