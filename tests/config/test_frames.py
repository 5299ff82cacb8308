"""The settings of the input's shape, and how a recipe is fitted to them."""

from pathlib import Path

import pytest

from ringdance.config.files import format_config
from ringdance.config.flags import parse_flags
from ringdance.config.frames import frame_of, size_with_weights, train_frames
from ringdance.config.keywords import flags_from_keywords
from ringdance.config.recipe_fit import Hints
from ringdance.config.resolve import Ranks, combine_typed, resolve_new, resolve_resumed
from utils import UserError


def typed(flags):
    return combine_typed(parse_flags(flags.split()))


def resolved(flags, **published):
    return resolve_new(typed(flags), Ranks(1), Hints(published=published))


def test_every_way_of_giving_two_sides_means_the_same():
    Path("text.toml").write_text('image_size = "96x384"')
    Path("list.toml").write_text("image_size = [96, 384]")
    Path("width.toml").write_text("image_width = 384")
    Path("stored.toml").write_text(format_config(resolved("--image-size 96x384").settings))
    for flags in (
        *("--image-size 96x384", "--image-size 96X384", "--image-size 96,384"),
        *("--image-size 96 --image-width 384", "--image-size 96x384 --image-width 384"),
        *("--config text.toml", "--config list.toml", "--config stored.toml"),
        "--config width.toml --image-size 96",
    ):
        assert resolved(flags).settings.input_size == (96, 384), flags
    assert combine_typed(flags_from_keywords({"image_size": (96, 384)})) == typed(
        "--image-size 96x384"
    )
    assert resolved("--config text.toml --image-size 64").settings.input_size == 64
    assert resolved("--image-size 64x64").settings == resolved("--image-size 64").settings


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--image-size 96x", "such as 96x384"),
        ("--image-size 96x384x3", "such as 96x384"),
        ("--image-size 4x384", "from 8 to 2,048"),
        ("--image-size 96x4096", "from 8 to 2,048"),
        ("--image-size 96x384 --image-width 200", "another width"),
    ],
)
def test_an_unfit_size_is_refused(flags, phrase):
    with pytest.raises(UserError, match=phrase):
        typed(flags)


@pytest.mark.parametrize(
    ("begun", "same", "other"),
    [("96x384", "96x384", "96x96"), ("96x384", "96", "384x96"), ("96", "96x96", "96x384")],
)
def test_a_resume_may_repeat_the_size_but_not_change_it(begun, same, other):
    stored = resolved(f"--image-size {begun}")
    again = resolve_resumed(stored, typed(f"--image-size {same}"), Ranks(1))
    assert (again.settings, again.notes) == (stored.settings, [])
    with pytest.raises(UserError, match=f"--image-size {begun}, which cannot change"):
        resolve_resumed(stored, typed(f"--image-size {other}"), Ranks(1))


def test_a_recipes_other_sizes_follow_the_height():
    settings = resolved("--recipe imagenet-fast --image-size 128x512").settings
    assert [frame.shape for frame in train_frames(settings)] == [(80, 320), (96, 384)]
    assert settings.val_resize == 146


@pytest.mark.parametrize("mode", ["squash", "pad"])
def test_a_recipe_and_weights_cut_little_from_the_whole_picture(mode):
    flags = f"--recipe imagenet --resize-mode {mode}"
    run = resolved(flags, image_size=224, val_resize=232)
    assert (run.settings.val_resize, run.settings.min_crop_area) == (None, 0.8)
    assert "--min-crop-area 0.08" in run.notes[0]
    own = resolved(f"{flags} --min-crop-area 0.08")
    assert (own.settings.min_crop_area, own.notes) == (0.08, [])


@pytest.mark.parametrize(
    ("flags", "size"), [("", (96, 384)), ("--image-size 64", 64), ("--image-width 200", (96, 200))]
)
def test_weights_bring_their_shape_unless_one_is_typed(flags, size):
    published = {"image_size": 96, "image_width": 384, "resize_mode": "pad"}
    settings = resolved(flags, **published).settings
    assert settings.input_size == size and frame_of(settings).mode == "pad"
    assert size_with_weights(resolved(flags).settings, typed(flags), published) == size


def test_a_typed_val_resize_replaces_the_mode_of_the_weights():
    run = resolved("--val-resize 256", image_size=224, resize_mode="squash")
    assert (run.settings.resize_mode, run.settings.val_resize) == ("crop", 256)
    assert "--resize-mode squash" in run.notes[0]
