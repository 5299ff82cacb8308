"""What --weights and --pretrained bring to a new run: network, preprocessing and classes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import BaseModel, Field, StrictInt, ValidationError

from ringdance import models
from ringdance.config.checking import check_layer
from ringdance.config.frames import size_with_weights
from ringdance.config.settings import Overrides, Settings
from ringdance.data.files.class_map import are_numbers, are_wnids, imagenet_classes
from ringdance.data.pixels.frames import PAD_COLOUR
from ringdance.data.splits import Data, classes_with_images, with_classes
from ringdance.data.transforms.augment import IMAGENET_MEAN, IMAGENET_STD
from ringdance.registry.plugins import users_code_failed
from ringdance.registry.table import is_object_name
from ringdance.runs.initial_head import head_settings, model_files, without_head
from ringdance.utils import UserError, printable, some_of, warn

_IMAGENET_PREPROCESSING: Overrides = {
    "image_size": 224,
    "resize": 256,
    "interpolation": "bilinear",
    "mean": IMAGENET_MEAN,
    "std": IMAGENET_STD,
}
_TAKEN_AS_THEY_ARE = ("image_size", "image_width", "resize_mode", "mean", "std")
_PLAIN_HEAD = (0, False)


class _Preprocessing(BaseModel):
    image_size: StrictInt = Field(gt=0, lt=2**31)
    resize: StrictInt = Field(gt=0, lt=2**31)
    mean: list[float]
    std: list[float]
    image_width: StrictInt | None = Field(None, gt=0, lt=2**31)


class _Description(BaseModel):
    """The types of what a file of weights, or the config.json beside it, says about them."""

    arch: str | None
    stem: Literal["small", "large"] | None
    classes: list[str] | None
    preprocessing: _Preprocessing | None


def _check_description(weights: models.Weights, typed: Overrides) -> None:
    try:
        _Description.model_validate(weights, from_attributes=True)
    except ValidationError as error:
        entry = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(
            f"{weights.source}, or the config.json beside it, has a damaged entry {entry}.\n"
            "Download or copy it again."
        ) from error
    if weights.preprocessing:
        used = {*_TAKEN_AS_THEY_ARE, "pixel_range"} - typed.keys()
        if "image_size" in typed:
            used.discard("image_width")
        stated = weights.preprocessing.items()
        check_layer({name: value for name, value in stated if name in used}, weights.source)


@contextlib.contextmanager
def model_errors() -> Iterator[None]:
    """Turn the errors of `models`, which knows nothing of ringdance, into a `UserError`."""
    try:
        yield
    except models.CustomCodeError as error:
        raise users_code_failed(error.action, error.__cause__ or error) from error
    except models.ModelError as error:
        raise UserError(str(error)) from error


@dataclass(frozen=True)
class InitialWeights:
    """The weights that a run starts from. `rows` is the number of classes of their classifier.

    `head` has their margin and embedding size, if they have them. With `has_other_head`, those
    differ from the run's.
    """

    weights: models.Weights
    arch: str
    stem: str
    rows: int | None
    keep_classifier: bool = False
    is_transformer: bool = False
    head: Overrides = field(default_factory=dict)
    has_other_head: bool = False

    @property
    def has_plain_classifier(self) -> bool:
        """Whether they end in the network's own classifier, and that is in the same file."""
        return _head_shape(self.head) == _PLAIN_HEAD and not self.weights.head_files

    def for_head_of(self, settings: Settings) -> "InitialWeights":
        """Return the weights without a classifier, unless theirs suits the run's last layers."""
        if self.rows is None or _head_shape(self.head) == _head_shape(dict(settings)):
            return self
        return replace(self, rows=None, has_other_head=True)

    @property
    def published(self) -> Overrides:
        """The settings that go with the weights: above the recipe's, and below typed ones."""
        layer: Overrides = {"arch": self.arch, "stem": self.stem} | self.head
        is_imagenets = self.rows == len(imagenet_classes()) and self.stem == "large"
        steps = self.weights.preprocessing
        if not steps and is_imagenets:
            steps = _IMAGENET_PREPROCESSING
        if steps:
            layer |= {name: steps[name] for name in _TAKEN_AS_THEY_ARE if name in steps}
            layer["val_resize"] = max(steps["resize"], steps["image_size"])
            layer["interpolation"] = (
                "bilinear" if steps["interpolation"] == "bilinear" else "bicubic"
            )
        return layer

    @property
    def published_for_evaluation(self) -> Overrides:
        """As `published`, with the range of pixel values. Training measures its own data's."""
        pixel_range = (self.weights.preprocessing or {}).get("pixel_range")
        if not pixel_range:
            return self.published
        return self.published | {"pixel_range": tuple(pixel_range)}


