"""Adapting a recipe to the data, to published weights, and to what was typed."""

from dataclasses import dataclass, field

from ringdance.config.checking import check_layer
from ringdance.config.files import read_recipe, read_typed_recipe
from ringdance.config.frames import without_replaced_width
from ringdance.config.settings import (
    EmbeddingSettings,
    OptimizerSettings,
    Overrides,
    Settings,
    pick,
)
from ringdance.registry import find_optimizer
from ringdance.utils import UserError

RATES = {"peak_lr", "base_lr", "reference_lr"}
"""The settings that each give the learning rate, in different ways."""
RATE_RULE = {"reference_lr", "reference_batch_size", "lr_scaling", "warmup_from_reference"}
_SIZES = ("val_resize", "train_size", "start_size")
_SMALLEST_SIZE, _CIFAR_SIZE = 8, 32
# Who asks for the whole picture expects the class anywhere in it, and a small crop would miss it.
_LEAST_AREA_OF_WHOLE = 0.8
_OF_OPTIMIZER = {*OptimizerSettings.model_fields, *RATE_RULE} - {"optimizer"}
_FINE_TUNING = ("finetune", "auto")
# The learning rate that suits a network with BatchNorm destroys what a transformer has learnt.
_OF_TRANSFORMERS = {"reference_lr": 1e-4, "layer_decay": 0.75, "drop_path": 0.1}
# The large steps that a new classifier needs would undo a fitted one.
_AFTER_A_PROBE = {"classifier_lr_factor": 2}


@dataclass(frozen=True)
class Hints:
    """What is known of a run beside the typed settings.

    `of_data` serve where the recipe is silent, and `published` replace what it says.
    `of_optimizer` are the values that a user's optimizer is made with. `chosen` are those of
    --recipe auto, and replace the published ones.
    """

    default_recipe: str = "cifar"
    of_data: Overrides = field(default_factory=dict)
    published: Overrides = field(default_factory=dict)
    of_optimizer: Overrides = field(default_factory=dict)
    is_transformer: bool = False
    chosen: Overrides = field(default_factory=dict)


def before_data(typed: Overrides) -> Settings:
    """Return the settings that find the data, on which the rest of the recipe then depends."""
    recipe = read_typed_recipe(typed)
    return Settings(**{"open_set": recipe.get("open_set", False)} | pick(typed, Settings))


def scaled_recipe(typed: Overrides, hints: Hints) -> Overrides:
    """Return the recipe at the run's length and image size. It imports no optimizer's code."""
    recipe, _ = _for_resize_mode(_scaled(typed, hints), typed)
    return recipe


def _scaled(typed: Overrides, hints: Hints) -> Overrides:
    name = typed.get("recipe", hints.default_recipe)
    recipe = hints.of_data | _without_unsuited(read_recipe(name), typed, hints) | {"recipe": name}
    length = (hints.chosen | typed).get("epochs", recipe["epochs"]) / recipe["epochs"]
    has_own_rate = typed.keys() & RATES or (recipe | typed)["optimizer"] != recipe["optimizer"]
    if name in _FINE_TUNING and hints.is_transformer and not has_own_rate:
        recipe |= _OF_TRANSFORMERS
    if name in _FINE_TUNING and (hints.chosen | typed).get("probe") == "first":
        recipe |= _AFTER_A_PROBE
    published = hints.published
    if (recipe | hints.chosen | typed).get("probe", "off") != "off":
        # A probe fits a plain classifier on the backbone, whatever the weights ended in.
        published = {k: v for k, v in published.items() if k not in EmbeddingSettings.model_fields}
    if typed.get("margin", published.get("margin")) != published.get("margin"):
        # One margin's size is an angle, and the other's a cosine.
        published = {k: v for k, v in published.items() if k != "margin_size"}
    for layer in (published, hints.chosen):
        recipe = _resized(recipe, layer) | layer
    recipe = without_replaced_width(_resized(recipe, typed), typed)
    if "weights" in typed:
        recipe.pop("pretrained", None)
    elif "weights" in recipe and typed.keys() & {"arch", "pretrained"}:
        del recipe["weights"]  # They are another network's.
        recipe["pretrained"] = True
    if "ema_decay" in typed:
        recipe.pop("ema_span", None)
    if typed.get("ema_decay") == 0:
        recipe.pop("lookahead", None)
    if typed.get("sync_bn"):
        recipe.pop("ghost_batch_size", None)
    _stretch(recipe, length)
    return recipe


def needs_each_epochs_scores(typed: Overrides) -> bool:
    """Return whether the user has asked for something that a lone final validation cannot serve."""
    return any(typed.get(name) for name in ("patience", "desired_acc", "callbacks"))


