"""Rendering views of images into a batch of bytes. This is the work of a loader's workers."""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

import numpy as np

from ringdance.data.files.file_list import FileReader, Location
from ringdance.data.pixels.crops import Box, centre_box, random_box
from ringdance.data.pixels.decoding import BrokenImage, Decoding, Picture, Pixels
from ringdance.data.pixels.frames import PAD_COLOUR, Frame, ResizeMode
from ringdance.data.pixels.resizing import Interpolation, decode_box, resize_box
from ringdance.data.pixels.trivial_augment import trivial_augment
from ringdance.data.pixels.warp import random_warp
from ringdance.data.seeding import keeping_random_state

Failures = dict[int, str]
"""The cause, for each row whose image is broken."""


class View(NamedTuple):
    """`key` seeds the augmentation. Without one, the view is validation's."""

    source: Location | Pixels
    key: int | None = None
    mirrored: bool = False


@dataclass(frozen=True)
class Rendering:
    """Validation's box is the centre `crop` of the shorter side's `resize`.

    With a `width`, the views are not square, and those two are heights. Under the modes squash
    and pad, validation's box is the whole image.

    `augment` is a user's function of a training view's pixels and key.
    """

    resize: int
    crop: int
    interpolation: Interpolation = "bilinear"
    min_crop_area: float = 1.0
    trivial_augment: bool = False
    decoding: Decoding = field(default_factory=Decoding)
    augment: Callable[[Pixels, int], Pixels] | None = None
    resize_mode: ResizeMode = "crop"
    width: int | None = None
    warp: float = 0.0

    @classmethod
    def into(cls, frame: Frame, decoding: Decoding) -> "Rendering":
        """Make one that only brings images to the shape of `frame`."""
        height, width, mode = frame
        return cls(height, height, decoding=decoding, resize_mode=mode, width=width)

    @property
    def frame(self) -> Frame:
        """The shape of validation's views. Training's have the same proportions."""
        return Frame(self.crop, self.width or self.crop, self.resize_mode)

    def image_shape(self, height: int) -> tuple[int, int, int]:
        """Return the shape (H x W x 3) of a view of this height."""
        return (*self.frame.at(height).shape, 3)

    @property
    def is_plain(self) -> bool:
        """Whether an image of the right proportions is only resized, as a device can do."""
        is_augmented = self.min_crop_area < 1 or self.warp or self.trivial_augment or self.augment
        return not is_augmented and (self.resize, self.interpolation) == (self.crop, "bilinear")

    def box(self, width: int, height: int, random: Random | None) -> Box:
        """Return the part of an image that a view shows. Validation has no `random`."""
        is_whole = self.resize_mode != "crop"
        if random and self.min_crop_area < 1:
            # A box has about the proportions of validation's, and is distorted or padded as that.
            aspect = width / height if is_whole else self.frame.aspect
            return random_box(width, height, self.min_crop_area, random, aspect)
        if is_whole:
            return Box(0, 0, width, height)
        return centre_box(width, height, self.resize, self.crop, self.width)


class Renderer:
    """Turns files or pixels into the views that a `Rendering` describes."""

    def __init__(self, rendering: Rendering) -> None:
        self.rendering = rendering
        self._reader = FileReader()

    @classmethod
    def for_batches(cls, rendering: Rendering) -> Callable[[list[View]], tuple[Pixels, Failures]]:
        """A job for workers, which gives new arrays at validation's size."""
        renderer = cls(rendering)

        def job(views: list[View]) -> tuple[Pixels, Failures]:
            images = np.empty((len(views), *rendering.image_shape(rendering.crop)), np.uint8)
            return images, renderer.render_all(views, images)

        return job

    def render_all(self, views: Sequence[View], images: Pixels) -> Failures:
        """Fill `images` (N x H x W x 3) with the views."""
        failures = {}
        with keeping_random_state() if self.rendering.augment else contextlib.nullcontext():
            for row, view in enumerate(views):
                try:
                    self.render(view, images[row])
                except BrokenImage as cause:
                    failures[row] = str(cause)
        return failures

    def open(self, location: Location) -> Picture:
        """Read a file and its header. Raises `BrokenImage` if either fails."""
        return Picture(self._reader.read(location), self.rendering.decoding)

    def render(self, view: View, image: Pixels) -> None:
        """Fill `image` with one view. A user's augmentation reseeds the global generators."""
        rendering = self.rendering
        frame = Frame(image.shape[0], image.shape[1], rendering.resize_mode)
        random = None if view.key is None else Random(view.key)
        if isinstance(view.source, Location):
            picture = self.open(view.source)
            box = rendering.box(picture.width, picture.height, random)
            pixels = self._framed(picture, box, frame)
        else:
            box = rendering.box(view.source.shape[1], view.source.shape[0], random)
            pixels = self._framed(view.source, box, frame)
        if random and rendering.warp:
            pixels = random_warp(pixels, rendering.warp, random)
        if random and rendering.trivial_augment:
            pixels = trivial_augment(pixels, random)
        if view.key is not None and rendering.augment:
            pixels = rendering.augment(pixels, view.key)
            if pixels.shape != image.shape:
                plain = Rendering.into(frame, rendering.decoding)
                box = plain.box(pixels.shape[1], pixels.shape[0], None)
                pixels = self._framed(pixels, box, frame)
        if view.mirrored:
            for channel in range(3):  # Several times faster than reversing triples of bytes.
                image[..., channel] = pixels[:, ::-1, channel]
        else:
            image[:] = pixels

    def _framed(self, source: Picture | Pixels, box: Box, frame: Frame) -> Pixels:
        """Resize `box` of an image, and pad it if it does not fill the frame."""
        rows, columns = frame.filled_shape(box.height, box.width)
        if isinstance(source, Picture):
            pixels = decode_box(source, box, (columns, rows), self.rendering.interpolation)
        else:
            pixels = resize_box(source, box, (columns, rows), self.rendering.interpolation)
        if (rows, columns) == frame.shape:
            return pixels
        padded = np.empty((*frame.shape, 3), np.uint8)
        padded[:] = np.tile(np.array(PAD_COLOUR, np.uint8), (frame.width, 1))  # Row by row is fast.
        top, left = frame.corner(rows, columns)
        padded[top : top + rows, left : left + columns] = pixels
        return padded


class Chunk(NamedTuple):
    """Some rows of a batch, which begin at byte `offset` of the shared memory.

    `size` is the height of its images.
    """

    views: list[Any]
    size: int
    offset: int


class ChunkRenderer:
    """Renders into the memory behind the descriptor `memory`, which the rank has mapped too."""

    def __init__(self, rendering: Rendering, memory: int) -> None:
        self._renderer = Renderer(rendering)
        self._bytes = np.frombuffer(mmap.mmap(memory, 0), np.uint8)

    def __call__(self, chunk: Chunk) -> Failures:
        shape = (len(chunk.views), *self._renderer.rendering.image_shape(chunk.size))
        images: Pixels = np.ndarray(shape, np.uint8, self._bytes, chunk.offset)
        return self._renderer.render_all(chunk.views, images)
