"""The splits as small numbers, for arrays with one for each row or file."""

from ringdance.data.files.split_names import Role, split_name

NONE, TRAIN, VAL, TEST, EVAL, UNLABELLED = range(6)
NAMES = {TRAIN: "training", VAL: "validation", TEST: "test", EVAL: "evaluation"}
_CODES = {
    Role.TRAIN: TRAIN,
    Role.VAL: VAL,
    Role.TEST: TEST,
    Role.EVAL: EVAL,
    Role.UNLABELLED: UNLABELLED,
}


def split_of(*names: str) -> int:
    """Return the split that is named by the first of `names` which names one, or else `NONE`."""
    for name in names:
        found = split_name(name)
        if found:
            return _CODES[found.role]
    return NONE
