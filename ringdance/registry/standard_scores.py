"""The names of the scores that every validation computes by itself."""

from dataclasses import dataclass

USUAL_SCORES = ("top1", "top5", "loss")
"""The scores that are means over the images."""
RANKING_SCORES = ("auc", "map")
"""The scores that need every image's score for every class."""
CLASS_SCORES = ("balanced_accuracy", "precision", "recall", "macro_f1", *RANKING_SCORES)
"""The scores that are means over the classes."""
SET_SCORES = ("micro_f1", "exact_match")
"""The scores that only multi-label runs have."""
_TITLES = {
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
    return _TITLES.get(name, name)


@dataclass(frozen=True)
class StandardScore:
    """Stands for one of these scores among a run's metrics, which puts it on the console."""

    name: str