def _without_unsuited(recipe: Overrides, typed: Overrides, hints: Hints) -> Overrides:
    """Leave out a recipe's savings of time where they would stand in the user's way."""
    unsuited = set()
    if needs_each_epochs_scores(typed):
        unsuited.add("val_every")
    if "image_size" not in recipe:  # Its growth is then for its own network on CIFAR's images.
        run = {"image_size": _CIFAR_SIZE} | hints.of_data | recipe | hints.published | typed
        sizes = {run["image_size"], run.get("train_size") or _CIFAR_SIZE}
        if sizes != {_CIFAR_SIZE} or run.get("arch") != recipe.get("arch"):
            unsuited |= {"start_size", "size_step", "growth_epochs"}
    return {name: value for name, value in recipe.items() if name not in unsuited}


def _for_resize_mode(recipe: Overrides, typed: Overrides) -> tuple[Overrides, list[str]]:
    """Under squash and pad, validation cuts nothing from an image, and training little."""
    mode = (recipe | typed).get("resize_mode", "crop")
    if mode == "crop":
        return recipe, []
    if "val_resize" in typed and "resize_mode" not in typed:
        note = f"--val-resize asks for a centre crop, in place of the weights' --resize-mode {mode}"
        return recipe | {"resize_mode": "crop"}, [note]
    recipe = {name: value for name, value in recipe.items() if name != "val_resize"}
    area = recipe.get("min_crop_area", 1)
    if area >= _LEAST_AREA_OF_WHOLE or "min_crop_area" in typed:
        return recipe, []
    note = (
        f"under --resize-mode {mode}, random crops keep at least {_LEAST_AREA_OF_WHOLE:.0%} of an "
        f"image; --min-crop-area {area:g} gives the recipe's smaller ones"
    )
    return recipe | {"min_crop_area": _LEAST_AREA_OF_WHOLE}, [note]


def fitted_recipe(typed: Overrides, hints: Hints) -> tuple[Overrides, list[str]]:
    """Return the settings below the typed ones, and what to tell the user."""
    recipe, crop_notes = _for_resize_mode(_scaled(typed, hints), typed)
    recipe, optimizer_notes = _for_optimizer(recipe, typed, hints)
    return recipe, crop_notes + optimizer_notes


def _for_optimizer(
    recipe: Overrides, typed: Overrides, hints: Hints
) -> tuple[Overrides, list[str]]:
    optimizer = (recipe | typed)["optimizer"]
    if optimizer == recipe["optimizer"] and find_optimizer(optimizer).built_in:
        return recipe, []
    # A recipe's learning rate and decay suit its own optimizer alone.
    note = f"the recipe is for {recipe['optimizer']}, so {optimizer} has its own defaults"
    recipe = {name: value for name, value in recipe.items() if name not in _OF_OPTIMIZER}
    defaults = _optimizer_defaults(optimizer, hints.of_optimizer)
    own_lr = defaults.pop("peak_lr", None)
    if "reference_lr" in defaults or typed.keys() & RATES:
        return recipe | defaults, [note]
    if not own_lr:
        raise UserError(
            f"The optimizer {optimizer} has no learning rate of its own, and the recipe's would "
            "not suit it.\nGive one with --lr."
        )
    defaults = {"reference_lr": own_lr, "lr_scaling": "none"} | defaults
    return recipe | defaults, [f"{note}, among them its learning rate of {own_lr:g}"]


def _optimizer_defaults(name: str, own_values: Overrides) -> Overrides:
    """Those of its `OptimizerSpec`, over the values that it is made with."""
    declared = find_optimizer(name).defaults
    unknown = declared.keys() - _OF_OPTIMIZER
    if unknown:
        raise UserError(
            f"The OptimizerSpec of {name} cannot have a default for {min(unknown)}.\n"
            f"Use these keys: {', '.join(sorted(_OF_OPTIMIZER))}."
        )
    return own_values | check_layer(declared, f"the OptimizerSpec of {name}")


def _resized(recipe: Overrides, above: Overrides) -> Overrides:
    """The other sizes keep their proportion to the image size."""
    if "image_size" not in recipe or "image_size" not in above:
        return recipe
    scale = above["image_size"] / recipe["image_size"]
    sizes = {n: max(_SMALLEST_SIZE, round(recipe[n] * scale)) for n in _SIZES if n in recipe}
    return recipe | sizes


def _stretch(recipe: Overrides, factor: float) -> None:
    """Scale all that the recipe gives in epochs, for a run that is `factor` times as long."""
    if factor == 1:
        return
    recipe["warmup_epochs"] = round(recipe.get("warmup_epochs", 0) * factor, 6)
    recipe["lr_knots"] = [(at * factor, share) for at, share in recipe.get("lr_knots", ())]
    if "whitening_bias_epochs" in recipe:
        recipe["whitening_bias_epochs"] *= factor
    for name in {"lr_milestones", "growth_epochs"} & recipe.keys():
        recipe[name] = [at * factor for at in recipe[name]]
