"""Rendering with NVIDIA DALI: our samples, boxes and mirrors, and DALI's decoder and resize."""

import io
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ringdance.data.files.file_list import Location
from ringdance.data.files.pooled_reader import PooledReader
from ringdance.data.loaders.shared_batches import Request
from ringdance.data.pixels.decoding import BrokenImage, Picture
from ringdance.data.pixels.frames import PAD_COLOUR, Frame
from ringdance.data.pixels.views import Failures, Renderer, Rendering, View
from ringdance.utils import UserError, warn

_INPUTS = ("file", "anchor", "shape", "size", "mirrored")
_PADDING_INPUTS = ("frame_start", "frame_shape")
# Threads that read mostly wait, so there may be more of them than of cores.
_FEWEST_READING_THREADS = 8


class DaliBatches:
    """One batch is rendered ahead, by a thread, and a pool reads its files. A GPU decodes them."""

    def __init__(
        self, rendering: Rendering, threads: int, largest_batch: int, device: torch.device
    ) -> None:
        self.description = f"DALI with {threads} thread(s) per rank"
        self._renderer = Renderer(rendering)
        self._threads, self._largest_batch, self._device = threads, largest_batch, device
        self._pads = rendering.resize_mode == "pad"
        try:
            self._pipeline = self._build()
        except ImportError as error:
            raise UserError(
                f"--loader dali needs NVIDIA DALI, which cannot be imported: {error}.\n"
                "On Linux with x86_64, run pip install nvidia-dali-cuda130, which is the extra "
                "[dali]. Or use --loader standard."
            ) from error
        self._has_fallen_back = False
        self._reader = PooledReader(max(threads, _FEWEST_READING_THREADS))
        self._thread = ThreadPoolExecutor(1)
        if device.type == "cuda":  # The current device is a thread's own.
            self._thread.submit(torch.cuda.set_device, device)

    def _build(self) -> Any:
        try:
            return self._build_pipeline()
        except RuntimeError as error:
            raise UserError(
                f"DALI cannot build its pipeline on {self._device}: {_cause(error)}.\n"
                "Check that DALI's CUDA version suits the driver, and that the GPU has free "
                "memory. Or use --loader standard."
            ) from error

    def _build_pipeline(self) -> Any:
        from nvidia.dali import Pipeline, fn, types

        on_gpu = self._device.type == "cuda"
        pipeline = Pipeline(
            self._largest_batch,
            self._threads,
            device_id=self._device.index if on_gpu else None,
            prefetch_queue_depth=1,
            exec_dynamic=True,
        )
        bicubic = self._renderer.rendering.interpolation == "bicubic"
        with pipeline:
            file, anchor, shape, size, mirrored = (fn.external_source(name=n) for n in _INPUTS)
            images = fn.decoders.image_slice(
                file,
                anchor,
                shape,
                normalized_anchor=False,
                normalized_shape=False,
                axis_names="WH",
                adjust_orientation=False,
                device="mixed" if on_gpu else "cpu",
            )
            filter_type = types.INTERP_CUBIC if bicubic else types.INTERP_LINEAR
            images = fn.resize(images, size=size, interp_type=filter_type, antialias=True)
            if self._pads:
                frame_start, frame_shape = (fn.external_source(name=n) for n in _PADDING_INPUTS)
                images = fn.slice(
                    images,
                    start=frame_start,
                    shape=frame_shape,
                    axis_names="HW",
                    out_of_bounds_policy="pad",
                    fill_values=PAD_COLOUR,
                )
            pipeline.set_outputs(fn.flip(images, horizontal=mirrored))
        pipeline.build()
        return pipeline

    def render(self, requests: Iterable[Request]) -> Iterator[tuple[Tensor, Failures]]:
        current: Future[tuple[Tensor, Failures]] | None = None
        for request in requests:
            # The files are read while the batch before is still being decoded.
            contents = self._reader.start([_location(view) for view in request.views])
            following = self._thread.submit(self._render, request, contents)
            if current:
                yield current.result()
            current = following
        if current:
            yield current.result()

    def _render(
        self, request: Request, contents: Iterable[bytes | BrokenImage]
    ) -> tuple[Tensor, Failures]:
        rows, failures = [], {}
        frame = self._renderer.rendering.frame.at(request.size)
        for row, (view, content) in enumerate(zip(request.views, contents, strict=True)):
            try:
                file, edges = self._prepare(view, content)
            except BrokenImage as cause:
                file, edges, failures[row] = (
                    _bitmap(np.zeros((1, 1, 3), np.uint8)),
                    (0, 0, 1, 1),
                    str(cause),
                )
            rows.append(_inputs(file, edges, frame, view.mirrored))
        names = _INPUTS + _PADDING_INPUTS if self._pads else _INPUTS
        try:
            for name in names:
                self._pipeline.feed_input(name, [row[name] for row in rows])
            (images,) = self._pipeline.run()
        except RuntimeError as error:  # DALI fails as a whole, and does not say on which file.
            self._warn_once(error)
            self._pipeline = self._build()
            pixels = np.empty((len(rows), *frame.shape, 3), np.uint8)
            failures = self._renderer.render_all(request.views, pixels)
            return torch.from_numpy(pixels).to(self._device), failures
        return torch.from_dlpack(images.as_tensor()), failures

    def _warn_once(self, error: RuntimeError) -> None:
        if not self._has_fallen_back:
            self._has_fallen_back = True
            warn(
                f"DALI failed on a batch: {_cause(error)}. Each such batch is decoded on one core. "
                "A damaged file or a fault of the GPU can be the cause. If the run is slow, try "
                "`ringdance data check DATA`, or use --loader standard."
            )

    def _prepare(self, view: View, content: bytes | BrokenImage) -> tuple[bytes, tuple[int, ...]]:
        """A file that DALI reads as we do, and the box in whole pixels."""
        if isinstance(content, BrokenImage):
            raise content
        # Not in the pool: it changes settings of Pillow and of `warnings` that all threads share.
        picture = Picture(content, self._renderer.rendering.decoding)
        random = None if view.key is None else Random(view.key)
        box = self._renderer.rendering.box(picture.width, picture.height, random)
        file = picture.content if picture.is_plain_jpeg else _bitmap(picture.decode()[0])
        left, top = int(box.left + 0.5), int(box.top + 0.5)
        right, bottom = max(left + 1, int(box.right + 0.5)), max(top + 1, int(box.bottom + 0.5))
        return file, (left, top, right, bottom)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._reader.close()


def _inputs(
    file: bytes, edges: tuple[int, ...], frame: Frame, mirrored: bool
) -> dict[str, np.ndarray]:
    """What the pipeline is fed for one image, by name."""
    left, top, right, bottom = edges
    filled = frame.filled_shape(bottom - top, right - left)
    return {
        "file": np.frombuffer(file, np.uint8),
        "anchor": np.array([left, top], np.int32),
        "shape": np.array([right - left, bottom - top], np.int32),
        "size": np.array(filled, np.float32),
        "mirrored": np.array(mirrored, np.int32),
        # A slice that begins outside the image is padded.
        "frame_start": -np.array(frame.corner(*filled), np.int32),
        "frame_shape": np.array(frame.shape, np.int32),
    }


def _location(view: View) -> Location:
    assert isinstance(view.source, Location)
    return view.source


def _cause(error: RuntimeError) -> str:
    """DALI's message in one line, without the stack traces that it adds."""
    message = str(error).rpartition("encountered:")[2]
    for trailer in ("Stacktrace", "C++ context", "Current pipeline object"):
        message = message.partition(trailer)[0]
    return " ".join(message.split())[:300].rstrip(".: ")


def _bitmap(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "BMP")
    return file.getvalue()
