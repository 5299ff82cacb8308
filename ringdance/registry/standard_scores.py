"""The names of the scores that every validation computes by itself."""

from dataclasses import dataclass
from decimal import Decimal

USUAL_SCORES = ("top1", "top5", "loss")
"""The scores that are means over the images."""
RANKING_SCORES = ("auc", "map")
"""The scores that need every image's score for every class."""
CLASS_SCORES = ("balanced_accuracy", "precision", "recall", "macro_f1", *RANKING_SCORES)
"""The scores that are means over the classes."""
SET_SCORES = ("micro_f1", "exact_match")
"""The scores that only multi-label runs have."""
RECALLS = {"recall_at_1": 1, "recall_at_5": 5}
"""Under --open-set, the shares of images with a match among so many nearest others."""
_TRUE_ACCEPTS, _COSINE = "tar_at_far_", "cosine_at_far_"
_TITLES = {
    "recall_at_1": "recall@1",
    "recall_at_5": "recall@5",
    "top1": "top-1",
    "top5": "top-5",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "exact_match": "exact match",
    "auc": "AUC",
    "map": "mAP",
}


def score_title(name: str) -> str:
    """Return a score's name as it is written in a sentence."""
    if name.startswith(_TRUE_ACCEPTS):
        return f"TAR@FAR={name.removeprefix(_TRUE_ACCEPTS)}"
    return _TITLES.get(name, name)


def accept_scores(false_accept_rate: float) -> tuple[str, str]:
    """Name the true accept rate at this false accept rate, and the cosine that gives it."""
    rate = format(Decimal(str(false_accept_rate)), "f")  # As it is typed, and never as 1e-05.
    return f"{_TRUE_ACCEPTS}{rate}", f"{_COSINE}{rate}"


def is_search_percent(name: str) -> bool:
    """Return whether this is one of the scores in percent that only --open-set has."""
    return name in RECALLS or name.startswith(_TRUE_ACCEPTS)


@dataclass(frozen=True)
class StandardScore:
    """Stands for one of these scores among a run's metrics, which puts it on the console."""

    name: str
