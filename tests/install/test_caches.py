"""The installer's cache, when it has no home or holds a damaged wheel. Nothing is built."""

import pwd
import zipfile

import pytest

from ringdance.install import conda_forge, horovod_wheel, installer

TARGET = horovod_wheel.Target("2.9.0", "cpython-311", "x86_64", "Open MPI")


@pytest.mark.parametrize(
    "work", [conda_forge.find_micromamba, lambda: horovod_wheel.obtain_wheel(TARGET)]
)
def test_a_user_without_a_home_is_told_what_to_set(monkeypatch, capsys, work):
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert installer.reporting(work) == 1
    assert "no home folder.\nSet HOME or XDG_CACHE_HOME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "rebuilds"),
    [
        (lambda content: content, [False]),
        (lambda content: content[:-30], [False, True]),
        (lambda content: content.replace(b"library", b"lebrary"), [False, True]),
    ],
    ids=["whole", "cut short", "changed"],
)
def test_a_damaged_wheel_is_built_again(monkeypatch, tmp_path, damage, rebuilds):
    wheel, asked = tmp_path / "horovod.whl", []
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("horovod/mpi_lib.so", "a library")
    wheel.write_bytes(damage(wheel.read_bytes()))

    def obtain_wheel(target, rebuild):
        asked.append(rebuild)
        return wheel

    for step in ("provide_toolchain", "install_requirements", "run_or_explain", "check_allreduce"):
        monkeypatch.setattr(installer, step, lambda *_: None)
    monkeypatch.setattr(horovod_wheel, "detect_target", lambda _: TARGET)
    monkeypatch.setattr(horovod_wheel, "obtain_wheel", obtain_wheel)
    installer.install_horovod("", rebuild=False, use_system_packages=False)
    assert asked == rebuilds
