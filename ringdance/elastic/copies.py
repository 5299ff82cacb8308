"""A host's copy of the run: looking at it, sending it as a tar stream, and replacing it by one."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tarfile
from pathlib import Path
from typing import IO, BinaryIO

from ringdance.disk.archives import DamagedArchive, reading_archive
from ringdance.disk.reading import open_file
from ringdance.disk.staging import Staging
from ringdance.elastic.checkpoint_outline import (
    Position,
    is_head_file,
    read_outline,
    whole_outline,
)
from ringdance.elastic.messages import first_message, send_message
from ringdance.runs import restarts
from ringdance.utils import atomic_write, try_lock

_LAST, _PREVIOUS, _BEST, _METRICS = "last.pt", "previous.pt", "best.pt", "metrics.jsonl"
_SMALL_FILES = (_METRICS, "config.toml", "splits.csv", restarts.FILE_NAME)
# A job that is running has no valid summary, and a resumed one writes the events again.
_SUMMARY, _EVENTS = "summary.json", "tensorboard/events.out.tfevents.*.ringdance"
_MARKER = ".sent-"


def _newest_whole(run: Path) -> tuple[Path, Position] | None:
    for name in (_LAST, _PREVIOUS):
        outline = whole_outline(run / name)
        if outline:
            return run / name, outline.position
    return None


def survey(run: Path) -> Position | None:
    """Return the position from which this copy would resume, or None if it cannot."""
    newest = _newest_whole(run)
    return newest[1] if newest else None


def is_busy(run: Path) -> bool:
    """Whether a job has locked the folder. Hosts that share a disk may all ask at once."""
    try:
        with (run / ".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def remove_markers(run: Path) -> None:
    """Delete what `send` has left in the folder."""
    for marker in run.glob(f"{_MARKER}*"):
        with contextlib.suppress(OSError):
            marker.unlink()


def send(run: Path, stream: IO[bytes], is_at_rest: bool) -> None:
    """Write the newest checkpoint and the files that go with it. A job may be saving meanwhile."""
    remove_markers(run)
    marker = f"{_MARKER}{secrets.token_hex(8)}"  # A receiver that sees it is on the same disk.
    with contextlib.suppress(OSError):  # A full disk must still give up its run.
        (run / marker).touch()
    with contextlib.ExitStack() as open_files:
        files = _open_all(run, is_at_rest, open_files)
        send_message(stream, {"marker": marker, "names": list(files)})
        with tarfile.open(fileobj=stream, mode="w|", bufsize=2**20) as tar:
            for name, file in files.items():
                member = tarfile.TarInfo(name)
                member.size = os.fstat(file.fileno()).st_size
                file.seek(0)
                tar.addfile(member, file)


def _open_all(run: Path, is_at_rest: bool, open_files: contextlib.ExitStack) -> dict[str, BinaryIO]:
    """An open file outlasts later saves. last.pt comes first, so no other file is behind it."""
    files: dict[str, BinaryIO] = {}

    def add(name: str, path: Path | None = None) -> BinaryIO:
        if name not in files:
            files[name] = open_files.enter_context(open_file(path or run / name))
        return files[name]

    newest = _newest_whole(run) if is_at_rest or not (run / _LAST).exists() else None
    for name in read_outline(add(_LAST, newest[0] if newest else None), run / _LAST).head_files:
        add(name)
    with contextlib.suppress(FileNotFoundError, DamagedArchive):  # A resume copes with both.
        for name in read_outline(add(_BEST), run / _BEST).head_files:
            add(name)
    names = list(_SMALL_FILES)
    if is_at_rest:
        names += [_SUMMARY, *(str(file.relative_to(run)) for file in run.glob(_EVENTS))]
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            add(name)
    return files


def receive(run: Path, stream: IO[bytes]) -> Position | None:
    """Replace this copy at once by the one in `stream`. Returns None if that is this very copy.

    It raises, and changes nothing, unless the new one is whole, of the same run and no older.
    """
    header = first_message(stream)
    if header is None:
        raise ValueError("nothing was sent")
    if (run / header["marker"]).exists():
        return None
    run.mkdir(parents=True, exist_ok=True)
    with (run / ".lock").open("ab") as lock:
        if not try_lock(lock):
            raise ValueError(f"a job is running in {run}")
        staging = Staging(run)
        try:
            position = _unpack(stream, header["names"], staging.begin())
            old_files = _own_files(run)
            _refuse_loss(run, old_files, position)
            staging.publish(obsolete=old_files)
        finally:
            staging.discard()
        for folder in run.glob("head-*"):
            with contextlib.suppress(OSError):  # Only those that are empty now.
                folder.rmdir()
    return position


def _unpack(stream: IO[bytes], names: list[str], folder: Path) -> Position:
    with reading_archive("the copy"), tarfile.open(fileobj=stream, mode="r|", bufsize=2**20) as tar:
        for member, name in zip(tar, names, strict=True):
            content = tar.extractfile(member)
            if not (content and member.name == name and _is_own(name)):
                raise DamagedArchive(f"{name} is no file of a run")
            (folder / name).parent.mkdir(exist_ok=True)
            with atomic_write(folder / name) as file:
                shutil.copyfileobj(content, file, 2**20)
    outline = whole_outline(folder / _LAST)
    if outline is None:
        raise ValueError("the checkpoint has arrived damaged")
    return outline.position


def _is_own(name: str) -> bool:
    is_events = name.count("/") == 1 and Path(name).match(_EVENTS)
    is_named = name in (_LAST, _PREVIOUS, _BEST, _SUMMARY, *_SMALL_FILES)
    return is_named or is_events or is_head_file(name)


def _own_files(run: Path) -> list[Path]:
    """A large classifier's files count only while none of the user's checkpoints may need them."""
    files = [f for f in (*run.glob("*"), *run.glob("*/*")) if _is_own(str(f.relative_to(run)))]
    if set(run.glob("*.pt")) - set(files):
        return [file for file in files if file.suffix != ".safetensors"]
    return files


def _refuse_loss(run: Path, old_files: list[Path], new: Position) -> None:
    old = survey(run)
    if old and old.run_id and old.run_id != new.run_id:
        raise ValueError(f"{run} holds another run")
    if old and old.is_after(new):
        raise ValueError(f"{run} is already at step {old.step}")
    names = {file.name for file in old_files}
    if names and not names & {_LAST, _PREVIOUS, _METRICS}:
        raise ValueError(f"{run} holds {min(names)}, which belongs to no run")
