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
PixelValue = Annotated[float, Field(ge=-1e38, le=1e38)]  # About the range of a float32.
StandardDeviation = Annotated[float, Field(gt=0, le=1)]


class DataSettings(SettingsGroup):
    """These settings say where the images are, and how they are read."""

    heading = "Data"

    data: Text | None = setting(
        None,
        "The images: a folder or zip with one folder for each class or with a table of labels, "
        "such a table itself, a pack made by `ringdance data pack`, or CIFAR. Without it, CIFAR-10 "
        "is read from ./data, and downloaded if it is missing.",
        reads_as="path",
    )
    dataset: Text | None = setting(
        None,
        "The kind of data set. cifar10, cifar100, imagenet and folder are detected from DATA. demo "
        "draws simple shapes, synthetic is random noise for measuring speed, and module:name is a "
        "Dataset of your own.",
        fixed=True,
        metavar="NAME",
    )
    train_dir: Text | None = setting(
        None, "The folder of training images, with one subfolder for each class.", reads_as="path"
    )
    val_dir: Text | None = setting(
        None,
        "The folder of validation images. It has one subfolder for each class, or it is flat and "
        "its labels are in a separate file.",
        reads_as="path",
    )
    val_labels: Text | None = setting(
        None,
        "The labels of a flat validation folder: a table with a file name and a class in each row, "
        "or ImageNet's devkit.",
        reads_as="path",
    )
    test_dir: Text | None = setting(
        None,
        "The folder of test images, with one subfolder for each class. They are scored once, with "
        "best.pt, when the run has finished.",
        reads_as="path",
    )
    class_folders: Literal["top", "leaf"] = setting(
        "top",
        "Which level of nested folders gives the class: the first (top), or the one that holds the "
        "images (leaf).",
        fixed=True,
    )
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None,
        "Hold out this fraction of each training class for validation. The default is 0.1 if the "
        "data has no validation images.",
        fixed=True,
    )
    test_fraction: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None,
        "Hold out this fraction of each training class as a test split, which is scored once, with "
        "best.pt, when the run has finished.",
        fixed=True,
    )
    split_seed: Annotated[int, Field(ge=0, lt=2**32)] | None = setting(
        None,
        "The random seed that draws the held-out splits. The default is --seed. Give it to compare "
        "runs of several seeds on the same images.",
        fixed=True,
        metavar="SEED",
    )
    max_broken: Count | None = setting(
        None,
        "The number of unreadable images that each split may have before the run stops with an "
        "error. The default is 1 in 100 images, and at least 5.",
        metavar="N",
    )
    max_pixels: PositiveCount = setting(
        100_000_000, "An image with more pixels than this is not decoded, and counts as broken."
    )
    image_size: Side = setting(
        32,
        "The height and width of the network's input, in pixels: one number for a square, or "
        "height x width, such as 96x384. Images of another size are resized.",
        fixed=True,
        metavar="PIXELS",
    )
    image_width: Side | None = setting(
        None,
        "The width of the network's input, in pixels, if it is not square. --image-size is then "
        "its height.",
        fixed=True,
        metavar="PIXELS",
    )
    num_classes: Annotated[int, Field(ge=2, le=MOST_COUNT)] = setting(
        10,
        "The number of classes of synthetic data. Other data sets have their own number.",
        fixed=True,
        metavar="N",
    )
    synthetic_samples: PositiveCount = setting(
        10_000,
        "The number of training images in one epoch of synthetic data.",
        fixed=True,
        metavar="N",
    )
    crop_padding: Count = setting(
        0,
        "Shift each training image at random by up to this many pixels in each direction, as a "
        "random crop after padding does.",
        metavar="PIXELS",
    )
    padding_mode: Literal["zeros", "reflect"] = setting(
        "zeros",
        "What fills the gap that --crop-padding leaves: black (zeros) or a reflection of the image "
        "(reflect).",
    )
    flip: Literal["random", "alternating", "none"] = setting(
        "none",
        "Flip training images horizontally: at random, in every second epoch (alternating), or "
        "never (none).",
    )

    @property
    def input_size(self) -> int | tuple[int, int]:
        """The side of the network's input, or its height and width if they differ."""
        if self.image_width is None or self.image_width == self.image_size:
            return self.image_size
        return self.image_size, self.image_width


