"""The run's data on rank 0: where it comes from, and a resume's checks."""

from dataclasses import fields, replace
from pathlib import Path

from ringdance.config.frames import frame_of
from ringdance.config.settings import Invocation, Overrides, Settings
from ringdance.data.own.dataset_data import DatasetData, numbered_classes
from ringdance.data.pixels.decoding import Decoding
from ringdance.data.readers.source import CIFAR, GENERATED, Source, is_own_dataset
from ringdance.data.splits import (
    Data,
    classes_with_images,
    with_classes,
)
from ringdance.data.tables.options import TableOptions
from ringdance.data.transforms.augment import Preprocessing
from ringdance.registry.table import is_object_name
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.utils import UserError, printable, some_of, warn

PATHS = ("data", "train_dir", "val_dir", "val_labels", "test_dir", "labels")
_OF_ONE_TABLE = [field.name for field in fields(TableOptions) if field.name != "multi_label"]


def source_of(settings: Settings, call: Invocation) -> Source:
    """Describe where the settings say that the data is."""
    texts = [getattr(settings, name) for name in PATHS]
    path, train_dir, val_dir, val_labels, test_dir, _ = (Path(t) if t else None for t in texts)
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
        table=TableOptions.of(dict(settings)),
        frame=frame_of(settings),
        open_set=settings.open_set,
    )


def resumed_source(
    settings: Settings, call: Invocation, steps: Preprocessing | None = None
) -> Source:
    """Folders and CIFAR's own files can stand in for each other, since classes match by name."""
    source = source_of(settings, call)
    if steps:
        source = replace(source, decoding=steps.decoding(settings.max_pixels))
    if source.pack:  # It stands in for the data that it was made of, and has its labels.
        source = replace(source, table=TableOptions(), class_folders="top")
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
    changes: Overrides = dict.fromkeys(PATHS) | _without_table() | {"dataset": wanted}
    # An object may come again as module:name. Then the digest tells whether the data is the same.
    if not any(is_object_name(name or "") for name in (wanted, stored.dataset)):
        changes |= {"val_fraction": None, "test_fraction": None}
    return stored.model_copy(update=changes)


def without_replaced_paths(stored: Settings, typed: Overrides, evaluate: bool) -> Settings:
    """A newly named place replaces the stored ones that belonged to the old."""
    changed = {name for name in PATHS if typed.get(name) not in (None, getattr(stored, name))}
    changes: Overrides = {}
    if "data" in changed:
        changes |= dict.fromkeys(("train_dir", "val_dir", "val_labels", "test_dir"))
        changes["labels"] = _labels_of_new_data(stored, evaluate)
    if "val_dir" in changed:
        changes["val_labels"] = None
    if "val_dir" in changed and evaluate:
        changes |= dict.fromkeys(("data", "train_dir", "test_dir", "val_fraction", "test_fraction"))
        changes |= _without_table()
    return stored.model_copy(update=changes)


def _without_table() -> Overrides:
    return {name: Settings.model_fields[name].default for name in _OF_ONE_TABLE}


def _labels_of_new_data(stored: Settings, evaluate: bool) -> str | None:
    """A table that lay within the data has moved with it. Any other labels no other images."""
    if stored.labels is None or not Path(stored.labels).is_absolute():
        return stored.labels
    if stored.data and Path(stored.labels).is_relative_to(stored.data):
        return str(Path(stored.labels).relative_to(stored.data))
    return None if evaluate else stored.labels


def only_typed_table(source: Source, typed: Overrides) -> Source:
    """Return `source` without what the stored run knew of its own table."""
    untyped = {name: getattr(TableOptions(), name) for name in _OF_ONE_TABLE if name not in typed}
    return replace(source, table=replace(source.table, **untyped))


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
    has_other_size = len(data.val) and scored_count not in (0, len(data.val))
    if not evaluate and isinstance(data, DatasetData) and has_other_size:
        warn(
            f"the validation Dataset has {len(data.val):,} items, and the run had "
            f"{scored_count:,}, so best.pt is chosen among scores of different images."
        )
    return with_classes(data, classes)
