"""Other compilers and MPIs from conda-forge, as scripts/build_matrix.py fetches them."""

import os
import runpy

from tests.support.launch import ROOT

MATRIX = ROOT / "scripts/build_matrix.py"


def with_programs(*packages):
    """Variables under which these packages' programs come first. They are kept in the cache."""
    folder = runpy.run_path(MATRIX)["programs"](*packages)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
