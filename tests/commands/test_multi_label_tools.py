"""The tools on a multi-label run whose input is padded and not square, beside plain PyTorch."""

import contextlib
import csv
import io
import json
import re
import shutil

import numpy as np
import pytest
import safetensors
import torch
from PIL import Image, ImageOps
from sklearn import metrics

import main
import ringdance
from ringdance.inference import exporting
from ringdance.inference.multi_label_tables import multi_label_lines
from ringdance.inference.predicting import Prediction
from ringdance.inference.trained import load_trained
from ringdance.reports import page, thumbnails
from tests.commands.test_export import decoded
from tests.support.launch import ROOT, Outcome
from tests.support.pages import Page
from tests.support.runs import load, summary
from utils import UserError

CLASSES = ["blue", "dark green", "red"]
FLAGS = "--multi-label -a lenet --image-size 32x48 --resize-mode pad -b 8 -j 0 --cpu-kernels off"
# The three lowest bits of an image's number are its classes. The last 16 are for validation.
TRUTH = (np.arange(16)[:, None] >> np.arange(3) & 1).astype(bool)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with `data` and a `run` on it that errs now and then."""
    home, random = tmp_path_factory.mktemp("multi"), np.random.default_rng(0)
    rows = [["file", "split", *CLASSES]]
    for split, count in (("train", 16), ("val", 16), ("test", 8)):
        (home / "data" / split).mkdir(parents=True)
        for number, has in enumerate(TRUTH[:count]):
            coarse = random.integers(0, 180, (2, 3, 3)) + 50 * has[::-1]
            image = Image.fromarray(coarse.astype(np.uint8)).resize((100, 90))
            image.save(home / "data" / split / f"{number:02d}.png")
            rows.append([f"{split}/{number:02d}.png", split, *has.astype(int)])
    (home / "data/labels.csv").write_text("".join(",".join(map(str, r)) + "\n" for r in rows))
    words = [home / "data", FLAGS, "--split-column split --optimizer adam --lr 0.002 --epochs 2"]
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        assert main.main(Outcome.words([*words, "--out", home / "run"])) == 0
    return home


@pytest.fixture(scope="module")
def expected(home):
    """The validation images' probabilities, and which of them reach the stored thresholds."""
    best = load(home / "run", "best.pt")
    steps, files = best["preprocessing"], sorted((home / "data/val").iterdir())
    padded = [ImageOps.pad(Image.open(file), (48, 32), Image.Resampling.BILINEAR) for file in files]
    pixels = (np.stack(padded) / 255 - steps["mean"]) / steps["std"]
    logits = load_trained(home / "run").model(torch.tensor(pixels).permute(0, 3, 1, 2).float())
    shares = 1 / (1 + np.exp(-logits.double().numpy()))
    return shares, shares >= best["thresholds"]


def likeliest_first(shares, is_present):
    return tuple(CLASSES[number] for number in np.argsort(-shares) if is_present[number])


def test_predict_gives_the_classes_that_reach_their_thresholds(home, expected):
    run, val, (shares, present) = home / "run", home / "data/val", expected
    found = list(ringdance.predict(run, val))
    assert [one.labels for one in found] == list(map(likeliest_first, shares, present))
    assert len({one.labels for one in found}) > 2
    assert [list(one.probabilities.values()) for one in found] == pytest.approx(shares, abs=1e-5)
    for one in found:
        _, labels, confidences, _ = one
        assert confidences == tuple(one.probabilities[label] for label in labels)
    logged = summary(run)["best"]["val"]["macro_f1"]
    assert 100 * metrics.f1_score(TRUTH, present, average="macro") == pytest.approx(logged)
    two = [one.labels for one in ringdance.predict(run, val, top_k=2, threshold=0)]
    assert two == [likeliest_first(row, [True] * 3)[:2] for row in shares]
    assert {one[1:] for one in ringdance.predict(run, val, threshold=1)} == {((), (), None)}
    with pytest.raises(UserError, match="from 0 to 1"):
        ringdance.predict(run, val, threshold=50)


def test_a_model_that_was_never_validated_goes_by_one_half(home, expected):
    checkpoint = load(home / "run", "best.pt")
    del checkpoint["thresholds"]
    torch.save(checkpoint, "early.pt")
    found = [one.labels for one in ringdance.predict("early.pt", home / "data/val")]
    assert found == [likeliest_first(row, row >= 0.5) for row in expected[0]]


def test_the_formats_agree_and_the_csv_is_a_table_of_labels(tool, home, expected):
    shutil.copytree(home / "data/val", "new")
    shares = expected[0]
    threshold = np.sort(shares.max(1))[1:3].mean()  # Two pictures get no label.
    labels = [likeliest_first(row, row >= threshold) for row in shares]
    command = ("predict", home / "run", f"new --threshold {threshold}")
    rows = list(csv.DictReader(io.StringIO(tool(*command, "--format csv").succeeded().out)))
    assert [row["labels"] for row in rows] == list(map(";".join, labels))
    written = [[float(row[f"probability_{name}"]) for name in CLASSES] for row in rows]
    assert written == pytest.approx(shares, abs=1e-5)
    lines = map(json.loads, tool(*command, "--format jsonl").succeeded().out.splitlines())
    assert [tuple(line["labels"]) for line in lines] == labels
    head, *table = (re.split("  +", line) for line in tool(*command).succeeded().out.splitlines())
    assert head == ["labels", *CLASSES, "path"]
    assert [row[0] for row in table] == [", ".join(each) or "-" for each in labels]

    tool("predict", home / "run", "new -o found.csv").succeeded()
    shown = tool("data check found.csv --multi-label").succeeded().out
    for name, count in zip(CLASSES, expected[1].sum(0), strict=True):
        counts = re.search(rf"^ +\d+ ([\d ]+)  {name}$", shown, re.MULTILINE)
        assert sum(map(int, counts[1].split())) == count


