"""The rules for a run on a user's own `Dataset`: its settings, and the ranks' agreement."""

import math
from dataclasses import replace

from ringdance.config.data_settings import TableSettings
from ringdance.config.frames import frame_of
from ringdance.config.settings import Invocation, Overrides, Settings, flag
from ringdance.data.own.dataset_data import DatasetData
from ringdance.data.own.items import describe_kind
from ringdance.data.own.survey import Survey, Surveys, survey_datasets
from ringdance.data.pixels.frames import Frame
from ringdance.data.readers.source import Source
from ringdance.data.splits import Data
from ringdance.data.transforms.augment import Preprocessing
from ringdance.parallel import Group
from ringdance.registry.table import is_object_name
from ringdance.runtime.failures import fail_together
from ringdance.utils import UserError, warn

DESCRIBING_TRANSFORM = ("mean", "std", "val_resize", "interpolation", "resize_mode")
"""With float tensors, these settings only tell the tools what the user's transform does."""

# These change images, and a user's finished tensors are left as they are.
_CHANGING_IMAGES = (
    *("crop_padding", "flip", "min_crop_area", "warp", "trivial_augment", "augment"),
    *("erase_prob", "cutout", "train_size", "start_size"),
    *("rand_augment", "brightness_jitter", "contrast_jitter"),
)
_SMALLEST_IMAGE_SIZE, _LARGEST_IMAGE_SIZE = 8, 2048  # What the setting image_size can hold.
_BRIGHTNESS_TOLERANCE = 1e-4  # Hosts may round differently.
_SEED_IT = (
    "Make the same Dataset on every rank. If it is drawn at random, as by random_split, call "
    "torch.manual_seed(0) first."
)


def check_dataset_settings(settings: Settings, call: Invocation) -> None:
    """Refuse the settings that serve only image files."""
    for name in ("train_dir", "val_dir", "val_labels"):
        if getattr(settings, name):
            raise UserError(
                f"{flag(name)} goes with image folders, and the data set {settings.dataset} is "
                "your own.\nLeave it out, and give a pair of Datasets (train, val)."
            )
    for name in ("test_dir", "class_folders", *TableSettings.model_fields):
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise UserError(
                f"{flag(name)} goes with image files, and the data set {settings.dataset} is your "
                "own.\nLeave it out, or name a folder or a table of the files in its place."
            )
    if call.loader == "dali":
        raise UserError(
            f"--loader dali reads image files, and the data set {settings.dataset} is your own.\n"
            "Give --loader standard."
        )


def with_tensor_size(typed: Overrides, tensor_shape: tuple[int, ...]) -> Overrides:
    """Return the typed settings with the image size of the tensors, which are never resized."""
    _, height, width = tensor_shape
    size = min(max(height, width, _SMALLEST_IMAGE_SIZE), _LARGEST_IMAGE_SIZE)
    actual = Frame(size, size)
    if typed.get("image_width") and min(height, width) >= _SMALLEST_IMAGE_SIZE:
        actual = Frame(height, width)  # The tools may then make such inputs of images.
    typed_height = typed.get("image_size", actual.height)
    wanted = Frame(typed_height, typed.get("image_width") or typed_height)
    if wanted != actual:
        raise UserError(
            f"--image-size is {wanted}, but each item is "
            f"{describe_kind(tensor_shape)}, which ringdance does not resize.\n"
            "Leave out --image-size, and resize in the Dataset's transform."
        )
    return typed | {"image_size": actual.height}


def without_image_changes(settings: Settings, typed: Overrides) -> Settings:
    """Drop what a recipe or published weights would do to images, for a run on float tensors."""
    untyped = {*_CHANGING_IMAGES, *DESCRIBING_TRANSFORM, "tta"} - typed.keys()
    defaults = {name: Settings.model_fields[name].default for name in untyped}
    return settings.model_copy(update=defaults)


def checked(data: Data, settings: Settings, fraction: float | None, call: Invocation) -> Data:
    """Refuse what cannot be done with a user's `Dataset`. Returns the data with its notes."""
    if not isinstance(data, DatasetData):
        return data
    _check_validation(data, fraction)
    if call.evaluate or not data.tensor_shape:
        return data
    _check_tensor_settings(settings)
    is_like_images = data.tensor_shape == (3, *frame_of(settings).shape)
    if settings.mean or not is_like_images:
        return data
    note = "to predict on image files, ringdance will need your transform's mean= and std="
    return replace(data, notes=(*data.notes, note))