def _head_shape(values: Overrides) -> tuple[int, bool]:
    """The embedding size, and whether the classifier takes cosines."""
    return values.get("embedding_size", 0), values.get("margin", "none") != "none"


def read_initial_weights(
    settings: Settings, typed: Overrides, needs_classifier: bool = True
) -> InitialWeights | None:
    """Read the weights that a new run is to start from, if any, and find their network."""
    if not (settings.weights or settings.pretrained):
        return None
    with model_errors():
        if "arch" in typed:
            models.architecture(settings.arch)  # Before a download.
        if settings.weights:
            weights = models.read_weights(settings.weights)
        else:
            weights = models.pretrained_weights(settings.arch)
        _check_description(weights, typed)
        arch = typed.get("arch") or weights.arch or settings.arch
        if weights.arch and _are_other_networks(weights.arch, arch):
            warn(f"{weights.source} was saved from {weights.arch}, and -a names {arch}.")
        for warning in (*weights.warnings, *_inexact_steps(weights, typed)):
            warn(printable(warning))
        size = size_with_weights(settings, typed, weights.preprocessing or {})
        stem = weights.stem if settings.stem == "auto" else settings.stem
        stems = [stem] if stem else list(dict.fromkeys([models.stem_for(size), "small", "large"]))
        head = check_layer(head_settings(weights, settings, arch), weights.source)
        if needs_classifier and _head_shape(head) == _PLAIN_HEAD and not weights.head_files:
            stem, rows = _fit_whole(weights, arch, stems, size)
        else:
            weights, stem, rows = _fit_backbone(weights, arch, stems, size)
        is_transformer = False
        if not models.architecture(arch).custom:
            is_transformer = models.is_transformer(models.create_meta_model(arch, 1, stem, size))
        return InitialWeights(weights, arch, stem, rows, is_transformer=is_transformer, head=head)


def _fit_whole(
    weights: models.Weights, arch: str, stems: list[str], size: int | tuple[int, int]
) -> tuple[str, int | None]:
    """As `models.fit_weights`, with the right remedy for the export of a run with a margin."""
    try:
        return models.fit_weights(weights, arch, stems, size)
    except models.ModelError as error:
        if f"{models.architecture(arch).classifier}.bias is missing" not in str(error):
            raise
        _fit_backbone(weights, arch, stems, size)
        raise UserError(
            f"The classifier in {weights.source} has no bias, as after training with a margin.\n"
            "Give the --margin that it was trained with."
        ) from error


def _fit_backbone(
    weights: models.Weights, arch: str, stems: list[str], size: int | tuple[int, int]
) -> tuple[models.Weights, str, int | None]:
    """As `models.fit_weights`, for weights with other last layers. It may add a note to them."""
    stem, _ = models.fit_weights(without_head(weights, arch), arch, stems, size)
    if weights.head_files and not model_files(weights):
        note = "the files of their large classifier are not beside them"
        return replace(weights, notes=(*weights.notes, note)), stem, None
    if weights.classes:
        return weights, stem, len(weights.classes)
    path = models.architecture(arch).classifier
    rows = weights.state.get(f"{path}.classifier.weight", weights.state.get(f"{path}.weight"))
    return weights, stem, len(rows) if rows is not None and rows.ndim else None


