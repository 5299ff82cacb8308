"""`ringdance data audit` on data with planted faults."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ringdance.audit.copies import find_copies
from ringdance.audit.labels import doubted_labels, held_out_logits
from tests.support.backbones import from_hub, write_repository
from tests.support.pages import Page
from tests.support.pictures import PHOTOGRAPHS, cut_short, needs_photographs, write_splits

pytest.importorskip("faiss")


def findings(kind, file="audit.csv"):
    with open(file, encoding="utf-8") as table:
        return [row for row in csv.DictReader(table) if row["kind"] == kind]


def pairs(kind):
    return {(Path(row["path"]).name, Path(row["other_path"]).name) for row in findings(kind)}


@pytest.fixture
def faulty():
    write_repository("repo")
    data = write_splits("data", train=25)
    (data / "train/ant/0_05.jpg").rename(data / "train/cat/<b>wrong.jpg")
    (data / "val/bee/1_01.jpg").rename(data / "val/ant/wrong.jpg")
    shutil.copy(data / "train/bee/1_02.jpg", data / "train/bee/copy.jpg")
    with Image.open(data / "train/cat/2_03.jpg") as image:
        image.resize((image.width * 2, image.height * 2)).save(data / "val/cat/big.jpg", quality=40)
    cut_short(data / "train/ant/0_00.jpg")
    return "data audit data --weights repo"


def test_planted_faults_come_first(tool, faulty):
    assert "0_00.jpg is passed over" in tool(faulty).succeeded().err
    header = Path("audit.csv").read_text().splitlines()[0]
    assert header == "kind,path,label,suggested,other_path,score"
    doubted = [
        (Path(row["path"]).name, row["label"], row["suggested"]) for row in findings("label")
    ]
    assert set(doubted[:2]) == {("<b>wrong.jpg", "cat", "ant"), ("wrong.jpg", "ant", "bee")}
    assert pairs("duplicate") == {("copy.jpg", "1_02.jpg")}
    assert pairs("leak") == {("big.jpg", "2_03.jpg")}
    assert not Path("checkpoints").exists()


def test_the_page_holds_its_pictures_and_the_probe_shares_the_features(tool, call, faulty):
    tool(faulty, "-o audit.html").succeeded()
    page = Page("audit.html")
    assert "train/cat/<b>wrong.jpg" in page.texts and "typical: ant" in page.texts
    assert all(address.startswith(("data:image/jpeg", "#")) for address in page.addresses)
    assert len(page.addresses) >= 3 + 2 * 3 + 2 * 2
    assert "16 validation images, 16 of them" in call("data --recipe probe --weights repo").out


def test_a_split_that_is_drawn_unasked_has_no_leaks(tool, faulty):
    for file in list(Path("data/train/cat").iterdir()):
        shutil.copy(file, file.with_suffix(".again.jpg"))
    tool("data audit data/train --weights repo").succeeded()
    assert (len(findings("duplicate")), len(findings("leak"))) == (27, 0)
    tool("data audit data/train --weights repo --val-fraction 0.3 --overwrite").succeeded()
    assert len(findings("duplicate")) + len(findings("leak")) == 27 and findings("leak")


def test_mistakes_in_the_command(tool, faulty):
    tool(faulty, "-o audit.txt").refused(".csv")
    tool(faulty, "--recipe finetune").refused("--recipe is for a run")
    tool(faulty, "--epochs 3").refused("--epochs is for a run")
    tool("data audit").refused("No data is named")
    tool("data audit", write_splits("few", 2, 1), "--weights repo").refused("9 readable images")


def test_a_runs_config_names_the_data(tool, call, faulty):
    call("data --recipe finetune --weights repo --epochs 1 --out run").succeeded()
    tool("data audit --config run/config.toml").succeeded()
    assert pairs("leak") == {("big.jpg", "2_03.jpg")}


def test_a_wrong_label_among_several():
    generator = torch.Generator().manual_seed(0)
    targets = (torch.rand(300, 3, generator=generator) < 0.4).float()
    features = torch.randn(300, 8, generator=generator)
    features[:, :3] += 6 * targets
    truth = targets[17].bool()
    targets[17, 1] = 1 - targets[17, 1]
    doubts = doubted_labels(held_out_logits(features, targets, 3, 0), targets)
    assert doubts.images[0] == 17 and doubts.suggested[17].equal(truth)


def test_many_equal_pictures_give_one_row_each_and_hide_no_leak():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(200, 40, generator=generator)
    pixels = torch.randn(200, 24 * 24, generator=generator)
    for rows in (features, pixels):
        rows[1:30], rows[170:] = rows[0], rows[0] + 0.01
    copies = find_copies(features, pixels, np.repeat([0, 2], [150, 50]))
    assert sorted(copies.images) == [*range(1, 30), *range(170, 200)]
    assert not copies.originals.any()


@needs_photographs
def test_dinov2_finds_resized_and_recompressed_photographs(tool):
    expected = set()
    for number, file in enumerate(sorted(PHOTOGRAPHS.glob("*.JPEG"))[:30]):
        folder = Path("data", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
        if number < 8:
            with Image.open(file) as image:
                small = image.convert("RGB").reduce(2 + number % 2)
            small.save(folder / f"small{number}.jpg", quality=30)
            expected.add(frozenset((file.name, f"small{number}.jpg")))
    weights = from_hub("facebook/dinov2-small")
    tool("data audit data --image-size 56 --weights", weights).succeeded()
    assert set(map(frozenset, pairs("duplicate"))) == expected
