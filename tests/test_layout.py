"""The rules of docs/architecture.md that a program can check."""

import ast
import graphlib
import importlib.util

import pytest

from models.classifier import BLOCK_ROWS
from parallel import sharded_linear
from ringdance._compat.names import MOVED
from tests.support.launch import PYTHON, ROOT, launch

# A part may import only from the rows above its own, and nothing from its own row.
ROWS = [
    {"utils", "models", "parallel"},
    {"disk", "recipes", "install", "registry"},
    {"data", "kernels"},
    {"config"},
    {"optim", "objectives", "runs"},
    {"runtime"},
    {"strategies"},
    {"features"},
    {"training"},
    {"api", "inference", "reports", "bench", "elastic"},
    {"audit"},
    {"commands", "main", "main_horovod"},
]
# Narrower rules, for parts that must work without the rest.
ONLY = {
    "install": {"utils"},
    "disk": {"utils"},
    "registry": {"utils"},
    "optim": {"utils", "models", "parallel", "registry", "config"},
}
SOURCES = ("*.py", "models/**/*.py", "parallel/**/*.py", "ringdance/**/*.py")
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for pattern in SOURCES
    for file in ROOT.glob(pattern)
}
# The package's front door has the version, and imports the rest only when it is asked for.
FRONT_DOOR = ("ringdance", "ringdance._siblings", *(name for name in FILES if "._compat" in name))


def part_of(module):
    return module.removeprefix("ringdance.").partition(".")[0]


def imported(file):
    """Every module that a file names, also within functions and for type checking."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(file.relative_to(ROOT).parts[:-1])
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = f"{module}.{alias.name}"
                yield name if name in FILES or name in MOVED else module


@pytest.fixture(scope="module")
def imports():
    return {module: set(imported(file)) for module, file in FILES.items()}


def test_imports_point_one_way(imports):
    row_of = {part: number for number, row in enumerate(ROWS) for part in row}
    for module in imports.keys() - FRONT_DOOR:
        own = part_of(module)
        others = {part_of(name) for name in imports[module] & FILES.keys() - set(FRONT_DOOR)}
        for other in others - {own}:
            assert row_of[other] < row_of[own], f"{module} imports {other}"
            assert other in ONLY.get(own, row_of), f"{module} imports {other}"
        if module.partition(".")[0] in ROWS[0]:
            assert not imports[module] & set(FRONT_DOOR), module
        assert not {"tests", "benchmarks"} & set(map(part_of, imports[module])), module


def test_ringdance_never_imports_a_name_that_a_users_module_could_hide(imports):
    for module, used in imports.items():
        if part_of(module) not in ROWS[0]:
            assert not {name.partition(".")[0] for name in used} & ROWS[0], module


def test_only_the_front_door_imports_the_old_names(imports):
    for module in imports.keys() - set(FRONT_DOOR):
        assert not any("._compat" in name for name in imports[module]), module


def test_no_files_import_one_another_in_a_circle(imports):
    graph = {module: used & FILES.keys() for module, used in imports.items()}
    graph["ringdance"] = set()  # It names the public API for type checkers, and imports it late.
    graphlib.TopologicalSorter(graph).prepare()  # Its error names the circle.


def test_the_project_uses_no_path_of_an_earlier_release():
    folders = ("benchmarks", "scripts", "tests")
    others = {file for folder in folders for file in (ROOT / folder).rglob("*.py")}
    others.remove(ROOT / "tests/test_released.py")
    for file in (*FILES.values(), *others):
        assert not MOVED.keys() & set(imported(file)), file


@pytest.mark.slow
def test_the_settings_need_no_torch():
    modules = ", ".join(module for module in FILES if part_of(module) == "config")
    launch(PYTHON, ("-c", f"import sys, {modules}; assert 'torch' not in sys.modules")).succeeded()


def test_the_two_libraries_draw_a_classifier_in_the_same_blocks():
    """Neither may import the other, and a sharded run equals a dense one only if they agree."""
    assert sharded_linear._DRAWN_ROWS == BLOCK_ROWS
