"""Checking that the run's optimizer works, and suits the other settings. Rank 0 does it."""

import functools
import inspect
from dataclasses import replace

import torch

from ringdance.config.settings import Overrides, Settings, flag
from ringdance.optim.building import build_stand_in, builder, takes_settings
from ringdance.optim.hyperparameters import PLACES
from ringdance.registry import find_optimizer, find_strategy
from ringdance.registry.optimizer_spec import OptimizerSpec
from ringdance.runtime.precision import weight_type
from ringdance.training.preflight.combinations import Conflict
from ringdance.training.preflight.optimizer_trial import OptimizerTrial
from ringdance.utils import UserError, warn


def optimizer_values(settings: Settings, device: torch.device) -> Overrides:
    """Return the settings that the optimizer brings with it, such as the `lr` of a partial."""
    if takes_settings(settings):
        return {}
    return build_stand_in(settings, weight_type(settings.precision), device).own


def check_optimizer(settings: Settings, rank_count: int, device: torch.device) -> None:
    """Raise `UserError` unless the optimizer can train this run, and resume it exactly."""
    spec = find_optimizer(settings.optimizer)
    own = build_stand_in(settings, weight_type(settings.precision), device).own
    if not spec.built_in:
        trial = OptimizerTrial(settings, device)
        _check_basics(trial, settings.optimizer, rank_count)
        spec = _with_findings(spec, trial, settings.optimizer)
    _check_conflicts(spec, settings)
    if not takes_settings(settings):
        _refuse_idle_settings(own, settings)
        _warn_of_replaced_values(own, settings)


def _check_basics(trial: OptimizerTrial, name: str, rank_count: int) -> None:
    if not trial.follows_learning_rate():
        raise UserError(
            f"The optimizer {name} ignores or changes the learning rate that ringdance sets.\n"
            'Let it read group["lr"] in each step, and leave the schedule to --schedule.'
        )
    if not trial.resumes_exactly():
        raise UserError(
            f"The optimizer {name} did not go on exactly from its stored state in a trial.\n"
            "Keep all that changes in self.state or in self.param_groups. A checkpoint holds "
            "neither other attributes nor the state of an inner optimizer."
        )
    if rank_count > 1 and not trial.is_deterministic():
        raise UserError(
            f"The optimizer {name} draws random numbers, so the ranks' weights would drift apart."
            "\nDraw them from a torch.Generator that is seeded with a step count in its state."
        )


def _with_findings(spec: OptimizerSpec, trial: OptimizerTrial, name: str) -> OptimizerSpec:
    findings = {
        "elementwise": trial.is_elementwise(),
        "steps_by_bucket": trial.steps_by_bucket(),
        "steps_sharded_head": trial.steps_sharded_head(),
    }
    for trait, is_found in findings.items():
        declared = getattr(spec, trait)
        if declared and not is_found:
            raise UserError(
                f"The OptimizerSpec of {name} says {trait}=True, and a trial shows otherwise.\n"
                "Leave that argument out."
            )
        if declared is None:
            spec = replace(spec, **{trait: is_found})  # type: ignore[arg-type]
    return spec


def _check_conflicts(spec: OptimizerSpec, settings: Settings) -> None:
    optimizer = f"--optimizer {settings.optimizer}"
    if find_strategy(settings.strategy).slices_parameters and not spec.elementwise:
        reason = "each rank steps flat slices, and this optimizer needs whole layers"
        raise Conflict(f"--strategy {settings.strategy}", optimizer, reason).error()
    if settings.step_in_backward and not spec.steps_by_bucket:
        reason = "each bucket steps by itself, and this optimizer steps all layers at once"
        raise Conflict("--step-in-backward", optimizer, reason).error()
    if settings.enable_model_parallel and not spec.steps_sharded_head:
        reason = "a sharded classifier steps by torch's plain SGD, Adam or AdamW alone"
        raise Conflict("--enable-model-parallel", optimizer, reason).error()


def _refuse_idle_settings(own: Overrides, settings: Settings) -> None:
    for name, (key, _) in PLACES.items():
        is_set = getattr(settings, name) != Settings.model_fields[name].default
        if is_set and name not in own and name != "peak_lr":
            raise UserError(
                f"{flag(name)} has no effect on the optimizer {settings.optimizer}, whose groups "
                f"have no such {key}.\nLeave it out, and give the optimizer its arguments with "
                "functools.partial."
            )


def _warn_of_replaced_values(own: Overrides, settings: Settings) -> None:
    """A class's defaults are there to be replaced. What the user has written down is not."""
    build = builder(settings)
    if inspect.isclass(build):
        return
    for name, value in own.items():
        key, _ = PLACES[name]
        if isinstance(build, functools.partial) and key not in build.keywords:
            continue
        if value != getattr(settings, name):
            warn(
                f"the run's {flag(name)} {getattr(settings, name):g} replaces the {value:g} that "
                f"the optimizer {settings.optimizer} is made with."
            )
