"""Each rank steps alone, and once in some steps all average how far they have moved."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ringdance.config.settings import Settings
from ringdance.parallel import LocalSteps, OuterStep
from ringdance.runtime.failures import AgreedFailure
from ringdance.strategies.base import ALLREDUCE_FLAGS, Setup, State, scale_gradients
from ringdance.strategies.own_weights import WAITING_LAYERS, OwnWeightsStrategy, muon_boost
from ringdance.utils import UserError

_OF_ALL_RANKS = ("shared", "velocity")


class LocalStrategy(OwnWeightsStrategy):
    """Sends the weights' change once in --local-steps, while the next steps go on."""

    own_settings = (
        *("local_steps", "local_delay", "wire_bits"),
        *("outer_momentum", "outer_lr", "outer_nesterov"),
    )
    conflicts: ClassVar[Mapping[str, str]] = {
        **WAITING_LAYERS,
        **dict.fromkeys(ALLREDUCE_FLAGS, "local steps send no gradients"),
        "--lookahead": "it would undo the averaging",
    }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings = setup.settings
        mistake = self._mistake()
        if mistake:
            raise AgreedFailure(UserError(mistake))
        self.weights = self.local = LocalSteps(
            self.parameters,
            self.group,
            settings.local_steps,
            settings.local_delay,
            OuterStep(settings.outer_momentum, settings.outer_lr, settings.outer_nesterov),
            settings.wire_bits,
            self.bucket_bytes,
        )
        self.lead_steps = self.local.lead_steps
        self.needs_new_statistics = self.group.size > 1
        self._stored: State = {}

    @classmethod
    def lr_boost(cls, settings: Settings, rank_count: int) -> tuple[float, str] | None:
        # The outer momentum adds each change up to 1 / (1 - momentum) times.
        factor = (1 - settings.outer_momentum) * muon_boost(settings, rank_count)
        return None if factor == 1 else (factor, "local steps")

    def _mistake(self) -> str | None:
        settings, obstacle = self.settings, self.group.swap_obstacle()
        if (settings.local_delay or 0) > settings.local_steps:
            return (
                f"--local-delay {settings.local_delay} is more than --local-steps "
                f"{settings.local_steps}.\nLower it: an average must arrive before the next leaves."
            )
        if settings.wire_bits != 32 and obstacle:
            return (
                f"--wire-bits {settings.wire_bits} cannot run here: {obstacle}.\n"
                "Launch with mpirun, torchrun or horovodrun without --gloo, or give --wire-bits 32."
            )
        return None

    def describe(self) -> str:
        every, delay = self.local.every, self.local.delay
        line = f"local, with an average every {every:,} step{'' if every == 1 else 's'}"
        if delay:
            line += f" that arrives {delay:,} later"
        if self.settings.outer_momentum:
            line += f", outer momentum {self.settings.outer_momentum:g}"
        if self.settings.wire_bits != 32:
            line += f", in {self.settings.wire_bits} bits"
        return line

    def begin_step(self, steps_taken: int) -> None:
        self.local.steps_taken = steps_taken
        self.local.start()
        self._stored = {}
        super().begin_step(steps_taken)

    def update(self, factor: float) -> None:
        scale_gradients(self.parameters, factor)
        self.optimizer.step()
        self.local.step()

    def skip(self) -> None:
        self.local.step()

    def state_dict(self) -> State:
        return super().state_dict() | {"strategy": {"local": self._by_name(*_OF_ALL_RANKS)}}

    def load_state_dict(self, state: State) -> None:
        """Take only the velocity: other ranks start from the mean, with nothing in flight."""
        super().load_state_dict(state)
        section = state.get("strategy")
        self._stored = section.get("local", {}) if isinstance(section, dict) else {}
        self._load({key: value for key, value in self._stored.items() if key == "velocity"})

    def own_state(self) -> State:
        return super().own_state() | {"local": self._by_name("change", "sent_at")}

    def load_own_state(self, own: State) -> None:
        super().load_own_state(own)
        self._load(self._stored | own["local"])

    def _by_name(self, *keys: str) -> State:
        """These parts of the state, with the parameters' names as in the rest of a checkpoint."""
        state = {key: value for key, value in self.local.state_dict().items() if key in keys}
        for key, value in state.items():
            if isinstance(value, list):
                state[key] = dict(zip(self.named_parameters, value, strict=True))
        return state

    def _load(self, stored: State) -> None:
        state: dict[str, Any] = {"steps_taken": 0} | stored  # `begin_step` sets the count.
        for key, value in stored.items():
            if isinstance(value, dict):
                state[key] = [value[name] for name in self.named_parameters]
        self.local.load_state_dict(state)
