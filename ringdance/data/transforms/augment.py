"""Augmentation and preprocessing, a batch at a time, on the device that holds the images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.order import Draw, integers_at
from ringdance.data.pixels.decoding import BACKGROUND, READING_VERSION, Decoding
from ringdance.data.pixels.frames import PAD_COLOUR, Frame, ResizeMode
from ringdance.data.pixels.resizing import Interpolation
from ringdance.data.pixels.views import Rendering
from ringdance.utils import UserError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Augmentation:
    """A random crop of the padded image, then a mirror.

    An `alternating` flip gives each image a random side once, and the other side in every second
    epoch. No image then repeats its view in consecutive epochs, which helps short runs.
    """

    crop_padding: int
    padding_mode: Literal["zeros", "reflect"]
    flip: Literal["random", "alternating", "none"]

    def draw(self, seed: int, epoch: int, count: int) -> Tensor:
        """For each sample (count x 3): its shift in rows, in columns, and 1 if it is mirrored."""
        return torch.from_numpy(self.draw_at(seed, epoch, np.arange(count)))

    def draw_at(self, seed: int, epoch: int, views: NDArray[np.int64]) -> NDArray[np.int64]:
        """As `draw`, for these views alone."""
        rows, columns = (
            integers_at(seed, epoch, draw, views, 2 * self.crop_padding + 1) - self.crop_padding
            for draw in (Draw.CROP_ROW, Draw.CROP_COLUMN)
        )
        if self.flip == "alternating":
            mirrored = integers_at(seed, 0, Draw.FLIP, views, 2) ^ (epoch % 2)
        else:
            mirrored = integers_at(seed, epoch, Draw.FLIP, views, 1 + (self.flip == "random"))
        return np.stack([rows, columns, mirrored], axis=-1)

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """`images` (N x H x W x 3), each shifted and mirrored as its row of `draws` says."""
        count, height, width = images.shape[:3]
        rows = torch.arange(height, device=images.device) + draws[:, 0:1]
        line = torch.arange(width, device=images.device)
        columns = torch.where(draws[:, 2:3] == 1, width - 1 - line, line) + draws[:, 1:2]
        source_rows, source_columns = _reflected(rows, height), _reflected(columns, width)
        first_rows = torch.arange(count, device=images.device)[:, None] * height
        pixels = ((first_rows + source_rows) * width)[:, :, None] + source_columns[:, None, :]
        result = images.reshape(-1, 3).index_select(0, pixels.view(-1)).view(images.shape)
        if self.padding_mode == "zeros":
            inside = (rows == source_rows)[:, :, None] & (columns == source_columns)[:, None, :]
            result.mul_(inside[..., None])
        return result


def _reflected(places: Tensor, size: int) -> Tensor:
    """Mirror the places that lie beyond either end of a line of `size` pixels."""
    return size - 1 - (size - 1 - places.abs()).abs()


@dataclass(frozen=True)
class Preprocessing:
    """What turns an RGB image into the network's input. It is stored with the weights.

    The shorter side is resized to `resize` (None: `image_size`), and the centre is cut out. Under
    the `resize_mode` squash or pad, the whole image is kept. With an `image_width`, the input is
    not square, and `image_size` and `resize` are heights.

    `tensor_shape` (C x H x W) is set if a user's `Dataset` gave float tensors, which reached the
    network as they were. The other fields then repeat what the user said of their transform, and
    `mean` and `std` are empty if they said nothing. Call `require_for_images` before using them.
    """

    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: int | None = None
    interpolation: Interpolation = "bilinear"
    exif_rotation: bool = True
    tensor_shape: tuple[int, ...] | None = None
    resize_mode: ResizeMode = "crop"
    image_width: int | None = None
    pixel_range: tuple[float, float] | None = None
    reading_version: int = READING_VERSION

    def decoding(self, max_pixels: int) -> Decoding:
        """Return how the run's files are decoded."""
        return Decoding(self.exif_rotation, max_pixels, self.pixel_range, self.reading_version)

    def rendering(self, max_pixels: int) -> Rendering:
        """Return how validation makes the network's input of a file."""
        return Rendering(
            resize=self.resize or self.image_size,
            crop=self.image_size,
            interpolation=self.interpolation,
            decoding=self.decoding(max_pixels),
            resize_mode=self.resize_mode,
            width=self.image_width,
        )

    @property
    def frame(self) -> Frame:
        """The shape that images are given, and how they get it."""
        return Frame(self.image_size, self.image_width or self.image_size, self.resize_mode)

    def summary_line(self) -> str:
        """Say what validation does to an image, for a run's opening lines."""
        frame, method = self.frame, self.interpolation
        if self.resize_mode == "squash":
            return f"validation squashes the whole image to {frame} ({method})"
        if self.resize_mode == "pad":
            return f"validation fits the whole image into {frame} ({method}) and pads it with black"
        resized = frame.at(self.resize or self.image_size)
        return f"validation resizes to {resized} ({method}) and cuts out {frame}"

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The channels, height and width of one input of the network."""
        return self.tensor_shape or (3, *self.frame.shape)

    def require_for_images(self) -> None:
        """Raise `UserError` unless it is known how an RGB image becomes the network's input."""
        if self.input_shape != (3, *self.frame.shape):
            shape = " x ".join(map(str, self.input_shape))
            raise UserError(
                f"The run was trained on tensors of {shape} from your own Dataset, and ringdance "
                "makes only square RGB inputs of images, unless a run has --image-size HxW.\n"
                "Prepare the inputs with your own transform, and give them to ringdance.evaluate "
                "or to the exported model."
            )
        if not (self.mean and self.std):
            raise UserError(
                "The run was trained on tensors that your own transform prepared, so ringdance "
                "does not know how to normalise an image for it.\nGive that transform's mean= and "
                "std= (--mean and --std). If it only scales to [0, 1], they are 0,0,0 and 1,1,1."
            )

    @classmethod
    def from_description(cls, steps: Mapping[str, Any]) -> Self:
        """Read what `describe` has written."""
        width = steps.get("image_width")
        return cls(
            image_size=steps["image_size"],
            mean=tuple(steps["mean"] or ()),
            std=tuple(steps["std"] or ()),
            resize=steps["resize"],
            interpolation=steps["interpolation"],
            exif_rotation=steps.get("exif_rotation", True),
            tensor_shape=tuple(steps.get("tensor_shape") or ()) or None,
            resize_mode=steps.get("resize_mode", "crop"),
            image_width=None if width == steps["image_size"] else width,
            pixel_range=tuple(steps.get("pixel_range") or ()) or None,
            reading_version=steps.get("reading_version", 1),
        )

    def describe(self) -> dict[str, Any]:
        """Return the steps as plain values, for a checkpoint or an exported model."""
        steps = {
            "image_size": self.image_size,
            "resize": self.resize or self.image_size,
            "crop": self.image_size,
            "interpolation": self.interpolation,
            "antialias": True,
            "mean": list(self.mean) or None,
            "std": list(self.std) or None,
            "exif_rotation": self.exif_rotation,
            "background": list(BACKGROUND),
            "resize_mode": self.resize_mode,
            "image_width": self.frame.width,
            "pixel_range": list(self.pixel_range or ()) or None,
            "reading_version": self.reading_version,
        }
        if self.resize_mode == "pad":
            steps["pad_colour"] = list(PAD_COLOUR)
        if self.tensor_shape:
            steps["tensor_shape"] = list(self.tensor_shape)
        return steps


