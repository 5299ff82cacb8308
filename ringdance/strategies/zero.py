"""Each rank steps its slices, and the checkpoint holds the state whole, as under allreduce."""

import torch
from torch import Tensor

from ringdance.optim.muon import descend
from ringdance.optim.optimizers import Optimizer, laid_out_as
from ringdance.parallel import ZeroReducer
from ringdance.strategies.allreduce import Allreduce
from ringdance.strategies.base import State, outline_of_all, scale_gradients


class ZeroStrategy(Allreduce):
    steps_plainly = False
    _reducer: ZeroReducer

    def _make_reducer(self) -> ZeroReducer:
        return self._summing(ZeroReducer)

    def _make_optimizer(self) -> Optimizer:
        return Optimizer(self._model, self._settings, self._reducer.pieces)

    def gradient_norm(self) -> float:
        return self._reducer.gradient_norm()

    @torch.no_grad()
    def update(self, factor: float) -> None:
        pieces, muon = self._reducer.pieces, self.optimizer.muon
        scale_gradients(pieces.values(), factor)
        self.optimizer.main.step()
        # Muon needs whole matrices. Its momentum is sliced, and the direction travels in place of
        # the weights, for every rank to orthogonalise.
        momentum = self._settings.muon_momentum
        directions = {
            p: muon.direction(pieces[p], momentum) for p in self.optimizer.filters if muon
        }
        for parameter, whole in self._reducer.join(pieces | directions):
            if muon and parameter in directions:
                descend(parameter, whole, muon.param_groups[0]["lr"])
            else:
                parameter.copy_(whole)

    def state_dict(self) -> State:
        state = self.optimizer.state_dict()
        own = {name: state.pop(name, {}) for name in self._named}  # A sharded head's stays.
        outline, names = outline_of_all(own, self._group), {p: n for n, p in self._named.items()}
        kinds = {key for entries in outline.values() for key, n in entries.items() if n is None}
        for key in sorted(kinds):
            pieces = {self._named[n]: own[n].get(key) for n in outline if key in outline[n]}
            for parameter, whole in self._reducer.join(pieces):
                outline[names[parameter]][key] = self._kept(whole)
        return {"optimizer": outline | state}

    def _kept(self, whole: Tensor) -> Tensor:
        """The ranks that do not write keep only the shape."""
        if self._group.rank == 0:
            return whole.to("cpu", copy=True)
        return torch.zeros((), dtype=whole.dtype).expand(whole.shape)

    def load_state_dict(self, state: State) -> None:
        own = dict(state["optimizer"])
        for name in own.keys() & self._named.keys():
            entries, parameter = own.pop(name), self._named[name]
            if len(self._reducer.pieces[parameter]):
                own[name] = {key: self._piece(parameter, value) for key, value in entries.items()}
        self.optimizer.load_state_dict(own)

    def _piece(self, parameter: Tensor, value: Tensor) -> Tensor:
        if not value.ndim:
            return value
        return self._reducer.piece_of(parameter, laid_out_as(parameter, value)).clone()
