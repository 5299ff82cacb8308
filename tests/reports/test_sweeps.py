"""The report on many runs: groups of seeds, their mean and spread, and further charts."""

import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from ringdance.reports import page
from ringdance.reports.charts import Chart, draw_charts, mean_curve
from ringdance.reports.groups import GREY, group_runs
from ringdance.runs.records import RunRecords
from tests.support.pages import Page
from tests.support.sweeps import write_run, write_scored_run

TOP1 = Chart("", "top1", section="val")


def read(*arguments, **settings):
    return RunRecords.read(write_run(*arguments, **settings))


@pytest.fixture
def drawn(monkeypatch):
    """Gives the axes of some runs' charts by their titles. Laying them out would take seconds."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def drawn(runs):
        titles = [title for title, _ in draw_charts(runs)]
        return {title: figure.axes[0] for title, figure in zip(titles, figures, strict=True)}

    return drawn


def test_the_page_has_the_mean_and_spread_of_each_groups_ended_runs(tool, monkeypatch):
    monkeypatch.setattr(page, "draw_charts", lambda runs: [])
    for seed, (top1, mine) in enumerate([(60, 1.0), (70, 2.0), (80, None)]):
        write_run(f"a{seed}", [top1, 50], seed=seed, log_every=seed + 1, metrics={"<i>": mine})
    write_run("a3", [10], seed=3, epochs=2, status="interrupted")
    write_run("b0", [10, 90], peak_lr=0.5)
    write_run("b1", [10, 94], peak_lr=0.5, seed=1)
    write_run("c", [10, 20], peak_lr=0.7)
    tool("report a0 a1 a2 a3 b0 b1 c --curves-only").succeeded()
    found = Page()
    titles = ("Group", "n", "Best top-1", "Last top-1", "Last <i>")
    assert [[row[title] for title in titles] for row in found.rows(0)] == [
        ["peak_lr 0.5", "2", "92.00% ± 2.83", "92.00% ± 2.83", ""],
        ["peak_lr 0.1", "3 of 4", "70.00% ± 10.00", "50.00% ± 0.00", "1.5 ± 0.71 (n = 2)"],
        ["c", "1", "20.00%", "20.00%", ""],
    ]
    assert [row["Run"] + row["seed"] for row in found.rows(1)][:3] == ["b00", "b11", "a00"]
    assert found.tables[2][1:] == [["peak_lr", "0.5", "0.1", "0.7"]]


def test_runs_with_one_seed_or_unknown_settings_are_not_averaged():
    runs = [read(f"r{number}", [50], seed=seed) for number, seed in enumerate([0, 0, 1, 2, 3, 4])]
    for name in ("r4", "r5"):
        Path(name, "config.toml").unlink()
    groups = group_runs([RunRecords.read(run.path) for run in runs])
    assert [group.indices for group in groups] == [[0], [1], [2, 3], [4], [5]]


def test_a_mean_curve_is_of_the_runs_that_have_reached_each_epoch():
    runs = [read("a", [10, 20]), read("b", [20, 40, 70]), read("c", [60])]
    epochs, mean, std = mean_curve(runs, TOP1)
    assert (list(epochs), list(mean)) == ([1, 2, 3], [30, 30, 70])
    assert std == pytest.approx([700**0.5, 200**0.5, np.nan], nan_ok=True)
    assert mean_curve(runs, Chart("", "lr")) is None
    long = mean_curve([read("long", range(1, 1203))], TOP1)
    assert len(long.epochs) <= 500 and long.mean[-1] == 1202


def test_thirty_runs_get_a_colour_and_a_band_for_the_best_groups_alone(drawn):
    runs = []
    for number in range(1, 11):
        for seed in range(3):
            # The loss of the worst group explodes.
            last = 1e-6 if number == 1 else 8 * number + seed
            runs.append(read(f"r{number}-{seed}", [7, last], seed=seed, peak_lr=number / 10))
    groups = group_runs(runs)
    assert [group.label for group in groups[:2]] == ["peak_lr 1", "peak_lr 0.9"]
    colours = [group.colour for group in groups]
    assert len(set(colours[:7]) - {GREY}) == 7 and set(colours[7:]) == {GREY}
    charts = drawn(runs)
    top1 = charts["Validation top-1, %"]
    assert (len(top1.lines), len(top1.collections)) == (10, 7)
    assert (top1.lines[-1].get_color(), list(top1.lines[-1].get_ydata())) == (colours[0], [7, 81])
    assert set(top1.collections[-1].get_paths()[0].vertices[:, 1]) == {7, 80, 82}
    loss = charts["Validation loss"]
    assert len(loss.lines) == 10 and loss.get_ylim()[1] < 20
    assert not any("Gradient" in title for title in charts)


def test_the_gradient_norm_metrics_and_logged_values_are_charted(drawn):
    folder = write_run("run", [50], metrics={"mine": -3.0})
    steps = [
        {"kind": "step", "time": 0, "step": step, "epoch": step / 10, "grad_norm": step / 2}
        for step in (1, 2)
    ]
    steps[1]["logged"] = {"loss": 7, "$x^$": 8}
    metrics = folder / "metrics.jsonl"
    metrics.write_text("\n".join([*map(json.dumps, steps), metrics.read_text()]))
    charts = drawn([RunRecords.read(folder), read("plain", [40], peak_lr=1)])
    for title, points in {
        "Gradient norm, before clipping": [[0.1, 0.5], [0.2, 1]],
        "Validation mine": [[1, -3]],
        "Logged loss": [[0.2, 7]],
        "Logged $x^$": [[0.2, 8]],
    }.items():
        (line,) = charts[title].lines
        bottom, top = charts[title].get_ylim()
        assert line.get_xydata().tolist() == points and bottom < points[0][1] < top


def test_groups_are_ranked_by_their_own_best_metric(tool, monkeypatch):
    monkeypatch.setattr(page, "draw_charts", lambda runs: [])
    for seed in range(2):
        drawn = {"seed": seed, "pixel_range": [0, 4000 + seed]}  # Measured on each seed's split.
        scores = {"top1": 90, "auc": 60 + 2 * seed}
        write_scored_run(f"a{seed}", "auc", scores, {"auc": 50 + 4 * seed}, **drawn)
        write_scored_run(f"b{seed}", "auc", {"top1": 10, "auc": 70}, peak_lr=0.5, **drawn)
    write_scored_run("c", "top1", {"top1": 99, "auc": 99})
    tool("report c a0 a1 b0 b1 --curves-only").succeeded()
    found = Page()
    assert [[row[t] for t in ("n", "Best AUC", "Test AUC")] for row in found.rows(0)] == [
        ["2", "70.00% ± 0.00", ""],
        ["2", "61.00% ± 1.41", "52.00% ± 2.83"],
        ["1", "99.00%", ""],
    ]
    assert found.rows(2)[-1]["top-1"] == "99.00% (98.00% to 100.00%)"
    assert "by different scores (AUC, top-1)" in " ".join(found.texts)


@pytest.mark.parametrize(
    ("settings", "titles"),
    [
        ({"num_classes": 6}, ["Top-1, %", "Top-5, %"]),
        ({"num_classes": 5}, ["Top-1, %"]),
        ({"multi_label": True, "best_metric": "map"}, []),
    ],
)
def test_only_scores_that_say_something_are_charted(drawn, settings, titles):
    charts = drawn([read("run", [50], metrics={"macro_f1": 30, "auc": None}, **settings)])
    assert [title for title in charts if title.startswith(("Top", "Validation"))] == [
        *titles,
        "Validation macro-F1, %",
    ]
    assert charts["Validation macro-F1, %"].lines[0].get_xydata().tolist() == [[1, 30]]
