"""Weights & Biases, in a process of its own: its failures, hangs and signal handlers stay there."""

import functools
import os
import queue
import threading
from pathlib import Path
from typing import Any, NamedTuple

from ringdance.config.settings import Settings
from ringdance.data.workers import Workers
from ringdance.utils import RunError, first_line, printable, warn

_CLOSING_SECONDS = 60


class _Message(NamedTuple):
    """Values of one step. Without a step, they are the summary, and the run is closed."""

    values: dict[str, Any]
    step: int | None = None


class WandbLog:
    """Sends a run's records to wandb. A failure there gets one warning, and the run goes on.

    `run_id` is stored with the run, so that a resume goes on in the same wandb run.
    """

    def __init__(self, settings: Settings, folder: Path, run_id: str) -> None:
        options = {
            "mode": settings.wandb,
            "project": settings.wandb_project,
            "id": run_id,
            "name": folder.resolve().name,
            "dir": str(folder),
        }
        config = settings.model_dump(mode="json", exclude_none=True)
        self._worker = Workers(functools.partial(_Session, options, config), 1)
        self._messages: queue.SimpleQueue[_Message | None] = queue.SimpleQueue()
        self._given_up = False
        self._thread = threading.Thread(target=self._deliver, daemon=True)
        self._thread.start()

    def add(self, step: int, scalars: dict[str, float]) -> None:
        """Queue the values of one step, without waiting for wandb."""
        if not self._given_up:
            self._messages.put(_Message(scalars, step))

    def finish(self, summary: dict[str, Any]) -> None:
        """Send the summary, and wait a limited time for all that is still queued."""
        self._messages.put(_Message(summary))
        self._messages.put(None)
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            self._give_up(f"it did not finish in {_CLOSING_SECONDS} s. `wandb sync` sends the rest")

    def close(self) -> None:
        """End wandb's process, and drop what has not been sent."""
        self._given_up = True
        self._messages.put(None)
        self._worker.close()

    def _deliver(self) -> None:
        try:
            for message in iter(self._messages.get, None):
                self._worker.submit(message)
                self._worker.result()
        except Exception as error:
            self._give_up(first_line(error))

    def _give_up(self, cause: str) -> None:
        if not self._given_up:
            cause = printable(cause)
            warn(f"The run goes on without wandb, and metrics.jsonl has all records: {cause}.")
        self._given_up = True


class _Session:
    """Runs in wandb's own process, and opens the wandb run at the first message."""

    def __init__(self, options: dict[str, Any], config: dict[str, Any]) -> None:
        self._options, self._config = options, config
        self._run: Any = None

    def __call__(self, message: _Message) -> None:
        try:
            self._run = self._run or self._start()
            if message.step is None:
                self._run.summary.update(message.values)
                self._run.finish()
            else:
                self._run.log(message.values, step=message.step, commit=True)
        except ImportError as error:
            raise RunError(f"{error}. Run pip install wandb, which is the extra [wandb]") from None
        except Exception as error:
            raise RunError(f"{type(error).__name__}: {error}") from None

    def _start(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        resume: dict[str, Any] = {"resume": "allow"} if self._options["mode"] == "online" else {}
        # This process has neither the run's output nor its code.
        settings = wandb.Settings(console="off", quiet=True, disable_code=True)
        run = wandb.init(**self._options, **resume, settings=settings)
        run.config.update(self._config, allow_val_change=True)
        return run
