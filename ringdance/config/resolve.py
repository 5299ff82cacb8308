"""From what was typed to a run's settings: precedence, and the rules for batch and rate."""

import contextlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ringdance.config.checking import check_derived
from ringdance.config.files import read_config
from ringdance.config.frames import frame_of, without_replaced_width
from ringdance.config.probe_settings import probe_values
from ringdance.config.recipe_fit import RATE_RULE, RATES, Hints, fitted_recipe
from ringdance.config.settings import Derivation, Options, Overrides, Settings, flag, pick, traits
from ringdance.data.order import BatchPlan
from ringdance.data.pixels.frames import Frame
from ringdance.registry import BY_SETTING, STRATEGIES, find_strategy, plugins
from ringdance.registry.table import is_object_name, is_users_name
from ringdance.utils import UserError

_STARTS = {"weights", "pretrained"}
_OF_SHARDS = ("model_parallel_dim", "model_parallel_size", "head_sample_rate", "head_budget_mb")
_PASSES = {"batch_size", "batches_per_allreduce"}

# The config.toml of each run from an earlier release has these, whatever its strategy.
_EARLIER_DEFAULTS = {"powersgd_rank": 4}


@dataclass(frozen=True)
class Ranks:
    """`count` ranks, of which `adasum_averaged` are averaged before Adasum combines them."""

    count: int
    adasum_averaged: int = 1

    def averaged(self, use_adasum: bool) -> int:
        """How many ranks' gradients are averaged, which is what the rate is scaled for."""
        return self.adasum_averaged if use_adasum else self.count


@dataclass(frozen=True)
class Resolved:
    """A run's settings, with the rule that gave its learning rate and notes for the user.

    `derivation` keeps the typed rules, so that a resume can tell a repeat from a change.
    """

    settings: Settings
    rate_rule: str
    derivation: Overrides
    notes: list[str] = field(default_factory=list)


def combine_typed(flags: Overrides) -> Overrides:
    """Merge the --config files in their order, and then the flags."""
    flags = {name: value for name, value in flags.items() if name != "launch"}
    typed: Overrides = {}
    for layer in [*(read_config(Path(file)) for file in flags.pop("config", [])), flags]:
        if layer.get("compile") is False:
            layer = {"compile_on_gpu": False} | layer
        # Where several settings say one thing in different ways, the later source replaces all.
        synonyms = [RATES, _STARTS]
        if "global_batch_size" in typed | layer:
            synonyms.append(_PASSES)
        replaced = {name for names in synonyms if layer.keys() & names for name in names}
        typed = without_replaced_width(typed, layer)
        typed = {name: value for name, value in typed.items() if name not in replaced} | layer
    return typed


def users_code(typed: Overrides) -> contextlib.AbstractContextManager[None]:
    """Import the plugins and the `module:name` parts that the user has named, for this block."""
    names = [typed[name] for name in (*BY_SETTING, "best_metric") if typed.get(name)]
    names += [*typed.get("metrics", ()), *typed.get("callbacks", ())]
    return plugins.allowing(typed.get("plugin", ()), names)


def resolve_new(typed: Overrides, ranks: Ranks, hints: Hints | None = None) -> Resolved:
    """Return a new run's settings: the typed ones over the recipe's, scaled for the ranks."""
    recipe, notes = fitted_recipe(typed, hints or Hints())
    merged = recipe | typed
    options = check_derived(Options, merged)
    find_strategy(options.strategy)  # It raises the error for an unknown name.
    global_size, largest_pass = _resolve_batch(recipe, typed, ranks.count)
    plan = BatchPlan(global_size, largest_pass, ranks.count)
    peak_lr, rule = _resolve_rate(options, typed, plan, ranks)
    resolved = {"global_batch_size": global_size, "batch_size": largest_pass, "peak_lr": peak_lr}
    is_larger = global_size > options.reference_batch_size
    if options.warmup_from_reference and is_larger and "warmup_start_factor" not in typed:
        resolved["warmup_start_factor"] = options.reference_batch_size / global_size
    if options.image_width == options.image_size:  # A square is stored in one way only.
        merged["image_width"] = None
    resolved |= _left_behind(options.model_dump(), typed) | probe_values(merged, typed)
    settings = check_derived(Settings, pick(merged, Settings) | resolved)
    _refuse_idle_settings(settings, typed)
    return Resolved(settings, rule, pick(typed, Derivation), notes)


