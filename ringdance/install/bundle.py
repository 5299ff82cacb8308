"""Make a bundle: one file with all that an installation needs on a host without a network.

The host brings a checkout of ringdance, and a Python with torch and torchvision. There, run
scripts/install.sh --bundle FILE.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import shutil
import sys
import sysconfig
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ringdance.install import conda_forge, horovod_wheel, packages, toolchain
from ringdance.install.commands import PIP, InstallError, run_or_explain
from ringdance.install.installer import reporting
from ringdance.install.packages import name_of

FORMAT_VERSION = 1
_MANIFEST = "ringdance-bundle.json"
_GLIBC_MINOR = 28  # The oldest that torch's wheels run on.
_ON_THE_HOST = ("torch", "torchvision")
_REMAKE = "Make it with scripts/bundle.sh, and copy the whole file."


@dataclass(frozen=True)
class Bundle:
    """An unpacked one. `tools` are entries of conda_forge.TOOLS."""

    folder: Path
    extras: list[str]
    tools: list[str]

    @property
    def wheels(self) -> Path:
        return self.folder / "wheels"

    def install_programs(self, needs_nvcc: bool) -> None:
        """Horovod's source, and the programs that the host lacks."""
        cached = horovod_wheel.cached_source()
        cached.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.folder / horovod_wheel.SOURCE_NAME, cached)
        missing = toolchain.missing_tools()
        lacking = [tool for tool in missing if tool not in self.tools]
        if lacking:
            raise InstallError(
                f"This host lacks {', '.join(lacking)}, and so does the bundle.\n"
                f"Make it again with --tools {','.join([*self.tools, *lacking])}."
            )
        has_nvcc = any(tool.startswith("nvcc=") for tool in self.tools)
        if missing or (needs_nvcc and has_nvcc):
            print(f"Installing the bundle's programs in {conda_forge.tools_folder()}.", flush=True)
            conda_forge.install_downloaded(self.folder / "conda")
            conda_forge.expose(missing)


@contextlib.contextmanager
def opened(file: Path) -> Iterator[Bundle]:
    # In the environment, since a host may not let programs run from its temporary folder.
    with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:
        try:
            with tarfile.open(file) as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(folder)
            manifest = json.loads(Path(folder, _MANIFEST).read_text())
        except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
            cause = str(error).partition("\n")[0].rstrip(":")
            raise InstallError(f"{file} cannot be read as a bundle: {cause}.\n{_REMAKE}") from None
        if manifest.get("format_version") != FORMAT_VERSION:
            raise InstallError(
                f"{file} has the format version {manifest.get('format_version')}, and this "
                f"ringdance reads {FORMAT_VERSION}.\nUse one checkout on both machines."
            )
        python, machine = sysconfig.get_python_version(), platform.machine()
        if (manifest["python"], manifest["machine"]) != (python, machine):
            raise InstallError(
                f"{file} is for Python {manifest['python']} on {manifest['machine']}, and this is "
                f"Python {python} on {machine}.\n"
                f"Make it again on a machine with {machine}, with --python {python}."
            )
        yield Bundle(Path(folder), manifest["extras"], manifest["tools"])


def wanted_wheels(extras: Sequence[str], leave_out: Sequence[str]) -> list[str]:
    requirements = packages.requirements_for(extras)
    known = sorted(set(map(name_of, requirements)))
    for name in leave_out:
        if name_of(name) not in known:
            raise InstallError(
                f"The bundle would not hold {name!r} by itself.\n"
                f"--leave-out takes some of {','.join(known)}."
            )
    return ["pip", *(line for line in requirements if name_of(line) not in _unwanted(leave_out))]


def _unwanted(leave_out: Sequence[str]) -> set[str]:
    # The installer's own needs stay: pip builds ringdance in an environment that has nothing.
    return set(map(name_of, [*_ON_THE_HOST, *leave_out])) - {"setuptools", "wheel"}


