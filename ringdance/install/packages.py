"""The Python packages of a checkout's environment: torch, ringdance and its extras."""

import configparser
import hashlib
import importlib
import importlib.metadata
import json
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from ringdance.install import conda_forge
from ringdance.install.commands import PIP, InstallError, ask, first_error, run_or_explain
from ringdance.install.gpus import find_gpus, parse_architectures
from ringdance.install.torch_builds import choose_torch

CHECKOUT = Path(__file__).resolve().parents[2]
ALL_EXTRAS = ("dali", "dev", "onnx", "parquet", "plots", "timm", "wandb")

_BORROWED = Path(sysconfig.get_path("purelib"), "ringdance-borrowed.pth")
_TYPED_TORCH = Path(sys.prefix, "ringdance-torch")
_CHOSEN_CUDA = Path(sys.prefix, "ringdance-cuda")
_INSTALLED = Path(sys.prefix, "ringdance-packages.json")
_HOST_PROBE = """
import importlib.util, json, sys, sysconfig
lacking = [name for name in ("torch", "torchvision") if not importlib.util.find_spec(name)]
print(json.dumps([sysconfig.get_python_version(), lacking, sys.path]))
"""


def declared_requirements() -> dict[str, list[str]]:
    """Those of setup.cfg by extra, and under "" those that are always needed."""
    setup = configparser.ConfigParser(inline_comment_prefixes=["#"], interpolation=None)
    setup.read(CHECKOUT / "setup.cfg", encoding="utf-8")
    texts = {"": setup["options"]["install_requires"], **setup["options.extras_require"]}
    return {extra: text.strip().splitlines() for extra, text in texts.items()}


def parse_extras(text: str) -> list[str]:
    """From all, none, or names with commas."""
    if text in ("all", "none"):
        return list(ALL_EXTRAS) if text == "all" else []
    names, known = text.replace(",", " ").split(), sorted(declared_requirements().keys() - {""})
    for name in names:
        if name not in known:
            raise InstallError(
                f"There is no extra {name!r}.\nGive all, none, or some of {','.join(known)}."
            )
    return names


def is_borrowing() -> bool:
    return _BORROWED.exists()


def borrow_packages(python: str) -> None:
    """Let this environment import the packages of another Python, which stay untouched.

    venv's own --system-site-packages cannot do that if the other is a virtual environment too.
    """
    probe = [python, "-P", "-c", _HOST_PROBE]
    remedy = "Name the Python that has torch and torchvision: PYTHON=/path/to/python"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    printed = run_or_explain(probe, f"{python} does not run", remedy, variables)
    version, lacking, folders = json.loads(printed.splitlines()[-1])
    if lacking:
        raise InstallError(f"{python} has no {' and no '.join(lacking)}.\n{remedy}")
    if version != sysconfig.get_python_version():
        raise InstallError(
            f"{python} is Python {version}, and {sys.prefix} was made by another.\n"
            f"Delete {sys.prefix}, and install again."
        )
    new = [folder for folder in folders if os.path.isdir(folder) and folder not in sys.path]
    if new:
        with _BORROWED.open("a") as file:
            file.write("".join(f"{folder}\n" for folder in new))
        sys.path += new
        # The other environment's torchrun would start its own Python, which lacks ringdance.
        conda_forge.write_wrapper("torchrun", [sys.executable, "-m", "torch.distributed.run"])


def ensure_pip(wheel: Path | None = None) -> None:
    """Debian's Python makes environments without pip, unless python3-venv is installed."""
    if not ask([*PIP, "--version"]).returncode:
        return
    if wheel:
        command = [sys.executable, f"{wheel}/pip", "install", "--no-index", str(wheel)]
    else:
        command = [os.path.realpath(sys.executable), "-m", "pip", "--python", sys.executable]
        command += ["install", "pip"]
    remedy = (
        "On Debian and Ubuntu, run: sudo apt-get install -y python3-venv\nWithout root, delete "
        f"{sys.prefix} and name a Python that has pip, such as conda's: PYTHON=/path/to/python"
    )
    run_or_explain(command, "This Python has no pip", remedy)


