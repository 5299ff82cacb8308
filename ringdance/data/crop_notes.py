"""Telling the user when the centre crop cuts away much of the pictures. It imports no torch."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ringdance.data.files.file_list import FileData
from ringdance.data.pixels.decoding import BrokenImage, Decoding
from ringdance.data.pixels.frames import SQUARE, Frame
from ringdance.data.pixels.views import Renderer, Rendering

if TYPE_CHECKING:
    from ringdance.data.own.survey import Surveys

_PROBES = 64
# Photographs of 3:2 in a square are below this, and video frames of 16:9 are above it.
_MOST_MISMATCH = 1.7
_LEAST_SHARE_TOLD = 0.25  # Any set of photographs has a few panoramas.
_SIDE_STEP, _LARGEST_SIDE = 8, 2048

Shape = Sequence[int]
"""The height and the width of a picture."""


def sampled_shapes(data: FileData, decoding: Decoding) -> Iterator[Shape]:
    """Give the upright shapes of a few files from all over the data. None is decoded."""
    files = data.train if len(data.train) else data.val
    renderer = Renderer(Rendering.into(SQUARE, decoding))
    for location in files.spread(_PROBES):
        with contextlib.suppress(BrokenImage):
            picture = renderer.open(location)
            yield picture.height, picture.width


def crop_notes(data: "FileData | Surveys | None", rendering: Rendering) -> tuple[str, ...]:
    """Return a note if many pictures of a sample are much wider or taller than the input."""
    if data is None or rendering.resize_mode != "crop":
        return ()
    if isinstance(data, FileData):
        shapes = list(sampled_shapes(data, rendering.decoding))
    else:
        shapes = [] if data.tensor_shape else list(data.present[0].sides)
    aspect = rendering.frame.aspect
    wide = [(height, width) for height, width in shapes if width / height > aspect * _MOST_MISMATCH]
    tall = [(height, width) for height, width in shapes if width / height < aspect / _MOST_MISMATCH]
    if not shapes or len(wide) + len(tall) < _LEAST_SHARE_TOLD * len(shapes):
        return ()
    alike = max(wide, tall, key=len)
    return (_note(alike, len(wide) + len(tall), len(shapes), rendering),)


def _note(alike: Sequence[Shape], cut_count: int, count: int, rendering: Rendering) -> str:
    """`alike` are the too wide pictures or the too tall ones, whichever are more."""
    height, width = statistics.median_low((w / h, (h, w)) for h, w in alike)[1]
    box = rendering.box(width, height, None)
    lost = 1 - box.width * box.height / (width * height)
    ratio = f"{width / height:.3g}:1" if width >= height else f"1:{height / width:.3g}"
    note = (
        f"the centre crop cuts away much of {cut_count} of {count} sampled pictures: {lost:.0%} at "
        f"their typical aspect ratio {ratio} (width to height); --resize-mode squash or pad shows "
        "the whole picture"
    )
    if len(alike) <= count / 2:  # Another shape would cut the other pictures.
        return note
    return f"{note}, and --image-size {_fitting(width / height, rendering.frame)} fits its shape"


def _fitting(aspect: float, frame: Frame) -> Frame:
    """Return a shape of these proportions, with about as many pixels as `frame`."""

    def rounded(side: float) -> int:
        return min(_LARGEST_SIDE, max(1, round(side / _SIDE_STEP)) * _SIDE_STEP)

    stretch = max(aspect, 1 / aspect)
    short = rounded(math.sqrt(frame.height * frame.width / stretch))
    long = rounded(short * stretch)
    return Frame(short, long) if aspect > 1 else Frame(long, short)
