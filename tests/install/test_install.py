"""Horovod's build: its source, its cache, its tools, and what a failure shows."""

import dataclasses
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from ringdance.install import conda_forge, horovod_wheel, rank_check, toolchain
from ringdance.install.commands import first_error
from ringdance.install.horovod_wheel import Edit, Target
from ringdance.install.toolchain import InstallError, ensure_toolchain
from tests.support.launch import ROOT

TARGET = Target("2.14.1", "cpython-311", "x86_64", "Open MPI 4.1.4")


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Target)])
def test_each_fact_keys_the_cache(field):
    other = dataclasses.replace(TARGET, **{field: "90"})
    assert horovod_wheel.cache_folder(other) != horovod_wheel.cache_folder(TARGET)
    assert ROOT not in horovod_wheel.cache_folder(TARGET).parents


def test_a_cached_wheel_is_not_built_again(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    wheel = horovod_wheel.cache_folder(TARGET) / "horovod.whl"
    wheel.parent.mkdir(parents=True)
    wheel.touch()
    assert horovod_wheel.obtain_wheel(TARGET) == wheel


@pytest.mark.slow
def test_another_source_is_refused_by_its_checksum(monkeypatch, tmp_path):
    (tmp_path / "horovod-0.28.1.tar.gz").write_bytes(b"not the release")
    for name, value in (
        ("XDG_CACHE_HOME", tmp_path),
        ("PIP_FIND_LINKS", tmp_path),
        ("PIP_NO_INDEX", 1),
    ):
        monkeypatch.setenv(name, str(value))
    horovod_wheel.cached_source().parent.mkdir(parents=True)
    horovod_wheel.cached_source().write_bytes(b"nor is the cached one")
    with pytest.raises(InstallError, match="DO NOT MATCH THE HASHES"):
        horovod_wheel.obtain_wheel(TARGET)


def test_an_edit_that_does_not_apply_is_an_error():
    Path("file").write_text("C++14")
    horovod_wheel.apply_edits(Path(), (Edit("file", "14", "20"),))
    assert Path("file").read_text() == "C++20"
    with pytest.raises(InstallError, match="lacks '14'"):
        horovod_wheel.apply_edits(Path(), (Edit("file", "14", "20"),))


def test_only_a_cpu_build_turns_cuda_off():
    gpu = dataclasses.replace(TARGET, cuda_architectures="90")
    assert [edit.new for edit in set(TARGET.edits) - set(gpu.edits)] == ["set(Pytorch_CUDA FALSE)"]


@pytest.mark.installs
def test_the_edited_source_opens_the_drivers_own_library_and_needs_no_distutils(tmp_path):
    source = horovod_wheel.unpack_source(tmp_path)
    horovod_wheel.apply_edits(source, TARGET.edits)
    assert 'dlopen("libcuda.so.1"' in (source / "horovod/torch/cuda_util.cc").read_text()
    used = [*source.glob("horovod/runner/**/*.py"), source / "horovod/torch/CMakeLists.txt"]
    assert [file for file in used if "distutils" in file.read_text()] == []


@pytest.mark.parametrize(
    ("banner", "expected"),
    [
        ("HYDRA build details:", "MPICH"),
        ("Intel(R) MPI Library with HYDRA", "IntelMPI"),
        ("mpirun (Open MPI) 5.0.11", "OpenMPI"),
    ],
)
def test_horovodrun_knows_an_mpi_by_its_banner(only_programs, banner, expected):
    from horovod.runner import mpi_run

    only_programs(mpirun=f"echo '{banner}'")
    assert mpi_run._get_mpi_implementation() == expected


def test_the_check_loads_horovod_before_mpi4py_as_the_trainer_does():
    for file in (Path(rank_check.__file__), ROOT / "parallel/horovod_group.py"):
        code = file.read_text()
        assert code.index("import horovod.torch") < code.index("from mpi4py import MPI")


def test_a_failed_build_shows_the_compilers_first_error():
    Path("broken.cc").write_text(
        "#include <cstring>\nauto s = strerror(1);\nstd::strin first;\nx y;"
    )
    errors = subprocess.run(["c++", "-c", "broken.cc"], capture_output=True, text=True).stderr
    before = [
        "-- Looking for strerror - found",
        "c++ -Werror=format -Wno-error=deprecated -c gloo/common/error.cc",
        "  45 |   GLOO_ENFORCE_NE(rv, -1, strerror(errno));",
        "copying horovod/common/exceptions.py: HorovodInternalError",
    ]
    after = ["make: *** [all] Error 2", "error: subprocess-exited-with-error"]
    shown = first_error("\n".join([*before * 20, errors, *after]))
    assert shown.startswith("broken.cc:3:") and "strin" in shown.splitlines()[0]


@pytest.mark.parametrize(
    "line",
    [
        "c++: fatal error: Killed signal terminated program cc1plus",
        "cuda_kernels.cu(21): error: identifier is undefined",
        "nvcc fatal   : Unsupported gpu architecture 'compute_70'",
        "  CMake Error at FindMPI.cmake:12 (message):",
        "operations.cc:(.text+0x1): undefined reference to `MPI_Init'",
        "/usr/bin/ld: cannot find -lnccl",
    ],
)
def test_each_tools_errors_are_known(line):
    assert first_error("\n".join(["fine"] * 20 + [line] + ["fine"] * 20)).startswith(line)


def test_without_permission_the_exact_command_is_printed(only_programs):
    only_programs(apt_get="echo >ran", make="", cmake="echo cmake version 3.25.1")
    with pytest.raises(InstallError, match=r"needs c\+\+, mpicxx, mpirun,") as refusal:
        ensure_toolchain(may_install=False)
    assert "sudo apt-get install -y g++ make cmake libopenmpi-dev openmpi-bin" in str(refusal.value)
    assert not Path("ran").exists()


def test_missing_headers_and_an_old_cmake_are_found_before_the_build(only_programs, monkeypatch):
    present = {"c++": "", "make": "", "mpicxx": "", "mpirun": "", "apt_get": ""}
    only_programs(**present, cmake="echo cmake version 3.10.2")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: "/nowhere")
    monkeypatch.setattr(sys, "prefix", "/nowhere")
    version = sysconfig.get_python_version()
    assert toolchain.missing_tools() == ["cmake", f"python-headers={version}"]
    with pytest.raises(InstallError, match=rf"(?s)Python\.h.* python{version}-dev"):
        ensure_toolchain(may_install=False)


def test_a_program_of_the_users_is_never_replaced(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    for word in ("first", "second word"):
        conda_forge.write_wrapper("own", ["echo", word])
    assert subprocess.check_output([tmp_path / "own", "a"], text=True) == "second word a\n"
    Path("cmake").write_text("the user's")
    with pytest.raises(InstallError, match="will not replace"):
        conda_forge.expose(["cmake"])
    assert Path("cmake").read_text() == "the user's"
