"""The system programs that Horovod's build needs, and how to get the missing ones."""

import os
import shlex
import shutil
import subprocess


class InstallError(Exception):
    """The installation cannot go on. The message gives the cause and the remedy."""


_PROGRAMS = ("c++", "make", "cmake", "mpicxx", "mpirun")
_INSTALL_COMMANDS = {
    "apt-get": [
        "apt-get update",
        "apt-get install -y g++ make cmake libopenmpi-dev openmpi-bin",
    ],
    "dnf": ["dnf install -y gcc-c++ make cmake openmpi openmpi-devel"],
    "zypper": ["zypper install -y gcc-c++ make cmake openmpi4-devel"],
    "pacman": ["pacman -S --needed --noconfirm gcc make cmake openmpi"],
}
_MODULE_HINT = "Where MPI comes as a module, load it first, for example: module load mpi"


def missing_programs() -> list[str]:
    missing = [program for program in _PROGRAMS if shutil.which(program) is None]
    if not {"c++", "mpicxx"} & set(missing) and not _compiles_mpi_header():
        missing.append("mpi.h")
    return missing


def _compiles_mpi_header() -> bool:
    # Debian ships the mpicxx wrapper with the launcher, and the headers in another package.
    command = ["mpicxx", "-x", "c++", "-E", "-"]
    probe = subprocess.run(command, input=b"#include <mpi.h>\n", capture_output=True)
    return probe.returncode == 0


def _root_prefix() -> list[str] | None:
    """What makes a command run as root without asking for a password, or None."""
    if os.geteuid() == 0:
        return []
    if shutil.which("sudo") is None:
        return None
    allowed = subprocess.run(["sudo", "-n", "true"], capture_output=True).returncode == 0
    return ["sudo", "-n"] if allowed else None


def ensure_toolchain(may_install: bool) -> None:
    """Install the compiler, cmake and Open MPI where that is allowed; else say how."""
    missing = missing_programs()
    if not missing:
        return
    cause = f"Horovod's build needs {', '.join(missing)}, which this machine lacks."
    manager = next((name for name in _INSTALL_COMMANDS if shutil.which(name)), None)
    if manager is None:
        raise InstallError(
            f"{cause}\nInstall a C++20 compiler, make, cmake and Open MPI with its headers. "
            + _MODULE_HINT
        )
    commands = _INSTALL_COMMANDS[manager]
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
