"""Pictures and inputs that are not square, against Pillow and torchvision."""

from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import functional as reference

from ringdance.data.crop_notes import crop_notes
from ringdance.data.files.file_list import Location
from ringdance.data.pixels.decoding import Picture
from ringdance.data.pixels.views import Renderer, Rendering, View
from ringdance.data.readers.source import Source, find_files
from ringdance.data.transforms.augment import Augmentation, Preprocessing
from ringdance.data.transforms.mixing import Mixing
from tests.data.test_loader import LEVEL, needs_dali
from tests.support.pictures import assert_same_feed, everything, picture, write_splits

MODES = ("crop", "squash", "pad")
BILINEAR = Image.Resampling.BILINEAR
UNNORMALISED = "--mean 0,0,0 --std 1,1,1"


def by_pillow(image, mode, height, width):
    if mode == "squash":
        return np.asarray(image.resize((width, height), BILINEAR))
    fit = ImageOps.pad if mode == "pad" else ImageOps.fit
    return np.asarray(fit(image, (width, height), BILINEAR))


def difference(ours, expected):
    assert ours.shape == expected.shape
    return np.abs(ours.astype(float) - expected)


def rendered(source, rendering, keys=(None,)):
    images, failures = Renderer.for_batches(rendering)([View(source, key) for key in keys])
    assert not failures
    return images


def as_bytes(inputs):
    return (255 * inputs.permute(0, 2, 3, 1)).round().numpy()


def ramps(height, width):
    """Red tells each pixel's column and green its row, from 0 to 255. Blue is always 255."""
    green, red = np.meshgrid(*(np.linspace(0, 255, n) for n in (height, width)), indexing="ij")
    return np.stack([red, green, np.full_like(red, 255)], -1).round().astype(np.uint8)


@pytest.mark.parametrize("mode", ["squash", "pad"])
@pytest.mark.parametrize("shape", [(32, 32), (24, 97), (50, 20)])
@pytest.mark.parametrize("size", [(320, 80), (61, 203), (90, 90), (9, 7)])
def test_validation_shows_the_whole_picture_as_pillow_does(mode, shape, size):
    image = picture(0, size)
    image.save("picture.png")
    rendering = Rendering(shape[0], shape[0], resize_mode=mode, width=shape[1])
    for source in (Location("picture.png"), np.asarray(image)):
        ours = rendered(source, rendering)[0]
        assert difference(ours, by_pillow(image, mode, *shape)).max() <= 2


@pytest.mark.parametrize(
    ("size", "resized"), [((600, 100), (30, 180)), ((200, 150), (90, 120)), ((40, 90), (270, 120))]
)
def test_a_crop_that_is_not_square_is_torchvisions(size, resized):
    image = picture(1, size)
    expected = reference.center_crop(reference.resize(image, resized), (24, 96))
    ours = rendered(np.asarray(image), Rendering(30, 24, width=96))[0]
    assert difference(ours, np.asarray(expected)).max() <= 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(1, 3000), (3000, 1), (1, 1)])
def test_a_line_of_pixels_gives_a_view(mode, shape):
    line = np.full((*shape, 3), 200, np.uint8)
    rendering = Rendering(8, 8, min_crop_area=0.08, resize_mode=mode, width=40)
    assert all(view.max() == 200 for view in rendered(line, rendering, (None, 1, 2, 3)))


@pytest.mark.parametrize(("mode", "factor"), [("squash", 4), ("pad", 8)])
def test_a_large_jpeg_is_decoded_at_a_reduced_size(mode, factor, monkeypatch):
    picture(2, (803, 201)).save("strip.jpg", quality=95)
    factors, decode = [], Picture.decode

    def watched(*arguments):
        pixels, used = decode(*arguments)
        factors.append(used)
        return pixels, used

    monkeypatch.setattr(Picture, "decode", watched)
    ours = rendered(Location("strip.jpg"), Rendering(32, 32, resize_mode=mode))[0]
    assert factors == [factor]
    assert difference(ours, by_pillow(Image.open("strip.jpg"), mode, 32, 32)).mean() < 1.5


@pytest.mark.parametrize(("mode", "width"), [("squash", 48), ("pad", 48), ("crop", 192)])
def test_random_crops_of_a_strip_cover_it_as_those_of_a_square_would(mode, width):
    rendering = Rendering(48, 48, min_crop_area=0.3, resize_mode=mode, width=width)
    square = Rendering(48, 48, min_crop_area=0.3)
    ours, expected = (
        [one.box(across, 400, Random(key)) for key in range(200)]
        for one, across in ((rendering, 1600), (square, 400))
    )
    # A box that only just fits may be drawn again for one of the two.
    is_same = np.abs(np.array(ours) / [4, 1, 4, 1] - np.array(expected)).max(1) < 3
    assert is_same.mean() > 0.95


def test_a_padded_random_crop_is_never_distorted_or_empty():
    rendering = Rendering(200, 200, min_crop_area=0.08, resize_mode="pad")
    for view in rendered(ramps(200, 800), rendering, range(20)):
        shown = view[view[:, 100, 2] == 255].astype(float)
        columns, rows = np.ptp(shown[..., 0]) * 800 / 255, np.ptp(shown[..., 1]) * 200 / 255
        assert columns / rows == pytest.approx(200 / len(shown), rel=0.08)


@pytest.mark.parametrize("mode", MODES)
def test_an_augmentation_that_changes_the_shape_is_fitted_by_the_mode(mode):
    other = picture(3, (32, 64))
    rendering = Rendering(16, 16, augment=lambda *_: np.asarray(other), resize_mode=mode, width=32)
    ours = rendered(ramps(20, 20), rendering, [0])[0]
    assert difference(ours, by_pillow(other, mode, 16, 32)).max() <= 2


