"""What a run's opening lines say of its data."""

from ringdance.config.settings import Settings
from ringdance.data.splits import Data, class_counts, counts_text, sizes_text

_MOST_CLASSES_SHOWN = 30


def data_rows(settings: Settings, data: Data, trains: bool = True) -> list[tuple[str, str]]:
    """Return the rows with the sizes of the splits and the names of the classes."""
    place = settings.data or settings.train_dir or settings.val_dir
    name = f"{data.name} in {place}" if place else data.name
    if place and data.name == "folder":  # That is also the kind of a zip and of a table.
        name = str(place)
    if settings.open_set:  # Only the training images' labels number the classes.
        counts = counts_text(len(data.train), len(data.val), len(data.test))
        if not trains:
            return [("data", f"{name}: {counts}")]
        sizes = f"{counts}, {len(data.classes):,} training classes"
        return [("data", f"{name}: {sizes}"), ("classes", _classes_text(data))]
    return [("data", f"{name}: {sizes_text(data)}"), ("classes", _classes_text(data))]


def _classes_text(data: Data) -> str:
    """The first classes, each with its number of images."""
    counts = class_counts(data, data.train if len(data.train) else data.val)
    shown = zip(data.classes[:_MOST_CLASSES_SHOWN], counts, strict=False)
    text = ", ".join(f"{name} ({count:,})" for name, count in shown)
    others = len(data.classes) - _MOST_CLASSES_SHOWN
    return f"{text} and {others:,} more" if others > 0 else text
