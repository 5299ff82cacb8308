"""The run's data on rank 0: where it comes from, its validation split, and a resume's checks."""

from dataclasses import fields, replace
from pathlib import Path

from ringdance.config.settings import Invocation, Overrides, Settings
from ringdance.data.own.dataset_data import DatasetData, numbered_classes
from ringdance.data.pixels.decoding import Decoding
from ringdance.data.readers.source import CIFAR, GENERATED, Source, is_own_dataset
from ringdance.data.splits import Data, classes_with_images, hold_out, validation_only, with_classes
from ringdance.data.tables.options import TableOptions
from ringdance.data.transforms.augment import Preprocessing
from ringdance.registry.table import is_object_name
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.utils import UserError, printable, some_of, warn

DEFAULT_VAL_FRACTION = 0.1
PATHS = ("data", "train_dir", "val_dir", "val_labels", "test_dir", "labels")


def source_of(settings: Settings, call: Invocation) -> Source:
    """Describe where the settings say that the data is."""
    texts = [getattr(settings, name) for name in PATHS]
    paths = [Path(text) if text else None for text in texts]
    path, train_dir, val_dir, val_labels, test_dir, labels = paths
    table = {field.name: getattr(settings, field.name) for field in fields(TableOptions)}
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
        decoding=Decoding(settings.exif_rotation, settings.max_pixels, settings.pixel_range),
        max_broken=settings.max_broken,
        may_download=not call.dry_run,
        seed=settings.seed,
        test_dir=test_dir,
        class_folders=settings.class_folders,
        table=replace(TableOptions(**table), labels=labels),
    )


def resumed_source(
    settings: Settings, call: Invocation, steps: Preprocessing | None = None
) -> Source:
    """Folders and CIFAR's own files can stand in for each other, since classes match by name."""
    source = source_of(settings, call)
    if steps:
        source = replace(source, decoding=steps.decoding(settings.max_pixels))
    if source.dataset in (*CIFAR, *GENERATED) or is_own_dataset(source.dataset):
        return source
    return replace(source, dataset=None)


def with_replaced_dataset(stored: Settings, typed: Overrides) -> Settings:
    """To validate, a user's `Dataset` and any other data may take each other's place."""
    wanted = typed.get("dataset", stored.dataset)
    names_files = "val_dir" in typed or ("data" in typed and stored.data is None)
    if "dataset" not in typed and is_own_dataset(stored.dataset) and names_files:
        wanted = None
    if wanted == stored.dataset or not any(map(is_own_dataset, (wanted, stored.dataset))):
        return stored
    changes: Overrides = dict.fromkeys(PATHS) | {"dataset": wanted}
    # An object may come again as module:name. Then the digest tells whether the data is the same.
    if not any(is_object_name(name or "") for name in (wanted, stored.dataset)):
        changes["val_fraction"] = None
    return stored.model_copy(update=changes)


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
            "Name the training images with --train-dir (in Python, as data), or only validate, "
            "with --evaluate."
        )
    if fraction is None and not len(data.val):
        if evaluate:
            return validation_only(data), None
        fraction = DEFAULT_VAL_FRACTION
    return (hold_out(data, fraction, seed) if fraction else data), fraction


def _unmatched(data: Data, classes: list[str], evaluate: bool) -> list[str]:
    if data.classes == classes:
        return []
    if evaluate:
        return sorted(classes_with_images(data) - set(classes))
    return sorted(set(data.classes) ^ set(classes))


def _own_classes(data: Data, stored_digest: str | None) -> list[str]:
    """A `Dataset` without names has taken the run's classes, but new labels may show others."""
    if not isinstance(data, DatasetData) or data.has_names or data.digest == stored_digest:
        return data.classes
    class_count = max(int(survey.reader.labels().max()) for survey in data.surveys.present) + 1
    return data.classes if class_count == len(data.classes) else numbered_classes(class_count)


def as_stored(data: Data, checkpoint: Checkpoint, evaluate: bool) -> Data:
    """`data` under the run's class map. To validate, a part of the run's classes is enough."""
    classes, train_count = checkpoint["classes"], checkpoint["progress"]["train_count"]
    stored_digest = checkpoint.get("data_digest")
    if not evaluate:
        data = replace(data, classes=_own_classes(data, stored_digest))
    remedy = "Name the data that the run began with, or start a new run, with --weights RUN."
    odd = _unmatched(data, classes, evaluate)
    if odd:
        cause = (
            f"The data's {len(data.classes)} classes ({some_of(data.classes, 12)}) are not the "
            f"run's {len(classes)} ({some_of(classes, 12)}): they differ in {some_of(odd)}."
        )
        raise UserError(f"{printable(cause)}\n{remedy}")
    if not evaluate and len(data.train) != train_count:
        if isinstance(data, DatasetData) and not data.surveys.val:
            remedy += " If the run had a validation Dataset, give that again too."
        raise UserError(
            f"The data has {len(data.train)} training images, and the run had {train_count}.\n"
            f"{remedy}"
        )
    is_changed = not evaluate and stored_digest and data.digest != stored_digest
    if is_changed and isinstance(data, DatasetData):
        warn(
            "the training Dataset's labels or Subset indices are not those that the run began "
            "with. If random_split draws them, seed it: otherwise validation images get trained on."
        )
    elif is_changed:
        note = "the training files' names or labels have changed, and with them the run's course"
        data = replace(data, notes=(*data.notes, note))
    scored_count = (checkpoint["progress"].get("val") or {}).get("count", 0)
    # For image files the count may differ anyway, since broken ones are not scored.
    if not evaluate and isinstance(data, DatasetData) and scored_count not in (0, len(data.val)):
        warn(
            f"the validation Dataset has {len(data.val):,} items, and the run had "
            f"{scored_count:,}, so best.pt is chosen among scores of different images."
        )
    return with_classes(data, classes)
