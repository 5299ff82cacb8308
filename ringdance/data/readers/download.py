"""Downloading one file: with progress, resumption and a checksum."""

import contextlib
import hashlib
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ringdance.disk import limits
from ringdance.disk.paths import set_aside
from ringdance.disk.reading import open_file, parse_json, read_file
from ringdance.utils import (
    Busy,
    UserError,
    atomic_write,
    close_on_windows,
    open_locked,
    printable,
    progress_bar,
    say,
    warn,
)

_ATTEMPTS_WITHOUT_PROGRESS = 3
_CHUNK_BYTES = 2**16
_RECEIPT_VERSION = 1
_LINE_SECONDS = 10.0
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_RANGE_NOT_SATISFIABLE = 416


def download(
    url: str, target: Path, checksum: str, show_bar: bool = False, timeout_seconds: float = 30
) -> None:
    """Fetch `url`. `target` appears only once its `checksum` (MD5 or SHA-256, in hex) is right.

    A `target` that exists stays, unless it is an earlier download that has changed since. That
    one is kept under another name.
    """
    remedy = (
        "Run again to go on, name another source with --mirror URL, "
        f"or copy {target.name} into {target.parent} by hand."
    )
    try:
        with _locked_partial(target) as partial:
            if target.exists() and not is_damaged_download(target):
                return  # Another job fetched it while this one waited.
            say(printable(f"Downloading {url} to {target}"))
            # What an earlier try left may be wrong, so a resumed download gets a second chance.
            for _ in range(2 if partial.seek(0, os.SEEK_END) else 1):
                _fetch_with_retries(url, partial, show_bar, timeout_seconds)
                partial.seek(0)
                found = _digest(partial, checksum)
                if found == checksum.lower():
                    _publish(partial, target, found)
                    return
                partial.truncate(0)
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"{url} could not be downloaded: {error}.\n{remedy}") from error
    raise UserError(
        f"What {url} sent is not {target.name}: its {_algorithm(checksum)} is {found}, "
        f"not {checksum}.\n"
        f"{remedy} For a mirror with its own archive, add --mirror-checksum."
    )


def _publish(partial: BinaryIO, target: Path, checksum: str) -> None:
    os.fsync(partial.fileno())
    if target.exists():
        # It is not deleted, because the user may have put a file of their own in its place.
        kept = set_aside(target, "damaged")
        warn(printable(f"{target} had changed since it was downloaded. It is kept as {kept}."))
    with atomic_write(_receipt(target)) as receipt:
        entries = {"format_version": _RECEIPT_VERSION, "checksum": checksum}
        receipt.write(json.dumps(entries).encode())
    close_on_windows(partial)
    Path(partial.name).replace(target)


def is_damaged_download(target: Path) -> bool:
    """Whether `download` made `target`, and it no longer has the checksum that it had then."""
    try:
        receipt = _receipt(target)
        checksum = parse_json(read_file(receipt, limits.CONFIG_FILE), receipt)["checksum"]
        with open_file(target) as file:
            return _digest(file, checksum) != checksum
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _receipt(target: Path) -> Path:
    """The file with a download's checksum. A user's own copy has none, so it is never replaced."""
    return target.with_name(f".{target.name}.downloaded")


def _algorithm(checksum: str) -> str:
    return "md5" if len(checksum) == 32 else "sha256"


def _digest(file: BinaryIO, checksum: str) -> str:
    """Compute the kind of digest that `checksum` is."""
    digest = hashlib.new(_algorithm(checksum), usedforsecurity=False)
    return hashlib.file_digest(file, lambda: digest).hexdigest()  # type: ignore[call-overload]


@contextlib.contextmanager
def _locked_partial(target: Path) -> Iterator[BinaryIO]:
    """The file that collects the download. It is kept for the next try unless it is empty."""
    path = target.with_name(f"{target.name}.partial")
    new_folder = not target.parent.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial = open_locked(path)
    except Busy:
        say(printable(f"Another job is downloading {target}. Waiting for it."))
        partial = open_locked(path, wait=True)
    with partial:
        try:
            yield partial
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
            partial.truncate(0)
            size = partial.seek(0)
        length = response.headers.get("Content-Length", "")
        total = size + int(length) if length.isdigit() else None
        line_time = time.monotonic()
        with progress_bar(
            total=total, initial=size, unit="B", unit_scale=True, disable=not show_bar
        ) as bar:
            for chunk in iter(lambda: response.read1(_CHUNK_BYTES), b""):
                size += partial.write(chunk)
                partial.flush()
                bar.update(len(chunk))
                if not show_bar and (size == total or time.monotonic() > line_time + _LINE_SECONDS):
                    line_time = time.monotonic()
                    say(f"  {size / 1e6:.1f} MB" + (f" of {total / 1e6:.1f} MB" if total else ""))
    if total is not None and size < total:
        raise ConnectionError(f"the connection closed after {size:,} of {total:,} bytes")