def _download_wheels(requirements: Sequence[str], python: str, folder: Path) -> None:
    # pip takes each platform tag literally, and does not add the older ones.
    tags = ["manylinux2014", *(f"manylinux_2_{n}" for n in range(17, _GLIBC_MINOR + 1))]
    command = [*PIP, "download", "--only-binary", ":all:", "--python-version", python]
    command += [f"--platform={tag}_{platform.machine()}" for tag in tags]
    command += ["--dest", str(folder)]
    failure, remedy = "The packages cannot be fetched", "Check the network and --python."
    alone = [line for line in requirements if name_of(line) in packages.BRING_TORCH]
    run_or_explain([*command, *(r for r in requirements if r not in alone)], failure, remedy)
    if alone:
        run_or_explain([*command, "--no-deps", *alone], failure, remedy)


def make_bundle(
    file: Path, python: str, extras: Sequence[str], tools: Sequence[str], leave_out: Sequence[str]
) -> str:
    if file.exists():
        raise InstallError(f"{file} exists.\nDelete it, or name another file.")
    if not file.parent.is_dir():
        raise InstallError(f"There is no folder {file.parent}.\nMake it, or name another file.")
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", python):
        raise InstallError(f"--python cannot be {python}.\nGive 3.11 or later, such as 3.12.")
    requirements = wanted_wheels(extras, leave_out)
    conda_forge.packages_of(tools)  # To refuse a mistake before the downloads.
    manifest = {
        "format_version": FORMAT_VERSION,
        "python": python,
        "machine": platform.machine(),
        "extras": list(extras),
        "tools": list(tools),
    }
    print(f"Fetching the packages for Python {python}.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2))
        _download_wheels(requirements, python, folder / "wheels")
        for wheel in list((folder / "wheels").iterdir()):  # Another package may have brought it.
            if name_of(wheel.name.partition("-")[0]) in _unwanted(leave_out):
                wheel.unlink()
        shutil.copy(horovod_wheel.fetch_source(), folder)
        if tools:
            conda_forge.download(tools, folder / "conda", f"2.{_GLIBC_MINOR}")
        _write_archive(folder, file)
    return (
        f"Wrote {file} ({file.stat().st_size / 2**20:.1f} MiB). Copy it and this checkout to the "
        f"host, and there run: scripts/install.sh --bundle {file.name}"
    )


def _write_archive(folder: Path, file: Path) -> None:
    """Whole or not at all. `utils.atomic_write` needs a package, which may not be installed."""
    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=file.parent) as beside:
        partial = Path(beside, file.name)
        with partial.open("wb") as stream:
            with tarfile.open(fileobj=stream, mode="w:gz") as archive:
                for part in sorted(folder.iterdir()):
                    archive.add(part, part.name)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)


def _words(text: str) -> list[str]:
    return [] if text == "none" else text.replace(",", " ").split()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("scripts/bundle.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("file", type=Path, help="the bundle to write, such as bundle.tar.gz")
    parser.add_argument(
        "--python",
        default=sysconfig.get_python_version(),
        help="the host's version of Python. Default: %(default)s",
    )
    parser.add_argument("--extras", default="none", help="ringdance's extras, such as onnx,timm")
    parser.add_argument(
        "--tools",
        type=_words,
        default="mpi,cmake,make",
        help="the programs that the host may lack, or none. The others are compiler, "
        "python-headers=3.12 and nvcc=13.0, with the host's versions. Default: %(default)s",
    )
    parser.add_argument(
        "--leave-out",
        type=_words,
        default="none",
        metavar="PACKAGES",
        help="packages that the host has already, such as scipy,tensorboard. Most data also "
        "needs neither pyarrow nor imagecodecs",
    )
    typed = parser.parse_args(arguments)

    def work() -> str:
        packages.ensure_pip()
        extras = packages.parse_extras(typed.extras)
        return make_bundle(typed.file, typed.python, extras, typed.tools, typed.leave_out)

    return reporting(work)


if __name__ == "__main__":
    sys.exit(main())
