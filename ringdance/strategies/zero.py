"""Each rank steps its slices, and the checkpoint holds the state whole, as under allreduce."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ringdance.optim.muon import descend
from ringdance.optim.optimizers import Optimizer
from ringdance.optim.state import laid_out_as
from ringdance.parallel import ZeroReducer
from ringdance.strategies.allreduce import Allreduce
from ringdance.strategies.base import State, scale_gradients
from ringdance.strategies.outline import Array, state_outline


class ZeroStrategy(Allreduce):
    """ZeRO's first stage: each rank keeps the optimizer's state for a slice of the weights."""

    conflicts: ClassVar[Mapping[str, str]] = {
        "--step-in-backward": "a step ends by sharing weights, which backward may still need",
        "--use-adasum": "Adasum needs whole layers, and zero sums slices",
    }
    slices_parameters = True
    steps_plainly = False
    _reducer: ZeroReducer

    def describe(self) -> str:
        return "zero: each rank keeps its share of the optimizer's state"

    def _make_reducer(self) -> ZeroReducer:
        return self._summing(ZeroReducer)

    def _make_optimizer(self) -> Optimizer:
        return Optimizer(self.model, self.settings, self._reducer.pieces)

    def gradient_norm(self) -> float:
        return self._reducer.gradient_norm()

    @torch.no_grad()
    def update(self, factor: float) -> None:
        pieces, muon = self._reducer.pieces, self.optimizer.muon
        scale_gradients(pieces.values(), factor)
        self.optimizer.main.step()
        # Muon needs whole matrices. Its momentum is sliced, and the direction travels in place of
        # the weights, for every rank to orthogonalise.
        directions = {}
        if muon:
            momentum = self.settings.muon_momentum
            directions = {p: muon.direction(pieces[p], momentum) for p in self.optimizer.filters}
        for parameter, whole in self._reducer.join(pieces | directions):
            if muon and parameter in directions:
                descend(parameter, whole, muon.param_groups[0]["lr"])
            else:
                parameter.copy_(whole)

    def state_dict(self) -> State:
        state = self.optimizer.state_dict()
        # A sharded classifier's state is not sliced, and stays in `state`.
        own = {name: state.pop(name, {}) for name in self.named_parameters}
        joined = state_outline({name: own[name] for name in own if own[name]}, self.group)
        pieces_by_key: dict[str, dict[Tensor, Tensor | None]] = {}
        for name, entries in joined.items():
            for key, entry in entries.items():
                if isinstance(entry, Array):
                    pieces = pieces_by_key.setdefault(key, {})
                    pieces[self.named_parameters[name]] = own[name].get(key)
        names = {parameter: name for name, parameter in self.named_parameters.items()}
        for key in sorted(pieces_by_key):
            for parameter, whole in self._reducer.join(pieces_by_key[key]):
                joined[names[parameter]][key] = self._kept(whole)
        return {"optimizer": joined | state}

    def _kept(self, whole: Tensor) -> Tensor:
        """The ranks that do not write keep only the shape."""
        if self.group.rank == 0:
            return whole.to("cpu", copy=True)
        return torch.zeros((), dtype=whole.dtype).expand(whole.shape)

    def load_state_dict(self, state: State) -> None:
        own = dict(state["optimizer"])
        for name in own.keys() & self.named_parameters.keys():
            entries, parameter = own.pop(name), self.named_parameters[name]
            if len(self._reducer.pieces[parameter]):
                own[name] = {key: self._piece(parameter, key, entries[key]) for key in entries}
        self.optimizer.load_state_dict(own)

    def _piece(self, parameter: Tensor, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not value.ndim and key not in self.optimizer.state_form.per_weight:
            return value
        return self._reducer.piece_of(parameter, laid_out_as(parameter, value)).clone()
