"""Names of classes, files and folders reach the terminal as text, whatever they hold."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support.pictures import TINY, write_splits

# Colour, a window title, the one-byte form of an escape sequence, and a forged line.
HOSTILE = "\x1b[31mred\x1b]0;title\x07\x9b2J\r\nFORGED"
ESCAPED = r"\x1b[31mred\x1b]0;title\x07\x9b2J\r\nFORGED"
ORDINARY = ("кошка", "猫と犬", "बिल्ली")
RAW_CODE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
DATA, RUN, PACK = (Path(f"{kind} {HOSTILE} 猫") for kind in ("data", "run", "pack"))


def shown(outcome):
    """All that was printed, which has no control code and no line that a name has begun."""
    text = outcome.out + outcome.err
    assert not RAW_CODE.search(text), text
    assert not re.search("^FORGED", text, re.MULTILINE), text
    return text


@pytest.fixture
def trained(call):
    write_splits(DATA, train=3, val=1, classes=(HOSTILE, *ORDINARY))
    (DATA / "val" / ORDINARY[0] / f"broken {HOSTILE}.jpg").write_bytes(b"no picture")
    return call(DATA, TINY, "--epochs 2 --stop-after-steps 2 -j 0 --out", RUN).succeeded()


def test_training(call, trained):
    text = shown(trained)
    for name in (f"data {ESCAPED} 猫", f"run {ESCAPED} 猫", f"кошка/broken {ESCAPED}.jpg"):
        assert name in text
    assert ESCAPED in shown(call("--resume", RUN, "--dry-run").succeeded())

    other = shutil.copytree(DATA, Path("other"))
    for split in ("train", "val"):
        (other / split / HOSTILE).rename(other / split / "plain")
    text = shown(call(other, "--resume", RUN).refused("they differ in"))
    assert all(name in text for name in (ESCAPED, *ORDINARY))


@pytest.mark.parametrize(
    "words",
    [
        [f"--{HOSTILE}"],
        ["one", HOSTILE],
        ["--epochs", HOSTILE],
        ["--dist-backend", HOSTILE],
        ["--opt-level", HOSTILE],
        ["--dataset", "synthetic", "-a", HOSTILE],
    ],
)
def test_mistakes_in_flags(call, words):
    assert "FORGED" in shown(call(tuple(words)).refused())


@pytest.mark.parametrize(
    ("words", "code", "names"),
    [
        (["data check -j 0", DATA], 2, [f"broken {ESCAPED}.jpg", *ORDINARY]),
        (["data pack -j 0", DATA, PACK], 0, [f"broken {ESCAPED}.jpg", f"pack {ESCAPED} 猫"]),
        (["report", RUN], 0, [f"run {ESCAPED} 猫"]),
        (["predict -j 0 --top-k 4", RUN, DATA / "val"], 0, [f"broken {ESCAPED}.jpg", *ORDINARY]),
        (["runs ."], 0, [f"run {ESCAPED} 猫"]),
    ],
    ids=["check", "pack", "report", "predict", "runs"],
)
def test_the_tools(tool, trained, words, code, names):
    outcome = tool(words)
    text = shown(outcome)
    assert outcome.code == code, text
    assert all(name in text for name in names), text