class Preprocessor:
    """Normalises batches on one device. Images of another size are resized, and never cut."""

    def __init__(self, steps: Preprocessing, dtype: torch.dtype, device: torch.device) -> None:
        self.size, self._frame = steps.image_size, steps.frame
        self._statistics = torch.tensor([steps.mean, steps.std], dtype=dtype, device=device) * 255
        self._by_size: dict[int, Tensor] = {}

    def __call__(self, images: Tensor, size: int | None = None) -> Tensor:
        """Bytes (N x H x W x 3) become channels-last inputs that are `size` high.

        Floats (N x C x H x W) are a user's finished inputs, and keep their values.
        """
        if images.is_floating_point():
            # A copy, since the loader uses their memory again.
            return images.to(self._statistics.dtype, memory_format=torch.channels_last, copy=True)
        size, inputs = size or self.size, images.to(self._statistics.dtype)
        shape = self._frame.at(size).shape
        if inputs.shape[1:3] != shape:
            planes = inputs.permute(0, 3, 1, 2)
            planes = F.interpolate(planes, shape, mode="bilinear", antialias=True)
            inputs = planes.permute(0, 2, 3, 1).contiguous()
        if size not in self._by_size:
            # Repeated along a row of pixels: arithmetic over three values at a time is slow.
            self._by_size[size] = self._statistics.repeat(1, shape[1])
        mean, std = self._by_size[size]
        inputs.flatten(2).sub_(mean).div_(std)
        return inputs.permute(0, 3, 1, 2)
