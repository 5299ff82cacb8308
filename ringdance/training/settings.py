"""The one schema behind flags, TOML files, recipes and the copy in a checkpoint.

Each class is a group in `--help`, and each field a flag and a TOML key.
"""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo

from utils import UserError, did_you_mean

Layer = dict[str, Any]
"""Some settings by name, as one source gave them."""

BelowOne = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


def _setting(default: Any, help: str, *aliases: str, fixed: bool = False) -> Any:
    """`aliases` are further flags. A `fixed` setting cannot change once its run has begun."""
    extra: dict[str, Any] = {"aliases": list(aliases), "fixed": fixed}
    return Field(default, description=help, json_schema_extra=extra)


def traits(field: FieldInfo) -> dict[str, Any]:
    assert isinstance(field.json_schema_extra, dict)
    return field.json_schema_extra


class _Group(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
            raise ValueError("it is not a switch, so it cannot be true or false")
        if name in ("data", "out", "resume") and isinstance(value, str):
            return os.path.expanduser(value)  # No shell does it in TOML or after --flag=.
        if name in ("lr_milestones", "lr_knots") and isinstance(value, str):
            items = value.replace(",", " ").split()
            return [item.split(":") for item in items] if name == "lr_knots" else items
        return value


class DataSettings(_Group):
    """data"""

    data: Text | None = _setting(None, "a folder or an archive; without it, CIFAR-10 in ./data")
    dataset: Literal["cifar10", "cifar100", "demo", "synthetic"] | None = _setting(
        None, "detected in DATA; demo is drawn shapes, synthetic is noise for timing", fixed=True
    )
    image_size: Annotated[int, Field(ge=8, le=2048)] = _setting(
        32, "the network's input in pixels; images of another size are resized", fixed=True
    )
    num_classes: Annotated[int, Field(ge=2)] = _setting(
        10, "for synthetic data; other data has its own", fixed=True
    )
    synthetic_samples: PositiveInt = _setting(10_000, "an epoch of synthetic data", fixed=True)
    crop_padding: NonNegativeInt = _setting(0, "shift each training image by up to so many pixels")
    padding_mode: Literal["zeros", "reflect"] = _setting("zeros", "what a shift brings into view")
    flip: Literal["random", "alternating", "none"] = _setting("none", "mirror training images")


class ModelSettings(_Group):
    """model"""

    arch: Text = _setting("resnet18", "lenet, quicknet or resnet18", "-a", fixed=True)
    stem: Literal["auto", "small", "large"] = _setting(
        "auto", "the first layers; auto is small up to 64 pixels", fixed=True
    )
    precision: Literal["fp32", "bf16", "fp16", "fp64", "auto"] = _setting(
        "fp32", "auto is bf16 where the hardware has it, else fp32"
    )
    sync_bn: bool = _setting(False, "BatchNorm statistics over all ranks")


class LengthSettings(_Group):
    """length and batch"""

    recipe: Text = _setting("cifar", "a named set of settings: cifar or cifar-quick", fixed=True)
    epochs: PositiveInt = _setting(1, "of the whole run")
    batch_size: PositiveInt = _setting(128, "per rank and per forward pass", "-b")
    global_batch_size: PositiveInt = _setting(
        128, "per optimizer step, on any ranks; with -b, accumulation makes up the rest", fixed=True
    )
    val_batch_size: PositiveInt = _setting(100, "per forward pass in validation")
    desired_acc: Annotated[float, Field(ge=0, le=100)] = _setting(
        0.0, "stop at this validation top-1, given as 0.75 or 75; 0 never stops"
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = _setting(
        0, "for weights, order and augmentation", fixed=True
    )


class ScheduleSettings(_Group):
    """learning rate"""

    peak_lr: NonNegativeFloat = _setting(0.1, "the peak rate as typed, never scaled", "--lr")
    schedule: Literal["cosine", "step", "linear"] = _setting("cosine", "the course after warm-up")
    warmup_epochs: NonNegativeFloat = _setting(0.0, "the length of the linear rise to the peak")
    warmup_start_factor: Fraction = _setting(0.01, "the first rate, as a share of the peak")
    final_lr_factor: Fraction = _setting(0.0, "cosine, linear: the last rate, as a share")
    lr_milestones: tuple[NonNegativeFloat, ...] = _setting(
        (), "step: the epochs, as 30,60,80; without them, at half and three quarters of the run"
    )
    lr_gamma: Fraction = _setting(0.1, "step: the factor at each milestone")
    lr_knots: tuple[tuple[NonNegativeFloat, NonNegativeFloat], ...] = _setting(
        (), "linear: epoch:share points, as 0:0.2,2:1,10:0; without them, one straight fall"
    )

    @field_validator("lr_knots")
    @classmethod
    def _knots_ascend(cls, knots: tuple[tuple[float, float], ...]) -> Any:
        epochs = [epoch for epoch, _ in knots]
        if epochs != sorted(set(epochs)):
            raise ValueError("the epochs must increase")
        return knots


class OptimizerSettings(_Group):
    """optimizer"""

    optimizer: Literal["sgd", "adam", "adamw", "muon"] = _setting(
        "sgd", "muon trains the convolutions, and leaves the rest to SGD", fixed=True
    )
    momentum: BelowOne = _setting(0.9, "of SGD")
    nesterov: bool = _setting(False, "Nesterov's momentum in SGD")
    weight_decay: NonNegativeFloat = _setting(0.0, "decoupled in AdamW, else L2", "--wd")
    decay_norms_and_biases: bool = _setting(True, "whether weight decay reaches them too")
    shift_lr_factor: PositiveFloat = _setting(
        1.0, "multiplies the rate of normalisation layers' shifts, and divides their decay"
    )
    adam_beta1: BelowOne = _setting(0.9, "decay of the mean gradient")
    adam_beta2: BelowOne = _setting(0.999, "decay of the mean squared gradient")
    adam_eps: PositiveFloat = _setting(1e-8, "added to the denominator")
    muon_momentum: BelowOne = _setting(0.6, "of the convolutions under muon")
    muon_sgd_lr_factor: PositiveFloat = _setting(0.1, "SGD's rate under muon, as a share")


class StepSettings(_Group):
    """loss and gradients"""

    label_smoothing: BelowOne = _setting(0.0, "the share of each target spread over all classes")
    clip_grad_norm: NonNegativeFloat = _setting(0.0, "the global gradient's largest norm; 0 is off")
    fp16_allreduce: bool = _setting(False, "send gradients as float16")
    use_adasum: bool = _setting(False, "combine gradients by Adasum instead of averaging")
    gradient_predivide_factor: PositiveFloat = _setting(
        1.0, "divide gradients by this before they are summed, and multiply afterwards"
    )
    bucket_mb: PositiveFloat = _setting(8.0, "MiB of gradients that travel together")
    log_every: PositiveInt = _setting(20, "steps between lines and records")


class Settings(
    StepSettings, OptimizerSettings, ScheduleSettings, LengthSettings, ModelSettings, DataSettings
):
    """What a run stores. The defaults are neutral: recipes carry the choices."""


class Derivation(_Group):
    """rules for batch and rate, used once when a run begins"""

    batches_per_allreduce: PositiveInt = _setting(1, "forward passes per step (accumulation)")
    base_lr: NonNegativeFloat | None = _setting(
        None, "Horovod's convention: the peak is this times ranks and accumulation"
    )
    reference_lr: NonNegativeFloat = _setting(0.1, "the recipe's rate at its reference batch")
    reference_batch_size: PositiveInt = _setting(128, "the global batch that this rate is for")
    lr_scaling: Literal["linear", "sqrt", "none"] = _setting(
        "linear", "how that rate follows the global batch"
    )


class Invocation(_Group):
    """this call (not stored with the run)"""

    out: Text | None = _setting(None, "the run's folder; default: checkpoints/<dataset>-<arch>[-N]")
    resume: str | None = _setting(
        None, "continue this run or file; alone: --out, else the newest in checkpoints/", "-r"
    )
    auto_resume: bool = _setting(False, "resume --out if it holds a run, else start it")
    overwrite: bool = _setting(False, "replace the run in --out")
    evaluate: bool = _setting(False, "validate the resumed model and exit", "-e")
    stop_after_steps: NonNegativeInt | None = _setting(
        None, "save and exit once the run has taken so many steps in all"
    )
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = _setting(
        "auto", "auto, cpu, cuda, or cuda:N for one process"
    )
    workers: NonNegativeInt | None = _setting(
        None, "loader processes per rank; data held in memory uses none", "-j"
    )
    progress: Literal["auto", "bar", "lines"] = _setting("auto", "auto is a bar on a terminal")
    mirror: Annotated[str, Field(pattern=r"^(https?|file)://\S+$")] | None = _setting(
        None, "the address of a folder to download CIFAR from"
    )
    mirror_checksum: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{32}){1,2}$")] | None = _setting(
        None, "SHA-256 or MD5 of the mirror's archive, if it is not the official one"
    )