def test_with_many_classes_a_row_has_only_its_own_probabilities():
    classes = ["=a;b", *map(str, range(200))]
    found = [Prediction("-x.png", ("=a;b", "7"), (0.9, 0.25)), Prediction("y.png", (), ())]
    assert list(multi_label_lines(found, "csv", classes)) == [
        "path,labels,confidences",
        './-x.png,"[""=a;b"", ""7""]",0.900000;0.250000',
        "y.png,[],",
    ]
    rows = [re.split("  +", line) for line in multi_label_lines(found, "table", classes)]
    assert rows == [["labels", "path"], ["=a;b 90.0%, 7 25.0%", "-x.png"], ["-", "y.png"]]


def test_an_export_has_the_thresholds_and_a_version_of_its_own(tool, home, monkeypatch):
    assert "sigmoid" in tool("export", home / "run", "-o m.safetensors").succeeded().out
    with safetensors.safe_open("m.safetensors", "pt") as opened:
        about = decoded(opened.metadata())
    assert about["thresholds"] == load(home / "run", "best.pt")["thresholds"]
    names = ("format_version", "multi_label", "activation", "input_shape")
    assert [about[name] for name in names] == [2, True, "sigmoid", [3, 32, 48]]

    # An error in one class, which is small beside the logit of another.
    trained, shift = load_trained(home / "run"), torch.tensor([0, 0.2, 0])
    trained.model.get_parameter("classifier.bias")[0] = 1000
    writer = {".pt": lambda model, *_: (b"", lambda images: model(images) + shift)}
    monkeypatch.setattr(exporting, "_WRITERS", writer)
    with pytest.raises(ringdance.RunError, match="probabilities differ"):
        exporting.export(trained, ".pt")


@pytest.mark.long
def test_the_manuals_example_labels_as_predict_does(tool, home, expected, capsys):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/using.md").read_text(), re.DOTALL)
    tool("export", home / "run", "-o model.onnx").succeeded()
    for file, present in zip(sorted((home / "data/val").iterdir()), expected[1], strict=True):
        shutil.copy(file, "picture.jpg")
        exec(example[-1], {})
        assert capsys.readouterr().out == f"{np.array(CLASSES)[present].tolist()}\n"


def test_the_report_scores_each_class_as_scikit_learn_does(tool, home, expected, monkeypatch):
    monkeypatch.setattr(page, "draw_charts", lambda runs: [])
    assert "warning" not in tool("report", home / "run").succeeded().err
    found, (shares, present), stored = Page(), expected, summary(home / "run")
    rows = {row["Class"]: row for row in found.rows(2)}
    for number, name in enumerate(CLASSES):
        truth, given, share = TRUTH[:, number], present[:, number], shares[:, number]
        titles = ("True negatives", "False positives", "False negatives", "True positives")
        counts = metrics.confusion_matrix(truth, given).ravel().tolist()
        assert [int(rows[name][title]) for title in titles] == counts
        assert rows[name]["F1"] == f"{metrics.f1_score(truth, given):.1%}"
        assert rows[name]["AUC"] == f"{metrics.roc_auc_score(truth, share):.1%}"
        precision = metrics.average_precision_score(truth, share)
        assert rows[name]["Average precision"] == f"{precision:.1%}"
    is_wrong = (present != TRUTH).any(1)
    sureness = (np.where(present, shares, 1 - shares) * (present != TRUTH)).max(1)
    names = [f"val/{number:02d}.png" for number in np.argsort(-sureness)[: is_wrong.sum()]]
    assert [text for text in found.texts if text.endswith(".png")] == names != []
    text = " ".join(found.texts)
    assert text.count("missed:") == (TRUTH & ~present).any(1).sum()
    assert text.count("extra:") == (~TRUTH & present).any(1).sum()
    assert f"labels to {16 - is_wrong.sum()} of 16" in text and "Confusion matrix" not in text
    _, test = found.rows(1)
    low, high = stored["test_interval"]
    assert test["mAP"] == f"{stored['test']['map']:.2f}% ({low:.2f}% to {high:.2f}%)"


def test_the_preview_keeps_the_shape_and_names_every_label(tool, home, monkeypatch):
    sheets, draw = [], thumbnails.contact_sheet
    monkeypatch.setattr(thumbnails, "contact_sheet", lambda *a: sheets.append(a) or draw(*a))
    tool("data preview", home / "data", FLAGS, "--split-column split").succeeded()
    ((pictures, captions),) = sheets
    named = ["\n".join(np.array(CLASSES)[has]) or "(no label)" for has in TRUTH]
    assert sorted(captions) == sorted(named)
    assert {picture.size for picture in pictures} == {(157, 105)}
    assert np.array_equal(Image.open("preview.png").crop((4, 4, 161, 109)), pictures[0])