def _resolve_batch(recipe: Overrides, typed: Overrides, ranks: int) -> tuple[int, int]:
    """The global batch, and the most samples in one forward pass."""
    sizes = typed if typed.keys() & {"batch_size", "global_batch_size"} else recipe
    per_pass, global_size = sizes.get("batch_size"), sizes.get("global_batch_size")
    passes = typed.get("batches_per_allreduce")
    if global_size is None:
        return sizes["batch_size"] * ranks * (passes or 1), sizes["batch_size"]
    if per_pass is None or (passes and "batch_size" not in typed):
        return global_size, math.ceil(global_size / (ranks * (passes or 1)))
    if passes and passes != BatchPlan(global_size, per_pass, ranks).passes:
        raise UserError(
            f"-b {per_pass} on {ranks} rank(s) with --batches-per-allreduce {passes} makes "
            f"{per_pass * ranks * passes} samples, not --global-batch-size {global_size}.\n"
            "Give two of the three."
        )
    return global_size, per_pass


def _resolve_rate(
    options: Options, typed: Overrides, plan: BatchPlan, ranks: Ranks
) -> tuple[float, str]:
    if "peak_lr" in typed:
        return options.peak_lr, "as typed"
    averaged = ranks.averaged(options.use_adasum)
    adasum = ", as Adasum needs no more" if averaged != ranks.count else ""
    if options.base_lr is not None:
        rule = (
            f"--base-lr {options.base_lr:g} x {averaged} rank(s) x {plan.passes} pass(es){adasum}"
        )
        return options.base_lr * averaged * plan.passes, rule
    batch = plan.global_size * averaged / ranks.count
    power = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}[options.lr_scaling]
    scaling = f"{options.lr_scaling} scaling to {batch:g}{adasum}" if power else "not scaled"
    rule = f"{options.reference_lr:g} at batch {options.reference_batch_size}, {scaling}"
    rate = options.reference_lr * (batch / options.reference_batch_size) ** power
    boost = find_strategy(options.strategy).lr_boost(options, ranks.count)
    if boost:
        factor, occasion = boost
        return rate * factor, f"{rule}, x {factor:.3g} for {occasion}"
    return rate, rule


def resolve_resumed(stored: Resolved, typed: Overrides, ranks: Ranks) -> Resolved:
    """Return the stored settings, with each one that was typed differently applied or refused."""
    if "strategy" in typed:
        find_strategy(typed["strategy"])  # It raises the error for an unknown name.
    before = stored.settings.model_dump()
    wanted = before | {k: v for k, v in pick(typed, Settings).items() if v != "auto"}
    _refuse_other_shape(stored.settings, wanted)
    wanted["image_width"] = before["image_width"]
    new_rules = {k: v for k, v in pick(typed, Derivation).items() if stored.derivation.get(k) != v}
    global_size, rule = stored.settings.global_batch_size, stored.rate_rule
    for name, about in Settings.model_fields.items():
        is_changed = wanted[name] != before[name]
        if may_be_one_part(name, before[name], wanted[name]):
            is_changed = False
        if name == "arch" and typed.get("evaluate") and _are_users(before[name], wanted[name]):
            is_changed = False  # Loading the weights shows whether it is the run's network.
        if name == "open_set" and typed.get("evaluate"):
            is_changed = False  # Any model can be scored in either way.
        if traits(about)["fixed"] and is_changed:
            raise _cannot_change(name, before[name], wanted[name])
    wanted |= _left_behind(wanted, typed)
    if not typed.get("evaluate"):
        wanted |= probe_values(wanted, typed)
    if "model_parallel_size" not in typed and ranks.count % (wanted["model_parallel_size"] or 1):
        wanted["model_parallel_size"] = None
    if "batches_per_allreduce" in new_rules:
        passes = new_rules["batches_per_allreduce"]
        fitting = math.ceil(global_size / (ranks.count * passes))
        wanted["batch_size"] = min(fitting, typed.get("batch_size", fitting))
    if "peak_lr" in typed:
        rule = rule if wanted["peak_lr"] == before["peak_lr"] else "as typed"
    elif new_rules.keys() & RATE_RULE:
        raise UserError(
            f"{flag(min(new_rules.keys() & RATE_RULE))} acts only when a run begins.\n"
            "Change a resumed run's rate with --lr."
        )
    elif "base_lr" in new_rules:
        plan = BatchPlan(global_size, wanted["batch_size"], ranks.count)
        options = check_derived(Options, wanted | new_rules)
        wanted["peak_lr"], rule = _resolve_rate(options, typed, plan, ranks)
    settings = check_derived(Settings, wanted)
    changed = {name: value for name, value in wanted.items() if value != before[name]}
    _refuse_idle_settings(settings, changed)
    notes = [f"{flag(name)} changes from {before[name]} to {new}" for name, new in changed.items()]
    derivation = stored.derivation | new_rules
    if "peak_lr" in changed and "peak_lr" in typed:
        derivation.pop("base_lr", None)
    return Resolved(settings, rule, derivation, notes)


