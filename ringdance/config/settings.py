"""The one schema behind flags, TOML files, recipes and the copy in a checkpoint.

Each class is a group in `--help`, and each field a flag and a TOML key.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError, field_validator

from ringdance.config.data_settings import (
    AugmentationSettings,
    DataSettings,
    PreprocessingSettings,
)
from ringdance.config.durations import parse_duration
from ringdance.config.ranges import (
    MOST_AMOUNT,
    MOST_COUNT,
    MOST_FACTOR,
    MOST_WORKERS,
    Range,
    quoted,
)
from ringdance.config.schema import (
    Amount,
    BelowOne,
    Count,
    Factor,
    Fraction,
    Overrides,
    PositiveAmount,
    PositiveCount,
    PositiveFactor,
    SettingsGroup,
    Text,
    range_of,
    setting,
    traits,
)
from ringdance.utils import UserError, did_you_mean, printable

AnyGroup = TypeVar("AnyGroup", bound=SettingsGroup)

TIME_LIMIT_SECONDS = Range(0, MOST_AMOUNT, includes_lowest=False)

# A checkpoint and a run's config.toml have all settings. A user's own file hardly has all of these.
_IN_EVERY_STORED_RUN = {"recipe", "stem", "num_classes", "global_batch_size", "wandb_project"}
_LONGEST_KEY_SHOWN = 120
# Both tables are by the type of pydantic's error.
_NUMBER_WANTED = {
    "greater_than": "a number",
    "greater_than_equal": "a number",
    "less_than": "a number",
    "less_than_equal": "a number",
    "float_parsing": "a number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "int_from_float": "an integer",
    "int_parsing": "an integer",
    "int_parsing_size": "an integer",
    "int_type": "an integer",
}
_PROBLEMS = {
    "missing": "it has the wrong form",
    "too_long": "it has the wrong form",
    "tuple_type": "it has the wrong form",
    "string_pattern_mismatch": "it has the wrong form",
    "string_too_short": "it is empty",
    "string_unicode": "it has bytes that are not UTF-8, and settings are stored as UTF-8",
}


class ModelSettings(SettingsGroup):
    """model"""

    arch: Text = setting(
        "resnet18", "a name that `ringdance models` lists, or timm:NAME", "-a", fixed=True
    )
    stem: Literal["auto", "small", "large"] = setting(
        "auto", "the first layers; auto is small up to 64 pixels", fixed=True
    )
    weights: Text | None = setting(
        None, "start from a file, a run or hf:REPO, with its preprocessing", fixed=True
    )
    pretrained: bool = setting(False, "start from torchvision's weights", fixed=True)
    zero_init_residual: bool = setting(False, "residual blocks begin as the identity", fixed=True)
    classifier_std: Amount = setting(
        0.0, "draw the classifier from a Gaussian of this deviation; 0 is torch's way", fixed=True
    )
    precision: Literal["fp32", "bf16", "fp16", "fp64", "auto"] = setting(
        "fp32", "auto is bf16 where that is faster, else fp32"
    )
    sync_bn: bool = setting(False, "BatchNorm statistics over all ranks")
    ghost_batch_size: Count = setting(
        0, "BatchNorm statistics over each so many images of a pass; 0 is the whole pass"
    )
    compile: bool = setting(False, "train through torch.compile")
    compile_on_gpu: bool = setting(False, "the same on GPUs alone, and only where it can work")


class LengthSettings(SettingsGroup):
    """length and batch"""

    recipe: Text = setting(
        "cifar",
        "cifar (the default for small images), cifar-quick, cifar-94, cifar-96, "
        "cifar-bag-of-tricks, imagenet (for large ones), imagenet-v2, imagenet-fast, "
        "imagenet-adam, imagenet-gossip or finetune",
        fixed=True,
    )
    epochs: PositiveCount = setting(1, "of the whole run")
    batch_size: PositiveCount = setting(128, "per rank and per forward pass", "-b")
    global_batch_size: PositiveCount = setting(
        128, "per optimizer step, on any ranks; with -b, accumulation makes up the rest", fixed=True
    )
    val_batch_size: PositiveCount = setting(100, "per forward pass in validation")
    desired_acc: Annotated[float, Field(ge=0, le=100)] = setting(
        0.0, "stop at this validation top-1, given as 0.75 or 75; 0 never stops"
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = setting(
        0, "for weights, order and augmentation", fixed=True
    )


class ScheduleSettings(SettingsGroup):
    """learning rate"""

    peak_lr: Factor = setting(0.1, "the peak rate as typed, never scaled", "--lr")
    schedule: Literal["cosine", "step", "linear"] = setting("cosine", "the course after warm-up")
    warmup_epochs: Amount = setting(0.0, "the length of the linear rise to the peak")
    warmup_start_factor: Fraction = setting(0.01, "the first rate, as a share of the peak")
    final_lr_factor: Fraction = setting(0.0, "cosine, linear: the last rate, as a share")
    lr_milestones: tuple[Amount, ...] = setting(
        (), "step: the epochs, as 30,60,80; without them, at half and three quarters of the run"
    )
    lr_gamma: Fraction = setting(0.1, "step: the factor at each milestone")
    lr_knots: tuple[tuple[Amount, Amount], ...] = setting(
        (), "linear: epoch:share points, as 0:0.2,2:1,10:0; without them, one straight fall"
    )

    @field_validator("lr_knots")
    @classmethod
    def _knots_ascend(cls, knots: tuple[tuple[float, float], ...]) -> Any:
        epochs = [epoch for epoch, _ in knots]
        if epochs != sorted(set(epochs)):
            raise ValueError("the epochs must increase")
        return knots


class OptimizerSettings(SettingsGroup):
    """optimizer"""

    optimizer: Text = setting(
        "sgd",
        "sgd, adam, adamw, lamb, lars, sutskever, accumadam, accumadamw, muon, or module:name",
        fixed=True,
    )
    momentum: BelowOne = setting(0.9, "of SGD")
    nesterov: bool = setting(False, "Nesterov's momentum in SGD")
    weight_decay: Factor = setting(0.0, "decoupled in AdamW, else L2", "--wd")
    decay_norms_and_biases: bool = setting(True, "whether weight decay reaches them too")
    shift_lr_factor: PositiveFactor = setting(
        1.0, "multiplies the rate of normalisation layers' shifts, and divides their decay"
    )
    classifier_lr_factor: PositiveFactor = setting(1.0, "multiplies the classifier's rate")
    whitening_bias_epochs: Amount | None = setting(
        None, "a whitening layer's bias learns as a shift, at a rate that has faded out by then"
    )
    adam_beta1: BelowOne = setting(0.9, "decay of the mean gradient")
    adam_beta2: BelowOne = setting(0.999, "decay of the mean squared gradient")
    adam_eps: PositiveFactor = setting(1e-8, "added to the denominator")
    adam_window: PositiveCount = setting(
        4, "accumadam: the steps whose mean gradient feeds the moments", fixed=True
    )
    muon_momentum: BelowOne = setting(0.6, "of the convolutions under muon")
    muon_sgd_lr_factor: PositiveFactor = setting(0.1, "SGD's rate under muon, as a share")


class StepSettings(SettingsGroup):
    """loss and gradients"""

    loss: Text = setting(
        "cross_entropy",
        "The training loss: cross_entropy, class_weighted, or your own as module:function.",
    )
    metrics: tuple[Text, ...] = setting(
        (), "Further validation scores, separated by commas: balanced_accuracy, or module:name."
    )
    label_smoothing: BelowOne = setting(0.0, "the share of each target spread over all classes")
    clip_grad_norm: Amount = setting(0.0, "the global gradient's largest norm; 0 is off")
    fp16_allreduce: bool = setting(False, "send gradients as float16")
    use_adasum: bool = setting(False, "combine gradients by Adasum instead of averaging")
    gradient_predivide_factor: PositiveFactor = setting(
        1.0, "divide gradients by this before they are summed, and multiply afterwards"
    )
    bucket_mb: PositiveAmount = setting(8.0, "MiB of gradients that travel together")
    log_every: PositiveCount = setting(20, "steps between lines and records")


class StrategySettings(SettingsGroup):
    """how the ranks work together"""

    strategy: Text = setting(
        "allreduce", "gossip and powersgd are for slow links; zero shards the optimizer's state"
    )
    step_in_backward: bool = setting(False, "allreduce: step each bucket when its sum arrives")
    topology: Literal[
        "base2", "complete", "ring", "one-peer-exp", "exp", "alternating-exp-ring"
    ] = setting("base2", "gossip: who mixes with whom; base2 serves any number of ranks")
    gossip_order: Literal["mix-then-step", "step-then-mix"] = setting(
        "mix-then-step", "gossip: only mix-then-step exchanges during forward and backward"
    )
    gossip_average_every: Count = setting(
        0, "gossip: steps between exact averages over all ranks; 0 is never"
    )
    powersgd_rank: PositiveCount = setting(4, "powersgd: the rank of the factors that travel")
    powersgd_start_epoch: Amount | None = setting(
        None, "powersgd: allreduce until then; default: the warm-up, or a tenth of the run if more"
    )


class ShardingSettings(SettingsGroup):
    """sharded classifier"""

    enable_model_parallel: bool = setting(False, "cut the classifier across the ranks")
    model_parallel_dim: Annotated[int, Field(ge=-1, le=1)] = setting(
        -1, "1 or -1 cuts the classes, 0 the input features"
    )
    model_parallel_size: PositiveCount | None = setting(
        None, "the number of shards, which divides the ranks; default: all ranks"
    )
    head_sample_rate: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0, "train on the labelled classes and random others, this share in all; 1 is off"
    )
    head_budget_mb: PositiveAmount = setting(
        256.0, "MiB of logits that a rank keeps; more are computed again, in chunks"
    )


class AverageSettings(SettingsGroup):
    """moving average of the weights, which is then validated and saved"""

    ema_decay: BelowOne = setting(0.0, "the average's own share in each update; 0 is off")
    ema_span: Fraction = setting(0.0, "in place of a decay: the share of the run that it spans")
    ema_every: PositiveCount = setting(1, "steps between updates")
    lookahead: bool = setting(
        False, "training goes on from the average, and the decay grows with the run's share cubed"
    )


class TrackingSettings(SettingsGroup):
    """Weights & Biases"""

    wandb: Literal["online", "offline", "disabled"] = setting("disabled", "log there too")
    wandb_project: Text = setting("ringdance", "the project to log to")


class Settings(
    TrackingSettings,
    AverageSettings,
    ShardingSettings,
    StrategySettings,
    StepSettings,
    OptimizerSettings,
    ScheduleSettings,
    LengthSettings,
    ModelSettings,
    AugmentationSettings,
    PreprocessingSettings,
    DataSettings,
):
    """What a run stores. The defaults are neutral: recipes carry the choices."""


class Derivation(SettingsGroup):
    """rules for batch and rate, used once when a run begins"""

    batches_per_allreduce: PositiveCount = setting(1, "forward passes per step (accumulation)")
    base_lr: Factor | None = setting(
        None, "Horovod's convention: the peak is this times ranks and accumulation"
    )
    reference_lr: Factor = setting(0.1, "the recipe's rate at its reference batch")
    reference_batch_size: PositiveCount = setting(128, "the global batch that this rate is for")
    lr_scaling: Literal["linear", "sqrt", "none"] = setting(
        "linear", "how that rate follows the global batch"
    )
    warmup_from_reference: bool = setting(
        False, "above the reference batch, warm up from the rate of that batch"
    )


class Invocation(SettingsGroup):
    """this call (not stored with the run)"""

    out: Text | None = setting(None, "the run's folder; default: checkpoints/<dataset>-<arch>[-N]")
    resume: str | None = setting(
        None, "continue this run or file; alone: --out, else the newest in checkpoints/", "-r"
    )
    auto_resume: bool = setting(False, "resume --out if it holds a run, else start it")
    overwrite: bool = setting(False, "replace the run in --out")
    evaluate: bool = setting(False, "validate the resumed model or --weights, and exit", "-e")
    dry_run: bool = setting(False, "show the settings, the steps and the memory, and write nothing")
    stop_after_steps: Count | None = setting(
        None, "save and exit once the run has taken so many steps in all"
    )
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = setting(
        "auto", "auto, cpu, cuda, or cuda:N for one process"
    )
    share_gpu: bool = setting(
        False, "let several ranks use one GPU, to try a distributed job on it; this is slow"
    )
    engine: Literal["native", "ddp"] = setting(
        "native", "ddp leaves the allreduce to torch's DistributedDataParallel; for torchrun"
    )
    cpu_kernels: Literal["auto", "on", "off"] = setting(
        "auto", "Winograd convolutions and fused norms in fp32; auto is on up to 8 threads"
    )
    data_parallel: bool = setting(False, "one process on all GPUs, through nn.DataParallel")
    workers: Annotated[int, Field(ge=0, le=MOST_WORKERS)] | None = setting(
        None, "loader processes per rank; default: by the free cores", "-j"
    )
    loader: Literal["standard", "dali"] = setting("standard", "what decodes image files")
    preload: Text | None = setting(
        None, "copy the pack to this folder on each node, and read it there"
    )
    progress: Literal["auto", "bar", "lines"] = setting("auto", "auto is a bar on a terminal")
    quiet: bool = setting(False, "Print only warnings and errors.")
    plugin: tuple[Text, ...] = setting(
        (), "Import this module, which has or registers parts of your own. It may be repeated."
    )
    callbacks: tuple[Text, ...] = setting(
        (), "Callbacks to run during training, separated by commas, each as module:name."
    )
    mirror: Annotated[str, Field(pattern=r"^(https?|file)://\S+$")] | None = setting(
        None, "the address of a folder to download CIFAR from"
    )
    mirror_checksum: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{32}){1,2}$")] | None = setting(
        None, "SHA-256 or MD5 of the mirror's archive, if it is not the official one"
    )


class Stopping(SettingsGroup):
    """timers (not stored with the run)"""

    checkpoint_minutes: Amount = setting(10.0, "between saves within an epoch; 0 is off")
    time_limit: Text | None = setting(
        None, "save and exit before this time is up: 90s, 30m, 4h, or as Slurm's --time"
    )
    stall_timeout: Amount = setting(
        600.0, "seconds after which a stuck or frozen rank ends the job; 0 is off"
    )

    @field_validator("time_limit", mode="before")
    @classmethod
    def _is_a_duration(cls, value: Any) -> Any:
        if value is None:
            return None
        if not 0 < parse_duration(str(value)) <= TIME_LIMIT_SECONDS.highest:
            raise ValueError(f"it must be {TIME_LIMIT_SECONDS} seconds")
        return str(value)


class Options(Stopping, Invocation, Derivation, Settings):
    """Everything that a user can type."""


GROUPS: tuple[type[BaseModel], ...] = (
    DataSettings,
    PreprocessingSettings,
    AugmentationSettings,
    ModelSettings,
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
    """A setting's flags, the usual long one last."""
    aliases = traits(Options.model_fields[name])["aliases"]
    return sorted([*aliases, "--" + name.replace("_", "-")], key=lambda f: (f[1] == "-", -len(f)))


