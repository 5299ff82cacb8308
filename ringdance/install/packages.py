"""The Python packages of a checkout's environment: torch, ringdance and its extras."""

import configparser
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ringdance.install import conda_forge
from ringdance.install.commands import PIP, InstallError, ask, first_error, run_or_explain
from ringdance.install.gpus import find_gpus, parse_architectures
from ringdance.install.torch_builds import NEWEST_CUDA, choose_torch

CHECKOUT = Path(__file__).resolve().parents[2]
ALL_EXTRAS = (
    "audit",
    "dali",
    "dev",
    "heic",
    "onnx",
    "parquet",
    "plots",
    "timm",
    "transformers",
    "wandb",
)
BRING_TORCH = ("torch", "torchvision", "timm")
"""Beside an existing torch, these are taken alone. ringdance itself brings timm's other needs."""

# They would be two thirds of a small bundle, so an offline host may do without them.
_FOR_SOME_DATA = {"pyarrow": "tables and Parquet files", "imagecodecs": "TIFFs and deep images"}
_BORROWED = Path(sysconfig.get_path("purelib"), "ringdance-borrowed.pth")
_TYPED_TORCH = Path(sys.prefix, "ringdance-torch")
_CHOSEN_CUDA = Path(sys.prefix, "ringdance-cuda")
_INSTALLED = Path(sys.prefix, "ringdance-packages.json")
_HOST_PROBE = """
import importlib.util, json, sys, sysconfig
lacking = [name for name in ("torch", "torchvision") if not importlib.util.find_spec(name)]
version, scripts = sysconfig.get_python_version(), sysconfig.get_path("scripts")
print(json.dumps([version, lacking, sys.path, scripts]))
"""


def declared_requirements() -> dict[str, list[str]]:
    """Those of setup.cfg by extra, and under "" those that are always needed."""
    setup = configparser.ConfigParser(inline_comment_prefixes=["#"], interpolation=None)
    setup.read(CHECKOUT / "setup.cfg", encoding="utf-8")
    texts = {"": setup["options"]["install_requires"], **setup["options.extras_require"]}
    return {extra: text.strip().splitlines() for extra, text in texts.items()}


def requirements_for(extras: Sequence[str]) -> list[str]:
    """All that training with Horovod needs, and these `extras`."""
    declared = declared_requirements()
    return [line for extra in ("", "horovod", *extras) for line in declared[extra]]


def name_of(requirement: str) -> str:
    """As pip compares names."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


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
    version, lacking, folders, scripts = json.loads(printed.splitlines()[-1])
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
        cmake = shutil.which("cmake", path=scripts)
        if cmake and not shutil.which("cmake"):
            conda_forge.write_wrapper("cmake", [cmake])


def ensure_pip(wheel: Path | None = None) -> None:
    """Debian's Python makes environments without pip, unless python3-venv is installed."""
    if not ask([*PIP, "--version"]).returncode:
        return
    if wheel:
        command = [sys.executable, f"{wheel}/pip", "install", "--no-index", str(wheel)]
    elif importlib.util.find_spec("ensurepip"):
        command = [sys.executable, "-m", "ensurepip"]
    else:
        command = [os.path.realpath(sys.executable), "-m", "pip", "--python", sys.executable]
        command += ["install", "pip"]
    remedy = (
        "On Debian and Ubuntu, run: sudo apt-get install -y python3-venv\nWithout root, delete "
        f"{sys.prefix} and name a Python that has pip, such as conda's: PYTHON=/path/to/python"
    )
    run_or_explain(command, "This Python has no pip", remedy)


@dataclass(frozen=True)
class TorchChoice:
    """`requirements` are arguments for pip. `cuda` is the newest that the GPUs' driver runs."""

    requirements: str
    is_typed: bool = False
    cuda: int | None = None

    def remember(self) -> None:
        """A choice outlasts its call, since the next may be on a login node, which has no GPU."""
        if self.is_typed:
            _TYPED_TORCH.write_text(self.requirements)
        elif self.cuda:
            _TYPED_TORCH.unlink(missing_ok=True)
            _CHOSEN_CUDA.write_text(str(self.cuda))


