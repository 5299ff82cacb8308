"""Telling splits under any name from classes, and asking where the folders do not tell.

A name alone proves little: "train" is also a vehicle, and test_tube a thing. So it counts only
together with a second split's name, or with class folders that the splits have in common.
"""

from typing import NamedTuple

from ringdance.data.files.file_names import composed
from ringdance.data.files.listing import (
    class_folder_names,
    has_images,
    holds_images,
    subfolders,
    zips_in,
)
from ringdance.data.files.split_names import (
    Role,
    SplitName,
    is_extra_name,
    is_mask_name,
    is_vehicle_name,
    plain_role,
    split_name,
)
from ringdance.data.files.zips import Place, as_place
from ringdance.utils import UserError, printable, some_of

_SEARCH_DEPTH = 3


class Splits(NamedTuple):
    """The folders or tar files that have the names of splits."""

    train: Place | None = None
    val: Place | None = None
    test: Place | None = None


def which_are_splits(path: Place, doubt: str) -> UserError:
    """Return the error that asks the user to name the splits. `doubt` reads on from `path`."""
    return UserError(
        printable(f"{path} {doubt}.")
        + "\nName the splits with --train-dir, --val-dir and --test-dir. If each of these folders "
        + printable(f"is a class, give --train-dir {path}.")
    )


def recognise_splits(
    path: Place, folders: list[Place], usual: Splits | None, may_ask: bool
) -> Splits | None:
    """Find the splits among the `folders` of `path`. None if those are no splits.

    `usual` are those with the usual names, which come first. Without `may_ask`, a doubt leaves
    them as they are.
    """
    named = _named_entries(path, folders, usual)
    trains = [entry for entry, name in named.items() if name.role is Role.TRAIN]
    if usual and usual.train:
        trains = [usual.train]
    candidates = [_splits_with(train, named, folders, usual) for train in trains]
    found = [splits for splits in candidates if splits]
    if not found:
        return usual
    doubt = _doubt(found, usual)
    if doubt and may_ask:
        raise which_are_splits(path, doubt)
    if doubt:
        return usual
    train, vals, tests = found[0]
    splits = Splits(train, _the_one(vals), _the_one(tests))
    has_partner = any(name.role is not Role.TRAIN for name in named.values())
    has_usual_name = bool(usual and usual.train)
    if has_usual_name and (has_partner or splits.val):
        return splits
    others = [folder for folder in folders if folder not in named]
    if not has_partner and _is_among_vehicles(train, others):
        return None
    # A split that is beyond doubt may have another version of itself beside it.
    most_lookalikes = 1 if has_partner or has_usual_name else 0
    lookalikes = _lookalikes(train, others)
    if len(lookalikes) > most_lookalikes and may_ask:
        names = some_of(sorted(folder.name for folder in (*named, *lookalikes)))
        raise which_are_splits(path, f"has {names}, which could be splits or classes")
    return splits


def splits_among_classes(path: Place, folders: list[Place]) -> Splits | None:
    """Find a validation or test split that lies beside the class folders, as in cat, dog, test."""
    like_splits = [folder for folder in folders if plain_role(folder.name)]
    classes = {composed(folder.name) for folder in folders if folder not in like_splits}
    found: dict[Role | None, Place] = {}
    for folder in like_splits:
        inside = set(class_folder_names(folder))
        if inside and inside <= classes:
            found.setdefault(plain_role(folder.name), folder)
    val, test = found.get(Role.VAL) or found.get(Role.EVAL), found.get(Role.TEST)
    return Splits(path, val, test) if val or test else None


class _Candidates(NamedTuple):
    """A training split, and all folders that could be its other splits."""

    train: Place
    vals: list[Place]
    tests: list[Place]


def _the_one(candidates: list[Place]) -> Place | None:
    return candidates[0] if len(candidates) == 1 else None


