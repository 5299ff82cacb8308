"""The one schema behind flags, TOML files, recipes and the copy in a checkpoint.

Each group is a section of `--help`, where users read its heading and its docstring. Each field is a
flag, a TOML key and a keyword of `ringdance.train`. `checking.py` checks values against it.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from ringdance.config.command_options import Invocation, Stopping
from ringdance.config.data_settings import (
    AugmentationSettings,
    DataSettings,
    PreprocessingSettings,
    TableSettings,
)
from ringdance.config.distributed_settings import ShardingSettings, StrategySettings
from ringdance.config.model_settings import EmbeddingSettings, ModelSettings
from ringdance.config.optimization_settings import (
    AverageSettings,
    Derivation,
    OptimizerSettings,
    ScheduleSettings,
)
from ringdance.config.schema import (
    Amount,
    BelowOne,
    Count,
    Overrides,
    PositiveAmount,
    PositiveCount,
    PositiveFactor,
    SettingsGroup,
    Text,
    setting,
    traits,
)


class LengthSettings(SettingsGroup):
    """These settings say how long the run trains, and on how many images at a time."""

    heading = "Recipe, epochs and batch size"

    recipe: Text = setting(
        "cifar",
        "The preset that supplies the settings you leave out: cifar (the default for small "
        "images), cifar-quick, cifar-94, cifar-96, cifar-bag-of-tricks, imagenet (the default for "
        "large images), imagenet-v2, imagenet-fast, imagenet-lars, imagenet-a3, imagenet-mild, "
        "imagenet-adam, imagenet-gossip, finetune, probe, embedding, or auto, which chooses for "
        "your data.",
        fixed=True,
        metavar="NAME",
    )
    epochs: PositiveCount = setting(
        1, "The total number of epochs, including those already trained.", metavar="N"
    )
    batch_size: PositiveCount = setting(
        128, "The number of images in one forward pass on each rank (the micro-batch).", "-b"
    )
    global_batch_size: PositiveCount = setting(
        128,
        "The number of images in one optimizer step, over all ranks together. If -b is also given, "
        "gradients are accumulated over as many forward passes as that takes.",
        fixed=True,
    )
    val_batch_size: PositiveCount = setting(
        100, "The number of images in one forward pass of validation on each rank."
    )
    val_every: PositiveCount = setting(
        1, "Validate after every so many epochs, and after the last one.", metavar="EPOCHS"
    )
    desired_acc: Annotated[float, Field(ge=0, le=100)] = setting(
        0.0,
        "Stop early once top-1 validation accuracy reaches this value, given as 0.75 or 75. 0 "
        "never stops early.",
        metavar="ACCURACY",
    )
    best_metric: Text | None = setting(
        None,
        "The validation score that picks best.pt: top1 (the default), top5, loss, "
        "balanced_accuracy, precision, recall, macro_f1, auc, map (the default under "
        "--multi-label), recall_at_1 (the default under --open-set), or one of your --metrics.",
        fixed=True,
        metavar="NAME",
    )
    patience: Count = setting(
        0,
        "Stop early after this many validations in a row with no better --best-metric. 0 never "
        "stops early.",
        metavar="N",
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = setting(
        0,
        "The random seed for the initial weights, the order of the images and their augmentation. "
        "Without --split-seed, it also draws the held-out splits.",
        fixed=True,
    )


class StepSettings(SettingsGroup):
    """These settings say what a step computes, and how its gradients are combined."""

    heading = "Loss, metrics and gradients"

    loss: Text = setting(
        "cross_entropy",
        "The training loss: cross_entropy, class_weighted, one_vs_rest, binary_cross_entropy (the "
        "default under --multi-label), or module:function for your own.",
        metavar="NAME",
    )
    class_balance: Literal["none", "loss", "sampler"] = setting(
        "none",
        "Make uneven classes count alike in training: by weighting each image's loss (loss), or by "
        "drawing all classes equally often (sampler).",
        fixed=True,
    )
    metrics: tuple[Text, ...] = setting(
        (),
        "The validation scores to show after each epoch, separated by commas: a built-in one such "
        "as macro_f1, or module:name for your own. The flag may be repeated.",
        reads_as="list",
        repeatable=True,
        metavar="NAMES",
    )
    label_smoothing: BelowOne = setting(
        0.0,
        "Label smoothing: the fraction of each training target that is spread evenly over all "
        "classes.",
        metavar="FRACTION",
    )
    clip_grad_norm: Amount = setting(
        0.0,
        "Gradient clipping: scale the whole gradient down if its L2 norm exceeds this value. 0 "
        "turns it off.",
    )
    fp16_allreduce: bool = setting(
        False, "Compress gradients to float16 when they are sent between ranks."
    )
    use_adasum: bool = setting(
        False, "Combine the ranks' gradients with Horovod's Adasum instead of averaging them."
    )
    gradient_predivide_factor: PositiveFactor = setting(
        1.0,
        "Divide each rank's gradient by this factor before the allreduce, and multiply the sum by "
        "it afterwards. This avoids overflow with --fp16-allreduce.",
    )
    bucket_mb: PositiveAmount = setting(
        8.0, "The size of the buckets in which gradients are sent between ranks, in MiB."
    )
    log_every: PositiveCount = setting(
        20,
        "Print and record the training loss and accuracy once in this many steps.",
        metavar="STEPS",
    )


class TrackingSettings(SettingsGroup):
    """These settings send the run's metrics to Weights & Biases (wandb)."""

    heading = "Weights & Biases"

    wandb: Literal["online", "offline", "disabled"] = setting(
        "disabled",
        "Log to Weights & Biases as well as to TensorBoard. offline only writes its files, for a "
        "later upload.",
    )
    wandb_project: Text = setting(
        "ringdance", "The name of the Weights & Biases project to log to."
    )


