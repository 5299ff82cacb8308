"""Classifying by a classifier that stays on the disk, and is read a file at a time."""

import weakref
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ringdance.config.settings import Settings
from ringdance.inference.answers import best_classes
from ringdance.parallel import cosine_logits
from ringdance.runs.head_files import Entry, HeadFiles, StoredHead
from ringdance.runs.heads import classifier_name
from ringdance.runtime.precision import at_least_float32
from ringdance.utils import UserError

_MOST_LOGITS = 2**23


class LargeClassifier:
    """The classifier of `class_count` rows in the files `entries`. It closes `files` itself."""

    def __init__(
        self, entries: list[Entry], files: HeadFiles, settings: Settings, class_count: int
    ) -> None:
        weakref.finalize(self, files.close)
        self._stored = StoredHead({}, entries, files.run, files)
        self._scale = None if settings.margin == "none" else settings.margin_scale
        name = classifier_name(settings)
        self._weight, self._bias = ("model", f"{name}.weight"), ("model", f"{name}.bias")
        self._parts = [range(*e["rows"]) for e in entries if tuple(e["key"]) == self._weight]
        ends = [0, *(part.stop for part in self._parts)]
        if [*(part.start for part in self._parts), class_count] != ends:
            raise UserError(
                f"The classifier's files in {files.run} do not cover the run's classes.\n"
                "Name an unchanged checkpoint."
            )

    def best(self, features: Tensor, count: int, factor: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the `count` likeliest classes of each row of `features`, and their probabilities.

        The logits are multiplied by `factor`. Each call reads the whole classifier.
        """
        classes = features.new_empty(len(features), 0, dtype=torch.int64)
        best = features.new_empty(len(features), 0)
        log_sum = features.new_full((len(features),), -torch.inf, dtype=torch.float64)
        for first, logits in self._logits(features):
            log_sum = torch.logaddexp(log_sum, (logits * factor).logsumexp(1).double())
            found = best_classes(logits, min(count, logits.shape[1]))
            # The earlier classes come first, so a tie still goes to the lowest.
            classes = torch.cat([classes, found + first], 1)
            best = torch.cat([best, logits.gather(1, found)], 1)
            kept = best_classes(best, min(count, best.shape[1]))
            classes, best = classes.gather(1, kept), best.gather(1, kept)
        return classes, (best.double() * factor - log_sum[:, None]).exp().clamp(max=1)

    def _logits(self, features: Tensor) -> Iterator[tuple[int, Tensor]]:
        """The logits of a few classes at a time, with the number of the first."""
        step, bias = max(1, _MOST_LOGITS // len(features)), None
        if self._bias in self._stored.keys:
            bias = self._stored.rows(self._bias, range(self._parts[-1].stop)).to(features)
        for part in self._parts:
            weight = self._stored.rows(self._weight, part).to(features)
            for first, rows in zip(part[::step], weight.split(step), strict=True):
                if self._scale:
                    logits = cosine_logits(features, rows, self._scale)
                else:
                    own_bias = None if bias is None else bias[first : first + len(rows)]
                    logits = F.linear(features, rows, own_bias)
                yield first, at_least_float32(logits)