def _named_entries(
    path: Place, folders: list[Place], usual: Splits | None
) -> dict[Place, SplitName]:
    """Return the folders and zip archives that hold images and are named like splits."""
    named = {}
    for folder in folders:
        name = split_name(folder.name)
        # train_masks holds no training images, but seg_train does.
        is_masks = name and name.rest != "seg" and is_mask_name(name.rest)
        if name and not is_masks and has_images(folder, _SEARCH_DEPTH):
            named[folder] = name
    # A folder that was unpacked, or has a usual name, comes before an archive.
    if named or usual:
        return named
    archives = {file: split_name(file.name) for file in zips_in(path)}
    if not any(archives.values()) or any(has_images(folder, _SEARCH_DEPTH) for folder in folders):
        return named
    for file, name in archives.items():
        if name and has_images(as_place(file), _SEARCH_DEPTH):
            named[as_place(file)] = name
    return named


def _splits_with(
    train: Place, named: dict[Place, SplitName], folders: list[Place], usual: Splits | None
) -> _Candidates | None:
    """Gather the splits that go with `train`. None if nothing shows that it is a split."""
    classes = class_folder_names(train)
    rest = named[train].rest if train in named else ""
    by_role: dict[Role, list[Place]] = {role: [] for role in Role}
    for entry, name in named.items():
        if usual and entry in usual:
            continue
        if usual and usual.train and classes:
            # The run can do without this one, so it is taken only if it fits.
            inside = set(class_folder_names(entry))
            belongs = bool(inside) and inside <= set(classes)
            if name.rest and usual.test and not usual.val:
                belongs = False  # Such as val_old does not displace the folder that validates.
        else:
            belongs = name.rest in (rest, "") or are_alike(classes, class_folder_names(entry))
        if name.role is Role.EVAL and classes and not class_folder_names(entry):
            by_role[Role.UNLABELLED].append(entry)
        elif belongs:
            by_role[name.role].append(entry)
    vals, tests = by_role[Role.VAL], by_role[Role.TEST]
    if usual and usual.val:
        vals = [usual.val]
    if usual and usual.test:
        tests = [usual.test]
    if vals:
        tests = tests or by_role[Role.EVAL]
    else:
        vals = by_role[Role.EVAL]
    if not (usual and usual.train):
        has_partner = bool(vals or tests or by_role[Role.UNLABELLED])
        others = [folder for folder in folders if folder not in named]
        if len(classes) < 2 and (not has_partner or any(map(holds_images, others))):
            return None
        if rest and not has_partner:
            return None
    return _Candidates(train, _likeliest(vals, classes), _likeliest(tests, classes))


def _likeliest(candidates: list[Place], classes: list[str]) -> list[Place]:
    """Of several folders for one split, keep those that have the training classes."""
    if len(candidates) < 2:
        return candidates
    labelled = [each for each in candidates if are_alike(classes, class_folder_names(each))]
    return labelled or candidates[:1]


def _doubt(found: list[_Candidates], usual: Splits | None) -> str | None:
    """Say which split has several candidates. One that a run can do without is left out."""
    trains = [each.train for each in found]
    choices = {"training": trains}
    if not (usual and usual.train):
        choices["validation"] = found[0].vals or found[0].tests
    for split, candidates in choices.items():
        if len(candidates) > 1:
            names = some_of([candidate.name for candidate in candidates])
            return f"has several folders that could be the {split} split: {names}"
    return None


def are_alike(first: list[str], second: list[str]) -> bool:
    """Whether two folders have most of their class folders in common."""
    shared = len(set(first) & set(second))
    return shared > 1 and 2 * shared >= min(len(first), len(second))


def _is_among_vehicles(train: Place, others: list[Place]) -> bool:
    """Whether `train` is a class beside such as bus and car, which are not its own classes."""
    inside = set(class_folder_names(train))
    vehicles = (folder for folder in others if is_vehicle_name(folder.name))
    return any(each.name not in inside and has_images(each, _SEARCH_DEPTH) for each in vehicles)


def _lookalikes(train: Place, others: list[Place]) -> list[Place]:
    """Return the folders that hold much the same subfolders as `train`."""
    inside = set(class_folder_names(train))
    found = []
    for folder in others:
        if is_mask_name(folder.name) or is_extra_name(folder.name):
            continue
        own = {*class_folder_names(folder), *(inner.name for inner in subfolders(folder))}
        if (
            inside & own
            and 2 * len(inside & own) >= len(inside)
            and has_images(folder, _SEARCH_DEPTH)
        ):
            found.append(folder)
    return found
