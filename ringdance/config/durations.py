"""Lengths of time as users type them, and as Slurm prints them."""

import re

_SECONDS_IN_UNIT = {"s": 1, "m": 60, "": 60, "h": 3600, "d": 86400}
_NUMBER_AND_UNIT = r"(\d+\.?\d*|\.\d+) *([smhd]?)"
_DAYS_AND_CLOCK = r"(?:(\d+)-)?(\d+(?::\d+){0,2})"


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as 90s, 1.5h or Slurm's 1-12:00:00.

    A number without a unit is minutes, as in Slurm. Any other text raises a `ValueError`.
    """
    text = text.strip()
    found = re.fullmatch(_NUMBER_AND_UNIT, text)
    if found:
        number, unit = found.groups()
        return float(number) * _SECONDS_IN_UNIT[unit]
    found = re.fullmatch(_DAYS_AND_CLOCK, text)
    if not found:
        raise ValueError("it must be as 90s, 30m, 1.5h or 2d, or in Slurm's form, as 1-12:00:00")
    days, clock = found.groups()
    parts = [float(part) for part in clock.split(":")]
    # Slurm reads A:B as minutes and seconds, but D-A:B as days, hours and minutes.
    units = [3600, 60, 1]
    if len(parts) == 2 and not days:
        units = [60, 1]
    clock_seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return float(days or 0) * _SECONDS_IN_UNIT["d"] + clock_seconds