def _check_tensor_settings(settings: Settings) -> None:
    if (settings.mean is None) != (settings.std is None):
        raise UserError(
            "With float tensors, --mean and --std tell predict and export how your transform "
            "normalises, and only one of them is given.\nGive both, or neither."
        )
    for name in _CHANGING_IMAGES:
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise UserError(
                f"{flag(name)} changes images, and your Dataset gives float tensors, which reach "
                "the network as they are.\nDo that in the Dataset's transform, or let the Dataset "
                "return PIL images."
            )


def tensor_preprocessing(settings: Settings, tensor_shape: tuple[int, ...]) -> Preprocessing:
    """What a run on float tensors stores for the tools."""
    return Preprocessing(
        image_size=settings.image_size,
        mean=settings.mean or (),
        std=settings.std or (),
        resize=settings.val_resize,
        interpolation=settings.interpolation,
        exif_rotation=settings.exif_rotation,
        tensor_shape=tensor_shape,
        resize_mode=settings.resize_mode,
        image_width=settings.image_width,
    )


def check_same_inputs(data: Data, steps: Preprocessing, evaluate: bool) -> None:
    """Refuse data that cannot give a resumed run the inputs that it had."""
    if data.tensor_shape == steps.tensor_shape:
        return
    if evaluate and data.tensor_shape is None:
        steps.require_for_images()
    elif not (evaluate and data.tensor_shape == steps.input_shape):
        had = steps.input_shape if evaluate else steps.tensor_shape
        raise UserError(
            f"Each item of the data is {describe_kind(data.tensor_shape)}, and the run takes "
            f"{describe_kind(had)}.\nGive the Dataset the transform that the run began with, or "
            "start a new run, with --weights RUN."
        )


def _check_validation(data: DatasetData, fraction: float | None) -> None:
    """Refuse a validation `Dataset` that would be ignored, and warn of a random one."""
    if fraction and data.surveys.val and is_object_name(data.name):
        raise UserError(
            f"val= is given, but the run holds out {fraction:g} of the training images for "
            "validation (val_fraction).\nKeep one of the two. A resumed run keeps its first choice."
        )
    if not data.val.survey.is_random:
        return
    remedy = "Take the random steps out of its transform."
    if data.val.survey is data.surveys.train:
        remedy = "Give a validation Dataset without them, as val= or in a pair (train, val)."
    warn(
        f"the validation images come from {data.val.reader.title}, whose transforms are random, "
        f"so the scores are those of augmented images. {remedy}"
    )


def share_datasets(
    data: DatasetData | None, outline: DatasetData, source: Source, group: Group
) -> DatasetData:
    """Give rank 0's splits and classes to every rank's own `Dataset`s. All ranks call it.

    Only rank 0 has `data`. `outline` is the same without the `Dataset`s, which never travel.
    """
    with fail_together(group):
        if data is None:
            decoding = outline.surveys.present[0].reader.decoding or source.decoding
            own = survey_datasets(replace(source, decoding=decoding))
            _compare(own, outline.surveys, group.rank)
            data = outline.with_datasets_of(own)
    return data


def _compare(own: Surveys, first: Surveys, rank: int) -> None:
    if _lengths(own) != _lengths(first):
        raise UserError(
            f"The data set {own.name} has {_lengths(own)}, but on rank 0 {_lengths(first)}.\n"
            "Give every rank the whole Dataset: ringdance shares out the items itself."
        )
    for here, there in zip(own.present, first.present, strict=True):
        if _identity(here) != _identity(there):
            raise UserError(
                f"The labels, classes, shapes or Subset indices of {here.reader.title} differ from "
                f"those on rank 0.\n{_SEED_IT}"
            )
        is_alike = math.isclose(here.brightness, there.brightness, rel_tol=_BRIGHTNESS_TOLERANCE)
        if there.is_repeatable and not is_alike:
            warn(f"rank {rank} has other images in {here.reader.title} than rank 0. {_SEED_IT}")


def _lengths(surveys: Surveys) -> str:
    train, val = (survey.reader.length if survey else 0 for survey in (surveys.train, surveys.val))
    return f"{train:,} training and {val:,} validation items"


def _identity(survey: Survey) -> object:
    return survey.digest, survey.classes, survey.tensor_shape
