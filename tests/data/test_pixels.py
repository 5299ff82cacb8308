"""Decoding, cropping and resizing, against Pillow and torchvision."""

import io
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import autoaugment

from ringdance.data.pixels import resizing
from ringdance.data.pixels.crops import Box, centre_box, random_box
from ringdance.data.pixels.decoding import BrokenImage, Decoding, Picture
from ringdance.data.pixels.trivial_augment import OPERATIONS, trivial_augment
from tests.support.pictures import encoded, picture

ORIGINAL = picture(0)
ORIENTATION = 0x0112


def decode(content, **options):
    return Picture(content, Decoding(**options)).decode()[0].astype(int)


def mean_error(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).mean()


@pytest.mark.parametrize(
    ("kind", "mode", "options", "tolerance"),
    [
        ("JPEG", "RGB", {"quality": 95}, 2),
        ("JPEG", "RGB", {"quality": 95, "progressive": True}, 2),
        ("JPEG", "CMYK", {"quality": 95}, 2),
        ("JPEG", "L", {"quality": 95}, 1),
        ("PNG", "RGB", {}, 0),
        ("PNG", "RGBA", {}, 0),
        ("PNG", "P", {}, 0),
        ("PNG", "LA", {}, 0),
        ("PNG", "1", {}, 0),
        ("GIF", "P", {}, 0),
        ("BMP", "RGB", {}, 0),
        ("TIFF", "CMYK", {}, 0),
        ("WEBP", "RGB", {"lossless": True}, 0),
    ],
)
def test_each_kind_of_file_gives_three_channels(kind, mode, options, tolerance):
    image = ORIGINAL.convert(mode)
    assert mean_error(decode(encoded(image, kind, **options)), image.convert("RGB")) <= tolerance


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_a_16_bit_ramp_keeps_its_levels(kind):
    ramp = Image.fromarray(np.linspace(0, 65535, 1024).astype(np.uint16)[None].repeat(2, 0))
    assert np.unique(decode(encoded(ramp, kind))).tolist() == list(range(256))


def test_transparent_areas_are_white():
    red = Image.new("RGBA", (2, 1), (200, 0, 0, 0))
    red.putpixel((1, 0), (200, 0, 0, 128))
    assert decode(encoded(red, "PNG")).tolist() == [[[255, 255, 255], [227, 127, 127]]]
    assert decode(encoded(Image.new("LA", (1, 1)), "PNG")).min() == 255
    assert decode(encoded(Image.new("P", (1, 1)), "PNG", transparency=0)).min() == 255


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_all_orientations_are_upright(kind, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    content = encoded(ORIGINAL, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    found = Picture(content, Decoding())
    assert (found.width, found.height) == upright.size == ((90, 120), (120, 90))[orientation < 5]
    assert mean_error(found.decode()[0], upright) == 0
    box = Box(10, 20, 80, 70)
    small = resizing.decode_box(Picture(content, Decoding()), box, (16, 16), "bilinear")
    assert mean_error(small, upright.resize((16, 16), Image.Resampling.BILINEAR, box)) < 2
    if kind != "TIFF":
        assert mean_error(decode(content, exif_rotation=False), ORIGINAL) < 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_broken_exif_and_trailing_bytes_change_nothing(exif):
    clean = decode(encoded(ORIGINAL))
    assert (decode(encoded(ORIGINAL, exif=exif)) == clean).all()
    assert (decode(encoded(ORIGINAL) + b"a phone's video") == clean).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "no image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "PostScript"),
        (encoded(ORIGINAL)[:-300], "truncated"),
        (encoded(ORIGINAL, "PNG")[:-300], "truncated"),
    ],
    ids=["empty", "page", "postscript", "short jpeg", "short png"],
)
def test_a_broken_file_is_noticed_even_by_a_box_at_its_top(content, cause):
    with pytest.raises(BrokenImage, match=cause):
        resizing.decode_box(Picture(content, Decoding()), Box(0, 0, 8, 8), (8, 8), "bilinear")