def _refuse_other_shape(stored: Settings, wanted: Overrides) -> None:
    """Compares the shapes, since a square can be typed with and without its width."""
    before = frame_of(stored)
    height = wanted["image_size"]
    after = Frame(height, wanted["image_width"] or height)
    if after.shape != before.shape:
        raise _cannot_change("image_size", before, after)


def _cannot_change(name: str, before: object, after: object) -> UserError:
    cause = f"This run has {flag(name)} {before}, which cannot change to {after}."
    if before is None:
        cause = f"This run began without {flag(name)}, which cannot change to {after}."
    return UserError(
        f"{cause}\nLeave that setting out to resume, or start a new run without a resume flag."
    )


def may_be_one_part(setting: str, stored: Any, typed: Any) -> bool:
    """Whether a part that was given as an object comes again as `module:name`, or the other way."""
    if setting not in BY_SETTING or stored is None or typed is None:
        return False
    return _are_users(stored, typed) and is_object_name(stored) != is_object_name(typed)


def _are_users(*names: str) -> bool:
    return all(map(is_users_name, names))


def _idle_settings(wanted: Overrides) -> dict[str, str]:
    """The settings that belong to a choice that is not made, each with the flag of that choice."""
    idle: dict[str, str] = {}
    if not wanted["enable_model_parallel"]:
        idle |= dict.fromkeys(_OF_SHARDS, flag("enable_model_parallel"))
    if wanted["margin"] == "none":
        idle |= dict.fromkeys(("margin_size", "margin_scale"), flag("margin"))
    if not wanted["open_set"]:
        idle["false_accept_rates"] = flag("open_set")
    if wanted["strategy"] not in STRATEGIES:  # A run may be validated without its strategy's code.
        return idle
    in_use = find_strategy(wanted["strategy"]).own_settings
    readers: dict[str, list[str]] = {}
    for strategy in STRATEGIES.names():
        for name in find_strategy(strategy).own_settings:
            if name not in Settings.model_fields:
                raise UserError(
                    f"The strategy {strategy} has {name} in own_settings, which is no setting.\n"
                    "Name only ringdance's settings there, and keep others as class attributes."
                )
            if name not in in_use:
                readers.setdefault(name, []).append(strategy)
    return {name: f"--strategy {' or '.join(names)}" for name, names in readers.items()} | idle


def _left_behind(wanted: Overrides, typed: Overrides) -> Overrides:
    """The defaults of what a recipe or a stored run has set for a choice that is now another."""
    idle = _idle_settings(wanted)
    return {name: Settings.model_fields[name].default for name in idle if name not in typed}


def _refuse_idle_settings(settings: Settings, typed: Overrides) -> None:
    """A setting that would silently do nothing is more likely a mistake."""
    idle = {}
    for name, needed, value in (
        ("lr_milestones", "schedule", "step"),
        ("lr_knots", "schedule", "linear"),
        ("synthetic_samples", "dataset", "synthetic"),
    ):
        if getattr(settings, needed) != value:
            idle[name] = f"{flag(needed)} {value}"
    if settings.tta == "none":
        idle["tta_fraction"] = flag("tta")
    if not settings.start_size:
        idle["size_step"] = flag("start_size")
    if not settings.outer_momentum:
        idle["outer_nesterov"] = flag("outer_momentum")
    idle |= _idle_settings(dict(settings))
    for name, lacking in idle.items():
        default = Settings.model_fields[name].default
        if name in typed and typed[name] not in (default, _EARLIER_DEFAULTS.get(name, default)):
            raise UserError(
                f"{flag(name)} has no effect without {lacking}.\nAdd that, or leave it out."
            )
