"""What `--strategy` chooses: how the ranks' gradients become the next weights."""

from ringdance.config.settings import Invocation
from ringdance.strategies.allreduce import Allreduce, StepInBackward
from ringdance.strategies.base import Exchange, Setup
from ringdance.strategies.gossip import GossipExchange
from ringdance.strategies.powersgd import PowerSgdExchange
from ringdance.strategies.wrapped import DataParallelExchange, DdpExchange
from ringdance.strategies.zero import ZeroExchange

_BY_STRATEGY: dict[str, type[Exchange]] = {
    "allreduce": Allreduce,
    "gossip": GossipExchange,
    "powersgd": PowerSgdExchange,
    "zero": ZeroExchange,
}


def make_exchange(setup: Setup, call: Invocation) -> Exchange:
    if call.evaluate:  # No step is taken, so these ranks need not suit the run's strategy.
        return Allreduce(setup)
    if call.data_parallel:
        return DataParallelExchange(setup)
    # One rank has no allreduce to hand over, or to step beside.
    if call.engine == "ddp" and setup.group.size > 1:
        return DdpExchange(setup)
    if setup.settings.step_in_backward and setup.group.size > 1:
        return StepInBackward(setup)
    return _BY_STRATEGY[setup.settings.strategy](setup)
