"""The settings of the learning rate, the optimizer and the moving average."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ringdance.config.schema import (
    Amount,
    BelowOne,
    Factor,
    Fraction,
    PositiveCount,
    PositiveFactor,
    SettingsGroup,
    Text,
    setting,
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
    schedule: Literal["cosine", "step", "linear", "quadratic"] = setting(
        "cosine",
        "How the learning rate falls after the warm-up: along a cosine curve, in steps at "
        "--lr-milestones, linearly, or as the square of the time that is left.",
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
        "The learning rate at the end of any schedule but step, as a fraction of the peak.",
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
