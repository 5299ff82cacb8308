"""Bundles that cannot serve are refused. scripts/build_matrix.py installs from a real one."""

import json
import platform
import sysconfig
import tarfile
from pathlib import Path

import pytest

from ringdance.install import bundle, packages
from ringdance.install.commands import InstallError
from tests.support.launch import MAIN, PYTHON, launch, shadowing
from tests.support.pictures import TINY, picture


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.prefix", str(tmp_path))


def write_bundle(**changes):
    manifest = {"format_version": 1, "extras": ["onnx"], "tools": ["make"]}
    manifest |= {"python": sysconfig.get_python_version(), "machine": platform.machine()}
    Path("ringdance-bundle.json").write_text(json.dumps(manifest | changes))
    Path("horovod-0.28.1.tar.gz").write_bytes(bytes(range(256)) * 400)
    with tarfile.open("bundle.tar.gz", "w:gz") as archive:
        archive.add("ringdance-bundle.json")
        archive.add("horovod-0.28.1.tar.gz")
    return Path("bundle.tar.gz")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"python": "3.9"}, f"(?s)for Python 3.9.*--python {sysconfig.get_python_version()}"),
        ({"machine": "riscv64"}, "on riscv64"),
    ],
)
def test_a_bundle_for_another_host_is_refused(changes, cause):
    with pytest.raises(InstallError, match=cause), bundle.opened(write_bundle(**changes)):
        pass


@pytest.mark.parametrize("kept_bytes", [0, 20, 400])
def test_a_bundle_that_was_cut_short_is_refused(kept_bytes):
    file = write_bundle()
    file.write_bytes(file.read_bytes()[:kept_bytes])
    with pytest.raises(InstallError, match="copy the whole file"), bundle.opened(file):
        pass


def test_a_tool_that_host_and_bundle_both_lack_is_named(only_programs):
    only_programs(**{"c++": "", "mpicxx": "", "mpirun": ""})
    with bundle.opened(write_bundle()) as opened:
        assert opened.extras == ["onnx"]
        with pytest.raises(InstallError, match="--tools make,cmake"):
            opened.install_programs(needs_nvcc=False)


def test_a_bundle_holds_what_training_needs_but_torch():
    wanted = " ".join(bundle.wanted_wheels([], ["SciPy", "huggingface-hub", "setuptools"]))
    for name in ("pip", "setuptools", "mpi4py", "pydantic", "tensorboard"):
        assert name in wanted
    for name in ("torch", "scipy", "huggingface", "dali", "wandb", "pytest", "#"):
        assert name not in wanted


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--leave-out scipi", "would not hold 'scipi'"),
        ("--tools nvcc", "nvcc=VERSION"),
        ("--extras onxx", "no extra 'onxx'"),
        ("--python 3.12.3", "such as 3.12"),
        ("", "exists"),
    ],
)
def test_mistakes_are_refused_before_any_download(flags, cause, capsys, monkeypatch):
    monkeypatch.setattr(packages, "ensure_pip", lambda: None)
    Path("old.tar.gz").write_text("kept")
    assert bundle.main(["new.tar.gz" if flags else "old.tar.gz", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
    assert Path("old.tar.gz").read_text() == "kept" and not Path("new.tar.gz").exists()


def test_only_missing_extras_are_installed_and_a_failure_loses_nothing(monkeypatch, tmp_path):
    calls = []

    def pip(words, _wheels):
        if "wandb>=0.22" in words:
            raise InstallError("There is no network.")
        calls.append({packages.name_of(word) for word in words} | {words[0]})

    def install(extras):
        return packages.install_packages("torch==2.11.0", packages.parse_extras(extras))

    monkeypatch.setattr(packages, "_INSTALLED", tmp_path / "installed.json")
    monkeypatch.setattr(packages, "is_borrowing", lambda: True)
    monkeypatch.setattr(packages, "_pip_install", pip)
    assert [install(e) for e in ("none", "none", "onnx,timm", "timm")] == [True, False, True, False]
    assert "mpi4py" in calls[0] and not {"onnx", "pytest", "wandb"} & calls[0]
    assert "onnx" in calls[2] and "timm" in calls[3]
    # pip never looks at what the host's torch requires.
    assert all("--no-deps" in call for call in calls if call & {"torch", "torchvision", "timm"})
    with pytest.raises(InstallError):
        install("wandb")
    assert not install("onnx")


def test_an_offline_host_may_lack_the_packages_for_some_data(monkeypatch, tmp_path, capsys):
    calls = []
    monkeypatch.setattr(packages, "_INSTALLED", tmp_path / "installed.json")
    monkeypatch.setattr(packages, "is_borrowing", lambda: True)
    monkeypatch.setattr(packages, "_lacking_for_data", lambda: ["pyarrow"])
    monkeypatch.setattr(packages, "_pip_install", lambda words, _: calls.append(" ".join(words)))
    assert packages.install_packages("torch==2.11.0", [], tmp_path)
    assert "pyarrow" not in calls[0] and "imagecodecs" in calls[0]
    assert "nor the bundle has pyarrow" in capsys.readouterr().out
    assert not packages.install_packages("torch==2.11.0", [])  # So it needs no network later.
    assert not packages.install_packages("torch==2.11.0", [], tmp_path)
    (tmp_path / "pyarrow-27.0.0-cp312-none-any.whl").touch()
    assert packages.install_packages("torch==2.11.0", [], tmp_path) and "pyarrow" in calls[2]


@pytest.mark.slow
@pytest.mark.parametrize(("package", "flags"), [("pyarrow", "--labels a.csv"), ("imagecodecs", "")])
def test_data_that_needs_such_a_package_names_it(own_photos, tmp_path, package, flags):
    Path("a.csv").write_text("file,label\n")
    picture(0).save(own_photos / "train/ant/extra.tiff")
    absent = {package: f"raise ModuleNotFoundError(\"No module named '{package}'\")"}
    command = [PYTHON, MAIN, own_photos, TINY, flags, "--epochs 1 -j 1"]
    outcome = launch(command, env=shadowing(tmp_path, **absent))
    assert outcome.code and "from a bundle that has them" in outcome.err, outcome.err
    assert f"No module named '{package}'" in outcome.err and "Traceback" not in outcome.err
