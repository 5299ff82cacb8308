"""Start-up keeps the garbage collector off the libraries' objects, and only off those."""

import pytest

from tests.support.launch import PYTHON, launch

PROGRAM = """\
import gc, main
assert main.main("--dataset synthetic -a lenet --image-size 32 --dry-run".split()) == 0
frozen = gc.get_freeze_count()
assert gc.isenabled() and frozen > 100_000
assert main.main("--dataset synthetic -a lenet --image-size 32 --dry-run".split()) == 0
assert gc.get_freeze_count() <= frozen
"""


@pytest.mark.slow
def test_only_the_first_call_freezes_and_the_collector_runs_afterwards():
    launch(PYTHON, ("-c", PROGRAM)).succeeded()
