"""Decoding every file of a list, to find the broken ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ringdance.data.files.file_list import FileList, FileReader, Location
from ringdance.data.pixels.decoding import BrokenImage, Decoding, Picture
from ringdance.data.workers import Workers, plain_job
from ringdance.utils import chunks

_CHUNK_FILES = 100


@dataclass(frozen=True)
class _Verifier:
    decoding: Decoding

    def __call__(self, locations: list[Location]) -> list[str | None]:
        reader, causes = FileReader(), list[str | None]()
        for location in locations:
            try:
                Picture(reader.read(location), self.decoding).verify()
                causes.append(None)
            except BrokenImage as cause:
                causes.append(str(cause))
        return causes


def broken_files(
    files: FileList, decoding: Decoding, workers: int, advance: Callable[[int], object]
) -> Iterator[tuple[Location, str]]:
    """Each broken file with the cause. `advance` is called with each number of files done."""
    parts = chunks(range(len(files)), _CHUNK_FILES)
    with Workers(plain_job(_Verifier(decoding)), workers if len(parts) > 1 else 0) as pool:
        results = pool.map([files.location(sample) for sample in part] for part in parts)
        for part, causes in zip(parts, results, strict=True):
            yield from ((files.location(s), c) for s, c in zip(part, causes, strict=True) if c)
            advance(len(part))
