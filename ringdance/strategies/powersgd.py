"""Allreduce at first, and then every rank takes the same step on a low-rank estimate."""

from ringdance.config.settings import Settings
from ringdance.parallel import PowerSgd
from ringdance.strategies.allreduce import Allreduce
from ringdance.strategies.base import ALLREDUCE_FLAGS, Setup, State

_UNCOMPRESSED_SHARE = 0.1


def start_epoch(settings: Settings) -> float:
    """Return the epoch from which the gradients are compressed."""
    if settings.powersgd_start_epoch is not None:
        return settings.powersgd_start_epoch
    return max(settings.warmup_epochs, _UNCOMPRESSED_SHARE * settings.epochs)


class PowerSgdStrategy(Allreduce):
    """Sends two thin factors in place of each gradient, and keeps the rest for later steps."""

    own_settings = ("powersgd_rank", "powersgd_start_epoch")
    conflicts = dict.fromkeys(ALLREDUCE_FLAGS, "PowerSGD sums small factors")
    waits_for_small_sums = True
    steps_plainly = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        rank, seed = setup.settings.powersgd_rank, setup.settings.seed
        self._powersgd = PowerSgd(self.named_parameters.items(), self.group, rank, seed)
        self._first_step = round(start_epoch(setup.settings) * setup.steps_per_epoch)
        self._compresses = self._has_state = False
        self._scale = 1.0
        self._estimate_norm = 0.0

    def describe(self) -> str:
        rank, epoch = self.settings.powersgd_rank, start_epoch(self.settings)
        return f"powersgd of rank {rank}, from epoch {epoch:g} on"

    def begin_step(self, steps_taken: int) -> None:
        if not self._compresses and steps_taken >= self._first_step:
            self._compresses = self._has_state = True
            self._reducer.close()
        super().begin_step(steps_taken)

    def finish_reduction(self, scale: float = 1.0) -> None:
        if not self._compresses:
            super().finish_reduction(scale)
            return
        # The residual outlives any one loss scale, so it is kept without.
        self._scale = scale
        self._estimate_norm = self._powersgd.reduce(scale / self.group.size) * scale

    def gradient_norm(self) -> float:
        if self._compresses:
            return self._estimate_norm
        return super().gradient_norm()

    def update(self, factor: float) -> None:
        if self._compresses:
            self._powersgd.accept()
        super().update(factor * self._scale)

    def state_dict(self) -> State:
        state = super().state_dict()
        if self._has_state:
            state["powersgd"] = self._powersgd.state_dict(pooled=True)
        return state

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.load_own_state(state)

    def own_state(self) -> State:
        is_own = self._has_state and self.group.size > 1
        return {"powersgd": self._powersgd.state_dict()} if is_own else {}

    def load_own_state(self, own: State) -> None:
        if "powersgd" in own:
            self._powersgd.load_state_dict(own["powersgd"])
            self._has_state = True
