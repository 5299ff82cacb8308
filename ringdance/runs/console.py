"""What rank 0 shows while it trains: a bar on a terminal, plain lines elsewhere."""

import sys

from tqdm import tqdm

from ringdance.runs.history import Record
from ringdance.runs.progress import Progress
from ringdance.utils import launcher_has_terminal, progress_bar, say, warn

_HIGH_WAIT_FRACTION = 0.2


def wants_bar(choice: str) -> bool:
    """Tell whether `--progress choice` means a progress bar in this process."""
    if choice != "auto":
        return choice == "bar"
    # Under mpirun, stdout is a terminal even when the job's output is a file; stderr is not.
    on_terminal = all(stream and stream.isatty() for stream in (sys.stdout, sys.stderr))
    return on_terminal or launcher_has_terminal()


def _training_text(record: Record) -> str:
    loss, top1 = record["train"]["loss"], record["train"]["top1"]
    return f"loss {loss:.4f}  top-1 {top1:.1f}%  {record['images_per_second']:.0f} images/s"


class Console:
    """Prints a run's progress. With `has_loader`, it gives one hint if the data comes slowly."""

    def __init__(self, epochs: int, with_bar: bool, has_loader: bool = False) -> None:
        self._may_hint = has_loader
        self._epochs, self._with_bar = epochs, with_bar
        self._bar: tqdm | None = None

    def advance(self, progress: Progress) -> None:
        """Move the bar by one step. The first step of an epoch opens it."""
        if not self._with_bar:
            return
        if self._bar is None:
            self._bar = progress_bar(
                desc=f"epoch {progress.epoch + 1}/{self._epochs}",
                total=progress.steps_per_epoch,
                initial=progress.step_in_epoch - 1,
                bar_format="{desc} {bar} {n}/{total} [{remaining} left{postfix}]",
                leave=False,
            )
        self._bar.update()

    def step(self, progress: Progress, record: Record) -> None:
        """Show the record of some steps, beside the bar or as a line."""
        if self._bar is not None:
            self._bar.set_postfix_str(_training_text(record), refresh=False)
        else:
            position = f"step {progress.step}/{self._epochs * progress.steps_per_epoch}"
            say(f"  {position}  lr {record['lr']:.4g}  {_training_text(record)}")

    def epoch(self, progress: Progress, record: Record) -> None:
        """Print the line of a finished epoch, with its validation scores."""
        self.close()
        best = ""
        if progress.is_best:  # The plain scores pick the model, and those with views come last.
            best = "  (best, without TTA)" if progress.val_tta else "  (best)"
        if not progress.step:  # Only a probe is validated before the first step.
            say(f"epoch 0/{self._epochs}  the probe  |  {progress.scores_line}{best}")
            return
        waiting = record["data_wait_fraction"]
        training = f"{_training_text(record)}  data wait {waiting:.0%}"
        if "consensus_distance" in record:
            training += f"  rank distance {record['consensus_distance']:.3g}"
        scores = "" if progress.has_stale_scores else f"  |  {progress.scores_line}{best}"
        say(f"epoch {progress.epoch}/{self._epochs}  {training}{scores}")
        if self._may_hint and waiting > _HIGH_WAIT_FRACTION:
            self._may_hint = False
            say(
                f"hint: {waiting:.0%} of the time went to waiting for data. If cores are idle, "
                "raise -j. Image files load faster from a smaller pack (ringdance data pack "
                "--short-side 256), and on a network disk with --preload."
            )

    def warn(self, text: str) -> None:
        """Print a warning without tearing the bar."""
        if self._bar is not None:
            self._bar.clear()
        warn(text)

    def close(self) -> None:
        """Take the bar off the terminal."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None
