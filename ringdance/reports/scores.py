"""The columns of scores in the report's tables."""

from collections.abc import Sequence
from typing import NamedTuple

from ringdance.registry.standard_scores import CLASS_SCORES, score_title
from ringdance.runs.best_scores import (
    BestScores,
    asked_scores,
    best_metrics,
    is_informative,
    is_percent,
)
from ringdance.runs.records import RunRecords


class Score(NamedTuple):
    """A column: the score `name` in a `section` of the latest validation, or of best.pt's."""

    title: str
    name: str
    section: str = "val"
    is_of_best: bool = False

    def digits(self, runs: Sequence[RunRecords]) -> str:
        """Return the %-format of the score of these `runs`."""
        return "%.2f%%" if is_percent(self.name, runs) else "%.4g"

    def of(self, run: RunRecords) -> float | None:
        """Return a run's value, if it has one that says something."""
        if not is_informative(self.name, run):
            return None
        if self.is_of_best:
            return BestScores.of(run).score(self.section, self.name)
        return run.last_scores(self.section).get(self.name)

    def on(self, split: str) -> "Score":
        """Return the same score on the images of "val" or "test"."""
        return self._replace(section=split)


def leading_scores(runs: Sequence[RunRecords]) -> list[Score]:
    """The scores that pick the best models, then the latest, and those that were asked for."""
    metrics = best_metrics(runs)
    scores = [Score(f"Best {score_title(name)}", name, is_of_best=True) for name in metrics]
    if any(run.summary.get("test") for run in runs):
        scores += [Score(f"Test {score_title(name)}", name, "test", True) for name in metrics]
    for name in dict.fromkeys([*metrics, "top1", "top5", "loss", *asked_scores(runs)]):
        if any(is_informative(name, run) for run in runs):
            scores.append(Score(f"Last {score_title(name)}", name))
        if name == metrics[0] and any(run.settings.get("tta", "none") != "none" for run in runs):
            scores.append(Score("Last with test-time augmentation", name, "val_tta"))
    return scores


def best_model_scores(runs: Sequence[RunRecords]) -> list[Score]:
    """Every score of the best models. Runs of the first release have none beyond the leading."""
    names = best_metrics(runs)
    has_more = False
    for run in runs:
        best = BestScores.of(run)
        names += [name for name in best.val if is_informative(name, run)]
        has_more |= bool(best.test or best.intervals or best.val.keys() & CLASS_SCORES)
    if not has_more:
        return []
    return [Score(score_title(name), name, is_of_best=True) for name in dict.fromkeys(names)]
