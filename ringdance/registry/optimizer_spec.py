"""The description of an optimizer: all that the rest of ringdance needs to know about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class OptimizerSpec:
    """Describes an optimizer. Only `build` is needed: ringdance finds out the rest by a trial.

    Attributes:
        build: A `torch.optim.Optimizer` class, or a function that makes one from a list of
            parameter groups, or the `module:name` of either. The optimizer keeps its own
            momentum, betas, eps and weight decay, unless the run's settings give others.
            If `build` has an argument `settings`, it gets the run's settings and applies them
            itself. Each group then comes with its `weight_decay`, and with `decays`, which is
            False for the biases and norms that the settings exempt.
        defaults: The settings that a run starts from, such as `{"reference_lr": 1e-4}`. They
            replace the recipe's, which suit the recipe's own optimizer alone.
        state_copies: How many times the size of the weights its state takes, or a function of the
            settings that says so. It serves estimates of memory.
        elementwise: Whether it treats each number by itself, as SGD and Adam do. Only then can
            `--strategy zero` give it slices of the parameters.
        steps_by_bucket: Whether a step may be taken in several calls, each on some parameters.
            A step count in the groups rules that out. `--step-in-backward` needs it, and with
            True, gossip sends each bucket as soon as it has stepped.
        steps_sharded_head: Whether it is torch's SGD, Adam or AdamW, whose step a sharded
            classifier takes without ever holding its gradient.
        uses_muon: Whether Muon steps the convolutions' filters, and `build` gets only the rest.
        built_in: Whether it is one of ringdance's own. Their tests take the place of the trial.
    """

    build: Callable[..., Any] | str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    state_copies: float | Callable[[Any], float] | None = None
    elementwise: bool | None = None
    steps_by_bucket: bool | None = None
    steps_sharded_head: bool | None = None
    uses_muon: bool = False
    built_in: bool = False
