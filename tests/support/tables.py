"""Tables of labels beside image files, which are empty since listing reads only their names."""

from pathlib import Path

import pytest

from ringdance.data.readers.source import Source, find_files
from ringdance.data.tables.options import TableOptions
from utils import UserError

_SOURCE_FIELDS = ("train_dir", "val_dir", "test_dir", "val_labels")


def touch(folder, names):
    """`names` may be one text, with spaces between them."""
    for name in names.split() if isinstance(names, str) else names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).touch()


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(path="data", val_only=False, **flags):
    places = {name: Path(flags.pop(name)) for name in _SOURCE_FIELDS if name in flags}
    options = TableOptions.of(flags)
    return find_files(Source(path and Path(path), table=options, val_only=val_only, **places))


def labels_of(data, split="train"):
    """Each file's class by its path, or under --multi-label its classes joined by "+"."""
    files = getattr(data, split)
    sets = [[label] for label in files.labels]
    if data.label_sets is not None:
        sets = map(data.label_sets.classes_of, files.labels)
    names = ("+".join(data.classes[member] for member in members) for members in sets)
    return dict(zip(files.relative_paths(), names, strict=True))


def refused(*phrases, **flags):
    with pytest.raises(UserError) as caught:
        read(**flags)
    for phrase in phrases:
        assert phrase in str(caught.value)


def noted(data, *phrases):
    """Assert that one note has all of `phrases`."""
    assert any(all(phrase in note for phrase in phrases) for note in data.notes), data.notes
