"""How a call of the trainer takes over its folder, without harming a run that lies there.

Many calls fail at their very start, as when a batch does not fit into memory. So a run that is
overwritten or resumed stays as it is until the call has taken one step.
"""

import sys
from dataclasses import replace

from ringdance.config.files import format_config
from ringdance.runs.console import Console, wants_bar
from ringdance.runs.folder import RunFolder
from ringdance.runs.history import History
from ringdance.runs.placement import Placement
from ringdance.runs.wandb_log import WandbLog
from ringdance.runtime.failures import fail_together
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.training.checkpoints import Checkpoints, note_last_save
from ringdance.training.preparation import Job
from ringdance.training.train_metrics import TrainMetrics
from ringdance.utils import say


class Takeover:
    """All ranks make it and call each method, once the folder is claimed.

    `is_new` is false for a run that goes on in its own folder. `changes_a_run` says that the
    folder holds files which this call will change or replace.
    """

    def __init__(self, job: Job, report: TrainMetrics) -> None:
        self._job, self._report = job, report
        self._is_complete = False
        self.wandb: WandbLog | None = None
        facts = None
        if job.placement and job.placement.folder:
            facts = not job.placement.in_place, bool(job.placement.folder.run_files)
            job.cleanup.callback(self._say_what_is_kept, job.placement)
        self.is_new, self.changes_a_run = job.group.broadcast_object(facts)

    def prepare(self, checkpoints: Checkpoints) -> None:
        """Write a new run's first files into its staged folder."""
        job, placement = self._job, self._job.placement
        if not self.is_new:
            if placement and placement.source:
                note_last_save(placement.source, job.start.progress.step)
            return
        # Saving now makes a run resumable from its first moment, and shows a disk that is full.
        staged = placement.staged if placement else None
        replace(checkpoints, folder=staged).save(job.start.progress)
        with fail_together(job.group):
            if placement and staged:
                placement.carry_over()
                self._write_config(staged)

    def complete(self) -> None:
        """Publish the run in its folder, and open its records. A second call does nothing."""
        if self._is_complete:
            return
        self._is_complete = True
        job, placement = self._job, self._job.placement
        with HEARTBEAT.doing("saving", patient=True):
            job.group.barrier()  # The first step may have failed on another rank alone.
            with fail_together(job.group):
                if placement and placement.folder:
                    self._publish(placement, placement.folder)
                    self._open_loggers(placement.folder)

    def _publish(self, placement: Placement, folder: RunFolder) -> None:
        placement.publish()
        if self.is_new:
            note_last_save(folder.last, self._job.start.progress.step)
        else:
            self._write_config(folder)

    def _write_config(self, folder: RunFolder) -> None:
        folder.write(folder.config, format_config(self._job.settings).encode())

    def _open_loggers(self, folder: RunFolder) -> None:
        job, first = self._job, self._job.start.progress
        if job.settings.wandb != "disabled":
            self.wandb = WandbLog(job.settings, folder.path, job.start.run_id)
            job.cleanup.callback(self.wandb.close)
        mirror = self.wandb.add if self.wandb else None
        self._report.history = History(folder, first.step, mirror, not first.epoch_is_trained)
        has_loader = job.batches.loader is not None
        with_bar = wants_bar(job.call.progress)
        self._report.console = Console(job.settings.epochs, with_bar, has_loader)

    def _say_what_is_kept(self, placement: Placement) -> None:
        """After a failure. The user has to know which run a resume would find."""
        if placement.folder and self.is_new and self.changes_a_run and not self._is_complete:
            say(f"Nothing in {placement.folder.path} was overwritten.", sys.stderr)
