import csv
import json
import math
import shutil
from pathlib import Path

import pytest

import ringdance
from ringdance.training import head_state
from tests.commands.conftest import ODD_CLASSES
from tests.support.pictures import TINY, write_splits
from tests.support.runs import load, summary
from utils import UserError


def assert_scores_as_logged(run, pictures):
    found = [one for one in ringdance.predict(Path(run, "last.pt"), pictures, 3) if one.label]
    truths = [Path(one.path).parent.name for one in found]
    logged = summary(run)["val"]
    right = sum(one.label == truth for one, truth in zip(found, truths, strict=True))
    assert (len(found), right) == (logged["count"], logged["correct1"])
    shares = [one.confidences[one.labels.index(t)] for one, t in zip(found, truths, strict=True)]
    assert math.prod(shares) ** (1 / len(found)) == pytest.approx(math.exp(-logged["loss"]), 1e-5)


def test_the_validation_folder_scores_as_it_was_logged(trained):
    assert_scores_as_logged(trained / "run", trained / "photos/val")


@pytest.mark.parametrize(
    "flags", ["--image-size 48", "--image-size 48 --min-crop-area 0.5", "--precision bf16"]
)
def test_so_do_small_images_that_the_run_resized(call, flags):
    write_splits("small", 4, 3, size=(40, 36), suffix=".png")
    call("small", TINY, flags, "--epochs 1 --out run").succeeded()
    assert_scores_as_logged("run", "small/val")


def test_so_does_a_sharded_classifier_in_files_of_its_own(call, tool, photos, monkeypatch):
    monkeypatch.setattr(head_state, "LARGEST_INLINE_BYTES", 0)
    call(photos, TINY, "--enable-model-parallel --epochs 1 --out run").succeeded()
    assert load("run")["head_files"]
    assert_scores_as_logged("run", photos / "val")
    tool("export run -o whole.pt").succeeded()
    assert len(load(".", "whole.pt")["classifier.weight"]) == 3


def test_the_three_formats_agree_and_names_stay_text(tool, trained):
    shutil.copytree(trained / "photos/val", "=val")
    for out in ("labels.csv", "labels.jsonl"):
        outcome = tool("predict", trained / "run", "=val --top-k 9 -o", out).succeeded()
        assert "0_00 broken.jpg is left out" in outcome.err and "1 of 16 files" in outcome.err
    with open("labels.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    lines = list(map(json.loads, Path("labels.jsonl").read_text().splitlines()))
    assert list(rows[0])[:5] == ["path", "label", "confidence", "label_2", "confidence_2"]
    assert {line["label"] for line in lines} == set(ODD_CLASSES) and len(rows) == 15
    for row, line in zip(rows, lines, strict=True):
        assert row["path"] == f"./{line['path']}" and Path(row["path"]).is_file()
        assert row["label"] == line["label"].replace("=", "'=")
        shares = [line[f"confidence{place}"] for place in ("", "_2", "_3")]
        assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1, abs=1e-5)
    table = tool("predict", trained / "run", Path(lines[0]["path"]), "-j 1").succeeded().out
    assert table.splitlines()[1].split()[:2] == [lines[0]["label"], f"{lines[0]['confidence']:.1%}"]


def test_mistakes_leave_no_file_and_replace_none(tool, trained):
    run, val = trained / "run", trained / "photos/val"
    Path("mine.csv").write_text("mine")
    Path("empty").mkdir()
    tool("predict", run, val, "-o mine.csv").refused("--overwrite")
    tool("predict", run, val, "-o labels.xlsx").refused(".csv")
    tool("predict", run, "absent.jpg").refused("does not exist")
    tool("predict", run, "empty").refused("no images")
    tool("predict empty", val).refused("no checkpoint")
    tool("predict mine.csv", val).refused("no checkpoint")
    tool("predict", run, val, "--device tpu").refused("cuda:N")
    tool("predict", run, "mine.csv -o mine.csv --overwrite").refused("is the input")
    tool("predict", run, "mine.csv -o other.csv").refused("None of the files")
    assert sorted(path.name for path in Path().iterdir()) == ["empty", "mine.csv"]
    assert Path("mine.csv").read_text() == "mine"
    with pytest.raises(UserError, match="top_k"):
        ringdance.predict(run, val, top_k=0)
