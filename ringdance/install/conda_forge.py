"""Programs from conda-forge, put into the Python environment. That needs no root, and no conda."""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ringdance.install.commands import PIP, InstallError, cache_root, run_or_explain


@dataclass(frozen=True)
class Tool:
    """`packages` may hold {version}. The `programs` are added to the environment's commands."""

    packages: str
    programs: tuple[str, ...] = ()
    needs_version: bool = False


TOOLS = {
    # Version 4.1 is a quarter of the size of 5 with its libraries, which matters to a bundle.
    "mpi": Tool("openmpi=4.1", ("mpirun", "mpiexec", "mpicxx", "orted", "ompi_info")),
    "cmake": Tool("cmake", ("cmake",)),
    "make": Tool("make", ("make",)),
    # Each nvcc from CUDA 12.4 on accepts this gcc.
    "compiler": Tool("gxx=13 binutils", ("c++", "g++", "cc", "gcc", "ar", "ranlib")),
    "python-headers": Tool("python={version}", needs_version=True),
    "nvcc": Tool("cuda-nvcc-impl cuda-cudart-dev cuda-version={version}", needs_version=True),
}

_CHANNEL = ["--override-channels", "--channel", "conda-forge"]
_WRAPPER_MARK = "# Written by ringdance's installer."
_OFFLINE_REMEDY = (
    "Check the network. For a proxy with its own certificate, name its file in "
    "SSL_CERT_FILE. For a host without a network, make a bundle with scripts/bundle.sh, and name "
    "what the host lacks in its --tools."
)
# rattler is the conda project's library for Python. It only fetches micromamba, which is small
# enough for a bundle, and which obeys the user's .condarc.
_FETCH_MICROMAMBA = """
import asyncio, sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
import rattler

async def fetch(folder):
    records = await rattler.solve(
        ["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect(),
        gateway=rattler.Gateway(cache_dir=folder / "index"),
    )
    await rattler.install(records, folder / "env", folder / "packages", show_progress=False)

asyncio.run(fetch(Path(sys.argv[1])))
"""


def tools_folder() -> Path:
    return Path(sys.prefix, "ringdance-tools")


def packages_of(tools: Iterable[str]) -> list[str]:
    """The packages for `tools`, each of which is a name in TOOLS, or NAME=VERSION."""
    packages = []
    for tool in tools:
        name, _, version = tool.partition("=")
        if name not in TOOLS or bool(version) != TOOLS[name].needs_version:
            known = [f"{n}=VERSION" if t.needs_version else n for n, t in TOOLS.items()]
            raise InstallError(f"There is no tool {tool!r}.\nChoose among {', '.join(known)}.")
        packages += TOOLS[name].packages.format(version=version).split()
    return packages


def find_micromamba() -> Path:
    """The user's own, or else one that is fetched once."""
    cached = cache_root() / "micromamba"
    found = shutil.which("micromamba") or shutil.which(cached)
    if found:
        return Path(found)
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
        failure = "micromamba cannot be fetched"
        library = [*PIP, "install", "--target", folder, "py-rattler~=0.30.0"]
        run_or_explain(library, failure, _OFFLINE_REMEDY)
        fetch = [sys.executable, "-P", "-c", _FETCH_MICROMAMBA, folder]
        run_or_explain(fetch, failure, _OFFLINE_REMEDY)
        return Path(folder, "env", "bin", "micromamba").resolve().replace(cached)


def _run_micromamba(
    program: Path, prefix: Path, arguments: Sequence[str], variables: dict[str, str] | None = None
) -> None:
    verb = "install" if (prefix / "conda-meta").is_dir() else "create"
    command = [str(program), verb, "--yes", "--prefix", str(prefix), *arguments]
    # Its packages are kept in our cache, apart from any conda of the user's.
    environment = os.environ | {"MAMBA_ROOT_PREFIX": str(cache_root() / "conda")}
    environment |= variables or {}
    if "SSL_CERT_FILE" in environment:  # micromamba does not read the usual variable.
        environment.setdefault("MAMBA_SSL_VERIFY", environment["SSL_CERT_FILE"])
    run_or_explain(command, "conda-forge's packages cannot be had", _OFFLINE_REMEDY, environment)


def create_environment(prefix: Path, packages: Sequence[str]) -> None:
    """Install `packages` in `prefix`, beside any that are there."""
    _run_micromamba(find_micromamba(), prefix, [*_CHANNEL, *packages])


def download(tools: Sequence[str], folder: Path, glibc: str) -> None:
    """Put into `folder` all that `install_downloaded` needs on a host with this `glibc`."""
    micromamba = find_micromamba()
    folder.mkdir()
    shutil.copy(micromamba, folder / "micromamba")
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "packages")
        variables = {"CONDA_PKGS_DIRS": str(cache), "CONDA_OVERRIDE_GLIBC": glibc}
        arguments = ["--download-only", *_CHANNEL, *packages_of(tools)]
        _run_micromamba(micromamba, Path(scratch, "env"), arguments, variables)
        for archive in _archives(cache):
            shutil.move(archive, folder)


def _archives(folder: Path) -> list[Path]:
    return sorted([*folder.rglob("*.conda"), *folder.rglob("*.tar.bz2")])


def install_downloaded(folder: Path) -> None:
    """Install the packages from `download`, with no network. `expose` makes them the ones used."""
    archives = [str(path) for path in _archives(folder)]
    _run_micromamba(folder / "micromamba", tools_folder(), ["--offline", *archives])


def install(tools: Sequence[str]) -> None:
    """Fetch `tools`, and make them the ones that this environment uses."""
    packages = packages_of(tools)
    print(f"Installing {' '.join(packages)} from conda-forge in {tools_folder()}.", flush=True)
    create_environment(tools_folder(), packages)
    expose(tools)


def expose(tools: Iterable[str]) -> None:
    names = [tool.partition("=")[0] for tool in tools]
    for name in names:
        for program in TOOLS[name].programs:
            write_wrapper(program, [str(tools_folder() / "bin" / program)])
    if "mpi" in names:
        _set_up_mpi()


def _set_up_mpi() -> None:
    # mpi4py looks for MPI only in the system's folders, unless Horovod has loaded it before.
    library = str(tools_folder() / "lib" / "libmpi.so.40")
    line = f"import os; os.environ.setdefault('MPI4PY_LIBMPI', {library!r})\n"
    Path(sysconfig.get_path("purelib"), "ringdance-mpi.pth").write_text(line)
    # Open MPI 4 refuses even a job on one host if it finds none of its ways to reach others.
    settings = tools_folder() / "etc" / "openmpi-mca-params.conf"
    text = settings.read_text()
    settings.unlink()  # It may be a hard link into the cache of packages.
    settings.write_text(f"{text}\nplm_rsh_agent = ssh : rsh : /bin/false\n")


def write_wrapper(name: str, command: Sequence[str]) -> None:
    """Add a command to the environment. A link would mislead programs that look beside them."""
    wrapper = Path(sysconfig.get_path("scripts"), name)
    if wrapper.exists() and _WRAPPER_MARK.encode() not in wrapper.read_bytes():
        raise InstallError(
            f"{wrapper} cannot serve Horovod's build, and the installer will not replace it.\n"
            "Upgrade or remove it, or install in a new virtual environment."
        )
    wrapper.unlink(missing_ok=True)
    wrapper.write_text(f'#!/bin/sh\n{_WRAPPER_MARK}\nexec {shlex.join(command)} "$@"\n')
    wrapper.chmod(0o755)