def test_a_huge_image_is_refused_by_its_header():
    header = b"P5 20000 20000 255 and no pixels"
    with pytest.raises(BrokenImage, match="20,000 x 20,000 pixels, more than --max-pixels"):
        Picture(header, Decoding())
    assert Picture(header, Decoding(max_pixels=400_000_000)).width == 20_000


def test_random_damage_gives_pixels_or_a_named_cause():
    random, outcomes = Random(0), set()
    for content in [encoded(ORIGINAL, kind) for kind in ("JPEG", "PNG", "WEBP", "BMP")] * 100:
        damaged = bytearray(content)
        for _ in range(3):
            damaged[
                random.randrange(random.choice([40, 700, len(content)]) % len(content) or 9)
            ] = random.randrange(256)
        try:
            found = Picture(bytes(damaged), Decoding(max_pixels=10**6))
            box = random_box(found.width, found.height, 0.08, random)
            outcomes.add(resizing.decode_box(found, box, (16, 16), "bilinear").shape)
        except BrokenImage:
            outcomes.add("broken")
    assert outcomes == {(16, 16, 3), "broken"}


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (225, 224), (97, 61), (1, 300)])
@pytest.mark.parametrize(("resize", "interpolation"), [(256, "bilinear"), (235, "bicubic")])
@pytest.mark.parametrize("simd", [resizing.simd, None], ids=["default", "pillow"])
def test_validation_sees_what_torchvision_would(size, resize, interpolation, simd, monkeypatch):
    monkeypatch.setattr(resizing, "simd", simd)
    noise = np.random.default_rng(0).integers(64, 192, (size[1], size[0], 3), np.uint8)
    content = encoded(Image.fromarray(noise))
    mode = transforms.InterpolationMode(interpolation)
    steps = transforms.Compose([transforms.Resize(resize, mode), transforms.CenterCrop(224)])
    box = centre_box(*size, resize, 224)
    ours = resizing.decode_box(Picture(content, Decoding()), box, (224, 224), interpolation)
    assert np.abs(ours.astype(int) - np.asarray(steps(Image.open(io.BytesIO(content))))).max() <= 2


def test_no_more_is_decoded_than_the_box_needs_and_the_result_is_the_same():
    noise = np.random.default_rng(0).integers(0, 256, (603, 801, 3), np.uint8)
    content, random = encoded(Image.fromarray(noise)), Random(0)
    pixels, factor = Picture(content, Decoding()).decode(shrink=4.5, rows=200)
    assert (pixels.shape, factor) == ((50, 201, 3), 4)
    for size in (32, 64, 128, 224) * 5:
        box = random_box(801, 603, 0.08, random)
        # The trailing byte sends it through Pillow, which decodes every row.
        stopped, whole = (
            resizing.decode_box(Picture(file, Decoding()), box, (size, size), "bicubic")
            for file in (content, content + b"\0")
        )
        assert (stopped == whole).all()


@pytest.mark.parametrize("size", [(500, 375), (600, 40)])
def test_random_boxes_have_torchvisions_distribution(size):
    torch.manual_seed(0)
    image, draw = Image.new("L", size), transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    boxes = [random_box(*size, 0.08, Random(key)) for key in range(3000)]
    ours = np.array([(box.top, box.left, box.height, box.width) for box in boxes])
    assert ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.001


@pytest.mark.parametrize("level", [0, 7, 30])
def test_trivial_augment_has_torchvisions_operations(level):
    space = transforms.TrivialAugmentWide()._augmentation_space(31)
    assert list(OPERATIONS) == list(space)
    for name, (magnitudes, signed) in space.items():
        for sign in (1, -1):
            magnitude = magnitudes[level].item() if magnitudes.ndim else 0.0
            magnitude *= sign if signed else 1
            bilinear = transforms.InterpolationMode.BILINEAR
            theirs = autoaugment._apply_op(ORIGINAL, name, magnitude, bilinear, None)
            assert mean_error(OPERATIONS[name](ORIGINAL, sign * level / 30), theirs) < 0.3, name


def test_trivial_augment_depends_on_its_key_alone():
    pixels = np.asarray(ORIGINAL)
    results = [trivial_augment(pixels, Random(key % 50)).tobytes() for key in range(100)]
    assert results[:50] == results[50:]
    assert len(set(results)) > 30
