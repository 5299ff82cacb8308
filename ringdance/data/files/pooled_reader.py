"""Reading many files at once, so that the delays of a network file system overlap."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ringdance.data.files.file_list import FileReader, Location
from ringdance.data.pixels.decoding import BrokenImage
from ringdance.utils import chunks


class _SharedReader(FileReader):
    """For several threads. They share its open tar files, of which a process may have only few."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()

    def _read_range(self, path: str, offset: int, length: int) -> bytes:
        with self._lock:
            # A descriptor of its own, since another thread may close the file to make room.
            descriptor = os.dup(self._tar(path).fileno())
        try:
            return os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)


class PooledReader:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="reading")
        self._reader = _SharedReader()

    def start(self, locations: Sequence[Location]) -> Iterator[bytes | BrokenImage]:
        """Begins to read at once. The result gives each file's content or its error, in order."""
        files_per_thread = max(1, -(-len(locations) // self._threads))
        parts = self._pool.map(self._read_all, chunks(locations, files_per_thread))
        return (content for part in parts for content in part)

    def _read_all(self, locations: Sequence[Location]) -> list[bytes | BrokenImage]:
        contents: list[bytes | BrokenImage] = []
        for location in locations:
            try:
                contents.append(self._reader.read(location))
            except BrokenImage as error:
                contents.append(error)
        return contents

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
