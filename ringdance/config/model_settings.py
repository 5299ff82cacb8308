"""The settings of the network."""

from typing import Annotated, Literal

from pydantic import Field

from ringdance.config.schema import (
    Amount,
    BelowOne,
    Count,
    Fraction,
    SettingsGroup,
    Text,
    setting,
)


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


class EmbeddingSettings(SettingsGroup):
    """These settings train embeddings, which tell apart classes that training has never seen."""

    heading = "Embeddings"

    embedding_size: Annotated[int, Field(ge=0, le=2**16)] = setting(
        0,
        "Project the network's features to an embedding of this many values, before the "
        "classifier. With 0, the features themselves are the embedding.",
        fixed=True,
        metavar="N",
    )
    margin: Literal["none", "arcface", "cosface"] = setting(
        "none",
        "Classify by the cosines between the embedding and each class's row, and train with this "
        "margin on the true class.",
        fixed=True,
    )
    margin_size: Fraction | None = setting(
        None,
        "The size of the margin: an angle in radians for arcface (by default 0.5), and a cosine "
        "for cosface (by default 0.35).",
        metavar="SIZE",
    )
    margin_scale: Annotated[float, Field(ge=1, le=1024)] = setting(
        64.0, "The factor that turns a --margin's cosines into logits.", metavar="FACTOR"
    )
    open_set: bool = setting(
        False,
        "Let the validation and test images have other classes than the training images, and "
        "score them by searching among their own embeddings.",
        fixed=True,
    )
    false_accept_rates: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = setting(
        (0.01, 0.001, 0.0001),
        "The false accept rates at which --open-set reports the true accept rate.",
        reads_as="list",
        metavar="RATES",
    )
