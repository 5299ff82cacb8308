import os

# Before torch is imported: several test processes share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("RINGDANCE_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import gc
import shutil
import uuid
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

import main
from ringdance import commands
from tests.support.cifar_files import write_cifar
from tests.support.identities import write_open_set
from tests.support.launch import Outcome
from tests.support.pictures import write_splits
from tests.support.runs import with_observers
from tests.support.server import FileServer
from utils import cache_home

# Shared, since each build takes seconds.
KERNELS = cache_home() / "kernels"
KERNELS.mkdir(parents=True, exist_ok=True)


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects would slow every collection, also in forked children.


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def list_cache(tmp_path_factory, monkeypatch, request):
    """Keeps file lists out of the user's cache. The installer's tests need the real one."""
    home = tmp_path_factory.getbasetemp() / "cache" / uuid.uuid4().hex
    if "installs" not in request.keywords:
        monkeypatch.setenv("HF_HOME", HF_HOME)
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        (home / "ringdance").mkdir(parents=True)
        (home / "ringdance" / "kernels").symlink_to(KERNELS)
    return home / "ringdance" / "lists"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Large JPEGs of 3 classes: 36 for training and 15 for validation. Tests leave it unchanged."""
    return write_splits(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def identities(tmp_path_factory):
    """An open set of 70 training, 35 validation and 20 test images. Tests leave it unchanged."""
    return write_open_set(tmp_path_factory.mktemp("identities"))


@pytest.fixture
def own_photos(photos, tmp_path):
    """A copy to change."""
    return Path(shutil.copytree(photos, tmp_path / "photos"))


@pytest.fixture
def tool(capsys):
    """Runs the `ringdance` command in this process."""

    def tool(*arguments):
        capsys.readouterr()
        code = commands.main(Outcome.words(arguments))
        return Outcome(code, *capsys.readouterr())

    return tool


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    """530 training and 101 validation images."""
    folder = tmp_path_factory.mktemp("cifar")
    write_cifar(folder)
    return folder


@pytest.fixture
def call(capsys):
    """Runs main.py's `main` in this process. Text arguments are split at spaces."""

    def call(*arguments):
        capsys.readouterr()
        code = main.main(with_observers(arguments))
        return Outcome(code, *capsys.readouterr())

    return call


@pytest.fixture
def lenet(call, cifar):
    """A run of 10 steps an epoch, which must succeed."""
    flags = "-a lenet --global-batch-size 50 --epochs 2 --lr 0.05"
    return lambda *arguments: call(cifar, flags, *arguments).succeeded()


@pytest.fixture
def server():
    with FileServer() as server:
        yield server
