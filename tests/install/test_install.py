import dataclasses
from pathlib import Path

import pytest

from ringdance.install import horovod_wheel
from ringdance.install.horovod_wheel import Edit, Target
from ringdance.install.toolchain import InstallError, ensure_toolchain
from tests.support.launch import ROOT

TARGET = Target("2.14.1", "cpython-311", "x86_64", "Open MPI 4.1.4")


def only_programs(monkeypatch, tmp_path, **scripts):
    for name, script in scripts.items():
        program = tmp_path / name.replace("_", "-")
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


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
    with pytest.raises(InstallError, match="DO NOT MATCH THE HASHES"):
        horovod_wheel.obtain_wheel(TARGET)


def test_an_edit_that_does_not_apply_is_an_error():
    Path("file").write_text("C++14")
    horovod_wheel.apply_edits(Path(), (Edit("file", "14", "20"),))
    assert Path("file").read_text() == "C++20"
    with pytest.raises(InstallError, match="lacks '14'"):
        horovod_wheel.apply_edits(Path(), (Edit("file", "14", "20"),))


def test_the_choice_between_cpu_and_gpu(monkeypatch, tmp_path, capsys):
    def choose(device):
        return horovod_wheel.choose_cuda_architectures(device, tmp_path / "memory")

    monkeypatch.delenv("HOROVOD_BUILD_CUDA_CC_LIST", raising=False)
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    (tmp_path / "bin").symlink_to(tmp_path)
    only_programs(monkeypatch, tmp_path)
    assert choose(None) == ""
    with pytest.raises(InstallError, match="no GPU"):
        choose("gpu")
    only_programs(monkeypatch, tmp_path, nvidia_smi=r"printf '9.0\n8.0\n9.0\n'")
    assert choose(None) == ""
    assert "needs nvcc" in capsys.readouterr().err
    with pytest.raises(InstallError, match="needs nvcc"):
        choose("gpu")
    only_programs(monkeypatch, tmp_path, nvcc="")
    assert (choose(None), choose("cpu")) == ("80,90", "")
    (tmp_path / "memory").write_text("70")
    assert (choose(None), choose("auto")) == ("70", "80,90")


def test_the_toolkit_is_found_behind_a_wrapper(monkeypatch, tmp_path):
    for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)
    only_programs(monkeypatch, tmp_path, nvcc=f"echo '#$ TOP={tmp_path}/cuda' >&2")
    assert horovod_wheel.toolkit_variables() == {}
    Path("cuda/include").mkdir(parents=True)
    Path("cuda/include/cuda_runtime.h").touch()
    home = str(tmp_path / "cuda")
    assert horovod_wheel.toolkit_variables() == {"HOROVOD_CUDA_HOME": home, "CUDA_HOME": home}


def test_only_a_cpu_build_turns_cuda_off():
    gpu = dataclasses.replace(TARGET, cuda_architectures="90")
    assert [edit.new for edit in set(TARGET.edits) - set(gpu.edits)] == ["set(Pytorch_CUDA FALSE)"]


def test_without_permission_the_exact_command_is_printed(monkeypatch, tmp_path):
    only_programs(monkeypatch, tmp_path, apt_get="echo >ran", make="", cmake="")
    with pytest.raises(InstallError, match=r"needs c\+\+, mpicxx, mpirun") as refusal:
        ensure_toolchain(may_install=False)
    assert "sudo apt-get install -y g++ make cmake libopenmpi-dev openmpi-bin" in str(refusal.value)
    assert not Path("ran").exists()
