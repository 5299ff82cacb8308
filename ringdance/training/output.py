"""All that a run prints and writes. Rank 0 has a `RunOutput`, and the other ranks a `NoOutput`.

No method here is a collective, so all ranks can call them in the same places.

Many runs fail at their very start, as when a batch does not fit into memory. So a run that is
overwritten or resumed stays as it is until `publish`, which comes after the first step.
"""

import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from ringdance.config.files import format_config
from ringdance.config.settings import Invocation, Settings
from ringdance.data.split_drawing import SplitFile
from ringdance.models import short_name
from ringdance.runs.background_write import BackgroundWrite
from ringdance.runs.checkpoint_file import Checkpoint, best_part, portable, write_checkpoint
from ringdance.runs.console import Console, wants_bar
from ringdance.runs.folder import RunFolder, to_json
from ringdance.runs.head_files import remove_unused_folders
from ringdance.runs.history import History
from ringdance.runs.loggers import Loggers
from ringdance.runs.placement import Placement
from ringdance.runs.records import RunRecords
from ringdance.runs.wandb_log import WandbLog
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.training.plan import RunPlan
from ringdance.utils import atomic_write, say


class NoOutput:
    """The output of every rank but rank 0, which does nothing. `RunOutput` describes each part."""

    def __init__(self) -> None:
        self.folder: RunFolder | None = None
        self.loggers = Loggers()
        self.writer = BackgroundWrite()
        self.is_new = True
        self.changes_a_run = False

    @property
    def source(self) -> Path | None:
        return None

    @property
    def intended_path(self) -> Path | None:
        return None

    @property
    def checkpoint_folder(self) -> RunFolder | None:
        return self.folder

    def say(self, text: str) -> None: ...

    def claim(self, plan: RunPlan) -> None: ...

    def stage(self, settings: Settings, splits: SplitFile | None = None) -> None: ...

    def publish(self, plan: RunPlan, has_loader: bool) -> None: ...

    def earlier_summary(self) -> dict[str, Any]:
        return {}

    def write_summary(self, summary: dict[str, Any]) -> None: ...

    def finish(self, summary: dict[str, Any]) -> None: ...


class RunOutput(NoOutput):
    """Rank 0's folder, its lock and its loggers. Leaving its `with` block releases them.

    After `claim`, `is_new` is false for a run that goes on in its own folder, and `changes_a_run`
    says that the folder holds files which this call will change or replace.
    """

    def __init__(self, options: Invocation, inputs: Sequence[Path] = ()) -> None:
        super().__init__()
        self.placement = Placement(options, inputs)
        self._options = options
        self._wandb: WandbLog | None = None
        self._is_published = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.loggers.close()
        if self._wandb:
            self._wandb.close()
        # After a failure, the user has to know which run a resume would find.
        if self.folder and self.is_new and self.changes_a_run and not self._is_published:
            say(f"Nothing in {self.folder.path} was overwritten.", sys.stderr)
        self.writer.wait()  # Before the folder is unlocked.
        self.placement.release()

    @property
    def source(self) -> Path | None:
        """The checkpoint or the run that is resumed."""
        return self.placement.source

    @property
    def intended_path(self) -> Path | None:
        """The run's folder, if it is known before `claim`."""
        return self.placement.folder.path if self.placement.folder else None

    @property
    def checkpoint_folder(self) -> RunFolder | None:
        """Where checkpoints go now. A new run's first one waits in a hidden folder."""
        return self.placement.staged or self.folder

    def say(self, text: str) -> None:
        """Print for the whole job."""
        say(text)

    def claim(self, plan: RunPlan) -> None:
        """Lock the run's folder, and make it if it is new."""
        placement, settings = self.placement, plan.settings
        # Validating leaves a run as it is: its summary tells job scripts how training ended.
        if not plan.will_train and (placement.in_place or not placement.folder):
            return
        name = re.sub(r"[:/]", "-", f"{settings.dataset}-{short_name(settings.arch)}")
        self.folder = placement.claim(re.sub("[<>]", "", name))
        if plan.splits and plan.will_train and not placement.in_place:
            self.folder.refuse_foreign_splits()
        self.is_new = not placement.in_place
        self.changes_a_run = plan.will_train and bool(self.folder.run_files)
        if placement.in_place and placement.source:
            _note_last_save(placement.source, plan.progress.step)

    def stage(self, settings: Settings, splits: SplitFile | None = None) -> None:
        """Put a new run's other files beside its first checkpoint."""
        self.placement.carry_over()
        self._write_config(settings)
        folder = self.checkpoint_folder
        if splits and folder:
            with folder.writing(), atomic_write(folder.splits) as file:
                splits.write(file)

    def publish(self, plan: RunPlan, has_loader: bool) -> None:
        """Let this run take the place of what the folder held, and open its loggers."""
        assert self.folder
        self._is_published = True
        first, settings = plan.progress, plan.settings
        self.placement.publish()
        if self.is_new:
            _note_last_save(self.folder.last, first.step)
        else:
            self._write_config(settings)
        mirror = None
        if settings.wandb != "disabled":
            self._wandb = WandbLog(settings, self.folder.path, plan.run_id)
            mirror = self._wandb.add
        is_logged = not first.epoch_is_trained and bool(first.step or first.val)
        self.loggers.history = History(
            self.folder, first.step, mirror, is_logged, settings.model_dump()
        )
        with_bar = wants_bar(self._options.progress)
        self.loggers.console = Console(settings.epochs, with_bar, has_loader)

    def _write_config(self, settings: Settings) -> None:
        folder = self.checkpoint_folder
        assert folder
        folder.write(folder.config, format_config(settings).encode())

    def earlier_summary(self) -> dict[str, Any]:
        """Read the summary of a run that goes on in its own folder, before `publish` removes it."""
        if self.folder and not self.is_new and self.folder.summary.is_file():
            return RunRecords.read(self.folder.path).summary
        return {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Write summary.json, unless a run was only validated in its own folder."""
        if self.folder:
            self.folder.write(self.folder.summary, to_json(summary, indent=2))

    def finish(self, summary: dict[str, Any]) -> None:
        """Wait for the loggers that send their records elsewhere."""
        if self._wandb:
            self._wandb.finish(summary)


def write_checkpoints(
    output: NoOutput, content: Checkpoint, is_best: bool, in_background: bool
) -> None:
    """Write last.pt, and best.pt if `is_best`. In the background, it returns once it has a copy."""
    folder = output.checkpoint_folder
    if folder is None:
        return
    write = functools.partial(_write, folder, portable(content, copy=in_background), is_best)
    if in_background:
        output.writer.start(write)
    else:
        write()


def _write(folder: RunFolder, content: Checkpoint, is_best: bool) -> None:
    with folder.writing():
        if is_best:
            write_checkpoint(folder.best, best_part(content))
        write_checkpoint(folder.last, content, folder.previous)
        if not folder.is_staged:
            _note_last_save(folder.last, content["progress"]["step"])
        remove_unused_folders(folder.path)


def _note_last_save(file: Path, step: int) -> None:
    """For the watchdog, which says what is kept as soon as a signal comes."""
    HEARTBEAT.last_save = f"step {step} in {file}"
