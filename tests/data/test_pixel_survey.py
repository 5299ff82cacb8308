"""The one range that a data set's files of more than 8 bits take, and the notes on it."""

import imagecodecs
import numpy as np
import pytest

from ringdance.data.files.file_list import FileList, FileReader
from ringdance.data.pixel_survey import misfit_notes, survey_pixels
from ringdance.data.pixels.decoding import Decoding
from tests.support.deep_pictures import COLOURS, GREY, tiff
from tests.support.pictures import encoded, picture


@pytest.fixture
def files(tmp_path):
    def write(contents, endings=(".tif",)):
        names = [f"{n}{endings[min(n, len(endings) - 1)]}" for n in range(len(contents))]
        for name, content in zip(names, contents, strict=True):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else tiff(content))
        return FileList.of(str(tmp_path), [""], [0] * len(names), names, [0] * len(names))

    return write


def ramp(low, high, dtype="uint16", strays=None):
    """`strays` are (where, value) pairs."""
    values = (low + GREY * (high - low)).astype(dtype)
    for where, value in strays or ():
        values[where] = value
    return values


POINT, COLUMN, CORNER, SPOT = np.s_[9, 9], np.s_[:, 30], np.s_[:20, :20], np.s_[8:11, 8:11]
NOISE = np.random.default_rng(0).integers(0, 4096, (32, 32)).astype(np.uint16)
RANGES = {
    "12 bits in 16": ([ramp(0, 4095)], (0, 4095)),
    "12 bits, not quite filled": ([ramp(200, 3000)], (0, 4095)),
    "noise": ([NOISE], (0, 4095)),
    "16 bits, not quite filled": ([(COLOURS * 0.9 * 65535).astype(np.uint16)], (0, 65535)),
    "signed 16 bits": ([ramp(-32768, 32767, "int16")], (-32768, 32767)),
    "floats to 1": ([ramp(0.1, 0.9, "float32")], (0, 1)),
    "floats to 255": ([ramp(0, 250, "float32")], (0, 255)),
    "tiny floats": ([ramp(2e-9, 7e-9, "float32")], (2e-9, 7e-9)),
    "thermal": ([ramp(29_000, 30_000), ramp(29_500, 31_000)], (29_000, 31_000)),
    "weak and strong": ([ramp(150, 300, "float32"), ramp(300, 600, "float32")], (150, 600)),
    "CT with padding": ([ramp(-1024, 2000, "int16", [(CORNER, -32768)])], (-1024, 2000)),
    "hot pixels": ([ramp(0, 4095, strays=[(POINT, 60_000), (COLUMN, 50_000)])], (0, 4095)),
    "a dead pixel": ([ramp(29_000, 30_000, strays=[(POINT, 0)])], (29_000, 30_000)),
    "a small bright object": ([ramp(100, 200, strays=[(SPOT, 1500)])], (100, 1500)),
    "points on a flat ground": ([ramp(0, 0, strays=[(POINT, 1500)])], (0, 1500)),
    "65,535 for no data": ([ramp(0, 4095, strays=[(CORNER, 65535)])], (0, 4095)),
    "a file of no data": ([ramp(0, 4095), ramp(65535, 65535)], (0, 4095)),
    "65,535 for white": ([ramp(0, 0, strays=[(CORNER, 65535)])], (0, 65535)),
    "floats with no data": (
        [ramp(10, 90, "float32", [(CORNER, v)]) for v in (np.nan, np.inf, -9999, -3.4e38)],
        (10, 90),
    ),
    "declared no data": (
        [tiff(ramp(7000, 9000, strays=[(CORNER, 0)]), extratags=[(42113, "s", 0, "0", True)])],
        (7000, 9000),
    ),
    "one odd file": ([ramp(0, 4095)] * 30 + [ramp(0, 60_000)], (0, 4095)),
    "one empty file": ([ramp(np.nan, np.nan, "float32"), ramp(0, 1, "float32")], (0, 1)),
    "one broken file": ([b"", tiff(NOISE)[:300], NOISE], (0, 4095)),
    "flat": ([ramp(2000, 2000)], (0, 4095)),
    "all black": ([ramp(0, 0)], (0, 1)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", RANGES)
def test_the_measured_range(files, case):
    contents, expected = RANGES[case]
    pixel_range, notes = survey_pixels(files(contents), Decoding())
    assert pixel_range == expected
    assert "--pixel-range" in notes[0]


def test_photographs_take_no_range_and_few_are_read(files, monkeypatch):
    read, real_read = [], FileReader.read
    monkeypatch.setattr(FileReader, "read", lambda *call: read.append(1) or real_read(*call))
    photographs = files([encoded(picture(0))] * 50, [".JPG"])
    assert survey_pixels(photographs, Decoding()) == (None, ())
    assert len(read) == 8
    (note,) = survey_pixels(photographs, Decoding(pixel_range=(0, 9)))[1]
    assert "the sample has none" in note


def test_one_deep_file_among_photographs_is_found(files):
    contents = [encoded(picture(0))] * 50
    contents[1] = imagecodecs.png_encode(NOISE)
    pixel_range, notes = survey_pixels(files(contents, [".jpg", ".png", ".jpg"]), Decoding())
    assert pixel_range == (0, 4095)
    assert "mixed bit depths (8 8-bit, 1 16-bit)" in notes[1]


def test_a_typed_range_is_kept_and_its_clipping_is_told(files):
    found = files([ramp(0, 4095)])
    pixel_range, (note,) = survey_pixels(found, Decoding(pixel_range=(0, 3071)))
    assert pixel_range == (0, 3071)
    assert "clips 25% " in note
    assert "it would be 0,4095" in note
    assert "nearly flat" in survey_pixels(found, Decoding(pixel_range=(0, 99_999)))[1][1]
    assert survey_pixels(found, Decoding(version=1)) == (None, ())


def test_dropped_bands_transparency_and_further_pages_are_told(files):
    colours = np.rint(COLOURS * 255)
    contents = [np.dstack([colours, band]).astype(np.uint8) for band in (GREY * 99, GREY // 0.6)]
    contents[1][..., 3] *= 255
    contents += [contents[0], np.stack([ramp(0, 255, "uint8")] * 5)]
    pixel_range, notes = survey_pixels(files(contents), Decoding())
    assert pixel_range is None
    assert [note.split(",")[0] for note in notes] == [
        "2 of 4 sampled files have bands beyond grey or RGB",
        "1 of 4 sampled files have an alpha band",
        "1 of 4 sampled files are TIFFs of several pages",
    ]


def test_files_that_do_not_suit_a_trained_runs_range_are_told(files):
    locations = files([ramp(0, 4095)] * 2).spread(2)

    def notes(pixel_range):
        return " ".join(misfit_notes(locations, Decoding(pixel_range=pixel_range)))

    assert notes((0, 4095)) == ""
    assert "stores no --pixel-range" in notes(None)
    assert "clips 50.0%" in notes((0, 2047))
    assert "fewer than 16 of 256 levels" in notes((0, 2**20))
