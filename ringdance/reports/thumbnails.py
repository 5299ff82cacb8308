"""A network's inputs as pictures for people."""

import base64
import contextlib
import io
import math
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ringdance.data.transforms.augment import Preprocessing

SIDE = 128
"""A square picture's side. Other shapes get about the same area."""
_LONGEST_SIDE = 4 * SIDE
_CAPTION, _GAP = 16, 4
_LINE_HEIGHT, _LETTER_WIDTH, _MOST_LINES = 12, 5.8, 4


def to_picture(inputs: Tensor, steps: Preprocessing) -> Image.Image:
    """Draw one input of the network (C x H x W). Small ones keep their pixels visible."""
    colours = inputs.cpu().permute(1, 2, 0)
    if steps.mean and len(inputs) == 3:
        colours = colours * torch.tensor(steps.std) + torch.tensor(steps.mean)
    else:  # A user's own tensor, whose scale is unknown.
        colours = colours[..., :3] if len(inputs) >= 3 else colours[..., [0, 0, 0]]
        colours = (colours - colours.min()) / (colours.max() - colours.min()).clamp(min=1e-12)
    picture = Image.fromarray((255 * colours).round().clamp(0, 255).byte().numpy())
    scale = min(SIDE / math.sqrt(picture.width * picture.height), _LONGEST_SIDE / max(picture.size))
    width, height = (max(1, round(side * scale)) for side in picture.size)
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    return picture.resize((width, height), resampling)


def data_address(content: bytes, kind: str) -> str:
    """Return the URL by which a page holds an image file of this `kind`, such as jpeg."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture_address(picture: Image.Image) -> str:
    """Return the `data_address` of a picture."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=88)
    return data_address(file.getvalue(), "jpeg")


def contact_sheet(pictures: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    """Lay out the pictures in rows, each above its caption. A caption may have a few lines."""
    widest = max(picture.width for picture in pictures)
    tallest = max(picture.height for picture in pictures)
    letters = int(max(SIDE, widest) / _LETTER_WIDTH)
    texts = [_fitted(caption, letters) for caption in captions]
    further_lines = max(map(len, texts)) - 1
    width = max(SIDE, widest) + _GAP
    height = tallest + _CAPTION + further_lines * _LINE_HEIGHT + _GAP
    # Wide pictures get fewer columns, so that the sheet stays about square.
    across = min(len(pictures), math.ceil(math.sqrt(len(pictures) * tallest / max(SIDE, widest))))
    size = (across * width + _GAP, math.ceil(len(pictures) / across) * height + _GAP)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    with contextlib.suppress(OSError):  # Pillow's own font has few letters beyond ASCII.
        pen.font = ImageFont.truetype("DejaVuSans.ttf", 10)
    for number, (picture, lines) in enumerate(zip(pictures, texts, strict=True)):
        left, top = _GAP + number % across * width, _GAP + number // across * height
        sheet.paste(picture, (left, top))
        for row, line in enumerate(lines):
            pen.text((left, top + tallest + 2 + row * _LINE_HEIGHT), line, "black")
    return sheet


def _fitted(caption: str, letters: int) -> list[str]:
    """Return the caption's lines, cut to a picture's width. The last counts those left out."""
    lines = [line[:letters] for line in caption.split("\n")]
    if len(lines) <= _MOST_LINES:
        return lines
    shown = lines[: _MOST_LINES - 1]
    return [*shown, f"and {len(lines) - len(shown)} more"]
