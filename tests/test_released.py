"""Programs that were written for an earlier release keep working."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

from ringdance._compat.names import MOVED, RENAMED
from tests.support.launch import PYTHON, launch

RELEASED = Path(__file__).with_name("released_names.txt")

OLD_PROGRAM = """\
import pickle, sys
import ringdance.training.exchanges.gossip
from ringdance.data import safe_pickle
from ringdance.training import schedule
from ringdance.training.lifetime import watchdog
from ringdance.training.settings import Settings

assert ringdance.training.exchanges.gossip is sys.modules["ringdance.strategies.gossip"]
assert watchdog is sys.modules["ringdance.runtime.watchdog"]
assert pickle.loads(b"cringdance.training.settings\\nSettings\\n.") is Settings
assert safe_pickle.loads(pickle.dumps([1])) == [1]
assert callable(schedule.learning_rate)
ours = [module for name, module in sys.modules.items() if name.startswith("ringdance")]
assert len({module.__file__ for module in ours}) == len(set(ours)), "a file was loaded twice"
"""


def test_every_released_name_takes_its_arguments():
    lines = [line for line in RELEASED.read_text().splitlines() if not line.startswith("#")]
    assert len(lines) > 1000
    for name, *arguments in map(str.split, lines):
        thing = pkgutil.resolve_name(name)
        if arguments:
            parameters = list(inspect.signature(thing).parameters)
            assert parameters[: len(arguments)] == arguments, name


def test_an_old_path_gives_the_very_same_module():
    for old, new in MOVED.items():
        module = importlib.import_module(old)
        assert module is importlib.import_module(new)
        assert module.__spec__.name == new


def test_no_name_of_today_hides_an_old_one():
    for module, old_names in RENAMED.items():
        assert not old_names.keys() & vars(importlib.import_module(module)).keys(), module


@pytest.mark.slow
def test_old_paths_work_before_any_new_one_is_imported():
    launch(PYTHON, ("-c", OLD_PROGRAM)).succeeded()
