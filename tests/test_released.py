"""Programs that were written for an earlier release keep working."""

import importlib
import inspect
import pkgutil
from dataclasses import replace
from pathlib import Path

import pytest

from ringdance._compat.names import MOVED, RENAMED
from tests.support.launch import PYTHON, launch
from tests.support.runs import assert_same_weights, records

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


def test_a_loop_that_was_put_together_from_the_old_parts_trains_the_same(call, lenet):
    from ringdance.training.flags import parse_flags
    from ringdance.training.history import History
    from ringdance.training.lifetime.alarms import Alarms
    from ringdance.training.preparation import prepared
    from ringdance.training.progress import Stop
    from ringdance.training.report import Report

    from parallel import SoloGroup
    from ringdance.training import loop
    from ringdance.training.checkpoints import Checkpoints
    from ringdance.training.dry_run import estimate_lines
    from ringdance.training.evaluation import evaluate

    lenet("--stop-after-steps 13 --out begun")
    call("--resume begun --out new").succeeded()
    group = SoloGroup()
    with prepared(parse_flags(["--resume", "begun", "--out", "old"]), group) as job:
        settings, step, lead_steps = job.settings, job.strategy, job.strategy.exchange.lead_steps
        assert "memory" in estimate_lines(job)
        report = Report(settings, group, step.device, lead_steps)
        checkpoints = Checkpoints(None, job.start, job.batches, step, report, group)
        checkpoints.restore()
        folder = job.placement.claim("old")
        checkpoints = replace(checkpoints, folder=folder)
        checkpoints.save(job.start.progress)
        job.placement.carry_over()
        report.history = History(folder, 13)
        stop, alarms = Stop(settings.epochs, None, None), Alarms(job.stopping, group, lead_steps)
        parts = (job.batches, step, report, checkpoints, group, alarms)
        progress = loop.train(job.start.progress, stop, settings, *parts)
        assert evaluate(step, job.batches.val(), group) == progress.val
    assert_same_weights("old", "new", 0)
    assert [r["step"] for r in records("old")] == [r["step"] for r in records("new")]


@pytest.mark.slow
def test_old_paths_work_before_any_new_one_is_imported():
    launch(PYTHON, ("-c", OLD_PROGRAM)).succeeded()