def settle_torch(architectures: str, cuda: int | None, choose_again: bool) -> str:
    """pip's arguments for torch. A choice outlasts its call, since a login node has no GPU."""
    if is_borrowing():
        return " ".join(f"{n}=={importlib.metadata.version(n)}" for n in ("torch", "torchvision"))
    if os.environ.get("RINGDANCE_TORCH"):
        return os.environ["RINGDANCE_TORCH"]
    if _TYPED_TORCH.exists() and not cuda:
        return _TYPED_TORCH.read_text().strip()
    if _CHOSEN_CUDA.exists() and not (choose_again or cuda):
        cuda = int(_CHOSEN_CUDA.read_text())
    if architectures and not cuda:
        gpus = find_gpus()
        cuda = gpus.newest_cuda if gpus.architectures else 13
    torch = choose_torch(platform.machine(), parse_architectures(architectures), cuda or 13)
    _TYPED_TORCH.unlink(missing_ok=True)
    if cuda:
        _CHOSEN_CUDA.write_text(str(cuda))
    return torch


def install_packages(torch: str, extras: Sequence[str], wheels: Path | None = None) -> bool:
    """From the folder `wheels` alone, if one is given. Returns whether anything was to do."""
    settings = b"".join((CHECKOUT / name).read_bytes() for name in ("setup.cfg", "pyproject.toml"))
    wanted = {"checkout": str(CHECKOUT), "settings": hashlib.sha256(settings).hexdigest()}
    wanted["torch"] = torch
    before = json.loads(_INSTALLED.read_text()) if _INSTALLED.exists() else {}
    had_extras = before.get("extras", []) if wanted.items() <= before.items() else None
    if had_extras is not None and set(extras) <= set(had_extras):
        return False
    _INSTALLED.unlink(missing_ok=True)
    source = ["--no-index", "--find-links", str(wheels)] if wheels else []
    if not is_borrowing():
        _pip_install([*source, "--upgrade", "pip", "setuptools"])
        _install_torch(torch)
    chosen = ",".join(["horovod", *map(_for_this_torch, extras)])
    _pip_install([*source, *shlex.split(torch), "--editable", f"{CHECKOUT}[{chosen}]"], wheels)
    if os.environ.get("RINGDANCE_TORCH") and not is_borrowing():
        _TYPED_TORCH.write_text(torch)
    _INSTALLED.write_text(json.dumps(wanted | {"extras": sorted({*extras, *(had_extras or [])})}))
    importlib.invalidate_caches()
    return True


def _install_torch(torch: str) -> None:
    """NVIDIA's packages for CUDA 12 and 13 have other names for the same files, so they clash."""
    trial = [*PIP, "install", "--quiet", "--dry-run", "--report", "-", *shlex.split(torch)]
    installed = [package.name for package in importlib.metadata.distributions()]
    of_nvidia = [name for name in installed if name.startswith("nvidia")]
    if of_nvidia:
        remedy = "Check the network, pip's index and any RINGDANCE_TORCH."
        report = json.loads(run_or_explain(trial, f"{torch} cannot be had", remedy))
        if any(entry["metadata"]["name"] == "torch" for entry in report["install"]):
            command = [*PIP, "uninstall", "--yes", "torch", *of_nvidia]
            run_or_explain(command, "The earlier torch cannot be removed", f"Delete {sys.prefix}.")
    _pip_install(shlex.split(torch))
    importlib.invalidate_caches()


def _for_this_torch(extra: str) -> str:
    is_cuda_12 = any("-cu12" in need for need in importlib.metadata.requires("torch") or ())
    return "dali-cuda12" if extra == "dali" and is_cuda_12 else extra


def _pip_install(arguments: Sequence[str], wheels: Path | None = None) -> None:
    """Its progress shows, since torch is some gigabytes."""
    done = subprocess.run([*PIP, "install", *arguments], stderr=subprocess.PIPE, text=True)
    if not done.returncode:
        return
    remedy = "Check the network and pip's index. Without a network, install with --bundle."
    if wheels:
        remedy = "Make the bundle again with that package: check its --extras and --leave-out."
    raise InstallError(f"pip could not install the packages:\n{first_error(done.stderr)}\n{remedy}")
