"""`ringdance runs`: its columns, their order, and CSV."""

import csv
import io
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from ringdance.runs.folder import RunFolder
from tests.support.launch import PYTHON, launch
from tests.support.runs import load, summary
from tests.support.sweeps import write_run, write_scored_run

USUAL = ["run", "status", "epochs", "best top-1", "network", "data", "changed"]


def table(outcome):
    head, *rows = (re.split("  +", line) for line in outcome.succeeded().out.splitlines())
    return [dict(zip(head, row, strict=True)) for row in rows]


def further_columns(outcome):
    names = list(table(outcome)[0])
    assert names[: len(USUAL)] == USUAL
    return names[len(USUAL) :]


@pytest.fixture
def sweep():
    write_run("s/run-10", [70, 50], changed=1000, peak_lr=0.01, metrics={"mine": 1 / 3})
    write_run("s/run-2", [40, 60], changed=3000, peak_lr=1e-5, seed=1, metrics={"mine": 2.0})
    write_run("s/run-1", [], changed=2000, peak_lr=0.2, epochs=2, status="stopped")
    write_run("s/run-3", [9, 55], changed=4000, peak_lr=0.1234567891, log_every=3)


def test_runs_are_listed_with_their_status(tool, lenet):
    assert "no runs" in tool("runs").succeeded().out
    lenet("--out checkpoints/done --epochs 1")
    lenet("--out checkpoints/deep/halted --stop-after-steps 5")
    for name in ("killed", "live"):
        shutil.copytree("checkpoints/done", f"checkpoints/{name}")
        Path(f"checkpoints/{name}/summary.json").unlink()
    live = RunFolder(Path("checkpoints/live"))
    live.lock()
    rows = [line.split() for line in tool("runs").succeeded().out.splitlines()[1:]]
    live.unlock()
    best = f"{load('checkpoints/done')['progress']['best_top1']:.2f}%"
    assert {Path(row[0]).name: row[1:4] for row in rows} == {
        "done": ["finished", "1/1", best],
        "halted": ["stopped", "0.5/2", "-"],
        "killed": ["aborted", "1/1", best],
        "live": ["running", "1/1", best],
    }
    (row,) = csv.DictReader(io.StringIO(tool("runs checkpoints/done --format csv").out))
    assert float(row["val_loss"]) == summary("checkpoints/done")["val"]["loss"]


def test_the_table_has_further_metrics_and_the_settings_that_differ(tool, sweep):
    assert further_columns(tool("runs s")) == ["mine", "seed", "peak_lr"]
    assert [row["peak_lr"] for row in table(tool("runs s"))] == ["0.01", "0.2", "1e-05", "0.123457"]
    assert further_columns(tool("runs s/run-3")) == []
    assert further_columns(tool("runs s --sort log-every"))[-1] == "log_every"


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ({}, {"epochs": 40}, []),
        ({}, {"epochs": 40, "warmup_epochs": 3}, ["warmup_epochs"]),
        ({"recipe": "cifar"}, {"recipe": "cifar-94"}, ["recipe", "peak_lr"]),
        ({}, {"recipe": "cifar-94", "cutout": 3, "peak_lr": 0.1}, ["cutout", "recipe"]),
        ({"recipe": "imagenet"}, {"recipe": "imagenet", "image_size": 112}, ["image_size"]),
        ({"peak_lr": 1}, {"peak_lr": 1, "batch_size": 64}, ["global_batch_size"]),
        ({"global_batch_size": 128}, {"global_batch_size": 128, "batch_size": 64}, ["batch_size"]),
        ({"data": "/a"}, {"data": "/b", "dataset": "cifar100", "num_classes": 100}, []),
        ({"data": "/x/a"}, {"data": "/x/b", "num_classes": 7}, ["data_path"]),
        ({}, {"wandb": "offline", "loss": "class_weighted"}, ["loss_function"]),
    ],
)
def test_a_setting_that_follows_from_another_is_left_out(tool, first, second, shown):
    write_run("s/first", [50], **first)
    write_run("s/second", [50], **second)
    assert further_columns(tool("runs s")) == shown