@pytest.mark.parametrize(("ours", "theirs"), [("zeros", "constant"), ("reflect", "reflect")])
def test_shifts_and_mirrors_of_a_wide_batch_are_torchvisions(ours, theirs):
    images = torch.randint(256, (30, 6, 17, 3), dtype=torch.uint8)
    augmentation = Augmentation(3, ours, "random")
    draws = augmentation.draw(0, 0, 30)
    results = augmentation.apply(images, draws)
    for image, result, (row, column, mirrored) in zip(images, results, draws.tolist(), strict=True):
        padded = reference.pad(image.permute(2, 0, 1), 3, padding_mode=theirs)
        expected = reference.crop(padded, 3 + row, 3 + column, 6, 17)
        assert torch.equal(result.permute(2, 0, 1), expected.flip(-1) if mirrored else expected)


@pytest.mark.parametrize("shape", [(12, 60), (60, 12)])
def test_erasing_and_cutout_reach_all_of_a_strip(shape):
    for mixing in (Mixing(cutout=5), Mixing(erase_prob=1)):
        inputs = torch.ones(1000, 1, *shape)
        mixing.erase_(inputs, 0, 0, np.arange(1000))
        erased = inputs[:, 0] == 0
        assert erased.any(0).float().mean() > 0.99
        if mixing.cutout:
            assert (erased.sum((1, 2)) == 25).all() and (erased.any(1).sum(1) == 5).all()
        else:
            assert erased.float().mean() == pytest.approx((0.02 + 0.33) / 2, abs=0.02)


def test_the_description_holds_the_mode_the_width_and_the_colour():
    steps = Preprocessing(24, (0, 0, 0), (1, 1, 1), 24, resize_mode="pad", image_width=96)
    described = steps.describe()
    assert (described["resize_mode"], described["image_width"]) == ("pad", 96)
    assert Preprocessing.from_description(described) == steps
    corner = rendered(ramps(9, 9), steps.rendering(100))[0, 0, 0]
    assert corner.tolist() == described["pad_colour"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(200, 100), (60, 30)], ids=["on disk", "in memory"])
def test_a_run_is_fed_what_pillow_makes(mode, size):
    data = write_splits("data", train=2, val=1, size=size, suffix=".png")
    flags = f"--image-size 20x60 --resize-mode {mode} --flip none --crop-padding 0"
    if mode == "crop":
        flags += " --val-resize 20"
    _, feed = everything(data, flags, UNNORMALISED, "--min-crop-area 1")
    for split in ("train", "val"):
        files = sorted(data.glob(f"{split}/*/*"))
        expected = [by_pillow(Image.open(file), mode, 20, 60) for file in files]
        for ours in as_bytes(feed[split][0]):
            # Small images are resized twice, which softens the edge of the padding.
            assert min(difference(ours, one).mean() for one in expected) < 2.5


def test_workers_feed_the_same_at_each_size_of_a_growing_run(photos):
    flags = (
        "--recipe imagenet-v2 --image-size 32x80 --resize-mode pad --start-size 16 --train-size 48 "
        "--epochs 2 --growth-epochs 1,1 --crop-padding 3 --cutout 4"
    )
    first, last = (everything(photos, flags, "-j 0", epoch=epoch) for epoch in (0, 1))
    assert first[1]["train"][0].shape[2:] == (16, 40)
    assert last[1]["train"][0].shape[2:] == (48, 120)
    assert last[1]["val"][0].shape[2:] == (32, 80)
    assert_same_feed(last, everything(photos, flags, "-j 2", epoch=1))


@needs_dali
@pytest.mark.parametrize("mode", MODES)
def test_dali_feeds_the_same_views(photos, mode):
    flags = f"--image-size 48x111 --resize-mode {mode} --min-crop-area 0.5"
    ours, dalis = (everything(photos, flags, f"--loader {n}")[1] for n in ("standard", "dali"))
    for split in ("train", "val"):
        errors = (ours[split][0] - dalis[split][0]).abs().mean((1, 2, 3)) / LEVEL
        assert 0 < errors.max() < 3


def notes_for(sizes, rendering=None):
    for number, size in enumerate(sizes):
        folder = Path("data", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size).save(folder / f"{number}.png")
    return crop_notes(find_files(Source(Path("data"))), rendering or Rendering(256, 224))


@pytest.mark.parametrize(
    ("sizes", "rendering"),
    [
        ([(120, 90), (90, 120), (150, 100), (100, 150)], None),
        ([(120, 90)] * 9 + [(400, 90)], None),
        ([(320, 80)] * 2, Rendering(32, 32, resize_mode="squash")),
        ([(320, 80)] * 2, Rendering(32, 32, width=112)),
    ],
)
def test_nothing_is_said_where_little_is_cut(sizes, rendering):
    assert notes_for(sizes, rendering) == ()


@pytest.mark.parametrize(
    ("sizes", "rendering", "phrases"),
    [
        ([(320, 80)] * 4, Rendering(32, 32), ["4:1", "75%", "squash or pad", "size 16x64"]),
        ([(20, 60)] * 2, None, ["1:3", "74%", "--image-size 384x128"]),
        ([(90, 90)] * 2, Rendering(32, 32, width=128), ["1:1", "75%", "--image-size 64 "]),
    ],
)
def test_the_note_names_the_ratio_the_loss_and_the_remedies(sizes, rendering, phrases):
    (note,) = notes_for(sizes, rendering)
    assert [phrase for phrase in phrases if phrase not in note] == []


def test_no_size_is_offered_for_pictures_of_both_orientations():
    (note,) = notes_for([(300, 100), (100, 300), (300, 100), (100, 100)])
    assert "3 of 4" in note and "--image-size" not in note
