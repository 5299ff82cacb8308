"""The rules of docs/architecture.md that a program can check."""

import ast

import pytest

from models.classifier import BLOCK_ROWS
from parallel import sharded_linear
from tests.support.launch import ROOT

_LIBRARIES = {"utils", "models", "parallel"}
_BELOW_TRAINING = {*_LIBRARIES, "ringdance", "disk", "data", "kernels"}
MAY_IMPORT = {
    "utils": set(),
    "models": set(),
    "parallel": set(),
    "install": {"utils"},
    "disk": {"utils"},
    "recipes": set(),
    "kernels": {"utils", "disk", "models"},
    "data": {"utils", "disk", "parallel"},
    "training": _BELOW_TRAINING,
    "inference": {*_BELOW_TRAINING, "training"},
    "reports": {*_BELOW_TRAINING, "training"},
    "bench": {*_BELOW_TRAINING, "training"},
    "commands": {*_BELOW_TRAINING, "training", "inference", "reports", "bench", "install"},
    "ringdance": {"inference"},
    "main": {"utils", "training"},
    "main_horovod": {"utils", "training"},
}
OUTSIDE = {"tests", "benchmarks"}


def part_of(module):
    first, second, *_ = [*module.split("."), None]
    is_package = first == "ringdance" and second and (ROOT / first / second).is_dir()
    return second if is_package else first


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("pattern", ["*.py", "models/*.py", "parallel/*.py", "ringdance/**/*.py"])
def test_imports_point_one_way(pattern):
    files = list(ROOT.glob(pattern))
    assert files
    for file in files:
        own = part_of(".".join(file.relative_to(ROOT).with_suffix("").parts))
        used = set(map(part_of, imported(file))) & {*MAY_IMPORT, *OUTSIDE}
        assert used - {own} <= MAY_IMPORT[own], file


def test_the_two_libraries_draw_a_classifier_in_the_same_blocks():
    """Neither may import the other, and a sharded run equals a dense one only if they agree."""
    assert sharded_linear._DRAWN_ROWS == BLOCK_ROWS
