"""The budget for images that cannot be decoded."""

from collections.abc import Mapping

from ringdance.utils import UserError, printable

_SHOWN = 5


def default_budget(image_count: int) -> int:
    """Return how many images may be broken without --max-broken."""
    return max(5, image_count // 100)


def refuse_over_budget(
    broken: Mapping[str, str], split: str, image_count: int, budget: int | None
) -> None:
    """`broken` has the cause for each file of the split that is known to be broken."""
    budget = default_budget(image_count) if budget is None else budget
    if len(broken) > min(budget, image_count - 1) and broken:
        first = sorted(broken.items())[:_SHOWN]
        shown = "".join(f"  {printable(name)}: {cause}\n" for name, cause in first)
        raise UserError(
            f"{len(broken):,} of the {image_count:,} {split} images are broken, and --max-broken "
            f"allows {min(budget, image_count - 1):,}:\n{shown}"
            "`ringdance data check DATA` lists them all. Replace them, or raise --max-broken."
        )
