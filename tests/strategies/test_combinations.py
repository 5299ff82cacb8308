"""The table in the docs says what the trainer takes and what it refuses.

Each cell that says yes trains on two ranks, and must give the weights of one process.
"""

import re
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from ringdance.parallel import SoloGroup
from tests.support import cifar_files
from tests.support.launch import ROOT, mpirun, on_ranks
from tests.support.runs import load, train

# Two steps, so that the optimizer's state counts, in several buckets, with no augmentation.
FLAGS = "--precision fp64 --global-batch-size 8 --epochs 2 --stop-after-steps 2 --bucket-mb 0.05"
FLAGS += " --lr 0.02 --warmup-epochs 0 --crop-padding 0 --flip none --quiet"
COLUMN_FLAGS = {
    # A rank below the batch size, which bounds a linear layer's gradient's rank. Otherwise the
    # last columns of the factors are mostly rounding errors, which Adam magnifies.
    "--strategy powersgd": "--powersgd-start-epoch 0 --powersgd-rank 4",
    # This form of gossip is allreduce, for an optimizer whose step is linear in the gradient.
    "--strategy gossip": "--topology complete --gossip-order step-then-mix",
    "--strategy local": "--local-steps 1 --outer-momentum 0",
}
SAME_MATHEMATICS = (
    *("--batches-per-allreduce 2", "--enable-model-parallel", "--step-in-backward"),
    *("--fp16-allreduce", "--gradient-predivide-factor 2", "--use-adasum"),
)
HALF_PRECISION = ("--precision bf16", "--precision fp16", "--fp16-allreduce")


class Cell(NamedTuple):
    row: str
    column: str

    @property
    def name(self):
        return re.sub(r"\W+", "-", f"{self.row} {self.column}").strip("-")

    @property
    def flags(self):
        network = "-a quicknet --image-size 16" if self.row == "--sync-bn" else "-a lenet"
        return f"{FLAGS} {network} {self.row} {self.column} {COLUMN_FLAGS.get(self.column, '')}"

    @property
    def data(self):
        """Adasum, and own weights with a step that is not linear, are exact for equal gradients."""
        is_nonlinear = self.row.startswith(("--optimizer", "--clip-grad-norm"))
        has_own_weights = self.column in ("--strategy gossip", "--strategy local")
        if self.row == "--use-adasum" or (has_own_weights and is_nonlinear):
            return "equal"
        return "varied"

    @property
    def reference(self):
        """The cell for one process. It keeps only what is meant to change the mathematics."""
        row = "" if self.row in SAME_MATHEMATICS else self.row
        if self.column != "--strategy powersgd":
            return Cell(row, "")
        if self.row == "--enable-model-parallel":  # A sharded classifier is not compressed.
            return self
        return Cell(row, self.column)


def cells_that_say(wanted):
    text = (ROOT / "docs/strategies.md").read_text().partition("## What combines")[2]
    lines = re.search(r"(^\|.*\n)+", text, re.M)[0].splitlines()
    heads, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    columns = [head if head.startswith("--") else f"--strategy {head}" for head in heads[1:]]
    cells = []
    for first, *answers in rows:
        for column, answer in zip(columns, answers, strict=True):
            assert answer in ("yes", "no")
            if answer == wanted:
                cells += [Cell(row, column) for row in first.split("`, `")]
    return cells


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    cifar_files.write_cifar(folder / "varied", 24, 2)
    image, label = cifar_files.pictures(1, 10, seed=1)

    def equal_pictures(count, classes, seed):
        return np.repeat(image, count, axis=0), np.repeat(label, count)

    with mock.patch.object(cifar_files, "pictures", equal_pictures):
        cifar_files.write_cifar(folder / "equal", 24, 2)
    return folder


def reference_run(folder, cell):
    return folder / f"alone-{cell.data}-{cell.reference.name}"


def train_all_cells(group, folder):
    folder, cells = Path(folder), cells_that_say("yes")
    for cell in cells:
        train(group, folder / cell.data, cell.flags, "--out", folder / cell.name)
    references = {reference_run(folder, cell): cell for cell in cells}
    for out, cell in list(references.items())[group.rank :: group.size]:
        train(SoloGroup(), folder / cell.data, cell.reference.flags, "--out", out)
    if group.rank == 0:
        start = "--stop-after-steps 0 --out"
        train(SoloGroup(), folder / "varied", Cell("", "").flags, start, folder / "start")


@pytest.fixture(scope="module")
def trained(folder):
    on_ranks(mpirun(2), train_all_cells, folder).succeeded()
    return folder


def weights(run):
    return torch.cat([tensor.flatten().double() for tensor in load(run)["model"].values()])


@pytest.mark.slow
@pytest.mark.parametrize("cell", cells_that_say("yes"), ids=lambda cell: cell.name)
def test_yes_trains_on_two_ranks_as_one_process_does(trained, cell):
    saved = load(trained / cell.name)
    assert (len(saved["ranks"]), saved["progress"]["step"], saved["skipped_steps"]) == (2, 2, 0)
    found, expected = weights(trained / cell.name), weights(reference_run(trained, cell))
    if cell.row in HALF_PRECISION:
        update = expected - weights(trained / "start")
        assert (found - expected).norm() < 0.1 * update.norm()
    else:
        assert (found - expected).abs().max() < 1e-9


@pytest.mark.parametrize("cell", cells_that_say("no"), ids=lambda cell: cell.name)
def test_no_is_refused(call, folder, cell):
    outcome = call(folder / "varied", cell.flags, "--out run")
    outcome.refused("does not combine with", cell.row.split()[0], cell.column)
    assert not Path("run").exists()
