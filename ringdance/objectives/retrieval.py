"""Scores of embeddings, by comparing every image with every other. See docs/embeddings.md.

Each rank takes some blocks of rows of the N x N cosines, and none holds them all. The embeddings
are rounded so that a cosine is computed without any rounding error. It is then the same in any
block, on any device, and for both orders of a pair.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction

import torch
from torch import Tensor

from ringdance.objectives.averages import Estimate
from ringdance.objectives.design_effect import design_effect
from ringdance.objectives.intervals import loss_interval, wilson_interval
from ringdance.parallel import Group, SoloGroup, unit_rows
from ringdance.registry.standard_scores import RECALLS, accept_scores

LOSS_SCALE = 20.0
"""The factor on the cosines in the loss. It is fixed, so that all runs' losses can be compared."""
_GRID = 2.0**26  # Products of multiples of 1 / _GRID, and their sums up to 2, fit a double exactly.
_BLOCK_VALUES = {"cpu": 2**20, "cuda": 2**25}
_LEAST_BLOCK_ROWS = 64
# Thresholds are found among cosines in steps of 2**-30: first the upper bits, then the lower.
_STEPS_PER_UNIT, _BITS = 2**30, 16
_BINS, _STEP_OF_ZERO = 2**_BITS, 2**31


class Gallery:
    """All ranks' `embeddings` (N x D) and `labels` (N). All ranks make one and call each method.

    `watched` may wrap each loop over the blocks, to follow its progress.
    """

    def __init__(
        self,
        embeddings: Tensor,
        labels: Tensor,
        group: Group,
        watched: Callable[[Iterable[int]], Iterator[int]] = iter,
    ) -> None:
        rows = unit_rows(embeddings.double().nan_to_num(0, 0, 0))
        self._rows = rows.mul_(_GRID).round_().div_(_GRID)
        self._labels, self._group, self._watched = labels, group, watched
        _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
        self.matches = sizes[classes] - 1
        """For each image, the number of others of its class."""

    @property
    def query_count(self) -> int:
        """The number of images that have a match. The others can only be found."""
        return int(self.matches.count_nonzero())

    def search_scores(self) -> dict[str, Estimate]:
        """Return the loss and the recalls. Some image must have a match."""
        found = self._rows.new_zeros(2, len(self._rows))
        for rows in self._own_blocks():
            found[:, rows] = self._search(rows)
        is_query = (self.matches > 0).cpu()
        losses, places = self._group.sum_(found.cpu())[:, is_query]
        count, classes = len(losses), self._labels.cpu()[is_query].numpy()
        # The images of one class are no independent trials.
        measures = torch.stack([losses, places == 0]).numpy()
        effect = design_effect(classes, measures, SoloGroup())
        total, squares = math.fsum(losses.tolist()), math.fsum(losses.square().tolist())
        scores = {"loss": Estimate(total / count, loss_interval(total, squares, count, effect))}
        chance = 100 * self.matches.sum().item() / (count * (len(self._rows) - 1))
        for name, k in RECALLS.items():
            percent = 100 * int((places < k).sum()) / count
            interval = wilson_interval(percent, count / effect)
            scores[name] = Estimate(percent, interval, chance if k == 1 else None)
        return scores

    def _search(self, rows: slice) -> Tensor:
        """Each row's loss, and how many images of other classes come before its best match."""
        cosines = self._rows[rows] @ self._rows.T
        cosines.diagonal(rows.start).fill_(-math.inf)  # An image does not find itself.
        is_match = self._labels[rows, None] == self._labels
        best = cosines.where(is_match, -math.inf).amax(1, keepdim=True)
        # A tie counts against the model, or one that gives all images one embedding would score.
        places = (cosines >= best).logical_and_(~is_match).count_nonzero(1)
        weights = cosines.mul_(LOSS_SCALE).exp_()
        everything = weights.sum(1)
        return torch.stack([(everything / weights.mul_(is_match).sum(1)).log(), places])

    def accept_scores(self, rates: Sequence[float]) -> dict[str, Estimate]:
        """For each false accept rate, return the true accept rate and the cosine to exceed."""
        coarse = self._rows.new_zeros(2, _BINS, dtype=torch.int64)
        for steps, is_match in self._own_pairs():
            coarse += _histograms(steps >> _BITS, is_match)
        coarse = self._group.sum_(coarse.cpu())
        false_count, true_count = coarse.sum(1).tolist()
        if not (rates and false_count and true_count):
            return {}
        allowed = [math.floor(Fraction(str(rate)) * false_count) for rate in rates]
        bins = [_bin_of_next(coarse[0], count) for count in allowed]
        fine = self._rows.new_zeros(len(bins), 2, _BINS, dtype=torch.int64)
        for steps, is_match in self._own_pairs():
            upper_bits = steps >> _BITS
            for of_bin, wanted in zip(fine, bins, strict=True):
                inside = (upper_bits == wanted).nonzero()[:, 0]
                of_bin += _histograms(steps[inside] % _BINS, is_match[inside])
        fine, scores = self._group.sum_(fine.cpu()), {}
        for rate, count, upper, of_bin in zip(rates, allowed, bins, fine, strict=True):
            false_above, true_above = coarse[:, upper + 1 :].sum(1).tolist()
            lower = _bin_of_next(of_bin[0], count - false_above)
            true_above += int(of_bin[1, lower + 1 :].sum())
            rate_name, cosine_name = accept_scores(rate)
            scores[rate_name] = Estimate(100 * true_above / true_count)
            step = upper * _BINS + lower - _STEP_OF_ZERO
            scores[cosine_name] = Estimate(step / _STEPS_PER_UNIT)
        return scores

    def _own_pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs of images, each once: their cosines in steps, and whether they match."""
        for rows in self._own_blocks():
            cosines = self._rows[rows] @ self._rows[rows.start :].T
            steps = cosines.mul_(_STEPS_PER_UNIT).ceil_().long().add_(_STEP_OF_ZERO)
            is_match = self._labels[rows, None] == self._labels[rows.start :]
            count = len(steps)
            above = tuple(torch.triu_indices(count, count, 1, device=steps.device))
            yield steps[above], is_match[above]
            yield steps[:, count:].flatten(), is_match[:, count:].flatten()

    def _own_blocks(self) -> Iterator[slice]:
        count, group = len(self._rows), self._group
        room = _BLOCK_VALUES.get(self._rows.device.type, _BLOCK_VALUES["cpu"])
        step = max(_LEAST_BLOCK_ROWS, room // count)
        for start in self._watched(range(group.rank * step, count, group.size * step)):
            yield slice(start, start + step)


def _histograms(bins: Tensor, is_match: Tensor) -> Tensor:
    """The counts (2 x bins) of the pairs of two classes, and of those of one."""
    return torch.bincount(bins + is_match * _BINS, minlength=2 * _BINS).view(2, _BINS)


def _bin_of_next(counts: Tensor, passed: int) -> int:
    """The bin of the highest value that is left after the `passed` highest."""
    from_top = counts.flip(0).cumsum(0)
    return len(counts) - 1 - int(torch.searchsorted(from_top, passed, right=True))
