"""The folder that a pack is written to: taking it, continuing in it, and replacing its pack."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ringdance.data.files.listing import is_hidden
from ringdance.data.packs.manifest import MANIFEST, UNFINISHED, is_pack
from ringdance.data.packs.ownership import LOCK, REPACKING, own_files
from ringdance.disk.staging import Staging
from ringdance.utils import Busy, UserError, open_locked, printable


class Workplace(NamedTuple):
    """The folders for the new pack's `files`, and for the `records` of its finished shards."""

    files: Path
    records: Path


class PackFolder:
    """A first pack is written in place. One that replaces another is built in a hidden folder.

    The records' folder has a marker, named by the digest of the plan that they belong to.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._shown = printable(str(path))
        self._unfinished = path / UNFINISHED
        self._staging = Staging(path, REPACKING)

    @contextlib.contextmanager
    def claimed(self, digest: str, shards: Collection[str], overwrite: bool) -> Iterator[Workplace]:
        """Lock the folder for the plan `digest`. What the block writes becomes its pack."""
        self._refuse_other_content()
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            self._staging.recover()
            old = own_files(self.path)
            is_unfinished = self._unfinished.is_dir() and not (self.path / MANIFEST).exists()
            continues = is_unfinished and (self._unfinished / digest).exists() and not overwrite
            if old and not (overwrite or continues):
                raise UserError(
                    f"{self._shown} holds a pack, or part of one, of other images or settings.\n"
                    "Name another folder, or replace it with --overwrite."
                )
            if old and not is_unfinished:
                self._refuse_foreign_files(shards, old)
                yield from self._beside_old_pack(digest, old)
                return
            if not continues:
                self._begin_in_place(digest, old)
            yield Workplace(self.path, self._unfinished)
            shutil.rmtree(self._unfinished)

    def clear_up(self) -> None:
        """Finish the last steps of a job that was killed after its pack was whole."""
        if not (self._unfinished.exists() or self._staging.path.exists()):
            return
        # The pack serves as it is, also where it is read-only or in another job's hands.
        with contextlib.suppress(OSError, UserError), self._locked():
            self._staging.recover()
            shutil.rmtree(self._unfinished, ignore_errors=True)
            if not self._staged_bytes():
                self._staging.discard()

    def describe_leftovers(self) -> str:
        """A sentence on what an interrupted replacement keeps hidden here, or nothing."""
        size = self._staged_bytes()
        if not size:
            return ""
        return (
            f"{printable(str(self._staging.path))} keeps {size / 1e6:,.1f} MB of a new pack, "
            "which the same command with --overwrite continues."
        )

    def _staged_bytes(self) -> int:
        try:
            return sum(file.stat().st_size for file in self._staging.new.iterdir())
        except OSError:
            return 0

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            lock = open_locked(self.path / LOCK)
        except Busy as error:
            raise UserError(
                f"Another job is packing into {self._shown}.\nWait for it to end."
            ) from error
        with lock:
            yield

    def _refuse_other_content(self) -> None:
        if not self.path.exists() or is_pack(self.path):
            return
        if not (self.path.is_dir() and all(map(is_hidden, os.listdir(self.path)))):
            raise UserError(
                f"{self._shown} exists, and is no pack.\nName a new or an empty folder."
            )

    def _refuse_foreign_files(self, shards: Collection[str], old: list[Path]) -> None:
        for name in sorted(set(shards) - {file.name for file in old}):
            if os.path.lexists(self.path / name):
                raise UserError(
                    f"{self._shown}/{name} is no part of the old pack, and the new one needs its "
                    "name.\nMove that file elsewhere, or name another folder."
                )

    def _begin_in_place(self, digest: str, unfinished_files: list[Path]) -> None:
        self._staging.discard()
        # The records' folder stays throughout: it shows that the shards are ringdance's.
        self._unfinished.mkdir(exist_ok=True)
        for file in (*self._unfinished.iterdir(), *unfinished_files):
            file.unlink()
        (self._unfinished / digest).touch()

    def _beside_old_pack(self, digest: str, old: list[Path]) -> Iterator[Workplace]:
        records = self._staging.path / "records"
        new = self._staging.begin(keep_unpublished=(records / digest).exists())
        records.mkdir(exist_ok=True)
        (records / digest).touch()
        try:
            yield Workplace(new, records)
        except UserError:
            # The data is at fault, so the user may never come back for these shards.
            self._staging.discard()
            raise
        shutil.rmtree(self._unfinished, ignore_errors=True)
        self._staging.publish(obsolete=old)
