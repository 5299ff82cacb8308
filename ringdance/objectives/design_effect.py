"""How much less certain a score is because several images show the same subject."""

import numpy as np
from numpy.typing import NDArray

from ringdance.objectives.tallies import Values
from ringdance.parallel import Group


def design_effect(subjects: NDArray[np.int32], measures: Values, ranks: Group) -> float:
    """Return how many of these images are worth one independent image. All ranks call it.

    Args:
        subjects: The number of the group of each of this rank's images (N).
        measures: Some measures of how well the model did on each of them (K x N). The one whose
            images depend most on each other decides.
        ranks: The ranks whose images make up the split.
    """
    from scipy import special

    parts = ranks.allgather_object((subjects, measures))
    _, numbers = np.unique(np.concatenate([part[0] for part in parts]), return_inverse=True)
    measures = np.hstack([part[1] for part in parts])
    group_count = int(numbers.max()) + 1
    if group_count == 1:
        return float(len(numbers))
    if group_count == len(numbers):
        return 1.0
    ratio = max(1.0, *(_variance_ratio(numbers, values) for values in measures))
    # A variance from few groups is itself uncertain, so Student's quantile replaces the normal.
    widening = special.stdtrit(group_count - 1, 0.975) / special.ndtri(0.975)
    return float(min(ratio * widening**2, len(numbers)))


def _variance_ratio(subjects: NDArray[np.integer], values: Values) -> float:
    """The mean's variance by the jackknife over groups, over that of independent images."""
    count, sizes = len(values), np.bincount(subjects)
    if not np.isfinite(values).all() or values.min() == values.max():
        return 1.0
    shifts = np.bincount(subjects, values - values.mean()) / (count - sizes)
    variance = (len(sizes) - 1) / len(sizes) * np.square(shifts).sum()
    return float(variance / (values.var(ddof=1) / count))
