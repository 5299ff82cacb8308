"""Files of more than 8 bits, TIFF's variants, HEIC, and the names of kinds that are not read."""

import io
import logging
import struct
from random import Random

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from ringdance.data.packs.shards import Encoding
from ringdance.data.pixels import decoding, kinds
from ringdance.data.pixels.conversion import as_pixels
from ringdance.data.pixels.decoding import BrokenImage, Decoding, Picture
from tests.support.deep_pictures import COLOURS, GREY, tiff
from tests.support.launch import PYTHON, launch
from tests.support.pictures import encoded, picture

BYTES = np.rint(COLOURS * 255).astype(np.uint8)
TWELVE_BITS = np.rint(COLOURS * 4095).astype(np.uint16)


def decode(content, pixel_range=None, **options):
    return Picture(content, Decoding(pixel_range=pixel_range, **options)).decode()[0].astype(int)


def assert_shows(pixels, expected, levels=0.6):
    """`expected` is on a scale of 0 to 1, and may be grey."""
    assert pixels.shape == (*expected.shape[:2], 3)
    assert np.abs(pixels - 255 * np.atleast_3d(expected)).max() <= levels


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("uint16", 0, 4095),
        ("int16", -1024, 3071),
        ("uint32", 4_000_000_000, 4_000_010_000),
        ("int32", -(2**31), 2**31 - 1),
        ("float16", 0, 0.25),
        ("float32", -3e-7, 5e-7),
        ("float64", 150, 600),
    ],
)
@pytest.mark.parametrize("order", "<>")
def test_every_type_byte_order_and_layout_of_tiff(dtype, low, high, order):
    colours = (low + COLOURS * (high - low)).astype(dtype)
    for options in (
        {},
        {"compression": "zlib", "predictor": True},
        {"compression": "lzw", "tile": (16, 16), "bigtiff": True},
    ):
        options = options | {"byteorder": order}
        for values, more, expected in (
            (colours, {"photometric": "rgb"}, COLOURS),
            (np.moveaxis(colours, 2, 0), {"photometric": "rgb", "planarconfig": 2}, COLOURS),
            (colours[..., 0], {"photometric": "minisblack"}, GREY),
            (colours[..., 0], {"photometric": "miniswhite"}, 1 - GREY),
        ):
            assert_shows(decode(tiff(values, **options, **more), (low, high)), expected, 0.7)


def pnm(magic, values, largest=4095):
    header = f"{magic}\n# a remark\n{values.shape[1]} {values.shape[0]}\n{largest}\n".encode()
    if magic in ("P2", "P3"):
        return header + " ".join(map(str, values.flat)).encode() + b"\n"
    return header + values.astype(">u2").tobytes()


@pytest.mark.parametrize(
    "write",
    [
        imagecodecs.png_encode,
        lambda values: imagecodecs.jpeg2k_encode(values, reversible=True, bitspersample=12),
        lambda values: imagecodecs.jpeg2k_encode(values, reversible=True, codecformat="j2k"),
        lambda values: pnm("P5" if values.ndim == 2 else "P6", values),
        lambda values: pnm("P5" if values.ndim == 2 else "P6", values, 65535),
        lambda values: pnm("P2" if values.ndim == 2 else "P3", values),
    ],
    ids=["png", "jp2", "j2k", "pnm", "pnm of 16 bits", "plain pnm"],
)
def test_other_formats_give_their_stored_values(write):
    for values, expected in ((TWELVE_BITS, COLOURS), (TWELVE_BITS[..., 0].copy(), GREY)):
        content = write(values)
        assert_shows(decode(content, (0, 4095)), expected)
        assert_shows(decode(content, (1024, 2048)), (expected * 4095 / 1024 - 1).clip(0, 1), 0.7)
        with pytest.raises(BrokenImage):
            decode(content[: len(content) // 2])


def test_a_deep_png_keeps_its_transparency_and_its_orientation():
    opacity = np.where(GREY > 0.5, 65535, 0).astype(np.uint16)
    content = imagecodecs.png_encode(np.dstack([TWELVE_BITS, opacity]))
    assert_shows(decode(content, (0, 4095)), np.where(opacity[..., None], COLOURS, 1))
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(Image.fromarray(TWELVE_BITS[..., 0]), "PNG", exif=exif)
    assert_shows(decode(content, (0, 4095)), np.rot90(GREY, -1))


def test_values_that_are_no_measurement_are_black():
    values = np.array([[np.nan, -np.inf, np.inf, 1e300, 0.5, 0.25]])
    marked = {"extratags": [(42113, "s", 0, "0.25", True)]}
    assert decode(tiff(values, **marked), (0, 1))[0, :, 0].tolist() == [0, 0, 255, 255, 128, 0]
    assert decode(tiff(values, photometric="miniswhite"), (0, 1))[0, 0, 0] == 0


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("uint16", 0, 255),
        ("uint16", 0, 4095),
        ("uint16", 0, 65535),
        ("float32", 0, 1),
        ("float32", 0, 255),
        ("float32", -1, 1),
    ],
)
def test_without_a_range_a_file_takes_the_usual_one_that_holds_it(dtype, low, high):
    dim = 0.1 + 0.4 * GREY
    values = low + dim * (high - low)
    values = (values.round() if dtype == "uint16" else values).astype(dtype)
    assert_shows(decode(tiff(values)), dim)
    assert_shows(as_pixels(Image.fromarray(values), Decoding()), dim)


