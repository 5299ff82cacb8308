"""Downloading one file: with progress, resumption and a checksum."""

import contextlib
import hashlib
import http.client
import os
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from utils import UserError, progress_bar, say, try_lock

_ATTEMPTS_WITHOUT_PROGRESS = 3
_CHUNK_BYTES = 2**16
_LINE_SECONDS = 10.0
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_RANGE_NOT_SATISFIABLE = 416


def download(
    url: str, target: Path, checksum: str, show_bar: bool = False, timeout_seconds: float = 30
) -> None:
    """Fetch `url`. `target` appears only once its `checksum` (MD5 or SHA-256, in hex) is right."""
    remedy = (
        "Run again to go on, name another source with --mirror URL, "
        f"or copy {target.name} into {target.parent} by hand."
    )
    try:
        with _locked_partial(target) as partial:
            if target.exists():  # Another job fetched it while this one waited.
                return
            say(f"Downloading {url} to {target}")
            # What an earlier try left may be wrong, so a resumed download gets a second chance.
            for _ in range(2 if partial.seek(0, os.SEEK_END) else 1):
                _fetch_with_retries(url, partial, show_bar, timeout_seconds)
                partial.seek(0)
                algorithm = "md5" if len(checksum) == 32 else "sha256"
                found = _digest(partial, algorithm)
                if found == checksum.lower():
                    Path(partial.name).replace(target)
                    return
                partial.truncate(0)
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"{url} could not be downloaded: {error}.\n{remedy}") from error
    raise UserError(
        f"What {url} sent is not {target.name}: its {algorithm} is {found}, not {checksum}.\n"
        f"{remedy} For a mirror with its own archive, add --mirror-checksum."
    )


def _digest(file: BinaryIO, algorithm: str) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def _locked_partial(target: Path) -> Iterator[BinaryIO]:
    """The file that collects the download. It is kept for the next try unless it is empty."""
    path = target.with_name(f"{target.name}.partial")
    new_folder = not target.parent.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a+b") as partial:
            if not try_lock(partial):
                say(f"Another job is downloading {target}. Waiting for it.")
                while not try_lock(partial):
                    time.sleep(0.2)
                continue  # That job has renamed or removed the file that is open here.
            try:
                yield partial
                return
            finally:
                with contextlib.suppress(OSError):
                    if path.stat().st_size == 0:
                        path.unlink()
                        if new_folder:
                            target.parent.rmdir()


def _fetch_with_retries(url: str, partial: BinaryIO, show_bar: bool, timeout: float) -> None:
    most_bytes, failures = partial.seek(0, os.SEEK_END), 0
    while True:
        try:
            return _fetch_rest(url, partial, show_bar, timeout)
        except (OSError, http.client.HTTPException) as error:
            status = error.code if isinstance(error, urllib.error.HTTPError) else None
            size = partial.seek(0, os.SEEK_END)
            if status == _RANGE_NOT_SATISFIABLE and size:
                return None  # Nothing is left to fetch; the checksum decides.
            failures = 0 if size > most_bytes else failures + 1
            most_bytes = max(most_bytes, size)
            if failures == _ATTEMPTS_WITHOUT_PROGRESS or status not in (None, *_PASSING_STATUSES):
                raise
            time.sleep(0.5 * failures)


def _fetch_rest(url: str, partial: BinaryIO, show_bar: bool, timeout: float) -> None:
    size = partial.seek(0, os.SEEK_END)
    request = urllib.request.Request(url, headers={"Range": f"bytes={size}-"} if size else {})
    with urllib.request.urlopen(request, timeout=timeout) as response:
        if response.status != http.client.PARTIAL_CONTENT:
            size = partial.truncate(0)
        length = response.headers.get("Content-Length", "")
        total = size + int(length) if length.isdigit() else None
        line_time = time.monotonic()
        with progress_bar(
            total=total, initial=size, unit="B", unit_scale=True, disable=not show_bar
        ) as bar:
            while chunk := response.read1(_CHUNK_BYTES):
                size += partial.write(chunk)
                partial.flush()
                bar.update(len(chunk))
                if not show_bar and (size == total or time.monotonic() > line_time + _LINE_SECONDS):
                    line_time = time.monotonic()
                    say(f"  {size / 1e6:.1f} MB" + (f" of {total / 1e6:.1f} MB" if total else ""))
    if total is not None and size < total:
        raise ConnectionError(f"the connection closed after {size:,} of {total:,} bytes")
