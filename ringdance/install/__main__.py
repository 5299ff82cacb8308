"""Fill a checkout's environment: torch, ringdance, and Horovod, which is checked on two ranks."""

import argparse
import subprocess
import sys
from pathlib import Path

from ringdance.install import bundle, installer, packages
from ringdance.install.installer import check_allreduce

__all__ = ["check_allreduce", "main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scripts/install.sh", description=__doc__, allow_abbrev=False)
    installer.add_arguments(parser)
    parser.add_argument(
        "--extras",
        help="all, none, or a list such as onnx,timm. Default: all, but beside an existing torch "
        "only the bundle's",
    )
    parser.add_argument(
        "--cuda",
        type=int,
        choices=[12, 13],
        help="the newest CUDA that the GPU hosts' driver runs. Default: that of this host",
    )
    parser.add_argument(
        "--existing-torch",
        action="store_true",
        help="use the torch and the other packages that PYTHON already has",
    )
    parser.add_argument(
        "--bundle",
        type=Path,
        metavar="FILE",
        help="install from this file of scripts/bundle.sh, with no network, beside PYTHON's torch",
    )
    # scripts/install.sh names the Python that the user has chosen.
    parser.add_argument("--host-python", help=argparse.SUPPRESS)
    return parser


def _install(typed: argparse.Namespace) -> str:
    installer.use_own_programs()
    architectures = installer.wanted_architectures(typed.device)
    if typed.bundle or typed.existing_torch:
        packages.borrow_packages(typed.host_python)
    torch = packages.wanted_torch(architectures, typed.cuda, choose_again=typed.device == "auto")
    if typed.bundle:
        with bundle.opened(typed.bundle) as offline:
            extras = packages.parse_extras(typed.extras) if typed.extras else offline.extras
            packages.ensure_pip(next(offline.wheels.glob("pip-*.whl")))
            offline.install_programs(needs_nvcc=bool(architectures))
            is_new = packages.install_packages(torch.requirements, extras, offline.wheels)
    else:
        extras = packages.parse_extras(
            typed.extras or ("none" if packages.is_borrowing() else "all")
        )
        packages.ensure_pip()
        is_new = packages.install_packages(torch.requirements, extras)
    use_system_packages = not (typed.no_system_packages or typed.bundle)
    checked = installer.install_horovod(architectures, typed.rebuild, use_system_packages)
    installer.remember_architectures(typed.device, architectures)
    torch.remember()
    if is_new:  # A run would otherwise build them within its first step.
        subprocess.run([sys.executable, "-m", "ringdance.kernels"], cwd=packages.CHECKOUT)
    return checked


def main() -> int:
    typed = _parser().parse_args()
    if typed.host_python is None:  # Not through scripts/install.sh: the packages are the user's.
        return installer.run(typed)
    return installer.reporting(lambda: _install(typed))


if __name__ == "__main__":
    sys.exit(main())
