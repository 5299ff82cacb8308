import csv
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ringdance
from ringdance.training import head_state
from tests.commands.conftest import ODD_CLASSES
from tests.support.pictures import TINY, picture, write_splits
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


def test_skipped_files_are_counted_by_kind(tool, small, capsys):
    """The run is made one of the first release, which reads no HEIC even with the extra."""
    checkpoint = load(small / "run", "best.pt")
    del checkpoint["preprocessing"]["reading_version"]
    torch.save(checkpoint, "old.pt")
    Path("new/deep").mkdir(parents=True)
    for name in ("a.HEIC", "deep/b.heic", "scan.dcm", "notes.txt", ".DS_Store"):
        Path("new", name).write_bytes(b"other")
    tool("predict old.pt new -o labels.csv").refused("no images", "2 HEIC", "1 DICOM", "1 .txt")
    picture(0).save("new/c.jpg")
    outcome = tool("predict old.pt new").succeeded()
    (warning,) = (line for line in outcome.err.splitlines() if line.startswith("warning"))
    assert re.fullmatch(r"warning: skipped 4 files .*: 2 HEIC .*, 1 DICOM .*, 1 \.txt\.", warning)
    assert [one.path for one in ringdance.predict("old.pt", "new")] == ["new/c.jpg"]
    assert capsys.readouterr().err == f"{warning}\n"


def test_a_zip_and_its_parts_are_labelled_as_if_unpacked(tool, small):
    shutil.make_archive("new", "zip", small / "data")
    run, parts = small / "run", ["", "/val", "/val/bee/1_00.jpg"]
    unpacked = list(ringdance.predict(run, [f"{small}/data{part}" for part in parts]))
    zipped = list(ringdance.predict(run, [f"new.zip{part}" for part in parts]))
    assert len(zipped) == 9 + 3 + 1
    assert zipped == [
        one._replace(path=one.path.replace(f"{small}/data", "new.zip")) for one in unpacked
    ]
    tool("predict", run, "new.zip/absent").refused("does not exist")
    tool("predict", run, "new.zip/val --format csv --overwrite -o new.zip").refused("the input")
    Path("cut.zip").write_bytes(Path("new.zip").read_bytes()[:-40])
    tool("predict", run, "cut.zip").refused("not a whole zip")


def test_deep_files_for_a_run_without_a_pixel_range_get_a_warning(tool, small):
    Image.fromarray(np.arange(4096, dtype=np.uint16).reshape(64, 64)).save("deep.png")
    assert "more than 8 bits" in tool("predict", small / "run", "deep.png").succeeded().err


def test_a_threshold_needs_a_multi_label_run(tool, small):
    tool("predict", small / "run", small / "data", "--threshold 0.5").refused("multi-label runs")
