"""Naming the images that the ranks could not decode, and holding the run to its budget."""

import torch

from ringdance.data.batches import Batches
from ringdance.data.files.broken import refuse_over_budget
from ringdance.data.splits import TEST, TRAINING, VALIDATION
from ringdance.parallel import Group
from ringdance.runtime.deferred_sums import DeferredSums
from ringdance.runtime.failures import AgreedFailure
from ringdance.utils import UserError, printable, warn

_CONSEQUENCE = {
    TRAINING: "is passed over",
    VALIDATION: "is left out of validation",
    TEST: "is left out of the test",
}
_MOST_NAMED = 100


class TooManyBroken(AgreedFailure):
    """Raised between steps, where the run can still be saved."""


class BrokenImages:
    """Collects the ranks' broken images, names each once, and fails when they are too many."""

    def __init__(
        self, batches: Batches, budget: int | None, group: Group, lead_steps: int = 0
    ) -> None:
        self._late_counts, self._has_news = DeferredSums(group, "broken", lead_steps), False
        self._loader, self._budget, self._group = batches.loader, budget, group
        data = batches.data
        self._counts = {TRAINING: len(data.train), VALIDATION: len(data.val), TEST: len(data.test)}
        self._known: dict[str, dict[str, str]] = {split: {} for split in self._counts}

    def after_step(self, step: int, is_due: bool) -> None:
        """As `check`, but the ranks wait for each other only once one of them has news."""
        if self._loader and is_due:
            found = self._loader.broken.items()
            count = sum(name not in self._known[split] for split, new in found for name in new)
            self._late_counts.add(step, torch.tensor([count]), self._note)
        self._late_counts.advance(step)
        if self._has_news:
            self.check()

    def _note(self, count: torch.Tensor) -> None:
        self._has_news |= bool(count)

    def check(self) -> None:
        """All ranks call it, and all raise if the budget is spent."""
        if self._loader is None:
            return
        self._late_counts.flush()
        self._has_news = False
        news = [
            (split, *entry) for split, new in self._loader.broken.items() for entry in new.items()
        ]
        for new in self._loader.broken.values():
            new.clear()
        for of_one_rank in self._group.allgather_object(news):
            for split, name, cause in of_one_rank:
                self._add(split, name, cause)
        try:
            for split, known in self._known.items():
                refuse_over_budget(known, split, self._counts[split], self._budget)
        except UserError as error:
            raise TooManyBroken(error) from None

    def require_scored(self, count: int, split: str) -> None:
        """Raise on all ranks if the broken images have left none of the `split` to be scored."""
        if not count:
            message = (
                f"Without its broken files, no class has two {split} images, so there is nothing "
                "to search for.\nReplace those files, or add images."
            )
            raise TooManyBroken(UserError(message))

    def _add(self, split: str, name: str, cause: str) -> None:
        known = self._known[split]
        if name not in known and self._group.rank == 0 and len(known) <= _MOST_NAMED:
            more = " `ringdance data check` names all others." if len(known) == _MOST_NAMED else ""
            warn(printable(f"{name} {_CONSEQUENCE[split]}: {cause}.{more}"))
        known[name] = cause
