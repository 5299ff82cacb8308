"""The settings of the input's shape: --image-size HxW, --image-width and --resize-mode."""

import re
from collections.abc import Mapping
from typing import Any

from ringdance.config.ranges import quoted
from ringdance.config.settings import Overrides, Settings
from ringdance.data.pixels.frames import Frame
from ringdance.utils import UserError

_TWO_SIDES = re.compile(r"\s*(\d+)\s*[xX\N{MULTIPLICATION SIGN},]\s*(\d+)\s*")


def frame_of(settings: Settings) -> Frame:
    """Return the shape of validation's inputs, with the resize mode."""
    width = settings.image_width or settings.image_size
    return Frame(settings.image_size, width, settings.resize_mode)


def train_frames(settings: Settings) -> tuple[Frame, Frame]:
    """Return the shapes of the first and of the last training inputs."""
    frame, final = frame_of(settings), settings.train_size or settings.image_size
    return frame.at(settings.start_size or final), frame.at(final)


def with_separate_sides(layer: Mapping[str, Any], file: str | None) -> Overrides:
    """Turn an image_size of two sides, as text or as a list, into image_size and image_width."""
    sides = size = layer.get("image_size")
    match = _TWO_SIDES.fullmatch(size) if isinstance(size, str) else None
    if match:
        sides = match.groups()
    if not isinstance(sides, list | tuple) or len(sides) != 2:
        return dict(layer)
    height, width = sides
    other = layer.get("image_width")
    if other is not None and quoted(other).strip("'") != quoted(width).strip("'"):
        size_name = f"image_size in {file}" if file else "--image-size"
        width_name = "image_width" if file else "--image-width"
        raise UserError(
            f"{size_name} is {quoted(size)}, and {width_name} gives another width.\n"
            f"Leave out {width_name}."
        )
    return {**layer, "image_size": height, "image_width": width}


def without_replaced_width(below: Overrides, above: Overrides) -> Overrides:
    """An image size replaces both sides of an earlier one, so that one number means a square."""
    if "image_size" in below and "image_size" in above:
        return {name: value for name, value in below.items() if name != "image_width"}
    return below


def size_with_weights(
    settings: Settings, typed: Overrides, published: Mapping[str, Any]
) -> int | tuple[int, int]:
    """Return `Settings.input_size` as it will be once the weights have brought their own."""
    sides = {name: published[name] for name in ("image_size", "image_width") if name in published}
    sides = without_replaced_width(sides, typed) | typed
    height = sides.get("image_size") or settings.image_size
    width = sides.get("image_width") or height
    return height if width == height else (height, width)
