"""The host's NVIDIA GPUs and their driver, before any torch is there to ask."""

import re
from dataclasses import dataclass
from pathlib import Path

from ringdance.install.commands import InstallError, ask

USE_THE_CPU = (
    "To train on CPUs all the same, first run scripts/install.sh --device cpu (without a checkout: "
    "ringdance install-horovod --device cpu)."
)

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
# The oldest driver for each major version of CUDA. It also runs the later minor versions.
_FIRST_DRIVER = {13: 580, 12: 525}


@dataclass(frozen=True)
class Gpus:
    """`architectures` has the compute capability of each card, as 90 for 9.0."""

    architectures: tuple[int, ...] = ()
    driver: str = ""

    @property
    def newest_cuda(self) -> int:
        """The newest major version of CUDA that the driver runs."""
        for cuda, first_driver in _FIRST_DRIVER.items():
            if int(self.driver.partition(".")[0]) >= first_driver:
                return cuda
        raise InstallError(
            f"The NVIDIA driver {self.driver} is too old for CUDA 12, which torch needs.\n"
            f"Install driver {_FIRST_DRIVER[12]} or later. {USE_THE_CPU}"
        )


def find_gpus() -> Gpus:
    """Raises if the host has a card that its driver does not show, since it would stay idle."""
    answer = ask(["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"])
    cards = re.findall(r"^(\d+)\.(\d), *([\d.]+)", answer.stdout, re.MULTILINE)
    if cards and answer.returncode == 0:
        return Gpus(tuple(int(major + minor) for major, minor, _ in cards), driver=cards[0][2])
    if _has_nvidia_card():
        said = (answer.stdout or answer.stderr).strip().partition("\n")[0]
        raise InstallError(
            f"This host has an NVIDIA GPU, but nvidia-smi shows none: {said}\n"
            f"Install driver {_FIRST_DRIVER[12]} or later, and restart the host after an upgrade. "
            f"Start a container with --gpus all. {USE_THE_CPU}"
        )
    return Gpus()


def _has_nvidia_card() -> bool:
    for device in _PCI_DEVICES.glob("*"):
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
            return True
    return False


def parse_architectures(text: str) -> tuple[int, ...]:
    """From a list such as 80,90."""
    if not re.fullmatch(r"(\d{2,3}(,\d{2,3})*)?", text):
        raise InstallError(
            f"{text!r} is no list of compute capabilities.\n"
            "Write them without dots or spaces, as in HOROVOD_BUILD_CUDA_CC_LIST=80,90."
        )
    return tuple(int(word) for word in text.split(",") if word)