def test_neither_an_older_nor_a_damaged_run_makes_settings_differ(tool):
    for name in ("new", "old", "damaged"):
        write_run(f"s/{name}", [50])
    old = Path("s/old/config.toml")
    old.write_text(re.sub(r"(?m)^(loss|metrics) = .*", "", old.read_text()))
    Path("s/damaged/config.toml").write_text("[")
    assert further_columns(tool("runs s")) == []
    old.write_text('recipe = "gone"\nepochs = "many"\nseed = [[1], "x"]\narch = 1979-05-27')
    for key in ("seed", "network", "epochs"):
        assert len(table(tool("runs s --sort", key))) == 3


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        ("", "10 1 2 3"),
        ("--reverse", "3 2 1 10"),
        ("--sort run", "1 2 3 10"),
        ("--sort best_top1", "10 2 3 1"),
        ("--sort best --reverse", "3 2 10 1"),
        ("--sort top-1", "2 3 10 1"),
        ("--sort loss", "2 3 10 1"),
        ("--sort val_mine", "2 10 1 3"),
        ("--sort lr", "2 10 3 1"),
        ("--sort peak_lr --reverse", "1 3 10 2"),
        ("--sort epochs", "1 10 2 3"),
    ],
)
def test_sorting(tool, sweep, flags, order):
    rows = table(tool("runs s", flags))
    assert [row["run"].removeprefix("s/run-") for row in rows] == order.split()


def test_csv_has_every_digit_and_goes_to_a_file_or_stdout(tool, sweep):
    assert not tool("runs s --sort best -o s.csv").succeeded().out
    text = Path("s.csv").read_text()
    assert tool("runs s --sort best --format csv").succeeded().out == text
    best, _, third, empty = csv.DictReader(io.StringIO(text))
    expected = {"best_top1": 70, "val_top1": 50, "val_loss": 2, "val_mine": 1 / 3, "epochs": 2}
    assert {name: float(best[name]) for name in expected} == expected
    assert (third["peak_lr"], third["val_loss"]) == ("0.1234567891", repr(100 / 55))
    assert (empty["run"], empty["best_top1"], empty["val_mine"]) == ("s/run-1", "", "")


def test_csv_keeps_odd_names_and_lists_in_their_cells(tool):
    write_run('=a, "b"\nc', [50], schedule="step", lr_milestones=[1, 2.5])
    write_run("plain", [50])
    tool("runs . --sort run -o s.csv").succeeded()
    with open("s.csv", newline="") as file:
        odd, plain = csv.DictReader(file)
    assert (odd["run"], odd["lr_milestones"]) == ('\'=a, "b"\nc', "1.0,2.5")
    assert plain["lr_milestones"] == ""


def test_csv_of_no_runs_is_a_header(tool):
    outcome = tool("runs . --format csv").succeeded()
    assert outcome.out.startswith("run,status,") and outcome.out.count("\n") == 1
    assert "no runs" in outcome.err


def test_mistakes_are_refused_before_anything_is_written(tool, sweep):
    tool("runs s --sort weight_decy -o s.csv").refused("Did you mean weight_decay?", "mine")
    tool("runs s -o s.txt").refused(".csv")
    tool("runs s --format csv --overwrite -o s/run-1/summary.json").refused("run's own")
    assert os.listdir() == ["s"]
    Path("labels.csv").write_text("labels")
    write_run("s/labelled", [50], val_labels="labels.csv")
    tool("runs s -o labels.csv").refused("--overwrite")
    tool("runs s -o labels.csv --overwrite").refused("is the input")
    assert Path("labels.csv").read_text() == "labels"


