"""Batches of image files, or of images in memory, that worker processes render ahead."""

import functools

import torch

from ringdance.data.loaders.slots import BatchSlots, Request
from ringdance.data.pixels.views import ChunkRenderer, Rendering
from ringdance.data.uploads import Uploader

__all__ = ["Request", "SharedBatches"]


class SharedBatches(BatchSlots[str]):
    """Renders `View`s as bytes (N x H x W x 3), and gives the cause for each broken row."""

    def __init__(
        self,
        rendering: Rendering,
        worker_count: int,
        batch_bytes: int,
        device: torch.device,
        uploader: Uploader | None = None,
    ) -> None:
        make_job = functools.partial(ChunkRenderer, rendering)
        users_code = "Your augmentation" if rendering.augment else None
        super().__init__(
            make_job, worker_count, batch_bytes, device, uploader, users_code, frame=rendering.frame
        )
