"""The settings of the data, its preprocessing and its augmentation."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from ringdance.config.ranges import MOST_COUNT
from ringdance.config.schema import (
    Amount,
    Count,
    Factor,
    Fraction,
    PositiveCount,
    SettingsGroup,
    Text,
    setting,
)

Side = Annotated[int, Field(ge=8, le=2048)]
Deviation = Annotated[float, Field(gt=0, le=1)]


class DataSettings(SettingsGroup):
    """data"""

    data: Text | None = setting(
        None, "image folders, a pack, or CIFAR; without it, CIFAR-10 in ./data"
    )
    dataset: Text | None = setting(
        None,
        "cifar10, cifar100, imagenet and folder are detected in DATA. demo is drawn shapes, "
        "synthetic is noise for timing, and module:name is a Dataset of your own.",
        fixed=True,
    )
    train_dir: Text | None = setting(None, "the training images' class folders")
    val_dir: Text | None = setting(None, "the validation images, in class folders or flat")
    val_labels: Text | None = setting(None, "a table or a devkit with a flat folder's labels")
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None,
        "validate on this share of each training class; 0.1 if the data has no val",
        fixed=True,
    )
    max_broken: Count | None = setting(
        None, "broken images allowed in each split; default: 1 in 100, and at least 5"
    )
    max_pixels: PositiveCount = setting(100_000_000, "a larger image counts as broken")
    image_size: Side = setting(
        32, "the network's input in pixels; images of another size are resized", fixed=True
    )
    num_classes: Annotated[int, Field(ge=2, le=MOST_COUNT)] = setting(
        10, "for synthetic data; other data has its own", fixed=True
    )
    synthetic_samples: PositiveCount = setting(10_000, "an epoch of synthetic data", fixed=True)
    crop_padding: Count = setting(0, "shift each training image by up to so many pixels")
    padding_mode: Literal["zeros", "reflect"] = setting("zeros", "what a shift brings into view")
    flip: Literal["random", "alternating", "none"] = setting("none", "mirror training images")


class PreprocessingSettings(SettingsGroup):
    """preprocessing"""

    val_resize: Annotated[int, Field(ge=8, le=4096)] | None = setting(
        None, "the shorter side before validation cuts out --image-size at the centre", fixed=True
    )
    interpolation: Literal["bilinear", "bicubic"] = setting("bilinear", "of resizing", fixed=True)
    mean: tuple[Fraction, Fraction, Fraction] | None = setting(
        None, "of red, green and blue, as 0.485,0.456,0.406; default: the data's", fixed=True
    )
    std: tuple[Deviation, Deviation, Deviation] | None = setting(
        None, "of red, green and blue, as 0.229,0.224,0.225; default: the data's", fixed=True
    )
    exif_rotation: bool = setting(True, "turn photographs upright", fixed=True)
    tta: Literal["none", "flip", "flip-shift"] = setting(
        "none", "also score the finished model on the mean logits of 2 or 6 views, as val_tta"
    )


class AugmentationSettings(SettingsGroup):
    """augmentation"""

    min_crop_area: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0, "train on random boxes of at least this share of the image; 1 takes the centre"
    )
    trivial_augment: bool = setting(False, "one random operation of TrivialAugment Wide per image")
    augment: Text | None = setting(
        None, "Your own augmentation of each training image, as module:function."
    )
    erase_prob: Fraction = setting(0.0, "the chance that a random box of an image is erased")
    cutout: Count = setting(0, "erase a square of this side from every image; 0 is off")
    mixup_alpha: Factor = setting(0.0, "blend pairs of images; 0 is off")
    cutmix_alpha: Factor = setting(0.0, "paste a box of another image; 0 is off")
    repeats: Annotated[int, Field(ge=1, le=1024)] = setting(
        1, "show fewer images in an epoch, each so many times in a row", fixed=True
    )
    train_size: Side | None = setting(None, "of training images, if it is not --image-size")
    start_size: Side | None = setting(None, "training images begin at this size, and grow")
    growth_epochs: tuple[Amount, Amount] | None = setting(
        None, "when they grow, as 65,76; default: in the first three quarters of the run"
    )

    @field_validator("growth_epochs")
    @classmethod
    def _growth_ascends(cls, epochs: tuple[float, float] | None) -> tuple[float, float] | None:
        if epochs and epochs[0] > epochs[1]:
            raise ValueError("the epochs must increase")
        return epochs
