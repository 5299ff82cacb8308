"""What `--strategy` chooses: how the ranks' gradients become the next weights."""

from ringdance.training.exchanges.allreduce import Allreduce, StepInBackward
from ringdance.training.exchanges.base import Exchange, Setup
from ringdance.training.exchanges.gossip import GossipExchange
from ringdance.training.exchanges.powersgd import PowerSgdExchange
from ringdance.training.exchanges.wrapped import DataParallelExchange, DdpExchange
from ringdance.training.exchanges.zero import ZeroExchange
from ringdance.training.settings import Invocation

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
