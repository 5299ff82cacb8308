"""What `--strategy` chooses: how the ranks' gradients become the next weights."""

from ringdance.config.settings import Invocation
from ringdance.strategies.allreduce import Allreduce, StepInBackward
from ringdance.strategies.base import Setup, Strategy
from ringdance.strategies.gossip import GossipStrategy
from ringdance.strategies.powersgd import PowerSgdStrategy
from ringdance.strategies.wrapped import DataParallelStrategy, DdpStrategy
from ringdance.strategies.zero import ZeroStrategy

_BY_STRATEGY: dict[str, type[Strategy]] = {
    "allreduce": Allreduce,
    "gossip": GossipStrategy,
    "powersgd": PowerSgdStrategy,
    "zero": ZeroStrategy,
}


def make_strategy(setup: Setup, call: Invocation) -> Strategy:
    if call.evaluate:  # No step is taken, so these ranks need not suit the run's strategy.
        return Allreduce(setup)
    if call.data_parallel:
        return DataParallelStrategy(setup)
    # One rank has no allreduce to hand over, or to step beside.
    if call.engine == "ddp" and setup.group.size > 1:
        return DdpStrategy(setup)
    if setup.settings.step_in_backward and setup.group.size > 1:
        return StepInBackward(setup)
    return _BY_STRATEGY[setup.settings.strategy](setup)
