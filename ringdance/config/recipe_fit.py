"""Adapting a recipe to the data, to published weights, and to what was typed."""

from dataclasses import dataclass, field

from ringdance.config.files import read_recipe
from ringdance.config.settings import OptimizerSettings, Overrides

RATE_RULE = {"reference_lr", "reference_batch_size", "lr_scaling", "warmup_from_reference"}
_SIZES = ("val_resize", "train_size", "start_size")
_SMALLEST_SIZE = 8
# A recipe's rate and decay suit its own optimizer alone. Another one starts from these.
_OPTIMIZER_DEFAULTS: dict[str, Overrides] = {
    "sgd": {"reference_lr": 0.1, "lr_scaling": "linear", "weight_decay": 5e-4},
    "sutskever": {"reference_lr": 0.1, "lr_scaling": "linear", "weight_decay": 5e-4},
    "adam": {"reference_lr": 1e-3, "lr_scaling": "sqrt"},
    "adamw": {"reference_lr": 1e-3, "lr_scaling": "sqrt", "weight_decay": 0.05},
    "accumadam": {"reference_lr": 1e-3, "lr_scaling": "sqrt"},
    "accumadamw": {"reference_lr": 1e-3, "lr_scaling": "sqrt", "weight_decay": 0.05},
    "muon": {"reference_lr": 0.05, "lr_scaling": "sqrt", "nesterov": True},
}


@dataclass(frozen=True)
class Hints:
    """`of_data` serve where the recipe is silent, and `published` replace what it says."""

    default_recipe: str = "cifar"
    of_data: Overrides = field(default_factory=dict)
    published: Overrides = field(default_factory=dict)


def fitted_recipe(typed: Overrides, hints: Hints) -> tuple[Overrides, list[str]]:
    """The settings below the typed ones, and what to tell the user."""
    name = typed.get("recipe", hints.default_recipe)
    recipe = hints.of_data | read_recipe(name) | {"recipe": name}
    recipe = _resized(_resized(recipe, hints.published) | hints.published, typed)
    if "weights" in typed:
        recipe.pop("pretrained", None)
    if "ema_decay" in typed:
        recipe.pop("ema_span", None)
    if typed.get("ema_decay") == 0:
        recipe.pop("lookahead", None)
    if typed.get("sync_bn"):
        recipe.pop("ghost_batch_size", None)
    _stretch(recipe, typed.get("epochs", recipe["epochs"]) / recipe["epochs"])
    optimizer = (recipe | typed)["optimizer"]
    if optimizer == recipe["optimizer"]:
        return recipe, []
    note = f"the recipe is for {recipe['optimizer']}, so {optimizer} has its own defaults"
    for setting in (*OptimizerSettings.model_fields, *RATE_RULE):
        recipe.pop(setting, None)
    return recipe | _OPTIMIZER_DEFAULTS[optimizer], [note]


def _resized(recipe: Overrides, above: Overrides) -> Overrides:
    """The other sizes keep their proportion to the image size."""
    if "image_size" not in recipe or "image_size" not in above:
        return recipe
    scale = above["image_size"] / recipe["image_size"]
    sizes = {n: max(_SMALLEST_SIZE, round(recipe[n] * scale)) for n in _SIZES if n in recipe}
    return recipe | sizes


def _stretch(recipe: Overrides, factor: float) -> None:
    if factor == 1:
        return
    recipe["warmup_epochs"] = round(recipe.get("warmup_epochs", 0) * factor, 6)
    recipe["lr_knots"] = [(at * factor, share) for at, share in recipe.get("lr_knots", ())]
    if "whitening_bias_epochs" in recipe:
        recipe["whitening_bias_epochs"] *= factor
    for name in {"lr_milestones", "growth_epochs"} & recipe.keys():
        recipe[name] = [at * factor for at in recipe[name]]