class Options(Invocation, Derivation, Settings):
    """Everything that a user can type."""


GROUPS: tuple[type[BaseModel], ...] = (
    DataSettings,
    ModelSettings,
    LengthSettings,
    ScheduleSettings,
    Derivation,
    OptimizerSettings,
    StepSettings,
    Invocation,
)


def flags_of(name: str) -> list[str]:
    """A setting's flags, the usual long one last."""
    aliases = traits(Options.model_fields[name])["aliases"]
    return sorted([*aliases, "--" + name.replace("_", "-")], key=lambda f: (f[1] == "-", -len(f)))


def flag(name: str) -> str:
    return "DATA" if name == "data" else flags_of(name)[-1]


def pick(layer: Mapping[str, Any], group: type[BaseModel]) -> Layer:
    return {name: value for name, value in layer.items() if name in group.model_fields}


def check_layer(layer: Mapping[str, Any], file: str | None = None) -> Layer:
    """`layer` with typed values. Errors name the key in `file`, or else the flag."""
    try:
        options = Options.model_validate(layer)
    except ValidationError as error:
        raise UserError(_explain(error.errors()[0], layer, file)) from None
    if {"peak_lr", "base_lr"} <= layer.keys():
        both = f"{file} sets both lr and base_lr" if file else "--lr and --base-lr were both given"
        raise UserError(
            f"{both}.\nKeep one: --lr is the peak as typed, --base-lr is multiplied by the ranks."
        )
    return options.model_dump(exclude_unset=True)


def _explain(error: Mapping[str, Any], layer: Mapping[str, Any], file: str | None) -> str:
    name = str(error["loc"][0])
    if error["type"] == "extra_forbidden":
        if isinstance(layer[name], dict):
            return f"{file} has a table [{name}].\nSettings are flat: remove that line."
        remedy = did_you_mean(name, Options.model_fields) or " The keys are the flags in --help."
        return f"{file} has the unknown key {name}.\n{remedy.strip()}"
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if error["type"] in ("string_pattern_mismatch", "missing", "too_long", "tuple_type"):
        problem = "it has the wrong form"
    where = f"{name} in {file}" if file else flag(name)
    meaning = Options.model_fields[name].description
    return f"{where} cannot be {layer[name]!r}: {problem}.\nCorrect it ({flag(name)}: {meaning})."