def _inexact_steps(weights: models.Weights, typed: Overrides) -> Iterator[str]:
    """Warnings on the published preprocessing that ringdance can only come near to."""
    steps, differences = weights.preprocessing or {}, []
    if "crop_mode" in steps and typed.get("resize_mode", "crop") == "crop":
        differences.append(
            f"the crop mode {steps['crop_mode']!r}, and ringdance cuts out the centre"
        )
    if "border_colour" in steps and "resize_mode" not in typed:
        colour = tuple(steps["border_colour"])
        if colour != PAD_COLOUR:
            differences.append(f"borders of the colour {colour}, and ringdance's are {PAD_COLOUR}")
    if steps and steps["resize"] < steps["image_size"] and "val_resize" not in typed:
        differences.append("a border (a crop_pct above 1), and ringdance adds none")
    interpolation = steps.get("interpolation", "bicubic")
    if interpolation not in ("bilinear", "bicubic") and "interpolation" not in typed:
        differences.append(f"{interpolation} interpolation, and ringdance's is bicubic")
    for difference in differences:
        yield (
            f"{weights.source} was scored with {difference}. Scores may differ from the "
            "published ones."
        )


def _are_other_networks(one: str, other: str) -> bool:
    if is_object_name(one) != is_object_name(other):
        return False  # An object's name does not tell which `module:name` it is.
    return one.removeprefix("timm:") != other.removeprefix("timm:")


def match_classes(
    initial: InitialWeights, data: Data, evaluate: bool
) -> tuple[InitialWeights, Data, str]:
    """Decide whether the classifier stays. Also returns the data in its class order, and a note."""
    initial, data, note = _match_classes(initial, data, evaluate)
    return initial, data, "; ".join([note, *map(printable, initial.weights.notes)])


def _match_classes(
    initial: InitialWeights, data: Data, evaluate: bool
) -> tuple[InitialWeights, Data, str]:
    known, source = _known_classes(initial, data), initial.weights.source
    needed = classes_with_images(data) if evaluate else set(data.classes)
    if known is None:
        keep, how = initial.rows == len(data.classes), "taken to be in the order of the data's"
    else:
        keep = needed <= set(known) if evaluate else needed == set(known)
        how = "matched by name"
    if keep and initial.rows:
        note = f"weights from {source}; their {initial.rows:,} classes are {how}"
        return (
            replace(initial, keep_classifier=True),
            with_classes(data, known or data.classes),
            note,
        )
    theirs = f"{initial.rows:,} classes" if initial.rows else "no classifier"
    if initial.has_other_head:
        theirs = "a classifier for another --margin or --embedding-size"
        if evaluate:
            raise UserError(f"{source} has {theirs}.\nLeave out those flags, or train first.")
    if not evaluate:
        note = (
            f"weights from {source}, which have {theirs}; the classifier is made anew for the "
            f"data's {len(data.classes):,}"
        )
        return initial, data, note
    unknown = some_of(sorted(needed - set(known or ())))
    raise UserError(
        f"{source} has {theirs}, and cannot score the data's {len(data.classes):,} ({unknown}).\n"
        "Name the class folders as the weights' classes (for ImageNet, by wnid), or train first."
    )


def _known_classes(initial: InitialWeights, data: Data) -> list[str] | None:
    """The names of the classifier's rows, as far as the weights or the data's names tell."""
    if initial.weights.classes:
        return initial.weights.classes
    if initial.rows != len(imagenet_classes()) or len(data.classes) == initial.rows:
        return None
    if are_wnids(data.classes):
        return imagenet_classes()
    return [str(row) for row in range(initial.rows)] if are_numbers(data.classes) else None
