import os
from pathlib import Path

import psutil
import pytest

from ringdance.runtime.failures import AgreedFailure
from tests.support.launch import (
    BIN,
    MAIN,
    MAIN_HOROVOD,
    PYTHON,
    ROOT,
    horovodrun,
    launch,
    mpirun,
    on_ranks,
    shadowing,
)
from tests.support.pictures import TINY
from tests.support.runs import observing, summary, train

SHORT = "-a lenet --epochs 1 --out run"


ABSENT = "raise ModuleNotFoundError(f'No module named {__name__!r}')"


@pytest.mark.slow
def test_main_needs_neither_horovod_nor_mpi(cifar, tmp_path):
    bare = shadowing(tmp_path, horovod=ABSENT, mpi4py=ABSENT) | {"PATH": ""}
    launch(PYTHON, MAIN, cifar, SHORT, env=bare).succeeded()
    assert summary("run")["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "modules", "cause"),
    [
        (PYTHON, {"horovod": ABSENT}, "No module named 'horovod'"),
        (PYTHON, {"mpi4py": ABSENT}, "No module named 'mpi4py'"),
        (PYTHON, {"horovod": "", "horovod__torch": ""}, "extension"),
        (mpirun(2), {"horovod": ABSENT}, "No module named 'horovod'"),
    ],
)
def test_without_horovod_its_script_says_how_to_build(cifar, tmp_path, launcher, modules, cause):
    outcome = launch(launcher, MAIN_HOROVOD, cifar, SHORT, env=shadowing(tmp_path, **modules))
    outcome.refused(cause, "scripts/install.sh", code=1)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"]
)
def test_copies_that_believe_they_are_alone_are_refused(call, cifar, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    call(cifar, SHORT).refused(f"{variable}=4", "main_horovod.py")
    assert os.listdir() == []


def test_a_lone_process_in_a_large_allocation_runs(call, cifar, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    call(cifar, SHORT).succeeded()


@pytest.mark.slow
def test_lone_ranks_under_real_launchers(cifar):
    launch(horovodrun(2), MAIN, cifar, SHORT).refused("main_horovod.py")
    wrong_mpi = {"SLURM_STEP_NUM_TASKS": "4"}
    launch(PYTHON, MAIN_HOROVOD, cifar, SHORT, env=wrong_mpi).refused("no connection")
    assert os.listdir() == []


@pytest.mark.slow
def test_a_mistyped_flag_gives_one_message_from_three_ranks(cifar):
    launch(horovodrun(3), MAIN_HOROVOD, cifar, "--epoch 1").refused("--epochs")
    assert os.listdir() == []


def make_mistakes(group, data, photos):
    train_without_forking(group, photos)
    for flags, phrase in (
        ("--config absent.toml", "absent.toml"),
        ("--use-adasum", "not 3"),
        ("--global-batch-size 2", "without a sample"),
        ("--engine ddp", "needs torch.distributed"),
    ):
        with pytest.raises(AgreedFailure, match=phrase):
            train(group, data, flags)
    train(group, data, "-a lenet --image-size 8")


@pytest.mark.slow
def test_workers_are_not_forked_and_connected_ranks_find_mistakes(cifar, photos):
    on_ranks(horovodrun(3), make_mistakes, cifar, photos).refused("--image-size")
    assert os.listdir() == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize("script", ["ringdance-train", "ringdance-horovod"])
def test_the_installed_commands_give_help_without_torch(tmp_path, script):
    shown = launch(BIN / script, "--help", env=shadowing(tmp_path, torch=ABSENT)).succeeded().out
    assert "--global-batch-size" in shown


IMPORT_EVERYTHING = """
import importlib, os, pkgutil, sys, threading
import main, main_horovod, {0}
for found in pkgutil.walk_packages({0}.__path__, "{0}."):
    importlib.import_module(found.name)
assert threading.active_count() == 1 and not os.listdir()
assert not [name for name in os.environ if name.startswith(("HOROVOD_", "OMPI_"))]
print(*{{name.partition(".")[0] for name in sys.modules}})
"""


@pytest.mark.slow
def test_importing_starts_nothing_and_the_libraries_stand_alone(tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "imports.py"
    script.write_text(IMPORT_EVERYTHING.format("ringdance"))
    assert not {"horovod", "mpi4py"} & set(launch(PYTHON, script).succeeded().out.split())
    for package, other in (("models", "parallel"), ("parallel", "models")):
        script.write_text(IMPORT_EVERYTHING.format(package).replace("main, main_horovod, ", ""))
        loaded = set(launch(PYTHON, script).succeeded().out.split())
        assert not {"horovod", "mpi4py", "ringdance", "utils", other} & loaded


def train_without_forking(group, photos):
    forks, workers = [], set()
    os.register_at_fork(before=lambda: forks.append("fork"))
    with observing(on_step=lambda _: workers.update(psutil.Process().children())):
        train(group, photos, TINY, "--epochs 1 --workers 2 --out run")
    assert (len(workers), forks) == (2, [])


@pytest.mark.slow
@pytest.mark.installs
@pytest.mark.skipif(BIN.parent != ROOT / ".venv", reason="it would install into .venv")
def test_the_demo_script():
    launch(ROOT / "scripts/demo.sh", env={"OMP_NUM_THREADS": None}).succeeded()
    found = summary("checkpoints/demo-quicknet")
    assert (found["status"], found["world_size"]) == ("finished", 2)
    assert found["val"]["top1"] > 95
