"""One HTML page that holds all it shows. The template escapes every name."""

import base64
import io
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, NamedTuple

import jinja2
from PIL import Image

from ringdance.reports.charts import (
    MOST_FURTHER_CHARTS,
    draw_charts,
    draws_both_curves,
    further_charts,
)
from ringdance.reports.groups import GREY, RunGroup, group_runs
from ringdance.runs.comparison import chosen_columns, differing_columns, short_texts
from ringdance.runs.records import USUAL_SCORES, RunRecords

if TYPE_CHECKING:
    from ringdance.reports.mistakes import Review


class _Score(NamedTuple):
    """A column of the tables. `digits` is a %-format."""

    title: str
    name: str
    digits: str
    section: str = "val"


def render(runs: Sequence[RunRecords], reviews: Sequence["Review | str"]) -> bytes:
    """Make the page. For each run, `reviews` has its mistakes, or the reason why it has none."""
    groups = group_runs(runs)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["picture"] = _picture_address
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = environment.from_string(template).render(
        runs=runs,
        reviews=reviews,
        groups=groups,
        scores=_scores(runs),
        charts=[(title, _address(svg, "svg+xml")) for title, svg in draw_charts(runs)],
        charts_left_out=[chart.key for chart in further_charts(runs)[MOST_FURTHER_CHARTS:]],
        has_both_curves=draws_both_curves(groups),
        has_grey=any(group.colour == GREY for group in groups),
        differing=_settings_of_groups(groups),
        chosen=_chosen_settings(runs),
    )
    return page.encode(errors="backslashreplace")


def _settings_of_groups(groups: Sequence[RunGroup]) -> dict[str, list[str]]:
    columns = differing_columns([group.runs[0] for group in groups])
    if any(len(group.runs) > 1 for group in groups):
        columns.pop("seed", None)
    return {name: short_texts(name, values) for name, values in columns.items()}


def _chosen_settings(runs: Sequence[RunRecords]) -> dict[str, list[str]]:
    """The table of runs has columns of its own for the network and the epochs."""
    columns = chosen_columns(runs)
    names = [name for name in columns if name not in ("arch", "epochs")]
    return {name: short_texts(name, columns[name]) for name in names}


def _scores(runs: Sequence[RunRecords]) -> list[_Score]:
    scores = [_Score("Last top-1", "top1", "%.2f%%")]
    if any(run.settings.get("tta", "none") != "none" for run in runs):
        scores.append(_Score("Last with test-time augmentation", "top1", "%.2f%%", "val_tta"))
    scores += [_Score("Last top-5", "top5", "%.2f%%"), _Score("Last loss", "loss", "%.4g")]
    names = dict.fromkeys(name for run in runs for name in run.last_scores())
    return scores + [_Score(f"Last {n}", n, "%.4g") for n in names if n not in USUAL_SCORES]


def _address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _picture_address(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=88)
    return _address(file.getvalue(), "jpeg")
