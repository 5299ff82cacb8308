"""ringdance as a user without a checkout has it. The large libraries come from this environment."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.launch import BIN, PYTHON, ROOT, launch
from tests.support.runs import assert_same_weights, summary

PIP = [PYTHON, "-m pip --disable-pip-version-check -q"]
OFFLINE = "--no-deps --no-build-isolation --no-index"

OWN_FILES = {
    "utils.py": "WIDTH = 5",
    "parallel.py": "SIDE = 8",
    # Without __init__.py, so Python by itself would prefer ringdance's package.
    "models/net.py": """
import parallel, utils
from torch import nn

def build(num_classes):
    first = nn.Linear(3 * parallel.SIDE**2, utils.WIDTH)
    return nn.Sequential(nn.Flatten(), first, nn.Linear(utils.WIDTH, num_classes))
""",
    "main.py": """
import sys
import utils
import ringdance
from models.net import build

if __name__ == "__main__":
    flags = dict(recipe="cifar", image_size=8, global_batch_size=12, epochs=1, workers=1)
    result = ringdance.train(sys.argv[1], model=build, precision="fp64", out="script", **flags)
    if result.rank == 0:
        found = list(ringdance.predict("script", sys.argv[1], model=build))
        print(f"labelled {len(found)}")  # In one piece, since horovodrun tags each write.
""",
}


def write_files(files):
    for name, source in files.items():
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_text(source)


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
    write_files(OWN_FILES)

    def run(*words):
        return launch(*words, env={"PYTHONPATH": None}).succeeded().out

    two_ranks = [BIN / "horovodrun", "-np 2 -H localhost:2"]
    assert "labelled 51" in run(two_ranks, scripts / "python", "main.py", photos)
    flags = "--recipe cifar --image-size 8 --global-batch-size 12 --epochs 1 --precision fp64 -j 1"
    run(scripts / "ringdance-train", photos, flags, "-a main:build --out run --stop-after-steps 1")
    run(two_ranks, scripts / "ringdance-horovod", "-r run --plugin main -j 1")
    assert (summary("run")["status"], summary("run")["world_size"]) == ("finished", 2)
    assert_same_weights("run", "script")
    assert summary("run")["val"]["count"] == 15

    Path("models/net.py").rename("models.py")
    shutil.rmtree("models")
    labels = run(scripts / "ringdance", "predict run", photos / "val", "-a models:build")
    assert len(labels.splitlines()) == 16
    assert "finished" in run(scripts / "ringdance", "runs run")
    assert run(scripts / "ringdance", "--version").startswith("ringdance 0.")
    assert "--rebuild" in run(scripts / "ringdance", "install-horovod --help")


@pytest.mark.slow
@pytest.mark.parametrize(
    "module, file",
    [
        ("utils", "utils.py"),
        ("utils", "utils/__init__.py"),
        ("models.net", "models/net.py"),
        ("models.nets.small", "models/nets/small.py"),
        ("parallel", "parallel.py"),
    ],
)
def test_a_name_of_ours_leads_to_the_users_module(module, file):
    write_files({file: "def build(): return 'mine'"})
    program = f"""
import sys
sys.path.remove("")  # As in a console command, which does not search the working folder.
import ringdance
from ringdance.registry.plugins import resolve
print(resolve("{module}:build")(), ringdance.UserError.__name__)
"""
    assert launch(PYTHON, ("-c", program)).succeeded().out == "mine UserError\n"