class TableSettings(SettingsGroup):
    """These settings read labels from a table. Name a column by its header or number, from 1."""

    heading = "Tables of labels"

    labels: Text | None = setting(
        None,
        "The table that gives each image its label, if DATA has none or several. It may be CSV, "
        "TSV, a plain list, JSON lines or xlsx.",
        reads_as="path",
        metavar="FILE",
    )
    image_column: Text | None = setting(
        None, "The column with the images' file names, if that is not obvious."
    )
    label_column: Text | None = setting(
        None,
        "The column with the labels, if that is not obvious. Name several columns of 0 and 1 as "
        "in sea,sunset,trees.",
    )
    group_column: Text | None = setting(
        None,
        "The column that names each image's subject, such as a patient or a site. All images of "
        "one subject go into the same split.",
        fixed=True,
    )
    split_column: Text | None = setting(
        None,
        "The column that says whether an image is for training, validation or the test. With "
        "none, neither a column nor the images' folders give the splits, and they are drawn.",
    )
    ignore_labels: tuple[Text, ...] = setting(
        (),
        "Leave out the rows with these labels, which are separated by commas.",
        reads_as="names",
        fixed=True,
        metavar="NAMES",
    )
    multi_label: bool = setting(
        False,
        "Let an image have any number of labels, given as columns of 0 and 1 or as names in one "
        "cell. The loss is then binary cross-entropy.",
        fixed=True,
    )
    label_separator: Text | None = setting(
        None,
        "The character between the names in one cell, if that is not obvious. Write space for a "
        "space, or none to keep each cell whole.",
        metavar="CHARACTER",
    )