def test_without_a_range_unusual_values_take_their_own():
    assert_shows(decode(tiff((GREY * 1e-4).astype(np.float32))), GREY)
    assert_shows(decode(tiff((GREY * 2000 - 1000).astype(np.int16))), GREY, 0.7)


def test_a_datasets_deep_images_take_the_runs_range():
    image = Image.fromarray(TWELVE_BITS[..., 0])
    assert_shows(as_pixels(image, Decoding(pixel_range=(0, 8190))), GREY / 2)
    assert as_pixels(image, Decoding(version=1)).max() == 16


def test_stored_runs_keep_their_pixels():
    """The first release divided integers by 65,535, and floats by each file's own maximum."""
    old = {"version": 1}
    assert_shows(decode(tiff(TWELVE_BITS[..., 0]), **old), GREY * 4095 / 65535)
    assert_shows(decode(tiff((150 + 150 * GREY).astype(np.float32)), **old), (1 + GREY) / 2)
    assert (decode(imagecodecs.png_encode(TWELVE_BITS), **old) == TWELVE_BITS >> 8).all()
    water = encoded(Image.new("RGBA", (2, 2), (20, 45, 70, 12)), "TIFF")
    assert decode(water, **old)[0, 0].tolist() == [244, 245, 246]


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *((mode, "raw") for mode in ("1", "L", "P", "RGB", "RGBA", "LA", "CMYK", "LAB")),
        *(("1", compression) for compression in ("group3", "group4", "packbits")),
        *((mode, "jpeg") for mode in ("L", "RGB", "YCbCr", "CMYK")),
        *((mode, "tiff_lzw") for mode in ("P", "YCbCr")),
    ],
)
def test_tiffs_of_8_bits_are_as_pillow_shows_them_whatever_the_range(mode, compression):
    content = encoded(picture(0).convert(mode), "TIFF", compression=compression)
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    assert np.abs(decode(content, (3, 9)) - expected).max() <= (compression == "jpeg")


def test_rarer_tiffs():
    nibbles = np.rint(GREY * 15).astype(np.uint8)
    assert (decode(tiff(nibbles, bitspersample=4))[..., 0] == nibbles * 17).all()
    assert_shows(decode(tiff(TWELVE_BITS[..., 0], bitspersample=12), (0, 4095)), GREY)
    assert_shows(decode(tiff(BYTES[..., 0], photometric="miniswhite")), 1 - GREY)
    assert_shows(decode(tiff((BYTES[..., 0].astype(int) - 128).astype(np.int8))), GREY)
    inks = np.rint(np.dstack([1 - COLOURS, 0 * GREY]) * 65535).astype(np.uint16)
    assert_shows(decode(tiff(inks, photometric="separated"), (0, 9)), COLOURS)
    assert_shows(decode(tiff(BYTES, compression="jpeg", rowsperstrip=16)), COLOURS, 10)


def test_further_bands_are_left_out():
    for count in (2, 4, 6):
        values = np.dstack([TWELVE_BITS, 4095 - TWELVE_BITS])[..., :count]
        expected = GREY if count == 2 else COLOURS
        as_gdal_does = tiff(values, photometric="minisblack", planarconfig="contig")
        for content in (as_gdal_does, tiff(values)):
            assert_shows(decode(content, (0, 4095)), expected)


def test_infrared_is_not_taken_for_opacity_but_opacity_is():
    def with_fourth(band, colours=BYTES, mark="unassalpha"):
        content = tiff(np.dstack([colours, band]).astype(np.uint8), extrasamples=[mark])
        return decode(content)

    for infrared in (0 * GREY + 12, (GREY * 300).clip(0, 255), 0 * GREY):
        assert_shows(with_fourth(infrared), COLOURS)
    shape = GREY[..., None] > 0.7
    assert_shows(with_fourth(255 * shape), np.where(shape, COLOURS, 1))
    assert_shows(with_fourth(255 * shape, mark="unspecified"), COLOURS)
    premultiplied = with_fourth(0 * GREY + 102, np.rint(BYTES * 0.4), "assocalpha")
    assert_shows(premultiplied, 0.4 * COLOURS + 0.6, 1.5)


def test_the_first_page_that_is_no_thumbnail_is_read():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(BYTES[::4, ::4], subfiletype=1)
        writer.write(BYTES)
        writer.write(255 - BYTES)
    assert_shows(decode(file.getvalue()), COLOURS)


def with_tags(content, **values):
    file = io.BytesIO(content)
    with tifffile.TiffFile(file) as opened:
        for name, value in values.items():
            opened.pages[0].tags[name].overwrite(value)
    return file.getvalue()


