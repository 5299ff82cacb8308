import os

# Before torch is imported: several test processes share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest

import main
from tests.support.cifar_files import write_cifar
from tests.support.launch import Outcome
from tests.support.server import FileServer


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
        code = main.main(Outcome.words(arguments))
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
