"""The programs that Horovod's build needs, and how to get the missing ones."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from ringdance.install import conda_forge
from ringdance.install.commands import InstallError, ask

__all__ = ["InstallError", "ensure_toolchain", "missing_programs"]

_PYTHON_VERSION = sysconfig.get_python_version()
_OLDEST_CMAKE = (3, 18)
_INSTALL_COMMANDS = {
    "apt-get": [
        "apt-get update",
        "apt-get install -y g++ make cmake libopenmpi-dev openmpi-bin",
    ],
    "dnf": ["dnf install -y gcc-c++ make cmake openmpi openmpi-devel"],
    "zypper": ["zypper install -y gcc-c++ make cmake openmpi4-devel"],
    "pacman": ["pacman -S --needed --noconfirm gcc make cmake openmpi"],
}
_HEADER_PACKAGES = {
    "apt-get": f"python{_PYTHON_VERSION}-dev",
    "dnf": f"python{_PYTHON_VERSION}-devel",
    "zypper": f"python{_PYTHON_VERSION.replace('.', '')}-devel",
    "pacman": "python",
}
# The entry of conda_forge.TOOLS that brings each thing.
_TOOL_OF = {
    "c++": "compiler",
    "make": "make",
    "cmake": "cmake",
    "mpicxx": "mpi",
    "mpirun": "mpi",
    "mpi.h": "mpi",
    "Python.h": f"python-headers={_PYTHON_VERSION}",
}
_MODULE_HINT = "Where MPI comes as a module, load it first, for example: module load mpi"
_LOADED_LIBSTDCXX = """
import torch
print(next(line.split(maxsplit=5)[5] for line in open("/proc/self/maps") if "libstdc++" in line))
"""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compiler_version() -> str:
    return ask([*compiler(), "--version"]).stdout.partition("\n")[0]


def missing_programs() -> list[str]:
    """One that is too old counts as missing."""
    is_there = {
        "c++": _preprocesses([*compiler(), "-std=c++20"], "concepts"),
        "make": shutil.which("make") is not None,
        "cmake": _cmake_version() >= _OLDEST_CMAKE,
        "mpicxx": shutil.which("mpicxx") is not None,
        "mpirun": shutil.which("mpirun") is not None,
    }
    if is_there["mpicxx"]:
        # Debian ships the mpicxx wrapper with the launcher, and the headers in another package.
        is_there["mpi.h"] = _preprocesses(["mpicxx"], "mpi.h")
    is_there["Python.h"] = _python_headers() is not None
    return [name for name, found in is_there.items() if not found]


def _preprocesses(command: list[str], header: str) -> bool:
    environment = os.environ | _mpi_wrapper_variables()
    return not ask(
        [*command, "-x", "c++", "-E", "-"], f"#include <{header}>\n", environment
    ).returncode


def _mpi_wrapper_variables() -> dict[str, str]:
    """mpicxx would call the compiler that built the MPI, which this host may not have."""
    return dict.fromkeys(("OMPI_CXX", "MPICH_CXX"), shlex.join(compiler()))


def _cmake_version() -> tuple[int, ...]:
    found = re.search(r"version (\d+)\.(\d+)", ask(["cmake", "--version"]).stdout)
    return (int(found[1]), int(found[2])) if found else ()


def _python_headers() -> Path | None:
    """Those of any build of this Python version will do."""
    own = conda_forge.tools_folder() / "include" / f"python{_PYTHON_VERSION}"
    folders = (Path(sysconfig.get_path("include")), own)
    return next((folder for folder in folders if (folder / "Python.h").exists()), None)


def build_variables() -> dict[str, str]:
    """What lets cmake use these programs, wherever they came from."""
    added: dict[str, list[str]] = {"CXXFLAGS": [], "LDFLAGS": []}
    headers = _python_headers()
    if headers and headers.is_relative_to(conda_forge.tools_folder()):
        added["CXXFLAGS"] += ["-isystem", str(headers)]
    if _outdates_loaded_libstdcxx():
        added["LDFLAGS"] += ["-static-libstdc++"]
    variables = {
        name: f"{os.environ.get(name, '')} {shlex.join(flags)}".strip()
        for name, flags in added.items()
    }
    return variables | _mpi_wrapper_variables()


def _outdates_loaded_libstdcxx() -> bool:
    """Whether the compiler's C++ library is newer than the one that torch loads.

    A process has only one, so Horovod would then fail to load with "GLIBCXX_... not found".
    """
    own = ask([*compiler(), "-print-file-name=libstdc++.so.6"]).stdout.strip()
    loaded = ask([sys.executable, "-P", "-c", _LOADED_LIBSTDCXX]).stdout.strip()
    if not (os.path.isfile(own) and os.path.isfile(loaded)):
        return False
    return _libstdcxx_version(Path(own)) > _libstdcxx_version(Path(loaded))


def _libstdcxx_version(library: Path) -> int:
    return max(map(int, re.findall(rb"GLIBCXX_3\.4\.(\d+)", library.read_bytes())), default=0)


def _root_prefix() -> list[str] | None:
    """What makes a command run as root without asking for a password, or None."""
    if os.geteuid() == 0:
        return []
    return None if ask(["sudo", "-n", "true"]).returncode else ["sudo", "-n"]


def ensure_toolchain(may_install: bool) -> None:
    """Install the system's compiler, cmake and Open MPI where that is allowed; else say how."""
    missing = missing_programs()
    if not missing:
        return
    cause = f"Horovod's build needs {', '.join(missing)}, which this machine lacks."
    manager = next((name for name in _INSTALL_COMMANDS if shutil.which(name)), None)
    if manager is None:
        raise InstallError(
            f"{cause}\nInstall a C++20 compiler, make, cmake, Python's headers, and Open MPI with "
            f"its headers. {_MODULE_HINT}"
        )
    commands = list(_INSTALL_COMMANDS[manager])
    if "Python.h" in missing:
        commands[-1] += f" {_HEADER_PACKAGES[manager]}"
    prefix = _root_prefix() if may_install else None
    if prefix is not None:
        for command in commands:
            print(f"Running: {command}", flush=True)
            noninteractive = ["env", "DEBIAN_FRONTEND=noninteractive"]
            subprocess.run([*prefix, *noninteractive, *shlex.split(command)])
        if not missing_programs():
            return
    typed = " && ".join(f"sudo {command}" for command in commands)
    raise InstallError(f"{cause}\nRun this, then install again:\n    {typed}\n{_MODULE_HINT}")


def missing_tools() -> list[str]:
    """As `missing_programs`, by their names in conda_forge.TOOLS."""
    return list(dict.fromkeys(_TOOL_OF[name] for name in missing_programs()))


def provide_toolchain(use_system_packages: bool) -> None:
    """Get what is missing from the system's packages, or else into the environment."""
    try:
        ensure_toolchain(use_system_packages)
    except InstallError as lack:
        tools = missing_tools()
        try:
            conda_forge.install(tools)
        except InstallError as error:
            raise InstallError(f"{lack}\nThey could not be fetched either. {error}") from None
        if "mpi" in tools:
            print(
                "note: This Open MPI may not know a cluster's fast network or its srun. There, "
                "load the cluster's MPI module, and install in a new environment.",
                flush=True,
            )
        ensure_toolchain(may_install=False)
