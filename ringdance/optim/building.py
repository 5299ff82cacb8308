"""Making a torch optimizer from its `OptimizerSpec`, for a run's parameters or for stand-ins."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringdance.config.settings import Overrides, Settings
from ringdance.optim.groups import Treatment
from ringdance.optim.hyperparameters import apply_settings, own_values
from ringdance.registry import find_optimizer
from ringdance.registry.plugins import users_code_failed
from ringdance.utils import UserError

Groups = Mapping[Treatment, Sequence[Tensor]]

_STAND_IN_SHAPES = ((5,), (4, 3), (4, 3, 2, 2))


class Built(NamedTuple):
    """An optimizer, and the `own` values that it had before the run's settings replaced them."""

    optimizer: torch.optim.Optimizer
    own: Overrides


def builder(settings: Settings) -> Callable[..., Any]:
    """Return the class or function that makes the run's optimizer."""
    build = find_optimizer(settings.optimizer).build
    if not isinstance(build, str):
        return build
    try:
        return pkgutil.resolve_name(build)
    except Exception as error:
        raise users_code_failed(f"Importing the optimizer {build}", error) from error


def takes_settings(settings: Settings) -> bool:
    """Whether the optimizer's maker gets the run's settings, and so applies them itself."""
    return "settings" in inspect.signature(builder(settings)).parameters


def build_optimizer(groups: Groups, settings: Settings) -> Built:
    """Make the run's optimizer. Each of its groups gets an `lr_factor` on the learning rate."""
    build = builder(settings)
    described: list[dict[str, Any]] = [{"params": list(members)} for members in groups.values()]
    arguments: dict[str, Any] = {}
    if takes_settings(settings):
        arguments["settings"] = settings
        for group, treatment in zip(described, groups, strict=True):
            group["weight_decay"] = treatment.weight_decay(settings.weight_decay)
            group["decays"] = treatment.decays
    lr_argument = inspect.signature(build).parameters.get("lr")
    if lr_argument and lr_argument.default is inspect.Parameter.empty:
        arguments["lr"] = 1.0  # Each step sets the real one.
    optimizer = _call(build, described, arguments, settings.optimizer)

    own = {} if "settings" in arguments else own_values(optimizer)
    treatment_of = {p: treatment for treatment, members in groups.items() for p in members}
    _check_parameters(optimizer, treatment_of, settings.optimizer)
    for group in optimizer.param_groups:
        treatment = _treatment_of_group(group, treatment_of, settings.optimizer)
        group["lr_factor"], group["fades"] = treatment.lr_factor, treatment.fades
        if own.get("peak_lr"):  # Groups with learning rates of their own keep their proportions.
            group["lr_factor"] *= float(group["lr"]) / own["peak_lr"]
        apply_settings(group, own, settings)
        if "weight_decay" in own:
            group["weight_decay"] = treatment.weight_decay(group["weight_decay"])
    if "lr" in arguments:
        own.pop("peak_lr", None)
    return Built(optimizer, own)


def _call(
    build: Callable[..., Any], groups: list[dict[str, Any]], arguments: dict[str, Any], name: str
) -> torch.optim.Optimizer:
    try:
        optimizer = build(groups, **arguments)
    except UserError:
        raise
    except Exception as error:
        action = f"Making the optimizer {name} from a list of parameter groups"
        raise users_code_failed(action, error) from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(
            f"The optimizer {name} returned a value of the type {type(optimizer).__name__}.\n"
            "Let it take a list of parameter groups, and return a torch.optim.Optimizer."
        )
    return optimizer


def _check_parameters(optimizer: torch.optim.Optimizer, given: Iterable[Tensor], name: str) -> None:
    if {p for group in optimizer.param_groups for p in group["params"]} != set(given):
        raise UserError(
            f"The optimizer {name} does not step the very parameters that it was given.\n"
            "Pass its argument on, as in lambda groups: torch.optim.Adam(groups). To keep a "
            "parameter fixed, set its requires_grad to False."
        )


def _treatment_of_group(
    group: dict[str, Any], treatment_of: Mapping[Tensor, Treatment], name: str
) -> Treatment:
    """A user's function may have sorted the parameters into other groups."""
    found = {treatment_of[parameter] for parameter in group["params"]}
    if len(found) > 1:
        raise UserError(
            f"The optimizer {name} joins groups of parameters that the settings treat differently."
            "\nKeep the groups that it is given apart. It may split them further."
        )
    return found.pop() if found else Treatment()


def build_stand_in(settings: Settings, dtype: torch.dtype, device: torch.device) -> Built:
    """Make the run's optimizer for a few tiny parameters, which have gradients."""
    parameters = []
    for shape in _STAND_IN_SHAPES:
        parameter = torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
        parameter.grad = torch.ones_like(parameter)
        parameters.append(parameter)
    with torch.random.fork_rng(devices=[]):
        return build_optimizer({Treatment(): parameters}, settings)
