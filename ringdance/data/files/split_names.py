"""What the name of a folder says: that it is a split, or that it holds masks."""

import re
from enum import Enum
from typing import NamedTuple


class Role(Enum):
    """What a split is for. `EVAL` is the test split beside a `VAL`, and otherwise stands in."""

    TRAIN = "train"
    VAL = "val"
    EVAL = "eval"
    TEST = "test"
    UNLABELLED = "unlabelled"


_ROLE_WORDS = {
    Role.TRAIN: "train training trn trainval entrenamiento entrainement treino 训练集 训练",
    Role.VAL: "val valid validation validate validating dev devel validacion 验证集 验证",
    Role.EVAL: "eval evaluation evaluate",
    Role.TEST: "test testing tst holdout heldout prueba teste 测试集 测试",
    Role.UNLABELLED: "pred predict prediction predictions inference unlabeled unlabelled",
}
_ROLES = {word: role for role, words in _ROLE_WORDS.items() for word in words.split()}
_FILLER = "(?:dataset|set|data|image|img|picture|pic|photo|file|folder|dir|split|sample)s?"
_ROLE_WORD = re.compile(f"(?:{_FILLER})?({'|'.join(_ROLES)})(?:{_FILLER})?")
_ANY_ROLE_WORD = re.compile("|".join([*_ROLES, "h[eo]ld"]))
_BETWEEN_WORDS = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])")
_HOLD_OUT = re.compile(r"(h[eo]ld)[\W_]?out", re.IGNORECASE)
_PART = re.compile(r"(fold|split|set|subset|partition)([\W_]*\d+|[\W_]+[a-z])")
_EXTRA_WORDS = {
    *("all", "full", "raw", "original", "originals", "extra", "more", "additional", "external"),
    *("aug", "augmented", "resized", "backup", "copy", "public", "private", "sample", "samples"),
    *("part", "batch", "chunk", "shard"),
}
_VEHICLE_WORD = re.compile(
    r"(car|automobile|bus|buse|truck|lorry|van|taxi|tram|metro|subway|tractor|bicycle|bike"
    r"|motorbike|motorcycle|scooter|boat|ship|ferry|plane|airplane|aeroplane|aircraft|helicopter)s?"
)
_MASK_WORD = re.compile(r"(mask|seg|segmentation|annotation|label|gt|groundtruth|trimap)s?")


class SplitName(NamedTuple):
    """`rest` is what else the name says: "seg" in seg_train, and nothing in Train_Data_2017."""

    role: Role
    rest: str


def _words(name: str) -> list[str]:
    return [word.lower() for word in _BETWEEN_WORDS.split(name) if word]


def split_name(name: str) -> SplitName | None:
    """Read a name such as seg_train, ValidationSet or test2017.zip. None if it names no split."""
    if not _ANY_ROLE_WORD.search(name.lower()):  # A quick way out for a million classes.
        return None
    words = _words(_HOLD_OUT.sub(r"\1out", re.sub(r"(?i)\.(zip|tar)$", "", name)))
    matches = [_ROLE_WORD.fullmatch(word) for word in words]
    roles = {_ROLES[match[1]] for match in matches if match}
    if Role.UNLABELLED in roles:  # As in unlabeled_train.
        roles = {Role.UNLABELLED}
    if len(roles) != 1:  # train_test_split is a wrapper.
        return None
    others = (word for word, match in zip(words, matches, strict=True) if not match)
    return SplitName(roles.pop(), " ".join(w for w in others if not re.fullmatch(_FILLER, w)))


def plain_role(name: str) -> Role | None:
    """Return the role of a name that says nothing else, as test_set does and test_tube does not."""
    found = split_name(name)
    return found.role if found and not found.rest else None


def ends_in_role(name: str) -> bool:
    """Whether the name is that of a kind of split, as final_test is and test_tube is not."""
    words = _words(name)
    return bool(plain_role(name) or (words and plain_role(words[-1])))


def is_vehicle_name(name: str) -> bool:
    """Whether it names a means of transport, beside which "train" is one too."""
    return any(map(_VEHICLE_WORD.fullmatch, _words(name)))


def is_part_name(name: str) -> bool:
    """Whether it names a numbered part of a data set, as fold_1 and "set B" do."""
    return bool(_PART.fullmatch(name.lower()))


def is_extra_name(name: str) -> bool:
    """Whether a folder of this name usually holds more of the same images, or other versions."""
    return is_part_name(name) or not _EXTRA_WORDS.isdisjoint(_words(name))


def is_mask_name(name: str) -> bool:
    """Whether a folder of this name usually holds masks, as "lung masks" and ground_truth do."""
    words = _words(name)
    return any(map(_MASK_WORD.fullmatch, [*words, "".join(words)]))


def is_images_name(name: str) -> bool:
    """Whether the name says only that the folder holds the images, as JPEGImages does."""
    return bool(re.fullmatch(r"(jpe?g|png)?(image|img|picture|photo)s?", "".join(_words(name))))
