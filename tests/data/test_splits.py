"""Drawn splits keep groups whole and classes in proportion, and balanced epochs are even."""

import io

import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from ringdance.data.balancing import balanced_views
from ringdance.data.files.file_list import FileData, FileList
from ringdance.data.label_sets import LabelSets
from ringdance.data.order import Draw, sample_hashes
from ringdance.data.split_drawing import draw_splits
from ringdance.data.splits import class_counts, held_out, with_classes
from utils import UserError


def data_of(labels, groups=None, label_sets=None, class_count=None):
    names = [f"{number}.jpg" for number in range(len(labels))]
    files = FileList.of("root", [""], [0] * len(labels), names, labels)
    if groups is not None:
        files = FileList(**vars(files) | {"groups": np.asarray(groups, np.int32)})
    classes = [f"c{number}" for number in range(class_count or max(labels) + 1)]
    return FileData("folder", classes, files, FileList.of(), label_sets=label_sets)


def names(files):
    return {files.name(sample) for sample in range(len(files))}


def subjects_of_many_sizes():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(200), random.zipf(1.6, 200).clip(max=300))
    favourite = random.choice(8, 200, p=np.arange(1, 9) / 36)
    labels = np.where(random.random(len(groups)) < 0.6, favourite[groups], groups % 8)
    return labels, groups


def test_groups_stay_whole_and_are_stratified_at_least_as_well_as_by_scikit_learn():
    labels, groups = subjects_of_many_sizes()
    wanted = 0.2 * np.bincount(labels)

    def chi_squared(held):
        return ((np.bincount(held, minlength=8) - wanted) ** 2 / wanted).sum()

    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0).split(labels, labels, groups)
    theirs = np.mean([chi_squared(labels[held]) for _, held in folds])
    drawn = [draw_splits(data_of(labels, groups), 0.2, 0.2, seed)[0] for seed in range(5)]
    for data in drawn:
        of_splits = [set(split.groups) for split in (data.train, data.val, data.test)]
        assert sum(map(len, of_splits)) == len(set.union(*of_splits)) == 200
        assert len(data.train) + len(data.val) + len(data.test) == len(labels)
    assert np.mean([chi_squared(data.val.labels) for data in drawn]) <= theirs
    assert np.mean([chi_squared(data.test.labels) for data in drawn]) <= theirs
    assert len({frozenset(data.val.groups) for data in drawn}) == 5


def test_a_class_keeps_a_group_for_training_and_the_run_says_which_is_not_scored():
    labels, groups = [0] * 40 + [1] * 4 + [2] * 4, [*range(40), *[40] * 4, 41, 41, 42, 42]
    for seed in range(20):
        data, _ = draw_splits(data_of(labels, groups), 0.25, None, seed)
        assert class_counts(data, data.val).tolist() == [10, 0, 2]
        assert "too few groups to hold out any for validation: c1" in data.notes


def test_a_few_equal_groups_give_one_to_each_split():
    data, _ = draw_splits(data_of([0, 1] * 50, np.arange(100) // 20), 0.1, 0.1, 0)
    assert [len(split) for split in (data.train, data.val, data.test)] == [60, 20, 20]


@pytest.mark.parametrize(
    ("groups", "fractions", "message"),
    [
        ([0, 0, 1, 1], (0.5, None), "No group can be held out for validation"),
        (None, (0.5, 0.5), "leave no training images"),
    ],
)
def test_splits_that_cannot_be_drawn(groups, fractions, message):
    with pytest.raises(UserError, match=message):
        draw_splits(data_of([0, 0, 1, 1], groups), *fractions, 0)


def test_fractions_are_of_the_whole_and_the_test_split_does_not_depend_on_validation():
    data = data_of([0] * 200 + [1] * 50)
    first, listed = draw_splits(data, 0.1, 0.2, 3)
    assert class_counts(first, first.val).tolist() == [20, 5]
    assert class_counts(first, first.test).tolist() == [40, 10]
    assert names(draw_splits(data, 0.3, 0.2, 3)[0].test) == names(first.test)
    file = io.BytesIO()
    listed.write(file)
    header, *rows = (line.split(",") for line in file.getvalue().decode().splitlines())
    assert header == ["path", "split"]
    for split in ("train", "val", "test"):
        expected = {f"root/{name}" for name in names(getattr(first, split))}
        assert {path for path, side in rows if side == split} == expected


def test_validation_is_drawn_as_stored_runs_drew_it():
    labels = np.random.default_rng(0).integers(0, 4, 200)
    order = np.lexsort((sample_hashes(5, 0, Draw.HOLD_OUT, 200), labels))
    expected = np.zeros(200, bool)
    for label in range(4):
        members = order[labels[order] == label]
        expected[members[: int(np.rint(0.1 * len(members)))]] = True
    assert (held_out(labels, 0.1, 5) == expected).all()


def multi_label_data():
    present = np.random.default_rng(0).random((1000, 5)) < (0.5, 0.3, 0.1, 0.03, 0.01)
    distinct, labels = np.unique(present, axis=0, return_inverse=True)
    label_sets = LabelSets.of(np.flatnonzero(row).tolist() for row in distinct)
    return data_of(labels.ravel(), label_sets=label_sets, class_count=5), present


def test_every_label_of_multi_label_data_is_stratified():
    data, present = multi_label_data()
    assert (data.label_sets.multi_hot(data.train.labels, 5) == present).all()
    assert class_counts(data, data.train).tolist() == present.sum(0).tolist()
    reversed_map = with_classes(data, data.classes[::-1])
    assert (reversed_map.label_sets.multi_hot(data.train.labels, 5) == present[:, ::-1]).all()
    for seed in range(3):
        drawn, _ = draw_splits(data, 0.2, None, seed)
        assert class_counts(drawn, drawn.val) == pytest.approx(0.2 * present.sum(0), abs=1.5)
        assert len(drawn.val) == pytest.approx(200, abs=2)


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_balanced_epoch_shows_all_classes_alike_and_their_images_in_turn(repeats):
    labels = np.random.default_rng(0).permutation([0] * 800 + [1] * 93 + [3] * 7)
    views = balanced_views(1, 2, labels, None, repeats)
    assert len(set(views.tolist())) == len(views) == 900
    assert np.bincount(labels[views % 900]).tolist() == [300, 300, 0, 300]
    times = np.bincount(views % 900, minlength=900)
    assert all(np.ptp(times[labels == label]) <= repeats for label in (0, 1, 3))
    assert set(labels[views[:60] % 900]) == {0, 1, 3}
    assert not np.array_equal(views, balanced_views(1, 3, labels, None, repeats))


def test_balanced_multi_label_epochs_draw_a_class_and_then_one_of_its_images():
    data, present = multi_label_data()
    with_none = np.column_stack([present, ~present.any(1)])
    expected = 1000 * (with_none / with_none.sum(0)).mean(1)
    views = balanced_views(0, 0, data.train.labels, data.label_sets, 1)
    assert np.abs(np.bincount(views % 1000, minlength=1000) - expected).max() < 1
