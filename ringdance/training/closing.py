"""The lines that end a run: how it ended, its scores, and how far they can be trusted."""

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ringdance.runs.progress import Progress
from ringdance.runs.scores import Best, Criterion, Scores
from ringdance.runtime.launch_reports import briefing
from ringdance.runtime.stop import ASKED_BY_CALLBACK
from ringdance.utils import printable

# Validation counts as too small with fewer images, or with an interval of more points, than this.
_LEAST_IMAGES = 50
_WIDEST_INTERVAL = 15


def counted(number: int, noun: str, plural: str = "s") -> str:
    """Write a number with its noun, as in `1 rank` or `2,000 steps`."""
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def score_warnings(best: Best, multi_label: bool) -> list[str]:
    """Say why the best model's score may mean less than it seems to."""
    val, criterion = best.val, best.criterion
    if criterion.metric not in val.baselines:  # As for the loss, or a user's metric.
        criterion = Criterion("map" if multi_label else "top1")
    if criterion.metric not in val.baselines or criterion.metric not in val.intervals:
        return []
    value, baseline = criterion.value(val), val.baselines[criterion.metric]
    low, high = val.intervals[criterion.metric]
    warnings = []
    # A model that is halfway from guessing to perfect has learnt, even if few images show it.
    if low <= baseline and value <= (baseline + 100) / 2:
        verdict = "not clearly better" if criterion.beats(value, baseline) else "no better"
        guess = (
            "chance" if multi_label or val.is_of_search else "always answering the largest class"
        )
        warnings.append(
            f"The model is {verdict} than {guess}, which gives {criterion.title} "
            f"{criterion.text(baseline)}. Check the labels and the learning rate, or train longer."
        )
    if val.count < _LEAST_IMAGES or high - low > _WIDEST_INTERVAL:
        warnings.append(
            f"The validation set is too small to choose by: on {counted(val.count, 'image')}, "
            f"{criterion.title} may lie anywhere from {low:.0f}% to {high:.0f}%. Give it more "
            "images of different subjects, above all in its smallest classes."
        )
    return warnings


def scores_text(scores: Mapping[str, Any]) -> str:
    """Write all of a validation's `scores` in one line, by the names that the files use."""
    values = [(name, x) for name, x in scores.items() if name not in ("count", "correct1")]
    return "  ".join(f"{name} {value:.4g}" for name, value in values)


def score_lines(summary: Mapping[str, Any]) -> list[str]:
    """Return a finished run's lines with all scores of best.pt, and the warnings about them."""
    best = summary.get("best")
    if summary["status"] != "finished" or not best:
        return []
    rows = [("best.pt", f"epoch {best['epoch']}, on validation:  {scores_text(best['val'])}")]
    if "test" in summary:
        images = counted(summary["test"]["count"], "image")
        rows.append(("test", f"best.pt on {images}:  {scores_text(summary['test'])}"))
    rows += [("warning:", warning) for warning in summary["warnings"]]
    return [f"{label:<9} {printable(text)}" for label, text in rows]


def evaluation_lines(scores: Scores, criterion: Criterion) -> list[str]:
    """Return the lines of --evaluate with all scores, and with the interval of `criterion`'s."""
    rows = [("scores", scores_text(scores.as_dict()))]
    interval = scores.intervals.get(criterion.metric)
    if interval:
        rows.append(("interval", _with_interval(criterion, criterion.value(scores), interval)))
    return [f"{label:<9} {printable(text)}" for label, text in rows]


def closing_line(
    summary: dict[str, Any],
    reached_accuracy: bool,
    first: Progress,
    folder: Path,
    cause: str | None = None,
    plugins: Sequence[str] = (),
    criterion: Criterion | None = None,
    patience: int = 0,
) -> str:
    """Say how the run has ended and how to go on. `first` is where this call began.

    `criterion` has picked best.pt. `patience` is given if it has ended the run.
    """
    criterion = criterion or Criterion()
    parts = [f"{summary['status']} at step {summary['steps']}"]
    if summary["status"] == "interrupted":
        parts = [f"interrupted by {cause}", f"saved at step {summary['steps']}"]
    elif summary["status"] == "stopped" and cause == ASKED_BY_CALLBACK:
        parts = [f"stopped by {cause} at step {summary['steps']}"]
    elif summary["steps"] == first.step:
        parts.append("nothing was left to train")
    if reached_accuracy:
        parts.append("--desired-acc is reached")
    if patience:
        parts.append(f"--patience {patience} has run out with no better {criterion.title}")
    best = summary.get("best")
    if best:
        parts.append(f"best {_with_interval(criterion, best['value'], best['interval'])}")
    elif summary["best_top1"] is not None:
        parts.append(f"best top-1 {summary['best_top1']:.2f}%")
    if "test" in summary:
        value = summary["test"].get(criterion.metric, math.nan)
        parts.append(f"test {_with_interval(criterion, value, summary['test_interval'])}")
    if "val_tta" in summary:
        viewed = summary["val_tta"]
        title = "recall@1" if "recall_at_1" in viewed else "top-1"
        parts.append(f"last {title} with test-time augmentation {viewed['top1']:.2f}%")
    if summary["skipped_steps"]:
        parts.append(f"{counted(summary['skipped_steps'], 'step')} skipped for overflow or NaN")
    where = f"Results: {folder}"
    if summary["status"] != "finished" and not briefing():  # A launch says itself how to go on.
        where = f"Go on with --resume {shlex.quote(str(folder))}"
        where += "".join(f" --plugin {module}" for module in plugins)
    return printable(f"{', '.join(parts)}. {where}")


def _with_interval(criterion: Criterion, value: float, interval: Sequence[float] | None) -> str:
    text = f"{criterion.title} {criterion.text(value)}"
    if not interval:
        return text
    low, high = map(criterion.text, interval)
    return f"{text} (95% confidence interval {low} to {high})"
