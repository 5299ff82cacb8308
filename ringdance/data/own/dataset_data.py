"""A user's `Dataset`s as a run's data: their classes, and the items of each split."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.class_map import numbers_under
from ringdance.data.own.items import ItemReader
from ringdance.data.own.survey import Survey, Surveys
from ringdance.utils import UserError, printable, some_of

# More classes than this, and than there are items, are taken for identifiers or a marker.
_MOST_CLASSES_FROM_LABELS = 100_000


@dataclass(frozen=True)
class DatasetSplit:
    """The items `indices` of one `Dataset`. Its label k is the run's class `class_numbers[k]`."""

    survey: Survey
    indices: NDArray[np.int64]
    class_numbers: NDArray[np.int32]

    groups = None

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def reader(self) -> ItemReader:
        return self.survey.reader

    @property
    def labels(self) -> NDArray[np.int32]:
        """The class of each sample. The first use may have to load every item."""
        if not len(self):
            return np.empty(0, np.int32)
        return self.class_numbers[self.reader.labels()[self.indices]]

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """Return the samples for which `keep` is true."""
        return replace(self, indices=self.indices[keep])

    def renumbered(self, old: list[str], new: list[str]) -> Self:
        """Return the samples with the numbers that their classes `old` have among `new`."""
        return replace(self, class_numbers=numbers_under(old, new)[self.class_numbers])


@dataclass(frozen=True)
class DatasetData:
    """Items that each rank loads from its own copy of the user's `Dataset`s.

    `has_names` is False if the classes are known only by number.
    """

    name: str
    classes: list[str]
    train: DatasetSplit
    val: DatasetSplit
    test: DatasetSplit
    surveys: Surveys
    has_names: bool
    notes: tuple[str, ...] = ()
    digest: str = ""

    decoded_size = None
    statistics = None
    label_sets = None
    val_is_test = False

    @property
    def tensor_shape(self) -> tuple[int, ...] | None:
        return self.surveys.tensor_shape

    def with_datasets_of(self, other: Surveys | None) -> Self:
        """Return the same data on another rank's `Dataset`s, or with None, on none at all."""
        surveys = replace(
            self.surveys,
            train=_with_dataset(self.surveys.train, other.train if other else None),
            val=_with_dataset(self.surveys.val, other.val if other else None),
        )

        def moved(split: DatasetSplit) -> DatasetSplit:
            survey = surveys.train if split.survey is self.surveys.train else surveys.val
            assert survey
            return replace(split, survey=survey)

        train, val, test = map(moved, (self.train, self.val, self.test))
        return replace(self, train=train, val=val, test=test, surveys=surveys)


def _with_dataset(survey: Survey | None, other: Survey | None) -> Survey | None:
    if survey is None:
        return None
    dataset = other.reader.dataset if other else None
    return replace(survey, reader=replace(survey.reader, dataset=dataset))


def dataset_data(
    surveys: Surveys, default_classes: list[str] | None, open_set: bool = False
) -> DatasetData:
    """Give the `Dataset`s their classes: their own, else the default, else their labels'.

    With `open_set`, the validation `Dataset` may have further ones.
    """
    names = next((survey.classes for survey in surveys.present if survey.classes), None)
    if open_set:
        classes = _classes_of_all(surveys)
    else:
        classes = names or default_classes or _classes_of_labels(surveys, ", or give --num-classes")
    splits = [_split(survey, classes) for survey in surveys.present]
    nothing = splits[0].select(np.zeros(len(splits[0]), bool))
    return DatasetData(
        name=surveys.name,
        classes=classes,
        train=splits[0] if surveys.train else nothing,
        val=splits[-1] if surveys.val else nothing,
        test=nothing,
        surveys=surveys,
        has_names=names is not None,
        notes=tuple(note for survey in surveys.present for note in survey.notes),
        digest=surveys.present[0].digest,
    )


def numbered_classes(count: int) -> list[str]:
    """The names of classes that have none but their numbers."""
    return [str(number) for number in range(count)]


def _classes_of_all(surveys: Surveys) -> list[str]:
    if not any(survey.classes for survey in surveys.present):
        return _classes_of_labels(surveys)
    each = (
        survey.classes or numbered_classes(int(survey.reader.labels().max()) + 1)
        for survey in surveys.present
    )
    return list(dict.fromkeys(name for names in each for name in names))


def _classes_of_labels(surveys: Surveys, other_remedy: str = "") -> list[str]:
    readers = [survey.reader for survey in surveys.present]
    highest = max(int(reader.labels().max()) for reader in readers)
    if highest >= max(_MOST_CLASSES_FROM_LABELS, sum(reader.length for reader in readers)):
        raise UserError(
            f"The data set {surveys.name} has the label {highest:,}, which would make more classes "
            f"than items.\nNumber the classes from 0 without gaps{other_remedy}."
        )
    return numbered_classes(max(0, highest) + 1)


def _split(survey: Survey, classes: list[str]) -> DatasetSplit:
    reader, own_classes = survey.reader, survey.classes or classes
    unknown = sorted(set(own_classes) - set(classes))
    if unknown:
        raise UserError(
            f"Some classes of {reader.title} are not among the training classes: "
            f"{printable(some_of(unknown))}.\nGive both Datasets the same class names, "
            "or add --open-set."
        )
    reader.class_count = len(own_classes)
    if reader.known_labels is not None:
        for index in (reader.known_labels.argmin(), reader.known_labels.argmax()):
            reader.check_range(int(index), int(reader.known_labels[index]))
    else:
        reader.read_fixed(survey.probed_indices)  # This time their labels' range is checked.
    return DatasetSplit(survey, np.arange(reader.length), numbers_under(own_classes, classes))
