import math
import re
import socket

import pytest

from ringdance.commands import doctor
from tests.support.launch import BIN, launch, mpirun, shadowing


@pytest.mark.long
def test_it_lists_what_is_built_and_under_a_launcher_tests_the_ranks():
    shown = launch(mpirun(2, "--bind-to none"), BIN / "ringdance", "doctor").out
    rows = [" ".join(line.split()) for line in shown.splitlines()]
    assert f"ok ranks 2 (Horovod on MPI): 2 on {socket.gethostname()}" in rows
    assert "ok rank devices 2 x CPU with 1 thread(s)" in rows
    assert len(re.findall(r"latency +[\d.]+ ms|bandwidth +[\d,]+ MB/s", shown)) == 2
    for beginning in ("torch 2.", "horovod 0.28.1", "controllers MPI, Gloo", "NCCL", "MPI "):
        assert any(row.startswith(f"ok {beginning}") for row in rows), beginning
    for subject in ("devices", "cores", "shared memory"):
        assert any(f" {subject} " in row for row in rows)


@pytest.mark.slow
def test_a_horovod_without_its_extension_gets_the_remedy(tmp_path):
    broken = shadowing(tmp_path, horovod="", horovod__torch="")
    outcome = launch(BIN / "ringdance", "doctor", env=broken)
    assert outcome.code == 1
    assert "ringdance install-horovod --rebuild" in outcome.out
    assert "Traceback" not in outcome.out + outcome.err


def test_the_mpi_is_asked_for_as_the_trainer_loads_it(monkeypatch):
    """With two MPIs installed, mpi4py alone may find another than the one Horovod has loaded."""
    asked = []
    monkeypatch.setattr(doctor, "_probe", lambda code: asked.append(code) or {"library": "one"})
    for horovod_loads in (True, False):
        list(doctor._mpi(horovod_loads))
    assert asked[0].index("import horovod.torch") < asked[0].index("import mpi4py")
    assert "horovod" not in asked[1]


def test_each_problem_has_its_remedy():
    assert "--shm-size" in doctor.shared_memory(64 * 2**20).remedy
    assert not doctor.shared_memory(8 * 2**30).remedy
    assert "--bind-to none" in doctor.cores(1, 8, math.inf).remedy
    assert not doctor.cores(1, 1, math.inf).remedy
    assert "CUDA build" in doctor.devices({"gpus": [], "cuda": None}, has_driver=True).remedy
    assert "13.0" in doctor.devices({"gpus": [], "cuda": "13.0"}, has_driver=True).remedy
    controllers, nccl = doctor.horovod({"MPI": False, "Gloo": True, "NCCL": False}, has_gpu=True)
    assert "--rebuild" in controllers.remedy
    assert "--device gpu" in nccl.remedy
