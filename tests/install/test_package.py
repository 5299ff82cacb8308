"""ringdance as a user without a checkout has it. The large libraries come from this environment."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.launch import BIN, PYTHON, ROOT, launch
from tests.support.runs import summary

PIP = [PYTHON, "-m pip --disable-pip-version-check -q"]
OFFLINE = "--no-deps --no-build-isolation --no-index"


def repository():
    """A copy of the working tree, since a build leaves files behind."""
    listing = ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    found = subprocess.run(listing, capture_output=True, text=True)
    if found.returncode:
        pytest.skip("this tree is no git checkout")
    for name in filter(None, found.stdout.split("\0")):
        if (ROOT / name).is_file():
            Path("source", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path("source", name))
    author = "-c user.name=test -c user.email=test@localhost -c commit.gpgsign=false"
    for command in ("init -q", "add -A", f"{author} commit -qm test"):
        launch("git -C source", command).succeeded()
    return Path("source").absolute()


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installation_runs_beside_a_users_own_modules(origin, photos, tmp_path):
    package = f"git+{repository().as_uri()}"
    if origin == "wheel":
        launch(PIP, "wheel", OFFLINE, "-w wheels ./source").succeeded()
        (package,) = Path("wheels").iterdir()
    venv.create("env", symlinks=True)
    installed, scripts = next(Path("env").glob("lib/*/site-packages")), tmp_path / "env/bin"
    # A plain path runs none of that folder's own .pth files, so the checkout stays out of reach.
    (installed / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    install = [scripts / "python", PIP[1], "install --ignore-installed", OFFLINE, package]
    launch(install, env={"PYTHONPATH": None}).succeeded()
    shutil.rmtree("source")
    for name in ("py.typed", "kernels/vector.h", "kernels/norm.cpp", "reports/page.html"):
        assert (installed / "ringdance" / name).is_file()
    assert list(installed.glob("ringdance-*.dist-info/**/LICENSE"))
    Path("models").mkdir()
    for own in ("utils.py", "main.py", "models/__init__.py"):
        Path(own).write_text("raise SystemExit('this module is not for ringdance')")

    def run(*words):
        return launch(*words, env={"PYTHONPATH": None}).succeeded().out

    flags = "--recipe cifar-quick --image-size 16 --global-batch-size 12 --epochs 1 -j 1 --out run"
    run(scripts / "ringdance-train", photos, flags, "--stop-after-steps 1")
    run(BIN / "horovodrun", "-np 2 -H localhost:2", scripts / "ringdance-horovod", "-r run -j 1")
    assert (summary("run")["status"], summary("run")["world_size"]) == ("finished", 2)
    assert "finished" in run(scripts / "ringdance", "runs run")
    assert run(scripts / "ringdance", "--version").startswith("ringdance 0.")
    assert "--rebuild" in run(scripts / "ringdance", "install-horovod --help")
