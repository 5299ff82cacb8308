"""Where a run's records go. Without a history and a console, as on most ranks, they go nowhere."""

from dataclasses import dataclass

from ringdance.runs.console import Console
from ringdance.runs.history import History, Record
from ringdance.runs.progress import Progress


@dataclass
class Loggers:
    """The files and the terminal of rank 0, once its run is published."""

    history: History | None = None
    console: Console | None = None

    def advance(self, progress: Progress) -> None:
        """Move the progress bar by one step."""
        if self.console:
            self.console.advance(progress)

    def warn(self, text: str) -> None:
        """Print a warning without tearing the progress bar."""
        if self.console:
            self.console.warn(text)

    def log_step(self, progress: Progress, record: Record) -> None:
        """Store and show the record of some steps."""
        if self.history:
            self.history.add(record)
        if self.console:
            self.console.step(progress, record)

    def log_epoch(self, progress: Progress, record: Record) -> None:
        """Store and show the record of an epoch and its validation."""
        if self.history:
            self.history.add(record)
        self.show_epoch(progress, record)

    def show_epoch(self, progress: Progress, record: Record) -> None:
        """Show the record of an epoch without storing it."""
        if self.console:
            self.console.epoch(progress, record)

    def log_test(self, progress: Progress, scores: Record) -> None:
        """Store the scores of the test split, in the finished run's last record."""
        if self.history:
            self.history.add_test(progress.step, scores)

    def close(self) -> None:
        """Take the progress bar off the terminal."""
        if self.console:
            self.console.close()
