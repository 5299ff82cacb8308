"""A run's records: metrics.jsonl, and the TensorBoard events that mirror it."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ringdance.disk import limits
from ringdance.disk.reading import cannot_read, read_file
from ringdance.runs.folder import RunFolder, to_json
from ringdance.runs.records import parse_records, setting_text
from ringdance.utils import atomic_write, warn

FORMAT_VERSION = 1
Record = dict[str, Any]
Mirror = Callable[[int, dict[str, float]], None]
"""A further logger, which takes each new record's step and values."""
_TAGS = {
    "lr": "train/lr",
    "consensus_distance": "train_epoch/consensus_distance",
    "images_per_second": "speed/images_per_second",
    "data_wait_fraction": "speed/data_wait_fraction",
}


class History:
    """Opens the records as they stood at `step`: anything later is from work that was lost.

    The events are written again from metrics.jsonl, so every reader of them sees each step once.
    Writes are synchronous, since a background writer would lose its queue in a kill.
    """

    def __init__(
        self,
        folder: RunFolder,
        step: int,
        mirror: Mirror | None = None,
        is_logged: bool = True,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Rewrite both files. Unless `is_logged`, the record of `step` is still to come.

        TensorBoard's HParams table shows the `settings` beside the run's latest scores.
        """
        self._folder, self._mirror = folder, mirror
        self._warned = False
        self._events = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}.ringdance"
        with folder.writing():
            records = records_until(folder, step, is_logged)
            folder.write(folder.metrics, b"".join(map(to_json, records)))
            folder.tensorboard.mkdir(exist_ok=True)
            old_files = folder.event_files()
            opening = [Event(wall_time=time.time(), file_version="brain.Event:2")]
            if settings:
                opening.append(_settings_event(settings))
            with atomic_write(self._events) as file:
                for event in (*opening, *map(_event, records)):
                    RecordWriter(file).write(event.SerializeToString())
            for old in old_files:
                old.unlink()

    def add(self, record: Record) -> None:
        """Append a record to both files. A full disk gets one warning, and the run goes on."""
        record = {"format_version": FORMAT_VERSION, "time": round(time.time(), 3), **record}
        if self._mirror:
            self._mirror(record["step"], _scalars(record) | {"epoch": record["epoch"]})
        try:
            with self._folder.metrics.open("ab") as file:
                file.write(to_json(record))
            with self._events.open("ab") as file:
                RecordWriter(file).write(_event(record).SerializeToString())
        except OSError as error:
            if not self._warned:
                warn(f"Metrics cannot be written to {self._folder.path}: {error.strerror}.")
            self._warned = True

    def add_test(self, step: int, scores: Record) -> None:
        """Add the test split's scores to the record of `step`, so that no step has two records.

        The mirror has closed that step, and gets them with the summary.
        """
        records = records_until(self._folder, step)
        if records and records[-1]["step"] == step:
            records[-1]["test"] = scores
            self._folder.write(self._folder.metrics, b"".join(map(to_json, records)))
        event = _event({"kind": "epoch", "step": step, "time": time.time(), "test": scores})
        with self._folder.writing(), self._events.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


def records_until(folder: RunFolder, step: int, is_logged: bool = True) -> list[Record]:
    """Read the folder's records up to `step`. Unless `is_logged`, leave out that of `step`.

    The test split's scores are left out, since a run adds them whenever it finishes.
    """
    if not folder.metrics.exists():
        return []
    try:
        content = read_file(folder.metrics, limits.METRICS_FILE)
    except OSError as error:
        raise cannot_read(error, folder.metrics, "Check its permissions.") from error
    last_step = step if is_logged else step - 1
    records = parse_records(content)
    for record in records:
        record.pop("test", None)
    return [record for record in records if record["step"] <= last_step]


def _scalars(record: Record) -> dict[str, float]:
    """Return the record's numbers by their TensorBoard tags."""
    scalars = {tag: record.get(key) for key, tag in _TAGS.items()}
    train_group = "train" if record["kind"] == "step" else "train_epoch"
    scalars[f"{train_group}/grad_norm"] = record.get("grad_norm")
    groups = {"train": train_group} | {key: key for key in ("val", "val_tta", "test", "logged")}
    for key, group in groups.items():
        for name, value in record.get(key, {}).items():
            if key == "logged" or name not in ("count", "correct1"):
                scalars[f"{group}/{name}"] = value
    return {tag: value for tag, value in scalars.items() if value is not None}


def _settings_event(settings: Mapping[str, Any]) -> Event:
    values = {}
    for name, value in settings.items():
        if isinstance(value, list | tuple):
            values[name] = setting_text(value)  # The plugin takes no lists.
        elif value is not None:
            values[name] = value
    # With an empty id, each run has its own row, under the name of its folder. The default id
    # would merge runs of equal settings, which may still differ in a user's code.
    return Event(wall_time=time.time(), step=0, summary=hparams_pb(values, trial_id=""))


def _event(record: Record) -> Event:
    values = [Summary.Value(tag=tag, simple_value=x) for tag, x in _scalars(record).items()]
    return Event(wall_time=record["time"], step=record["step"], summary=Summary(value=values))
