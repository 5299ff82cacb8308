"""Measuring one range of values for a data set's files of more than 8 bits."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ringdance.data.files.file_list import FileList, FileReader, Location
from ringdance.data.pixels.decoding import BrokenImage, Decoding, Picture
from ringdance.data.pixels.value_range import Extent, PixelRange, range_of_data_set
from ringdance.disk.limits import MIB

_SAMPLED_FILES = 256
_SAMPLED_PHOTOGRAPHS = 8
_ALWAYS_READ_FILES = 8
# A sample ends early after so many bytes of 8-bit files, or so many decoded values.
_MOST_PLAIN_BYTES = 32 * MIB
_MOST_VALUES = 200_000_000
# The last three letters of the extensions of formats that never take a range.
_PHOTOGRAPH_ENDINGS = (b"jpg", b"peg", b"jpe", b"fif", b"ebp", b"bmp", b"gif", b"vif", b"eic")
_FEW_LEVELS = 16
_MUCH_CLIPPING = 0.05


@dataclass
class _Findings:
    """Counts of the files that were read, and the extents of those that take a range."""

    depths: Counter[str] = field(default_factory=Counter)
    extents: list[Extent] = field(default_factory=list)
    with_dropped_bands: int = 0
    with_transparency: int = 0
    with_further_pages: int = 0

    @property
    def deep_count(self) -> int:
        return self.depths.total() - self.depths["8-bit"]

    def share(self, count: int) -> str:
        return f"{count:,} of {self.depths.total():,} sampled files"

    def add(self, picture: Picture) -> int:
        """Returns the number of values that had to be decoded."""
        header, value_count = picture.band_file, 0
        if header and (header.depth or header.has_further_bands):
            bands = picture.bands()
            value_count = bands.colours.size
            extent = bands.extent() if header.depth else None
            if extent:
                self.extents.append(extent)
            self.with_dropped_bands += bands.dropped > 0
            self.with_transparency += bands.alpha is not None and bool(bands.alpha.min() < 255)
        if header and header.has_further_pages:
            self.with_further_pages += 1
        self.depths[header.depth if header and header.depth else "8-bit"] += 1
        return value_count


def survey_pixels(files: FileList, decoding: Decoding) -> tuple[PixelRange | None, tuple[str, ...]]:
    """Return the values that become black and white, and notes for the user.

    The range is `decoding`'s if that has one, and None if no sampled file has more than 8 bits.
    It depends only on the files' order, names and content.
    """
    pixel_range = decoding.pixel_range
    if decoding.version < 2 or not len(files):
        return pixel_range, ()
    found, notes = _read(_samples(files), decoding), []
    if found.extents:
        pixel_range = pixel_range or range_of_data_set(found.extents)
        notes += _range_notes(found, pixel_range, is_typed=decoding.pixel_range is not None)
    elif pixel_range and not found.deep_count:
        notes.append("--pixel-range applies to files of more than 8 bits, and the sample has none")
    return pixel_range, (*notes, *_file_notes(found))


def misfit_notes(locations: Sequence[Location], decoding: Decoding) -> tuple[str, ...]:
    """Say if files that a trained run meets do not suit its range. Only a sample is read."""
    if decoding.version < 2:
        return ()
    sample = [locations[number] for number in _spread(len(locations), _SAMPLED_FILES)]
    found, notes = _read([itertools.filterfalse(_is_photograph, sample)], decoding), []
    if found.deep_count and not decoding.pixel_range:
        notes.append(
            f"{found.share(found.deep_count)} have more than 8 bits, and the run stores no "
            "--pixel-range, so each is scaled by the bit depth that its own values suggest"
        )
    elif found.extents and decoding.pixel_range:
        clipped = _clipped_share(found.extents, decoding.pixel_range)
        shown = _shown(decoding.pixel_range)
        if clipped > _MUCH_CLIPPING:
            notes.append(f"the run's --pixel-range {shown} clips {clipped:.1%} of the values")
        elif 2 * _faint_count(found.extents, decoding.pixel_range) > len(found.extents):
            notes.append(
                f"most files span fewer than {_FEW_LEVELS} of 256 levels in the run's "
                f"--pixel-range {shown}"
            )
    return (*notes, *_file_notes(found))


def _is_photograph(location: Location) -> bool:
    return os.fsencode(location.member or location.path).lower().endswith(_PHOTOGRAPH_ENDINGS)


def _samples(files: FileList) -> Iterator[Iterator[Location]]:
    """A sample for each sort of name, so that a few TIFFs among many JPEGs are found."""
    last_letters = [np.take(files.names, files.name_ends - n, mode="clip") for n in (3, 2, 1)]
    endings = (np.stack(last_letters, axis=1) | 0x20).view("S3")[:, 0]  # In lower case.
    is_photograph, is_png = np.isin(endings, _PHOTOGRAPH_ENDINGS), endings == b"png"
    for is_of_sort, count in (
        (is_photograph, _SAMPLED_PHOTOGRAPHS),
        (is_png, _SAMPLED_FILES),
        (~is_photograph & ~is_png, _SAMPLED_FILES),
    ):
        numbers = np.flatnonzero(is_of_sort)
        yield map(files.location, numbers[_spread(len(numbers), count)].tolist())


def _spread(total: int, count: int) -> NDArray[np.int64]:
    """Evenly spaced numbers below `total`, in an order of which any beginning is spread too."""
    numbers = np.linspace(0, total - 1, min(count, total)).round().astype(np.int64)
    golden_ratio = (1 + 5**0.5) / 2
    return numbers[np.argsort(np.arange(len(numbers)) * golden_ratio % 1)]


def _read(samples: Iterable[Iterable[Location]], decoding: Decoding) -> _Findings:
    reader, found = FileReader(), _Findings()
    for sample in samples:
        plain_bytes = value_count = 0
        for number, location in enumerate(sample):
            is_spent = plain_bytes > _MOST_PLAIN_BYTES or value_count > _MOST_VALUES
            if is_spent and number >= _ALWAYS_READ_FILES:
                break
            with contextlib.suppress(BrokenImage, MemoryError):  # The loader reports such files.
                picture = Picture(reader.read(location), decoding)
                value_count += found.add(picture)
                if not picture.is_deep:
                    plain_bytes += len(picture.content)
    return found


def _shown(pixel_range: PixelRange) -> str:
    return ",".join(f"{value:.12g}" for value in pixel_range)


def _clipped_share(extents: Sequence[Extent], pixel_range: PixelRange) -> float:
    low, high = pixel_range
    return float(np.mean([np.mean((one.sample < low) | (one.sample > high)) for one in extents]))


def _faint_count(extents: Sequence[Extent], pixel_range: PixelRange) -> int:
    low, high = pixel_range
    spans = (min(extent.high, high) - max(extent.low, low) for extent in extents)
    return sum(256 * span < _FEW_LEVELS * (high - low) for span in spans)


def _range_notes(found: _Findings, pixel_range: PixelRange, is_typed: bool) -> list[str]:
    depths = " and ".join(sorted(found.depths.keys() - {"8-bit"}))
    low, high = _shown(pixel_range).split(",")
    note = f"{depths} files: the range from {low} to {high} becomes black to white"
    clipped = _clipped_share(found.extents, pixel_range)
    if clipped or is_typed:
        note += f", which clips {100 * clipped:.3g}% of the sampled values"
    if is_typed:
        measured = _shown(range_of_data_set(found.extents))
        notes = [f"{note} (without --pixel-range it would be {measured})"]
    else:
        notes = [f"{note} (measured on {found.deep_count:,}; --pixel-range LOW,HIGH sets another)"]
    if len(found.depths) > 1:
        counts = ", ".join(f"{count:,} {depth}" for depth, count in found.depths.most_common())
        notes.append(
            f"the sampled files have mixed bit depths ({counts}): 8-bit files stay as they are, "
            "and all others share the one range"
        )
    faint = _faint_count(found.extents, pixel_range)
    if 10 * faint > len(found.extents):
        notes.append(
            f"{found.share(faint)} span fewer than {_FEW_LEVELS} of 256 levels in that range, and "
            "look nearly flat; check them with `ringdance data preview`"
        )
    return notes


def _file_notes(found: _Findings) -> list[str]:
    remarks = (
        (found.with_dropped_bands, "have bands beyond grey or RGB, which are left out"),
        (found.with_transparency, "have an alpha band, whose transparent areas become white"),
        (found.with_further_pages, "are TIFFs of several pages, of which only the first is read"),
    )
    return [f"{found.share(count)} {remark}" for count, remark in remarks if count]
