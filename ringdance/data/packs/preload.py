"""Copying a pack to a node's own disk, verified, and keeping it there for the next job."""

import hashlib
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ringdance.data.packs.manifest import Checksum, Manifest, checksum, damaged
from ringdance.utils import UserError, atomic_write, say, try_lock

_THREADS = 4
_BLOCK_BYTES = 4 * 2**20


def copy_folder(manifest: Manifest, home: Path) -> Path:
    """Named by the content, so that a pack that was made again gets a copy of its own."""
    return home / f"ringdance-pack-{manifest.identity}"


def preload(pack: Path, manifest: Manifest, home: Path) -> None:
    """One process of each node calls it. Jobs that share a node take turns."""
    target, host = copy_folder(manifest, home), socket.gethostname()
    shards = {name: entry for name, entry in manifest.files.items() if name.endswith(".tar")}
    try:
        target.mkdir(parents=True, exist_ok=True)
        with (target / ".lock").open("ab") as lock:
            if not try_lock(lock):
                say(f"preload   {host} waits for another job's copy to {target}")
                try_lock(lock, wait=True)
            missing = [name for name in shards if not _is_verified(target / name, shards[name])]
            if not missing:
                say(f"preload   {host} reuses {target}")
                return
            needed = sum(shards[name].bytes for name in missing)
            free = shutil.disk_usage(target).free
            if needed > free:
                raise UserError(
                    f"--preload needs {needed / 1e6:,.0f} MB in {home}, which has "
                    f"{free / 1e6:,.0f} MB free.\nName a larger disk, or pack with --short-side."
                )
            say(f"preload   {host} copies {needed / 1e6:,.0f} MB to {target}")
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(lambda n: _copy(pack / n, target / n, shards[n]), missing))
    except OSError as error:
        raise UserError(
            f"--preload {home} failed at {error.filename or target}: {error.strerror or error}.\n"
            "Name a folder that each node can write, and keep the pack where each can read it."
        ) from error


def _stamp(path: Path) -> tuple[Path, bytes]:
    """Where a verified file's state is noted, and that state now. Any write changes it."""
    status = path.stat()
    state = f"{status.st_size} {status.st_ctime_ns}"
    return path.with_name(f".{path.name}.verified"), state.encode()


def _is_verified(path: Path, expected: Checksum) -> bool:
    if not path.exists():
        return False
    note, state = _stamp(path)
    if not note.exists() or note.read_bytes() != state:
        if checksum(path) != expected:
            path.unlink()
            return False
        note.write_bytes(state)
    return True


def _copy(source: Path, target: Path, expected: Checksum) -> None:
    with source.open("rb") as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy, _BLOCK_BYTES)
        copy.seek(0)
        if hashlib.file_digest(copy, "sha256").hexdigest() != expected.sha256:  # type: ignore[call-overload]
            raise damaged(source, "does not have the checksum that it was packed with")
    note, state = _stamp(target)
    note.write_bytes(state)
