"""One HTML page that holds all it shows. The template escapes every name."""

import base64
import io
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
from PIL import Image

from ringdance.reports.charts import colour, draw_charts
from ringdance.runs.records import RunRecords

if TYPE_CHECKING:
    from ringdance.reports.mistakes import Review


def differing_settings(runs: Sequence[RunRecords]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    rows = {name: [run.settings.get(name, "") for run in runs] for name in names}
    return {name: row for name, row in rows.items() if any(value != row[0] for value in row)}


def _address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _picture_address(picture: Image.Image) -> str:
    picture.save(file := io.BytesIO(), "JPEG", quality=88)
    return _address(file.getvalue(), "jpeg")


def render(runs: Sequence[RunRecords], reviews: Sequence["Review | str"]) -> bytes:
    """For each run, `reviews` has its mistakes, or the reason why there are none to show."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"picture": _picture_address, "colour": colour}
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = environment.from_string(template).render(
        runs=runs,
        reviews=reviews,
        charts=[(title, _address(svg, "svg+xml")) for title, svg in draw_charts(runs)],
        has_views=any(run.settings.get("tta", "none") != "none" for run in runs),
        differing=differing_settings(runs),
    )
    return page.encode(errors="backslashreplace")
