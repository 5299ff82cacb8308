"""The keywords of `ringdance.train`, which are the command line's flags under their TOML names."""

import os
from collections.abc import Mapping
from typing import Any

from ringdance.config.checking import check_layer
from ringdance.config.files import SETTING_OF_KEY
from ringdance.config.settings import Overrides
from ringdance.utils import UserError, did_you_mean

# What other trainers call these.
_USUAL_NAMES = {"learning_rate": "lr", "criterion": "loss", "loss_fn": "loss"}


def flags_from_keywords(keywords: Mapping[str, Any]) -> Overrides:
    """Check the keywords, and return them as `parse_flags` does. None is the same as left out."""
    given = {name: _plain(value) for name, value in keywords.items() if value is not None}
    files = given.pop("config", [])
    if isinstance(files, str):
        files = [files]
    typed: Overrides = {}
    for keyword, value in given.items():
        if keyword not in SETTING_OF_KEY:
            suggestion = did_you_mean(_USUAL_NAMES.get(keyword, keyword), SETTING_OF_KEY)
            raise UserError(
                f"There is no keyword {keyword}.{suggestion}\n"
                "The keywords are the flags of `ringdance-train --help`, with _ in place of -."
            )
        if SETTING_OF_KEY[keyword] in typed:
            raise UserError(f"{keyword} is given twice, under two names.\nRemove one of them.")
        typed[SETTING_OF_KEY[keyword]] = value
    if typed.get("resume") is True:
        typed["resume"] = ""  # As the flag with no path after it.
    if typed.get("resume") is False:
        del typed["resume"]
    return {**check_layer(typed), "config": files}


def _plain(value: Any) -> Any:
    """Paths become text, and the numbers of numpy and torch become Python's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value