def test_the_limit_of_pixels_holds_by_the_header():
    tiled = tiff(TWELVE_BITS, tile=(16, 16), compression="zlib")
    for tags, cause in (
        ({"ImageWidth": 60_000, "ImageLength": 60_000}, "60,000 x 60,000 pixels"),
        ({"TileWidth": 60_000, "TileLength": 60_000}, "10,800,000,000 values"),
        ({"ImageWidth": 9000, "ImageLength": 9000, "SamplesPerPixel": 200}, "16,200,000,000"),
    ):
        with pytest.raises(BrokenImage, match=f"{cause}.* --max-pixels"):
            Picture(with_tags(tiled, **tags), Decoding())


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_a_damaged_tiff_gives_pixels_or_a_cause_and_prints_nothing(compression, capfd, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest's would take the libraries' lines.
    content, random = tiff(BYTES, compression=compression), Random(0)
    for end in (6, 30, len(content) - 200):
        with pytest.raises(BrokenImage, match=r"truncated|damaged"):
            decode(content[:end])
    for _ in range(150):
        damaged = bytearray(content)
        damaged[random.randrange(4, 260)] = random.randrange(256)
        try:
            found = Picture(bytes(damaged), Decoding(max_pixels=10**5))
            assert found.decode()[0].shape == (found.height, found.width, 3)
        except BrokenImage:
            pass
    assert capfd.readouterr() == ("", "")


def npy():
    file = io.BytesIO()
    np.save(file, BYTES)
    return file.getvalue()


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda: bytes(128) + b"DICM" + bytes(400), "DICOM"),
        (lambda: struct.pack("<i", 348) + bytes(340) + b"n+1\0" + bytes(99), "NIfTI"),
        (lambda: imagecodecs.jpegxl_encode(BYTES, effort=1), "JPEG XL"),
        (lambda: imagecodecs.jpeg8_encode(TWELVE_BITS, bitspersample=12), "more than 8 bits"),
        (lambda: encoded(picture(0), "PDF"), "PDF"),
        (lambda: encoded(picture(0), "ICO"), "icon"),
        (lambda: b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg width="9"/>', "SVG"),
        (lambda: b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "video"),
        (npy, "NumPy"),
        (lambda: tiff(BYTES, extratags=[(50706, "B", 4, (1, 4, 0, 0), True)]), "camera RAW"),
        (lambda: tiff(GREY.astype(np.complex64)), "TIFF with 64-bit values of the type COMPLEX"),
        (lambda: with_tags(tiff(BYTES), Compression=32809), "TIFF with the compression THUNDER"),
    ],
)
def test_a_sound_file_of_another_kind_is_named(write, name):
    with pytest.raises(BrokenImage, match=f"{name}.*is not read") as raised:
        decode(write())
    assert "damaged" not in str(raised.value)


def test_skipped_files_are_counted_by_kind():
    text = kinds.describe_skipped({".txt": 9, ".nef": 1, ".CR2": 2, ".dcm": 1200})
    assert text == (
        "1,200 DICOM (convert to PNG or TIFF), 3 camera RAW (develop to JPEG or TIFF), 9 .txt"
    )


def heic(image, orientation=1):
    pillow_heif = pytest.importorskip("pillow_heif")
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    pillow_heif.from_pillow(image).save(file, quality=90, exif=exif.tobytes())
    return file.getvalue()


def test_heic_is_read_upright_and_named_without_its_extra(monkeypatch):
    image = picture(0, (96, 64))
    content = heic(image, orientation=6)
    image.getexif()[0x0112] = 6
    assert np.abs(decode(content) - ImageOps.exif_transpose(image)).mean() < 3
    assert Encoding().apply(content) == ("heic", content)
    with pytest.raises(BrokenImage, match=r"HEIC.*earlier release"):
        decode(content, version=1)
    monkeypatch.setattr(decoding, "heic_is_available", lambda: False)
    with pytest.raises(BrokenImage, match=r"HEIC.*pip install pillow-heif"):
        decode(content)


def test_a_deep_photograph_keeps_its_full_scale():
    values = np.rint(COLOURS * 0.4 * 1023).astype(np.uint16)
    content = imagecodecs.avif_encode(values, level=100, bitspersample=10, speed=10)
    assert_shows(decode(content, (0, 99)), COLOURS * 0.4, 2)


def test_a_downsized_pack_keeps_deep_files_as_they_are():
    encoding, deep = Encoding(short_side=16), tiff(TWELVE_BITS)
    assert encoding.apply(deep) == ("tiff", deep)
    extension, content = encoding.apply(tiff(BYTES))
    assert (extension, Image.open(io.BytesIO(content)).size) == ("jpg", (26, 16))


@pytest.mark.slow
def test_photographs_import_none_of_the_further_decoders(tmp_path):
    picture(0).save(tmp_path / "a.png")
    code = (
        "import sys; from ringdance.data.pixels.views import Decoding, Picture; "
        f"Picture(open('{tmp_path}/a.png', 'rb').read(), Decoding()).decode(); "
        "assert not {'tifffile', 'imagecodecs', 'pillow_heif', 'torch'} & set(sys.modules)"
    )
    launch(PYTHON, ("-c", code)).succeeded()
