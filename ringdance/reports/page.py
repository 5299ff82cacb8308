"""One HTML page that holds all it shows. The template escapes every name."""

from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

import jinja2

from ringdance.registry.standard_scores import score_title
from ringdance.reports.charts import (
    MOST_FURTHER_CHARTS,
    draw_charts,
    draws_both_curves,
    further_charts,
)
from ringdance.reports.classes import class_table, confusion_matrix
from ringdance.reports.groups import GREY, RunGroup, group_runs
from ringdance.reports.scores import best_model_scores, leading_scores
from ringdance.reports.thumbnails import data_address, picture_address
from ringdance.runs.best_scores import best_metrics
from ringdance.runs.comparison import chosen_columns, differing_columns, short_texts
from ringdance.runs.records import RunRecords
from ringdance.runs.restarts import read_restarts

if TYPE_CHECKING:
    from ringdance.reports.mistakes import Review


def render(runs: Sequence[RunRecords], reviews: Sequence["Review | str"]) -> bytes:
    """Make the page. For each run, `reviews` has its mistakes, or the reason why it has none."""
    groups = group_runs(runs)
    page = _template().render(
        runs=runs,
        reviews=reviews,
        groups=groups,
        metrics=best_metrics(runs),
        scores=leading_scores(runs),
        all_scores=best_model_scores(runs),
        mixes_labelling=len({bool(run.settings.get("multi_label")) for run in runs}) > 1,
        charts=[(title, data_address(svg, "svg+xml")) for title, svg in draw_charts(runs)],
        charts_left_out=[chart.key for chart in further_charts(runs)[MOST_FURTHER_CHARTS:]],
        has_both_curves=draws_both_curves(groups),
        has_grey=any(group.colour == GREY for group in groups),
        differing=_settings_of_groups(groups),
        chosen=_chosen_settings(runs),
    )
    return page.encode(errors="backslashreplace")


def _template() -> jinja2.Template:
    files = resources.files(__package__)
    loader = jinja2.FunctionLoader(lambda name: files.joinpath(name).read_text("utf-8"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(
        picture=picture_address,
        class_table=class_table,
        confusion_matrix=confusion_matrix,
        score_title=score_title,
        warnings=_warnings,
        restarts=lambda run: read_restarts(run.path),
    )
    return environment.get_template("page.html")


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


def _warnings(run: RunRecords) -> list[str]:
    """What the run has said of its scores when it ended."""
    warnings = run.summary.get("warnings")
    return list(map(str, warnings)) if isinstance(warnings, list) else []