@pytest.mark.slow
def test_listing_needs_no_torch(sweep):
    write_run("s/other", [50], recipe="cifar-94")
    script = (
        "import sys; from ringdance.commands import main; "
        "assert main(['runs', 's', '--sort', 'lr']) == 0; assert 'torch' not in sys.modules"
    )
    assert "cifar-94" in launch(PYTHON, ("-c", script)).succeeded().out


@pytest.fixture
def mixed():
    write_scored_run("s/f1-low", "macro_f1", {"top1": 90, "macro_f1": 40}, test={"macro_f1": 45})
    write_scored_run("s/f1-high", "macro_f1", {"top1": 60, "macro_f1": 50}, test={"macro_f1": 30})
    write_scored_run("s/f1-mid", "macro_f1", {"top1": 65, "macro_f1": 45})
    write_scored_run("s/loss-high", "loss", {"top1": 80, "macro_f1": 70, "loss": 0.9})
    write_scored_run("s/loss-low", "loss", {"top1": 70, "macro_f1": 20, "loss": 0.3})
    write_run("s/old", [99])


def test_each_best_metric_has_a_column_of_its_own(tool, mixed):
    rows = {row["run"]: row for row in table(tool("runs s"))}
    titles = ("best macro-F1", "best loss", "best top-1", "test macro-F1", "best_metric")
    assert [rows["s/f1-low"][t] for t in titles] == ["40.00%", "1", "90.00%", "45.00%", "macro_f1"]
    assert [rows["s/old"][t] for t in titles] == ["-", "1.01", "99.00%", "-", "top1"]
    assert "macro_f1" not in rows["s/old"]
    (row,) = csv.DictReader(io.StringIO(tool("runs s/f1-low --format csv").out))
    names = ("best_top1", "best_macro_f1", "test_macro_f1", "best_interval_low", "best_metric")
    assert [row[name] for name in names] == ["90", "40", "45", "39", "macro_f1"]


@pytest.mark.parametrize(
    ("key", "order"),
    [
        ("best", "f1-high f1-mid f1-low loss-low loss-high old"),
        ("best_macro_f1", "loss-high f1-high f1-mid f1-low loss-low old"),
        ("macro_f1", "loss-high f1-high f1-mid f1-low loss-low old"),
        ("best_loss", "loss-low loss-high"),
        ("test", "f1-low f1-high"),
    ],
)
def test_different_metrics_are_never_ranked_against_each_other(tool, mixed, key, order):
    outcome = tool("runs s --sort", key)
    names = [row["run"].removeprefix("s/") for row in table(outcome)]
    assert " ".join(names).startswith(order)
    assert ("different metrics" in outcome.err) == (key == "best")


def test_a_multi_label_run_has_its_top1_in_the_csv(tool):
    write_scored_run("s/many", "map", {"top1": 90, "map": 40}, {"top1": 80}, multi_label=True)
    (row,) = csv.DictReader(io.StringIO(tool("runs s --format csv").out))
    assert (row["best_top1"], row["test_top1"]) == ("90", "80")


def test_an_earlier_releases_own_metric_is_not_taken_for_the_built_in_one(tool):
    folder = write_run("s/old", [50], metrics={"auc": 0.75})
    config = folder / "config.toml"
    config.write_text(config.read_text().replace("metrics = []", 'metrics = ["mine:auc"]'))
    (row,) = table(tool("runs s --sort best_auc"))
    assert (row["auc"], row["best AUC"]) == ("0.75", "0.75")


def test_a_run_without_a_summary_has_the_best_scores_of_its_records(tool):
    folder = write_run("s/live", [50, 80, 60], best_metric="auc")
    (folder / "summary.json").unlink()
    records = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    for record, auc in zip(records, (90, 70, 90), strict=True):
        record["val"]["auc"] = auc
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    (row,) = csv.DictReader(io.StringIO(tool("runs s --format csv").out))
    assert (row["best_auc"], row["best_top1"]) == ("90", "60")  # The tie goes to the lower loss.
    tool("runs s --sort test").refused("test score")