class Settings(
    TrackingSettings,
    AverageSettings,
    ShardingSettings,
    StrategySettings,
    StepSettings,
    OptimizerSettings,
    ScheduleSettings,
    LengthSettings,
    EmbeddingSettings,
    ModelSettings,
    AugmentationSettings,
    PreprocessingSettings,
    TableSettings,
    DataSettings,
):
    """Holds all the settings that a run stores. The defaults are neutral: recipes override them."""


class Options(Stopping, Invocation, Derivation, Settings):
    """Holds everything that a user can set: the stored settings and the options of one command."""


# The sections of --help, of docs/settings.md and of a run's config.toml, in their order.
GROUPS: tuple[type[SettingsGroup], ...] = (
    DataSettings,
    TableSettings,
    PreprocessingSettings,
    AugmentationSettings,
    ModelSettings,
    EmbeddingSettings,
    LengthSettings,
    ScheduleSettings,
    Derivation,
    OptimizerSettings,
    StepSettings,
    StrategySettings,
    ShardingSettings,
    AverageSettings,
    TrackingSettings,
    Invocation,
    Stopping,
)


def flags_of(name: str) -> list[str]:
    """Return a setting's flags. The last is the shortest one with two dashes, such as --lr."""
    aliases = traits(Options.model_fields[name])["aliases"]
    spellings = [*aliases, "--" + name.replace("_", "-")]
    return sorted(spellings, key=lambda spelling: (spelling.startswith("--"), -len(spelling)))


def flag(name: str) -> str:
    """Return the flag by which messages name a setting."""
    if name == "data":
        return "DATA"
    return flags_of(name)[-1]


def settings_with(trait: str) -> set[str]:
    """Return the names of the settings that have a trait, such as `fixed` or `per_host`."""
    return {name for name, field in Options.model_fields.items() if traits(field)[trait]}


def pick(layer: Mapping[str, Any], group: type[BaseModel]) -> Overrides:
    """Return those entries of `layer` that are settings of `group`."""
    return {name: value for name, value in layer.items() if name in group.model_fields}
