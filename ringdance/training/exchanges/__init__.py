"""What `--strategy` chooses: how the ranks' gradients become the next weights."""

from torch import nn

from parallel import Group
from ringdance.training.exchanges.allreduce import Allreduce, StepInBackward
from ringdance.training.exchanges.base import Exchange, Setup
from ringdance.training.exchanges.gossip import GossipExchange
from ringdance.training.exchanges.powersgd import PowerSgdExchange
from ringdance.training.exchanges.zero import ZeroExchange
from ringdance.training.settings import Settings

_BY_STRATEGY: dict[str, type[Exchange]] = {
    "allreduce": Allreduce,
    "gossip": GossipExchange,
    "powersgd": PowerSgdExchange,
    "zero": ZeroExchange,
}


def make_exchange(
    model: nn.Module,
    parameters: dict[str, nn.Parameter],
    settings: Settings,
    group: Group,
    steps_per_epoch: int,
) -> Exchange:
    # One rank has no allreduce to step beside.
    is_early = settings.step_in_backward and group.size > 1
    kind = StepInBackward if is_early else _BY_STRATEGY[settings.strategy]
    return kind(Setup(model, parameters, settings, group, steps_per_epoch))
