"""Computing the features of a split on all ranks, except for those that the cache has."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.batches import Batches
from ringdance.data.host_limits import require_memory
from ringdance.data.splits import named_splits
from ringdance.features.backbone import Backbone
from ringdance.features.cache import FeatureCache
from ringdance.features.keys import image_keys, network_digest
from ringdance.parallel import Group
from ringdance.runtime.failures import fail_together
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.stop import StopController
from ringdance.utils import chunks, say

_COMPUTING = "computing features"
_BATCHES_IN_A_ROUND = 16  # On each rank. A job that is killed loses at most one round.
_SECONDS_BETWEEN_LINES = 10


class Features(NamedTuple):
    """The `values` (N x D) of a split's readable `samples` (N). Ranks other than 0 hold none."""

    samples: NDArray[np.int64]
    values: Tensor


class Extractor:
    """Gives each split's features. All ranks make one, and call `of`.

    `description` says how images become the backbone's inputs. Only rank 0 uses the cache, so the
    hosts need no shared disk.
    """

    def __init__(
        self,
        backbone: Backbone,
        description: Mapping[str, Any],
        batches: Batches,
        group: Group,
        stop: StopController,
    ) -> None:
        self._backbone, self._batches, self._group, self._stop = backbone, batches, group, stop
        self._description = description
        self._cache: FeatureCache | None = None
        self._known: dict[str, Features] = {}

    def of(self, name: str) -> Features | None:
        """Return the features of the split of this name, or None if a stop has cut them short."""
        if name not in self._known:
            features = self._extract(name)
            if features is None:
                return None
            self._known[name] = features
        return self._known[name]

    def _extract(self, name: str) -> Features | None:
        group, split = self._group, named_splits(self._batches.data)[name]
        count = len(split) if group.rank == 0 else 0
        width, dtype = self._backbone.width, self._backbone.classifier.weight.dtype
        with HEARTBEAT.doing("reading features", patient=True), fail_together(group):
            # Fitting a classifier takes a second copy.
            require_memory(
                2 * count * width * dtype.itemsize,
                f"The features of {count:,} {name} images",
                "Use --recipe finetune, which keeps none.",
            )
            values, is_known = torch.empty(count, width, dtype=dtype), np.zeros(count, bool)
            # A user's code can change what their network computes, with the same weights.
            keys = image_keys(split) if count and not self._backbone.is_users else None
            if keys:
                is_known = self._opened_cache().fill(keys, values)
        cached, told = int(is_known.sum()), time.monotonic()
        missing = group.broadcast_object(np.flatnonzero(~is_known))
        for samples, computed in self._rounds(name, missing):
            values[samples], is_known[samples] = computed, True
            if keys:
                self._opened_cache().add([keys[sample] for sample in samples], computed)
            if count and time.monotonic() > told + _SECONDS_BETWEEN_LINES:
                say(f"  features of {is_known.sum():,}/{count:,} {name} images")
                told = time.monotonic()
        if not self._stop.all_got_through():
            return None
        if count:
            say(f"features  {is_known.sum():,} {name} images, {cached:,} of them from the cache")
        return Features(np.flatnonzero(is_known), values if is_known.all() else values[is_known])

    def _opened_cache(self) -> FeatureCache:
        if self._cache is None:
            model, classifier = self._backbone.model, self._backbone.classifier_name
            self._cache = FeatureCache(network_digest(model, classifier, self._description))
        return self._cache

    def _rounds(self, name: str, missing: NDArray[np.int64]) -> Iterator[Features]:
        """Give rank 0 what all ranks have computed, a few batches of each at a time."""
        group = self._group
        # The batches are the same on any number of ranks, so that even their rounding is.
        turns = chunks(missing, self._batches.val_batch_size)
        own = self._batches.unchanged(name, turns[group.rank :: group.size])
        own = self._stop.until_raised(HEARTBEAT.beating(own))
        for _ in range(math.ceil(len(turns) / group.size / _BATCHES_IN_A_ROUND)):
            with HEARTBEAT.doing(_COMPUTING):
                taken = itertools.islice(own, _BATCHES_IN_A_ROUND)
                done = [(at, self._backbone.features(x)) for at, x in taken if len(at)]
                gathered = group.gather_object([(at, values.cpu()) for at, values in done])
            parts = list(itertools.chain(*gathered or ()))
            if parts:
                samples, values = zip(*parts, strict=True)
                yield Features(np.concatenate(samples), torch.cat(values))
        next(own, None)  # The loader is free for other work only once it has come to its end.
