"""The table in the docs says what the trainer takes and what it refuses."""

import re
from pathlib import Path

import pytest

from tests.support.cifar_files import write_cifar
from tests.support.launch import ROOT
from tests.support.runs import summary


def cells_of_the_table():
    text = (ROOT / "docs/strategies.md").read_text().partition("## What combines")[2]
    lines = re.search(r"(^\|.*\n)+", text, re.M)[0].splitlines()
    heads, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    columns = [head if head.startswith("--") else f"--strategy {head}" for head in heads[1:]]
    for first, *answers in rows:
        for row in first.split("`, `"):
            yield from ((row, *cell) for cell in zip(columns, answers, strict=True))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_cifar(tmp_path_factory.mktemp("tiny"), 8, 2)


@pytest.mark.parametrize(("row", "column", "answer"), list(cells_of_the_table()))
def test_the_table(call, tiny, row, column, answer):
    start = "--powersgd-start-epoch 0" if "powersgd" in column else ""
    outcome = call(tiny, "-a lenet -b 2 --epochs 1 --out run", row, column, start)
    if answer == "no":
        outcome.refused("does not combine with", row.split()[0], column)
        assert not Path("run").exists()
    else:
        assert answer == "yes"
        outcome.succeeded()
        assert summary("run")["status"] == "finished"
