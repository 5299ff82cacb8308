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
from ringdance.data.pixels.decoding import BrokenImage
from ringdance.data.pixels.views import Failures, Renderer, Rendering, View
from ringdance.data.shared_batches import Request
from utils import UserError

_INPUTS = ("file", "anchor", "shape", "size", "mirrored")


class DaliBatches:
    """One batch is rendered ahead, by a thread. On a GPU, it decodes there."""

    def __init__(
        self, rendering: Rendering, threads: int, largest_batch: int, device: torch.device
    ) -> None:
        self.description = f"DALI with {threads} thread(s) per rank"
        self._renderer = Renderer(rendering)
        self._threads, self._largest_batch, self._device = threads, largest_batch, device
        try:
            self._pipeline = self._build()
        except ImportError as error:
            raise UserError(
                f"--loader dali needs NVIDIA DALI, which cannot be imported: {error}.\n"
                "On Linux with x86_64, run pip install nvidia-dali-cuda130, which is the extra "
                "[dali]. Or use --loader standard."
            ) from error
        self._thread = ThreadPoolExecutor(1)
        if device.type == "cuda":  # The current device is a thread's own.
            self._thread.submit(torch.cuda.set_device, device)

    def _build(self) -> Any:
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
            pipeline.set_outputs(fn.flip(images, horizontal=mirrored))
        pipeline.build()
        return pipeline

    def render(self, requests: Iterable[Request]) -> Iterator[tuple[Tensor, Failures]]:
        current: Future[tuple[Tensor, Failures]] | None = None
        for request in requests:
            following = self._thread.submit(self._render, request)
            if current:
                yield current.result()
            current = following
        if current:
            yield current.result()

    def _render(self, request: Request) -> tuple[Tensor, Failures]:
        rows, failures = [], {}
        for row, view in enumerate(request.views):
            try:
                file, edges = self._prepare(view)
            except BrokenImage as cause:
                file, edges, failures[row] = (
                    _bitmap(np.zeros((1, 1, 3), np.uint8)),
                    (0, 0, 1, 1),
                    str(cause),
                )
            corner, opposite = np.array(edges, np.int32).reshape(2, 2)
            size, mirrored = np.full(2, request.size, np.float32), np.array(view.mirrored, np.int32)
            rows.append((np.frombuffer(file, np.uint8), corner, opposite - corner, size, mirrored))
        try:
            for name, column in zip(_INPUTS, zip(*rows, strict=True), strict=True):
                self._pipeline.feed_input(name, list(column))
            (images,) = self._pipeline.run()
        except RuntimeError:  # DALI fails as a whole, and does not say on which file.
            self._pipeline = self._build()
            pixels = np.empty((len(rows), request.size, request.size, 3), np.uint8)
            failures = self._renderer.render_all(request.views, pixels)
            return torch.from_numpy(pixels).to(self._device), failures
        return torch.from_dlpack(images.as_tensor()), failures

    def _prepare(self, view: View) -> tuple[bytes, tuple[int, ...]]:
        """A file that DALI reads as we do, and the box in whole pixels."""
        assert isinstance(view.source, Location)
        picture = self._renderer.open(view.source)
        random = None if view.key is None else Random(view.key)
        box = self._renderer.rendering.box(picture.width, picture.height, random)
        file = picture.content if picture.is_plain_jpeg else _bitmap(picture.decode()[0])
        left, top = int(box.left + 0.5), int(box.top + 0.5)
        right, bottom = max(left + 1, int(box.right + 0.5)), max(top + 1, int(box.bottom + 0.5))
        return file, (left, top, right, bottom)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _bitmap(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "BMP")
    return file.getvalue()
