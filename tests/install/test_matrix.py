"""Other compilers, MPIs and Pythons, from conda-forge. The first call fetches them."""

import os
import runpy
import venv

import pytest

from tests.support.launch import PYTHON, launch
from tests.support.matrix import MATRIX

pytestmark = [pytest.mark.slow, pytest.mark.installs]


def test_newer_compilers_take_the_source_and_other_launchers_start():
    assert launch(PYTHON, MATRIX, "--quick").succeeded().out.count(" ok\n") == 4


@pytest.mark.long
@pytest.mark.parametrize("row", runpy.run_path(MATRIX)["ROWS"])
def test_a_real_build_trains_on_two_ranks(row):
    if row.startswith("debian") and os.geteuid():
        pytest.skip("debootstrap needs root")
    assert launch(PYTHON, MATRIX, row, timeout=3600).succeeded().out.endswith(" ok\n")


def test_the_fetched_mpi_starts_on_a_host_without_ssh(tmp_path):
    """In a new environment, as the installer sets it up where there is no root."""
    venv.create("env", symlinks=True)
    install = "from ringdance.install import conda_forge; conda_forge.install(['mpi'])"
    launch((tmp_path / "env/bin/python", "-c", install)).succeeded()
    job = [tmp_path / "env/bin/mpirun", "--allow-run-as-root --oversubscribe -np 2 /bin/echo up"]
    assert launch(job, env={"PATH": str(tmp_path)}).succeeded().out == "up\nup\n"
