"""The one schema behind flags, TOML files, recipes and the copy in a checkpoint.

Each group is a section of `--help`, where users read its heading and its docstring. Each field is a
flag, a TOML key and a keyword of `ringdance.train`. `checking.py` checks values against it.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from ringdance.config.data_settings import (
    AugmentationSettings,
    DataSettings,
    PreprocessingSettings,
    TableSettings,
)
from ringdance.config.durations import parse_duration
from ringdance.config.ranges import (
    MOST_AMOUNT,
    MOST_WORKERS,
    Range,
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
    setting,
    traits,
)

TIME_LIMIT_SECONDS = Range(0, MOST_AMOUNT, includes_lowest=False)


class ModelSettings(SettingsGroup):
    """These settings choose the network, its initial weights and its precision."""

    heading = "Model"

    arch: Text = setting(
        "resnet18",
        "The network architecture: a name that `ringdance models` lists, timm:NAME for one of "
        "timm's, or module:factory for your own.",
        "-a",
        fixed=True,
        metavar="NAME",
    )
    stem: Literal["auto", "small", "large"] = setting(
        "auto",
        "The network's first layers. small keeps the resolution of small images such as CIFAR's, "
        "and large downsamples as for ImageNet. auto chooses small for images of up to 64 pixels.",
        fixed=True,
    )
    weights: Text | None = setting(
        None,
        "Start from these weights, and use their preprocessing. Name a file, a run's folder, or "
        "hf:OWNER/NAME on the Hugging Face hub.",
        fixed=True,
        reads_as="path",
        metavar="SOURCE",
    )
    pretrained: bool = setting(
        False,
        "Start from torchvision's pretrained weights for the network, or from timm's for a network "
        "of timm.",
        fixed=True,
    )
    freeze: Literal["none", "backbone"] = setting(
        "none",
        "With backbone, train only the classifier. All other layers get no gradient, and BatchNorm "
        "keeps its statistics.",
        fixed=True,
    )
    tune_blocks: Count = setting(
        0,
        "Train only this many of the network's last blocks, and the layers after them. The others "
        "are frozen, which makes a step quicker. 0 trains all.",
        fixed=True,
        metavar="N",
    )
    probe: Literal["off", "only", "first"] = setting(
        "off",
        "Fit the classifier by logistic regression on the frozen backbone's features: in place of "
        "training (only), or before it (first).",
        fixed=True,
    )
    drop_path: BelowOne = setting(
        0.0,
        "Stochastic depth: the probability that a training image skips the last residual block. It "
        "falls evenly towards the first block.",
        metavar="PROBABILITY",
    )
    zero_init_residual: bool = setting(
        False,
        "Initialise the last normalisation layer of each residual branch with a scale of 0, so "
        "that each block begins as the identity.",
        fixed=True,
    )
    classifier_std: Amount = setting(
        0.0,
        "Initialise the classifier's weights from a normal distribution with this standard "
        "deviation, and its bias with zeros. 0 keeps PyTorch's uniform initialisation.",
        fixed=True,
    )
    precision: Literal["fp32", "bf16", "fp16", "fp64", "auto"] = setting(
        "fp32",
        "The floating-point format for training. bf16 and fp16 are mixed precision, which keeps "
        "the weights in fp32. auto chooses bf16 where that is faster, and otherwise fp32.",
    )
    sync_bn: bool = setting(
        False,
        "Use synchronised BatchNorm, which computes its statistics over the images of all ranks.",
    )
    ghost_batch_size: Count = setting(
        0,
        "Ghost BatchNorm: compute the statistics separately for each group of this many images. 0 "
        "uses all the images of a forward pass.",
    )
    compile: bool = setting(False, "Compile the model with torch.compile for training.")
    compile_on_gpu: bool = setting(
        False, "Use torch.compile on GPUs when it is available, and otherwise train without it."
    )


class LengthSettings(SettingsGroup):
    """These settings say how long the run trains, and on how many images at a time."""

    heading = "Recipe, epochs and batch size"

    recipe: Text = setting(
        "cifar",
        "The preset that supplies the settings you leave out: cifar (the default for small "
        "images), cifar-quick, cifar-94, cifar-96, cifar-bag-of-tricks, imagenet (the default for "
        "large images), imagenet-v2, imagenet-fast, imagenet-adam, imagenet-gossip, finetune, "
        "probe, or auto, which chooses for your data.",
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
        "--multi-label), or one of your --metrics.",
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


class ScheduleSettings(SettingsGroup):
    """These settings give the peak learning rate, its warm-up and its decay."""

    heading = "Learning rate"

    peak_lr: Factor = setting(
        0.1,
        "The peak learning rate, which is reached at the end of the warm-up. It is used as given, "
        "and is not scaled by the batch size or the number of ranks.",
        "--lr",
    )
    schedule: Literal["cosine", "step", "linear"] = setting(
        "cosine",
        "How the learning rate falls after the warm-up: along a cosine curve, in steps at "
        "--lr-milestones, or linearly.",
    )
    warmup_epochs: Amount = setting(
        0.0,
        "The number of epochs over which the learning rate rises linearly to its peak. It may be a "
        "fraction.",
    )
    warmup_start_factor: Fraction = setting(
        0.01, "The learning rate at the start of the warm-up, as a fraction of the peak."
    )
    final_lr_factor: Fraction = setting(
        0.0,
        "The learning rate at the end of a cosine or linear schedule, as a fraction of the peak.",
    )
    lr_milestones: tuple[Amount, ...] = setting(
        (),
        "The epochs at which the step schedule lowers the learning rate, such as 30,60,80. By "
        "default it does so after half and after three quarters of the run.",
        reads_as="list",
        metavar="EPOCHS",
    )
    lr_gamma: Fraction = setting(
        0.1, "The factor by which the step schedule multiplies the learning rate at each milestone."
    )
    lr_knots: tuple[tuple[Amount, Amount], ...] = setting(
        (),
        "The points that the linear schedule passes through, as epoch:share pairs such as "
        "0:0.2,2:1,10:0. A share is a fraction of the peak learning rate. Without them, it falls "
        "in one straight line.",
        reads_as="pairs",
        metavar="POINTS",
    )

    @field_validator("lr_knots")
    @classmethod
    def _knots_ascend(cls, knots: tuple[tuple[float, float], ...]) -> Any:
        epochs = [epoch for epoch, _ in knots]
        if epochs != sorted(set(epochs)):
            raise ValueError("the epochs must increase")
        return knots


class OptimizerSettings(SettingsGroup):
    """These settings choose the optimizer and its hyperparameters."""

    heading = "Optimizer"

    optimizer: Text = setting(
        "sgd",
        "The optimizer: sgd, adam, adamw, lamb, lars, sutskever, accumadam, accumadamw, muon, or "
        "module:name for your own.",
        fixed=True,
        metavar="NAME",
    )
    momentum: BelowOne = setting(0.9, "The momentum of SGD and its variants.")
    nesterov: bool = setting(False, "Use Nesterov momentum in SGD.")
    weight_decay: Factor = setting(
        0.0,
        "The weight decay. It is decoupled from the gradient in adamw and accumadamw, and is an L2 "
        "penalty in SGD and Adam.",
        "--wd",
    )
    decay_norms_and_biases: bool = setting(
        True, "Apply weight decay to biases and to the parameters of normalisation layers too."
    )
    shift_lr_factor: PositiveFactor = setting(
        1.0,
        "Multiply the learning rate of the biases of normalisation layers by this factor, and "
        "divide their weight decay by it.",
    )
    classifier_lr_factor: PositiveFactor = setting(
        1.0,
        "Multiply the learning rate of the classifier, the network's last layer, by this factor.",
    )
    layer_decay: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0,
        "Layer-wise learning rate decay: each block of the network gets this fraction of the next "
        "one's learning rate. 1 gives all blocks the same.",
        metavar="FRACTION",
    )
    whitening_bias_epochs: Amount | None = setting(
        None,
        "Fade the learning rate of a whitening layer's bias to 0 over this many epochs. It starts "
        "at the learning rate of the BatchNorm biases. By default it does not fade.",
    )
    adam_beta1: BelowOne = setting(
        0.9, "Adam's beta1: the decay of its moving average of the gradient."
    )
    adam_beta2: BelowOne = setting(
        0.999, "Adam's beta2: the decay of its moving average of the squared gradient."
    )
    adam_eps: PositiveFactor = setting(
        1e-8, "Adam's epsilon, which is added to the denominator for numerical stability."
    )
    adam_window: PositiveCount = setting(
        4,
        "The number of steps whose mean gradient updates the moments of accumadam and accumadamw.",
        fixed=True,
        metavar="STEPS",
    )
    muon_momentum: BelowOne = setting(
        0.6, "The momentum of the muon optimizer, which trains the convolutions' weights."
    )
    muon_sgd_lr_factor: PositiveFactor = setting(
        0.1,
        "Under muon, SGD trains all parameters except the convolutions' weights. Its learning rate "
        "is Muon's times this factor.",
    )


class StepSettings(SettingsGroup):
    """These settings say what a step computes, and how its gradients are combined."""

    heading = "Loss, metrics and gradients"

    loss: Text = setting(
        "cross_entropy",
        "The training loss: cross_entropy, class_weighted, binary_cross_entropy (the default under "
        "--multi-label), or module:function for your own.",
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


class StrategySettings(SettingsGroup):
    """These settings say how several ranks train one model together."""

    heading = "Distributed training"

    strategy: Text = setting(
        "allreduce",
        "How the ranks train together. allreduce averages their gradients in every step. gossip "
        "and powersgd send less, for slow networks. zero shards the optimizer's state to save "
        "memory.",
        metavar="NAME",
    )
    step_in_backward: bool = setting(
        False,
        "Under allreduce, update each bucket of parameters as soon as its gradients have arrived, "
        "while later buckets are still being sent.",
    )
    topology: Literal[
        "base2", "complete", "ring", "one-peer-exp", "exp", "alternating-exp-ring"
    ] = setting(
        "base2",
        "Under gossip, which ranks average their weights with one another in each step. base2 "
        "works with any number of ranks.",
    )
    gossip_order: Literal["mix-then-step", "step-then-mix"] = setting(
        "mix-then-step",
        "Under gossip, whether the ranks average their weights before or after the optimizer's "
        "step. Only mix-then-step overlaps communication with the forward and backward pass.",
    )
    gossip_average_every: Count = setting(
        0,
        "Under gossip, average the weights exactly over all ranks once in this many steps. 0 never "
        "does.",
        metavar="STEPS",
    )
    powersgd_rank: PositiveCount = setting(
        4,
        "Under powersgd, the matrix rank of the low-rank approximation that is sent in place of "
        "each gradient.",
    )
    powersgd_start_epoch: Amount | None = setting(
        None,
        "Under powersgd, use plain allreduce for this many epochs before compression begins. The "
        "default is the warm-up, or a tenth of the run if that is longer.",
    )


class ShardingSettings(SettingsGroup):
    """These settings split a last layer that has too many classes for one device."""

    heading = "Sharded classifier (model parallelism)"

    enable_model_parallel: bool = setting(
        False, "Shard the classifier across the ranks. The rest of the network stays data-parallel."
    )
    model_parallel_dim: Annotated[int, Field(ge=-1, le=1)] = setting(
        -1,
        "The dimension along which the classifier is sharded: 1 or -1 splits the classes, and 0 "
        "splits the input features.",
    )
    model_parallel_size: PositiveCount | None = setting(
        None,
        "The number of shards of the classifier, which must divide the number of ranks. The "
        "default is one shard for each rank.",
    )
    head_sample_rate: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0,
        "Train on only this fraction of the classes in each step, as Partial FC does: those in the "
        "batch, and random others. 1 uses all classes.",
        metavar="FRACTION",
    )
    head_budget_mb: PositiveAmount = setting(
        256.0,
        "The memory that each rank may use to keep the logits of a step, in MiB. Logits that do "
        "not fit are computed again, in chunks.",
    )


class AverageSettings(SettingsGroup):
    """These settings keep an average of the weights, which is validated and saved as the model."""

    heading = "Exponential moving average (EMA)"

    ema_decay: BelowOne = setting(
        0.0,
        "The decay of the moving average: the fraction of itself that it keeps in each update, "
        "such as 0.999. 0 turns it off.",
    )
    ema_span: Fraction = setting(
        0.0,
        "An alternative to --ema-decay: the time constant of the moving average, as a fraction of "
        "the run's length.",
        metavar="FRACTION",
    )
    ema_every: PositiveCount = setting(
        1,
        "Update the moving average once in this many steps, and at least once in each epoch.",
        metavar="STEPS",
    )
    lookahead: bool = setting(
        False,
        "Lookahead: after each update of the moving average, training continues from the averaged "
        "weights. The decay is --ema-decay times the cube of the completed fraction of the run.",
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
    ModelSettings,
    AugmentationSettings,
    PreprocessingSettings,
    TableSettings,
    DataSettings,
):
    """Holds all the settings that a run stores. The defaults are neutral: recipes override them."""


class Derivation(SettingsGroup):
    """These rules determine the global batch size and the peak learning rate when a run begins."""

    heading = "Gradient accumulation and learning rate scaling"

    batches_per_allreduce: PositiveCount = setting(
        1,
        "Gradient accumulation: the number of forward and backward passes on each rank for one "
        "optimizer step.",
        metavar="N",
    )
    base_lr: Factor | None = setting(
        None,
        "The learning rate for one rank, as in Horovod's examples. The peak learning rate is this "
        "value times the number of ranks and the number of accumulated passes.",
    )
    reference_lr: Factor = setting(
        0.1,
        "The peak learning rate at --reference-batch-size. It is scaled to the run's global batch "
        "size, unless --lr or --base-lr is given.",
    )
    reference_batch_size: PositiveCount = setting(
        128, "The global batch size for which --reference-lr was tuned."
    )
    lr_scaling: Literal["linear", "sqrt", "none"] = setting(
        "linear",
        "How --reference-lr is scaled with the global batch size: in proportion (linear), by the "
        "square root (sqrt), or not at all (none).",
    )
    warmup_from_reference: bool = setting(
        False,
        "If the global batch is larger than --reference-batch-size, start the warm-up at the peak "
        "learning rate divided by their ratio, as Goyal et al. do.",
    )


class Invocation(SettingsGroup):
    """These options apply to this command only. They are not stored with the run."""

    heading = "Output, resuming and hardware"

    out: Text | None = setting(
        None,
        "The folder for the run's checkpoints and logs. The default is a new folder "
        "checkpoints/<dataset>-<arch>, with a number added if that exists.",
        reads_as="path",
        per_host=True,
        metavar="DIR",
    )
    resume: str | None = setting(
        None,
        "Continue training from this run's folder or checkpoint. Without PATH, continue the run in "
        "--out, or else the newest run in checkpoints/.",
        "-r",
        reads_as="path",
        per_host=True,
    )
    auto_resume: bool = setting(
        False,
        "Resume the run in --out if there is one, and otherwise start it. Use this for jobs that a "
        "scheduler may requeue.",
    )
    overwrite: bool = setting(False, "Replace the run that is already in --out.")
    evaluate: bool = setting(
        False, "Only validate the model of --resume or --weights, without training.", "-e"
    )
    dry_run: bool = setting(
        False,
        "Show the resolved settings, the number of steps and an estimate of the memory, without "
        "training or writing a run.",
    )
    stop_after_steps: Count | None = setting(
        None,
        "Save a checkpoint and exit once the run has taken this many optimizer steps, including "
        "those already taken.",
    )
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = setting(
        "auto",
        "The device to train on: auto, cpu, cuda, or cuda:N for a particular GPU. auto uses a GPU "
        "if there is one.",
    )
    share_gpu: bool = setting(
        False,
        "Let several ranks use one GPU. This is slow, and is meant for trying out a distributed "
        "job.",
    )
    engine: Literal["native", "ddp"] = setting(
        "native",
        "What averages the gradients: ringdance's own allreduce (native), or PyTorch's "
        "DistributedDataParallel (ddp), which needs torchrun.",
    )
    cpu_kernels: Literal["auto", "on", "off"] = setting(
        "auto",
        "Use ringdance's faster convolution and BatchNorm kernels for fp32 on CPUs. auto uses them "
        "when a rank has at most 8 threads.",
    )
    data_parallel: bool = setting(
        False, "Train on all GPUs from a single process, with nn.DataParallel."
    )
    workers: Annotated[int, Field(ge=0, le=MOST_WORKERS)] | None = setting(
        None,
        "The number of data loader processes for each rank. With 0, each rank decodes its own "
        "images. The default depends on the number of CPU cores.",
        "-j",
        per_host=True,
        metavar="N",
    )
    loader: Literal["standard", "dali"] = setting(
        "standard",
        "The data loader that decodes image files: ringdance's own (standard), or NVIDIA DALI "
        "(dali).",
    )
    preload: Text | None = setting(
        None,
        "Copy the packed data set to this folder on each node, such as one on a local disk, and "
        "train from the copy.",
        reads_as="path",
        per_host=True,
        metavar="DIR",
    )
    progress: Literal["auto", "bar", "lines"] = setting(
        "auto",
        "Show progress as a bar or as plain lines. auto shows a bar on a terminal, and lines "
        "elsewhere.",
        per_host=True,
    )
    quiet: bool = setting(False, "Print only warnings and errors.")
    plugin: tuple[Text, ...] = setting(
        (),
        "Import this module, which defines or registers parts of your own, such as a network or a "
        "loss. The flag may be repeated.",
        reads_as="list",
        repeatable=True,
        metavar="MODULE",
    )
    callbacks: tuple[Text, ...] = setting(
        (),
        "The callbacks to run during training, separated by commas. Name each as module:name. The "
        "flag may be repeated.",
        reads_as="list",
        repeatable=True,
        metavar="NAMES",
    )
    mirror: Annotated[str, Field(pattern=r"^(https?|file)://\S+$")] | None = setting(
        None,
        "Download CIFAR from the folder at this URL, instead of from the official site.",
        per_host=True,
        metavar="URL",
    )
    mirror_checksum: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{32}){1,2}$")] | None = setting(
        None,
        "The SHA-256 or MD5 checksum of the mirror's archive. It is needed if that archive differs "
        "from the official one.",
        per_host=True,
    )


class Stopping(SettingsGroup):
    """These options save or stop a run by the clock. They are not stored with the run."""

    heading = "Timers"

    checkpoint_minutes: Amount = setting(
        10.0,
        "Save a checkpoint once in this many minutes, in addition to the one after each epoch. 0 "
        "turns the timer off.",
    )
    time_limit: Text | None = setting(
        None,
        "Save a checkpoint and exit before this much time has passed. Give it as 90s, 30m, 4h or "
        "2d, or in the form of Slurm's --time.",
        per_host=True,
        metavar="DURATION",
    )
    stall_timeout: Amount = setting(
        600.0,
        "End the job with an error if a rank hangs or is silent for this many seconds. 0 turns the "
        "check off.",
        metavar="SECONDS",
    )

    @field_validator("time_limit", mode="before")
    @classmethod
    def _is_a_duration(cls, value: Any) -> Any:
        if value is None:
            return None
        seconds = parse_duration(str(value))
        if not 0 < seconds <= TIME_LIMIT_SECONDS.highest:
            raise ValueError(f"it must be {TIME_LIMIT_SECONDS} seconds")
        return str(value)


class Options(Stopping, Invocation, Derivation, Settings):
    """Holds everything that a user can set: the stored settings and the options of one command."""


# The sections of --help, of docs/settings.md and of a run's config.toml, in their order.
GROUPS: tuple[type[SettingsGroup], ...] = (
    DataSettings,
    TableSettings,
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
