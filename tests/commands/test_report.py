"""`ringdance report`, and the commands that list and show."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image
from sklearn import metrics

import ringdance
from ringdance.config.files import recipe_names
from ringdance.config.resolve import Ranks, combine_typed, resolve_new
from ringdance.reports import page as report_page
from ringdance.reports.classes import class_table, confusion_matrix
from ringdance.reports.mistakes import Review
from ringdance.reports.page import render
from ringdance.runs.records import RunRecords
from tests.commands.conftest import ODD_CLASSES
from tests.support.pages import Page
from tests.support.pictures import TINY
from tests.support.runs import records


def test_the_page_holds_all_it_shows_and_agrees_with_predict(tool, trained):
    tool("report", trained / "run").succeeded()
    page, val = Page(), trained / "photos/val"
    found = [one for one in ringdance.predict(trained / "run", val) if one.label]
    wrong = [one for one in found if one.label != Path(one.path).parent.name]
    assert set(ODD_CLASSES) <= set(page.texts)
    assert f"right on {15 - len(wrong)} of 15" in " ".join(page.texts)
    assert len(page.addresses) == 12 + len(wrong)
    assert all(address.startswith("data:image/") for address in page.addresses)
    surest = sorted(wrong, key=lambda one: -one.confidence)
    names = [os.path.relpath(one.path, val) for one in surest]
    assert [text for text in page.texts if text.endswith(".jpg")] == names
    assert "<b>bée/mislabelled.jpg" in names
    assert all(
        0 <= r["train"]["top1"] <= r["train"]["top5"] == 100 for r in records(trained / "run")
    )


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing them takes seconds."""
    monkeypatch.setattr(report_page, "draw_charts", lambda runs: [])


def test_the_classes_and_the_matrix_are_scikit_learns(tool, trained, no_charts):
    tool("report", trained / "run").succeeded()
    page, classes = Page(), sorted(ODD_CLASSES)
    found = [one for one in ringdance.predict(trained / "run", trained / "photos/val", 3) if one[1]]
    truths, answers = [Path(one.path).parent.name for one in found], [one.label for one in found]
    matrix = metrics.confusion_matrix(truths, answers, labels=classes).astype(str).tolist()
    rows = [[name, *row] for name, row in zip(classes, matrix, strict=True)]
    assert page.tables[3] == [["", *classes], *rows]
    assert len(page.rows(2)) == 3
    for row in page.rows(2):
        name = row["Class"]
        truth, given = [each == name for each in truths], [each == name for each in answers]
        shares = [one.probabilities[name] for one in found]
        expected = {
            "Precision": metrics.precision_score(truth, given),
            "Recall": metrics.recall_score(truth, given),
            "F1": metrics.f1_score(truth, given),
            "AUC": metrics.roc_auc_score(truth, shares),
            "Average precision": metrics.average_precision_score(truth, shares),
        }
        assert [row[title] for title in expected] == [f"{each:.1%}" for each in expected.values()]
        assert row["Images"] == str(sum(truth))


def test_of_a_million_classes_the_matrix_has_the_most_confused():
    answers = Counter({(c, c): 3 for c in range(10_000)} | {(c, c + 1): 1 for c in range(5000)})
    answers |= {(700, 999_999): 9}
    review = Review(list(map(str, range(1_000_000))), 1, answers)
    matrix, table = confusion_matrix(review), class_table(review)
    assert (len(matrix.classes), matrix.classes[:2]) == (30, ["700", "999999"])
    assert [cell.images for cell in matrix.cells[0]] == [3, 9, *[0] * 28, 1]
    assert (table.rows[0].name, table.rows[0].support) == ("700", 13)
    assert (len(table.rows), table.left_out, table.unseen) == (5000, 5001, 989_999)


def test_unfinished_and_damaged_runs_are_compared(call, tool, own_photos, trained, no_charts):
    call(own_photos, TINY, "--stop-after-steps 0 --out begun").succeeded()
    call(own_photos, TINY, "--stop-after-steps 2 --out moved").succeeded()
    shutil.rmtree(own_photos)
    with open("moved/metrics.jsonl", "a") as file:
        file.write('{"step": 3, "ti')
    outcome = tool("report begun moved", trained / "run").succeeded()
    assert outcome.err.count("only the curves") == 2
    texts = Page().texts
    differing = texts[texts.index("Settings that differ") : texts.index("All settings")]
    assert differing[differing.index("arch") :][:4] == ["arch", "lenet", "lenet", "quicknet"]
    assert "seed" not in differing
    tool("report begun").refused("--overwrite")
    tool("report absent -o other.html").refused("ringdance runs")


def test_a_thousand_classes_are_folded_with_the_weakest_in_view(trained, no_charts):
    answers = Counter({(c, c): c for c in range(1000)} | {(c, c - 1): 9 for c in range(1, 1000)})
    answers[0, 1] = 50
    review = Review([f"class {c}" for c in range(1000)], 1, answers)
    page = render([RunRecords.read(trained / "run")], [review]).decode()
    in_view, _, folded = page.partition("980 more classes")
    assert re.findall(r"<tr><td>class (\d+)", in_view) == list(map(str, range(20)))
    assert "<td>class 999" in folded and len(page) < 600_000


@pytest.mark.parametrize("name", recipe_names())
def test_a_printed_recipe_is_a_config_for_the_same_run(tool, name):
    assert f"\n{name} " in "\n" + tool("recipes").succeeded().out
    Path("mine.toml").write_text(tool("recipes", name).succeeded().out)
    typed = [combine_typed(flags) for flags in ({"config": ["mine.toml"]}, {"recipe": name})]
    assert resolve_new(typed[0], Ranks(1)).settings == resolve_new(typed[1], Ranks(1)).settings


def test_the_preview_shows_the_augmentation(tool, photos):
    for out, flags in (("plain.png", ""), ("cut.png", "--cutout 20")):
        tool("data preview", photos, TINY, flags, "--count 9 -o", out).succeeded()
    plain, cut = (Image.open(name) for name in ("plain.png", "cut.png"))
    middle, mean_colour = (4 + 64, 4 + 64), (124, 116, 104)
    assert plain.size == (400, 448) and cut.getpixel(middle) == mean_colour != plain.getpixel(
        middle
    )
    assert sorted(os.listdir()) == ["cut.png", "plain.png"]


def test_a_dry_run_counts_and_writes_nothing(call, cifar):
    shown = call(cifar, "-a lenet -b 50 --epochs 3 --dry-run --out run").succeeded().out
    assert "global_batch_size = 50\n" in shown and "30 in all, 30 to go" in shown
    shown = call(cifar, "-a resnet18 -b 100 --optimizer adam --dry-run").succeeded().out
    assert "weights 43, gradients 43, optimizer and average 85" in shown
    # Twenty convolutions' outputs of 614,400 floats in all, and the ReLUs' of 557,056.
    activations = int(re.search(r"activations (\d+)", shown)[1])
    assert activations == pytest.approx(100 * 4 * (614_400 + 557_056) / 2**20, rel=0.02)
    call("--dry-run --mirror file:///nowhere").refused("downloads nothing")
    assert not os.listdir()
