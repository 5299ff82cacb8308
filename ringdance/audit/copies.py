"""Copies of a picture, also resized or recompressed ones, within a split and between splits.

Features propose each image's nearest neighbours. They cannot tell a blurred copy from another
picture of a similar thing, so the pixels of small thumbnails decide.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

_THUMBNAIL_SIDE = 24
_SEARCHED_WIDTH = 128  # Neighbours are searched along this many principal axes.
_NEIGHBOURS = 8
_LINKS = 16  # Of a node in the search graph.
_ROWS_AT_ONCE = 1024
# Resized and recompressed photographs reach 0.99, and similar things on one background about 0.85.
_LEAST_LIKENESS = 0.97


class Copies(NamedTuple):
    """Each of `images` repeats the earlier one in `originals`. A score of 1 means no difference."""

    images: NDArray[np.int64]
    originals: NDArray[np.int64]
    scores: NDArray[np.float32]


def thumbnails(inputs: Tensor) -> Tensor:
    """Reduce images (N x C x H x W) to the small grey squares that are compared."""
    grey = inputs.float().mean(1, keepdim=True)
    return F.adaptive_avg_pool2d(grey, _THUMBNAIL_SIDE).flatten(1).cpu()


def find_copies(features: Tensor, pixels: Tensor, splits: NDArray[np.integer]) -> Copies:
    """Find the images that repeat an earlier one, the surest first. Each comes once.

    `pixels` are the images' `thumbnails`, and `splits` the ascending numbers of their splits. An
    original in another split is preferred to one in the image's own.
    """
    first_equal = _first_equal(pixels)
    edges = _edges(pixels)
    points = _projected(features)
    originals, scores = np.full(len(features), -1), np.zeros(len(features), np.float32)
    # Equal images would fill each other's lists of neighbours, so only the first one is listed.
    is_first = first_equal == np.arange(len(features))
    for split in np.unique(splits):
        repeats = np.flatnonzero(~is_first & (splits[first_equal] == split) & (originals < 0))
        originals[repeats], scores[repeats] = first_equal[repeats], 1
        listed = np.flatnonzero(is_first & (splits == split))
        if not len(listed):
            continue
        index = _index(points[listed])
        waiting = np.flatnonzero((splits >= split) & (originals < 0))
        for start in range(0, len(waiting), _ROWS_AT_ONCE):
            images = waiting[start : start + _ROWS_AT_ONCE]
            found = index.search(points[images], _NEIGHBOURS)[1]
            likeness = _likeness(edges, images, listed[found])
            likeness[(found < 0) | (listed[found] >= images[:, None])] = 0
            rows = np.flatnonzero(likeness.max(1) > 0)
            best = likeness[rows].argmax(1)
            originals[images[rows]] = listed[found[rows, best]]
            scores[images[rows]] = likeness[rows, best]
    images = np.flatnonzero(originals >= 0)
    images = images[np.argsort(-scores[images], kind="stable")]
    return Copies(images, originals[images], scores[images])


def _first_equal(pixels: Tensor) -> NDArray[np.int64]:
    """For each image, the first with the very same thumbnail."""
    first: dict[bytes, int] = {}
    return np.array([first.setdefault(row.tobytes(), at) for at, row in enumerate(pixels.numpy())])


def _edges(pixels: Tensor) -> Tensor:
    """Differences of neighbouring pixels, since any two bright things on dark ground are alike."""
    squares = pixels.view(-1, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    steps = [squares.diff(dim=axis).flatten(1) for axis in (1, 2)]
    return F.normalize(torch.cat(steps, 1), dim=1)


def _projected(features: Tensor) -> NDArray[np.float32]:
    features = F.normalize(features.float() - features.float().mean(0), dim=1)
    _, axes = torch.linalg.eigh((features.T @ features).double())
    return (features @ axes[:, -_SEARCHED_WIDTH:].float()).numpy()


def _index(points: NDArray[np.float32]) -> Any:
    import faiss

    index = faiss.IndexHNSWFlat(points.shape[1], _LINKS)
    index.hnsw.efSearch = 4 * _NEIGHBOURS
    index.add(points)
    return index


def _likeness(
    edges: Tensor, images: NDArray[np.int64], others: NDArray[np.int64]
) -> NDArray[np.float32]:
    """The cosine similarity (N x K) of each image to its `others`, or 0 where it is no copy."""
    likeness = (edges[images, None] * edges[others]).sum(2).clamp(max=1)
    return (likeness * (likeness >= _LEAST_LIKENESS)).numpy()