def wanted_torch(architectures: str, cuda: int | None, choose_again: bool) -> TorchChoice:
    if is_borrowing():
        pins = [f"{name}=={importlib.metadata.version(name)}" for name in ("torch", "torchvision")]
        return TorchChoice(" ".join(pins))
    if os.environ.get("RINGDANCE_TORCH"):
        return TorchChoice(os.environ["RINGDANCE_TORCH"], is_typed=True)
    if _TYPED_TORCH.exists() and not cuda:
        return TorchChoice(_TYPED_TORCH.read_text().strip(), is_typed=True)
    if _CHOSEN_CUDA.exists() and not (choose_again or cuda):
        cuda = int(_CHOSEN_CUDA.read_text())
    if architectures and not cuda:
        gpus = find_gpus()
        cuda = gpus.newest_cuda if gpus.architectures else None
    cards = parse_architectures(architectures)
    return TorchChoice(choose_torch(platform.machine(), cards, cuda or NEWEST_CUDA), cuda=cuda)


def install_packages(torch: str, extras: Sequence[str], wheels: Path | None = None) -> bool:
    """From the folder `wheels` alone, if one is given. Returns whether anything was to do."""
    settings = b"".join((CHECKOUT / name).read_bytes() for name in ("setup.cfg", "pyproject.toml"))
    wanted = {"checkout": str(CHECKOUT), "settings": hashlib.sha256(settings).hexdigest()}
    wanted["torch"] = torch
    before = json.loads(_INSTALLED.read_text()) if _INSTALLED.exists() else {}
    if wanted.items() <= before.items():
        bundle_may_add = wheels and any(_has_wheel(wheels, name) for name in _lacking_for_data())
        if set(extras) <= set(before["extras"]) and not bundle_may_add:
            return False
    else:  # If only extras fail to come, as without a network, what is there still works.
        _INSTALLED.unlink(missing_ok=True)
        before = {"extras": []}
    if is_borrowing():
        _install_beside_torch(torch, extras, wheels)
    else:
        _pip_install(["--upgrade", "pip", "setuptools"])
        _install_torch(torch)
        chosen = ",".join(["horovod", *map(_for_this_torch, extras)])
        _pip_install([*shlex.split(torch), "--editable", f"{CHECKOUT}[{chosen}]"])
    _INSTALLED.write_text(json.dumps(wanted | {"extras": sorted({*extras, *before["extras"]})}))
    importlib.invalidate_caches()
    return True


def _lacking_for_data() -> list[str]:
    return [name for name in _FOR_SOME_DATA if not importlib.util.find_spec(name)]


def _has_wheel(wheels: Path, name: str) -> bool:
    return any(wheels.glob(f"{name}-*.whl"))


def _install_beside_torch(torch: str, extras: Sequence[str], wheels: Path | None) -> None:
    """Keeps pip from torch's own pins, which a host's image may not meet to the letter."""
    requirements = requirements_for([_for_this_torch(extra) for extra in extras])
    for name in _lacking_for_data():
        if wheels and not _has_wheel(wheels, name):
            print(f"Neither the host nor the bundle has {name}, which {_FOR_SOME_DATA[name]} need.")
            requirements = [line for line in requirements if name_of(line) != name]
    with_torch = [line for line in requirements if name_of(line) in BRING_TORCH]
    _pip_install([line for line in requirements if line not in with_torch], wheels)
    _pip_install(["--no-deps", *torch.split(), *with_torch, "--editable", str(CHECKOUT)], wheels)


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
    source = ["--no-index", "--find-links", str(wheels)] if wheels else []
    done = subprocess.run([*PIP, "install", *source, *arguments], stderr=subprocess.PIPE, text=True)
    if not done.returncode:
        return
    remedy = "Check the network and pip's index. Without a network, install with --bundle."
    if wheels:
        remedy = "Make the bundle again with that package: check its --extras and --leave-out."
    raise InstallError(f"pip could not install the packages:\n{first_error(done.stderr)}\n{remedy}")
