"""What `--strategy` chooses: how the ranks' gradients become the next weights."""

from ringdance.config.settings import Invocation, Settings
from ringdance.registry import find_strategy
from ringdance.strategies.allreduce import Allreduce, StepInBackward
from ringdance.strategies.base import Setup, Strategy
from ringdance.strategies.wrapped import DataParallelStrategy, DdpStrategy

__all__ = ["Allreduce", "Setup", "Strategy", "choose_strategy"]


def choose_strategy(settings: Settings, options: Invocation, rank_count: int) -> type[Strategy]:
    """Return the class that combines the ranks' gradients, which is `Allreduce` by default."""
    if options.evaluate:  # No step is taken, so these ranks need not suit the run's strategy.
        return Allreduce
    if options.data_parallel:
        return DataParallelStrategy
    # One rank has no allreduce to hand over, or to step beside.
    if options.engine == "ddp" and rank_count > 1:
        return DdpStrategy
    if settings.step_in_backward and rank_count > 1:
        return StepInBackward
    return find_strategy(settings.strategy)
