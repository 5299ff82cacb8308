"""Decoding every file of a list, to find the broken ones and the copies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ringdance.data.files.copies import UNKNOWN, content_key
from ringdance.data.files.file_list import FileList, FileReader, Location
from ringdance.data.pixels.decoding import BrokenImage, Decoding, Picture
from ringdance.data.workers import Workers, plain_job
from ringdance.utils import chunks

_CHUNK_FILES = 100


class Scanned(NamedTuple):
    """A sound file has the `key` of its content, and a broken one has a `cause`."""

    key: int = UNKNOWN
    cause: str | None = None


@dataclass(frozen=True)
class _Verifier:
    decoding: Decoding

    def __call__(self, locations: list[Location]) -> list[Scanned]:
        reader, results = FileReader(), []
        for location in locations:
            try:
                content = reader.read(location)
                Picture(content, self.decoding).verify()
                results.append(Scanned(content_key(content)))
            except BrokenImage as cause:
                results.append(Scanned(cause=str(cause)))
        return results


def scan_files(
    files: FileList, decoding: Decoding, workers: int, advance: Callable[[int], object]
) -> Iterator[Scanned]:
    """Yield the result for each file. `advance` is called with each number of files done."""
    parts = chunks(range(len(files)), _CHUNK_FILES)
    with Workers(plain_job(_Verifier(decoding)), workers if len(parts) > 1 else 0) as pool:
        for results in pool.map([files.location(sample) for sample in part] for part in parts):
            yield from results
            advance(len(results))


def broken_files(
    files: FileList, decoding: Decoding, workers: int, advance: Callable[[int], object]
) -> Iterator[tuple[Location, str]]:
    """Each broken file with the cause. `advance` is called with each number of files done."""
    for sample, scanned in enumerate(scan_files(files, decoding, workers, advance)):
        if scanned.cause:
            yield files.location(sample), scanned.cause