def flag(name: str) -> str:
    return "DATA" if name == "data" else flags_of(name)[-1]


def pick(layer: Mapping[str, Any], group: type[BaseModel]) -> Overrides:
    return {name: value for name, value in layer.items() if name in group.model_fields}


def check_layer(layer: Mapping[str, Any], file: str | None = None) -> Overrides:
    """`layer` with typed values. Errors name the key in `file`, or else the flag."""
    if file:
        file = printable(file)
    if file and layer.keys() >= _IN_EVERY_STORED_RUN:
        layer = _cut_to_bounds(layer)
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


def check_derived(group: type[AnyGroup], layer: Mapping[str, Any]) -> AnyGroup:
    """Make `group` from values that were computed from valid ones, and may be out of range."""
    try:
        return group.model_validate(layer)
    except ValidationError as error:
        cause = _cause(error.errors()[0], layer, None)
    raise UserError(
        f"{cause}\nThat value follows from the other settings. Give it yourself, or change them."
    )


def _cut_to_bounds(stored: Mapping[str, Any]) -> Overrides:
    """Lower a stored run's numbers to the three general bounds, which it may predate.

    A number above them acts as the bound does: the event never comes, or the run diverges.
    """
    layer = dict(stored)
    for name, value in pick(stored, Settings).items():
        if _at_most(value, MOST_COUNT) == value:  # As nearly always, and finding a range is slow.
            continue
        allowed = range_of(Settings.model_fields[name])
        if allowed and allowed.highest in (MOST_COUNT, MOST_FACTOR, MOST_AMOUNT):
            layer[name] = _at_most(value, allowed.highest)
    return layer