class PreprocessingSettings(SettingsGroup):
    """These settings turn an image into the network's input. Checkpoints store them."""

    heading = "Preprocessing"

    resize_mode: Literal["crop", "squash", "pad"] = setting(
        "crop",
        "How an image gets the shape of the network's input: by cutting out its centre (crop), by "
        "stretching it (squash), or by adding borders (pad).",
        fixed=True,
    )
    val_resize: Annotated[int, Field(ge=8, le=4096)] | None = setting(
        None,
        "Resize the shorter side of each validation image to this many pixels, before a centre "
        "crop of --image-size. Without it, the shorter side becomes --image-size. For an input "
        "that is not square it is a height. It goes only with --resize-mode crop.",
        fixed=True,
        metavar="PIXELS",
    )
    interpolation: Literal["bilinear", "bicubic"] = setting(
        "bilinear", "The interpolation method for resizing images.", fixed=True
    )
    mean: tuple[Fraction, Fraction, Fraction] | None = setting(
        None,
        "The means of red, green and blue that normalise the input, such as 0.485,0.456,0.406. By "
        "default they come from the pretrained weights or the data set.",
        fixed=True,
        reads_as="list",
        metavar="R,G,B",
    )
    std: tuple[StandardDeviation, StandardDeviation, StandardDeviation] | None = setting(
        None,
        "The standard deviations of red, green and blue that normalise the input, such as "
        "0.229,0.224,0.225. By default they come from the pretrained weights or the data set.",
        fixed=True,
        reads_as="list",
        metavar="R,G,B",
    )
    exif_rotation: bool = setting(
        True, "Turn each photograph upright, as its EXIF orientation says.", fixed=True
    )
    pixel_range: tuple[PixelValue, PixelValue] | None = setting(
        None,
        "The values that become black and white in files of more than 8 bits, such as 0,4095. By "
        "default they are measured on the training images.",
        fixed=True,
        reads_as="list",
        metavar="LOW,HIGH",
    )
    tta: Literal["none", "flip", "flip-shift"] = setting(
        "none",
        "Test-time augmentation: also score the final model on the averaged logits of 2 views "
        "(flip) or 6 views (flip-shift) of each image. The score is reported as val_tta.",
    )
    tta_fraction: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0,
        "Give the further views of --tta only to this fraction of each validation batch: the "
        "images of which the model is least sure.",
        metavar="FRACTION",
    )

    @field_validator("pixel_range")
    @classmethod
    def _range_ascends(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends and ends[0] >= ends[1]:
            raise ValueError("the second value must be larger than the first")
        return ends


class AugmentationSettings(SettingsGroup):
    """These settings change training images at random. Validation images are left as they are."""

    heading = "Augmentation"

    min_crop_area: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0,
        "Train on random resized crops that cover at least this fraction of the image's area. With "
        "1, training uses the same part of the image as validation.",
        metavar="FRACTION",
    )
    warp: Annotated[float, Field(ge=0, le=0.45)] = setting(
        0.0,
        "Turn, shear and stretch each training image at random. Each entry of the affine matrix "
        "changes by up to this much, so 0.3 turns by up to 23 degrees. 0 turns it off.",
        metavar="STRENGTH",
    )
    trivial_augment: bool = setting(
        False, "Apply one random operation of TrivialAugment Wide to each training image."
    )
    rand_augment: Annotated[int, Field(ge=0, le=10)] = setting(
        0,
        "Apply timm's RandAugment to each training image, at this magnitude from 1 to 10. 0 turns "
        "it off.",
        metavar="MAGNITUDE",
    )
    brightness_jitter: Fraction = setting(
        0.0,
        "Add a random number between minus and plus this to each normalised training image.",
        metavar="AMOUNT",
    )
    contrast_jitter: Fraction = setting(
        0.0,
        "Multiply each normalised training image by a random factor that differs from 1 by up to "
        "this much.",
        metavar="AMOUNT",
    )
    augment: Text | None = setting(
        None,
        "Apply an augmentation of your own to each training image. Name it as module:function.",
        metavar="NAME",
    )
    erase_prob: Fraction = setting(
        0.0,
        "Random erasing: the probability that a random rectangle of a training image is erased.",
    )
    cutout: Count = setting(
        0,
        "Cutout: erase a random square with a side of this many pixels from every training image. "
        "0 turns it off.",
        metavar="PIXELS",
    )
    mixup_alpha: Factor = setting(
        0.0,
        "Mixup: blend pairs of training images and their labels, with a weight drawn from "
        "Beta(alpha, alpha). 0 turns it off.",
    )
    cutmix_alpha: Factor = setting(
        0.0,
        "CutMix: paste a rectangle of another training image into each one, with an area drawn "
        "from Beta(alpha, alpha). 0 turns it off.",
    )
    repeats: Annotated[int, Field(ge=1, le=1024)] = setting(
        1,
        "Repeated augmentation: show each image this many times in a row, augmented differently. "
        "An epoch keeps its length, so it shows fewer distinct images.",
        fixed=True,
        metavar="N",
    )
    train_size: Side | None = setting(
        None,
        "The height of training images, in pixels. Their width follows from the proportions of "
        "--image-size. The default is --image-size, which validation always uses.",
        metavar="PIXELS",
    )
    start_size: Side | None = setting(
        None,
        "Progressive resizing: training images begin at this height in pixels, and grow to "
        "--train-size.",
        metavar="PIXELS",
    )
    growth_epochs: tuple[Amount, Amount] | None = setting(
        None,
        "The epochs at which the images of --start-size begin and finish growing, such as 65,76. "
        "By default they grow during the first three quarters of the run.",
        reads_as="list",
        metavar="FROM,TO",
    )
    size_step: Annotated[int, Field(ge=1, le=2048)] = setting(
        16, "The images of --start-size grow by this many pixels at a time.", metavar="PIXELS"
    )

    @property
    def has_augment_function(self) -> bool:
        """Whether training calls a function on each PIL image: the user's, or RandAugment."""
        return bool(self.augment or self.rand_augment)

    @field_validator("growth_epochs")
    @classmethod
    def _growth_ascends(cls, epochs: tuple[float, float] | None) -> tuple[float, float] | None:
        if epochs and epochs[0] > epochs[1]:
            raise ValueError("the epochs must increase")
        return epochs
