"""The run's data on rank 0: where it comes from, its validation split, and a resume's checks."""

from dataclasses import replace
from pathlib import Path

from ringdance.config.settings import Invocation, Overrides, Settings
from ringdance.data.pixels.decoding import Decoding
from ringdance.data.readers.source import CIFAR, GENERATED, Source
from ringdance.data.splits import Data, classes_with_images, hold_out, validation_only, with_classes
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.utils import UserError, printable, some_of

DEFAULT_VAL_FRACTION = 0.1
PATHS = ("data", "train_dir", "val_dir", "val_labels")


def source_of(settings: Settings, call: Invocation) -> Source:
    path, train_dir, val_dir, val_labels = (
        Path(text) if (text := getattr(settings, name)) else None for name in PATHS
    )
    return Source(
        path=path,
        dataset=settings.dataset,
        mirror=call.mirror,
        mirror_checksum=call.mirror_checksum,
        class_count=settings.num_classes,
        image_size=settings.image_size,
        synthetic_count=settings.synthetic_samples,
        train_dir=train_dir,
        val_dir=val_dir,
        val_labels=val_labels,
        val_only=call.evaluate and settings.val_fraction is None,
        decoding=Decoding(settings.exif_rotation, settings.max_pixels),
        max_broken=settings.max_broken,
        may_download=not call.dry_run,
    )


def resumed_source(settings: Settings, call: Invocation) -> Source:
    """Folders and CIFAR's own files can stand in for each other, since classes match by name."""
    source = source_of(settings, call)
    return source if source.dataset in (*CIFAR, *GENERATED) else replace(source, dataset=None)


def without_replaced_paths(stored: Settings, typed: Overrides, evaluate: bool) -> Settings:
    """A newly named place replaces the stored ones that belonged to the old."""
    changed = {name for name in PATHS if typed.get(name) not in (None, getattr(stored, name))}
    dropped: set[str] = set()
    if "data" in changed:
        dropped |= {"train_dir", "val_dir", "val_labels"}
    if "val_dir" in changed:
        dropped |= {"val_labels", *(("data", "train_dir", "val_fraction") if evaluate else ())}
    return stored.model_copy(update=dict.fromkeys(dropped))


def with_validation(
    data: Data, fraction: float | None, seed: int, evaluate: bool
) -> tuple[Data, float | None]:
    """The data with a validation split, and the share of training images held out for it."""
    if not len(data.train) and (fraction or not evaluate):
        raise UserError(
            "The data has validation images alone.\n"
            "Name the training images with --train-dir, or only validate, with --evaluate."
        )
    if fraction is None and not len(data.val):
        if evaluate:
            return validation_only(data), None
        fraction = DEFAULT_VAL_FRACTION
    return (hold_out(data, fraction, seed) if fraction else data), fraction


def _unmatched(data: Data, classes: list[str], evaluate: bool) -> list[str]:
    known = set(classes)
    return sorted(classes_with_images(data) - known if evaluate else set(data.classes) ^ known)


def as_stored(data: Data, checkpoint: Checkpoint, evaluate: bool) -> Data:
    """`data` under the run's class map. To validate, a part of the run's classes is enough."""
    classes, train_count = checkpoint["classes"], checkpoint["progress"]["train_count"]
    remedy = "Name the data that the run began with, or start a new run, with --weights RUN."
    if data.classes != classes and (odd := _unmatched(data, classes, evaluate)):
        cause = (
            f"The data's {len(data.classes)} classes ({some_of(data.classes, 12)}) are not the "
            f"run's {len(classes)} ({some_of(classes, 12)}): they differ in {some_of(odd)}."
        )
        raise UserError(f"{printable(cause)}\n{remedy}")
    if not evaluate and len(data.train) != train_count:
        raise UserError(
            f"The data has {len(data.train)} training images, and the run had {train_count}.\n"
            f"{remedy}"
        )
    stored_digest = checkpoint.get("data_digest")
    if not evaluate and stored_digest and data.digest != stored_digest:
        note = "the training files' names or labels have changed, and with them the run's course"
        data = replace(data, notes=(*data.notes, note))
    return with_classes(data, classes)
