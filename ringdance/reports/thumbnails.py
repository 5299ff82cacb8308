"""A network's inputs as pictures for people."""

import contextlib
import math
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ringdance.data.transforms.augment import Preprocessing

SIDE = 128
_CAPTION, _GAP, _CAPTION_LETTERS = 16, 4, 22


def to_picture(inputs: Tensor, steps: Preprocessing) -> Image.Image:
    """Draw one input of the network (C x H x W). Small ones keep their pixels visible."""
    colours = inputs.cpu().permute(1, 2, 0)
    if steps.mean and len(inputs) == 3:
        colours = colours * torch.tensor(steps.std) + torch.tensor(steps.mean)
    else:  # A user's own tensor, whose scale is unknown.
        colours = colours[..., :3] if len(inputs) >= 3 else colours[..., [0, 0, 0]]
        colours = (colours - colours.min()) / (colours.max() - colours.min()).clamp(min=1e-12)
    picture = Image.fromarray((255 * colours).round().clamp(0, 255).byte().numpy())
    resampling = Image.Resampling.NEAREST if picture.width < SIDE else Image.Resampling.LANCZOS
    return picture.resize((SIDE, SIDE), resampling)


def contact_sheet(pictures: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    across = math.ceil(len(pictures) ** 0.5)
    width, height = SIDE + _GAP, SIDE + _CAPTION + _GAP
    size = (across * width + _GAP, math.ceil(len(pictures) / across) * height + _GAP)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    with contextlib.suppress(OSError):  # Pillow's own font has few letters beyond ASCII.
        pen.font = ImageFont.truetype("DejaVuSans.ttf", 10)
    for number, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        left, top = _GAP + number % across * width, _GAP + number // across * height
        sheet.paste(picture, (left, top))
        pen.text((left, top + SIDE + 2), caption[:_CAPTION_LETTERS], "black")
    return sheet
