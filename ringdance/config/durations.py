"""Lengths of time as users type them, and as Slurm prints them."""

import re

_UNITS = {"s": 1, "m": 60, "": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """Seconds, from a number with a unit or from any of Slurm's forms. A bare number is minutes."""
    if found := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([smhd]?)", text := text.strip()):
        return float(found[1]) * _UNITS[found[2]]
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise ValueError("it must be as 90s, 30m, 1.5h or 2d, or in Slurm's form, as 1-12:00:00")
    parts = list(map(float, found[2].split(":")))
    units = (60, 1) if len(parts) == 2 and not found[1] else (3600, 60, 1)
    days = float(found[1] or 0)
    return days * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))
