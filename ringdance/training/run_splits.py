"""Which of the data's images a run trains on, validates on and tests on."""

from dataclasses import replace

from ringdance.config.settings import Overrides, Settings
from ringdance.data.files.copies import with_copy_notes
from ringdance.data.files.file_list import FileData
from ringdance.data.own.dataset_data import DatasetData
from ringdance.data.split_drawing import SplitFile, draw_splits, files_of
from ringdance.data.splits import Data, validation_only, without_test
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.training.run_data import PATHS
from ringdance.utils import UserError, warn

DEFAULT_VAL_FRACTION = 0.1
_USUAL_SEARCHED_IMAGES = 10_000  # An open set takes time by the square of its size.


def with_splits(
    data: Data,
    val_fraction: float | None,
    test_fraction: float | None,
    seed: int,
    evaluate: bool,
    whole_classes: bool = False,
) -> tuple[Data, float | None, SplitFile | None]:
    """The data with all its splits, the share held out for validation, and what was drawn."""
    if not len(data.train) and (val_fraction or not evaluate):
        raise UserError(
            "The data has validation images alone.\n"
            "Name the training images with --train-dir (in Python, as data), or only validate, "
            "with --evaluate."
        )
    if evaluate and val_fraction is None:
        return _for_validation(data), None, None
    if val_fraction is None and not len(data.val):
        val_fraction = DEFAULT_VAL_FRACTION
        if whole_classes:
            val_fraction = min(
                val_fraction, float(f"{_USUAL_SEARCHED_IMAGES / len(data.train):.2g}")
            )
    data, drawn = draw_splits(data, val_fraction, test_fraction, seed, whole_classes)
    if evaluate:
        return without_test(data), val_fraction, None
    return data, val_fraction, drawn


def with_validation(
    data: Data, fraction: float | None, seed: int, evaluate: bool
) -> tuple[Data, float | None]:
    """The data with a validation split, and the share of training images held out for it."""
    data, fraction, _ = with_splits(data, fraction, None, seed, evaluate)
    return data, fraction


def _for_validation(data: Data) -> Data:
    """Score the validation split, or else the test split, or else all images."""
    if len(data.val):
        return without_test(data)
    if len(data.test):
        note = "the data has no validation split, so its test split is scored"
        data = replace(data, val=data.test, notes=(*data.notes, note))
    return without_test(validation_only(data))


def resumed_fractions(
    data: Data, checkpoint: Checkpoint, settings: Settings, typed: Overrides, evaluate: bool
) -> tuple[float | None, float | None]:
    """The fractions to hold out of a stored run's `data`. Other data is validated as a whole."""
    fractions = settings.val_fraction, settings.test_fraction
    is_changed = data.digest != checkpoint.get("data_digest", "")
    if not evaluate:
        if is_changed and any(fractions) and files_of(data.train) is not None:
            warn(
                "the files or their labels have changed, so the held-out splits are drawn anew, "
                "and may have images that the run has trained on. For scores that you can trust, "
                "restore the data or start a new run."
            )
        return fractions
    has_only_val = isinstance(data, DatasetData) and not len(data.train)
    if "val_fraction" in typed or not (is_changed or has_only_val):
        return fractions
    # Another table, such as a corrected one, may still list the images that the run trained on.
    places = [name for name in PATHS if name in typed and name != "labels"]
    has_moved = any(typed[name] != checkpoint["settings"].get(name) for name in places)
    if settings.val_fraction and not (has_moved or "dataset" in typed or len(data.val)):
        warn(
            "the run's files or their labels have changed, so its validation split cannot be drawn "
            "again. These scores are not those of that split, and may count training images."
        )
    return None, None


def split_seed_of(settings: Settings) -> int:
    """Return the seed that draws the run's splits."""
    return settings.seed if settings.split_seed is None else settings.split_seed


def copy_notes(data: Data) -> tuple[str, ...]:
    """Remark on files that are in two splits or in two classes."""
    train, val, test = map(files_of, (data.train, data.val, data.test))
    if train is None or val is None or test is None:
        return ()
    files = FileData(data.name, data.classes, train, val, test=test, label_sets=data.label_sets)
    return with_copy_notes(files).notes