def _at_most(value: Any, highest: float, depth: int = 2) -> Any:
    """`depth` is that of the deepest list in the schema."""
    if isinstance(value, list | tuple) and depth:
        return type(value)(_at_most(item, highest, depth - 1) for item in value)
    if isinstance(value, int | float) and highest < value < math.inf:
        return highest
    return value


def _explain(error: Mapping[str, Any], layer: Mapping[str, Any], file: str | None) -> str:
    if error["type"] == "extra_forbidden":
        key = str(error["loc"][0])
        shown = printable(key[:_LONGEST_KEY_SHOWN])
        if isinstance(layer[key], dict):
            return f"{file} has a table [{shown}].\nSettings are flat: remove that line."
        remedy = did_you_mean(key, Options.model_fields) or " The keys are the flags in --help."
        return f"{file} has the unknown key {shown}.\n{remedy.strip()}"
    name = str(error["loc"][0])
    remedy = f"Correct it ({flag(name)}: {Options.model_fields[name].description})."
    if error["type"] == "string_unicode":
        remedy = "Rename the file or folder that has these bytes, which may be the working folder."
    return f"{_cause(error, layer, file)}\n{remedy}"


def _cause(error: Mapping[str, Any], layer: Mapping[str, Any], file: str | None) -> str:
    name, kind = str(error["loc"][0]), error["type"]
    allowed = range_of(Options.model_fields[name])
    if kind in _NUMBER_WANTED:
        subject = "each item" if len(error["loc"]) > 1 else "it"
        problem = f"{subject} must be {_NUMBER_WANTED[kind]} {allowed}"
    else:
        said = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        problem = _PROBLEMS.get(kind, said)
    where = f"{name} in {file}" if file else flag(name)
    return f"{where} cannot be {quoted(layer[name])}: {problem}."
