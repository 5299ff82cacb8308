"""Reading a file of tensors, in torch's two formats or as safetensors, without running code."""

import argparse
import os
import pickle
import re
import stat
import warnings
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from .errors import ModelError

_FETCH_AGAIN = "Download or copy it again."
# The limits of docs/limits.md on what a compressed file unpacks to.
MOST_UNPACKING = 200
UNPACKED_FREELY_BYTES = 256 * 2**20


class _Skipped:
    """Stands in for an object that lies beside the weights, so that its own code never runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


# What trainers leave in `args` and in their metrics.
_SKIPPED_NAMES = [
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
    ),
    *(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")),
    "numpy.dtype",
]


def open_regular(path: Path) -> BinaryIO:
    """Open a file for reading. A pipe, on which `open` would wait, or a device is refused."""
    mode = path.stat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise ModelError(f"{path} is a pipe or a device.\nName a regular file.")
    return path.open("rb")


def read_file(path: Path) -> Any:
    """The file's content, with tensors on the CPU. Its name plays no part."""
    try:
        with open_regular(path) as file:
            start = file.read(512)
            file.seek(0)
            if start[8:9] == b"{" and start[4:8] == bytes(4):  # A length, then a JSON header.
                return _read_safetensors(path)
            if start.startswith((b"PK\x03\x04", b"\x80")):
                return _read_torch(path, file, is_zip=start.startswith(b"PK"))
    except OSError as error:
        raise ModelError(
            f"{path} cannot be read: {error.strerror}.\nCheck the path and its permissions."
        ) from error
    except MemoryError as error:
        raise ModelError(
            f"{path} does not fit in memory.\n"
            "Check that it is the right file, or give the job more memory."
        ) from error
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise ModelError(
            f"{path} is a web page, not weights.\nDownload the file itself, by its direct link."
        )
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not weights.\nRun git lfs pull there.")
    if not start:
        raise ModelError(f"{path} is empty.\n{_FETCH_AGAIN}")
    raise ModelError(
        f"{path} is neither a torch file nor safetensors.\n"
        "Name a file of weights; unpack it first if it is an archive."
    )


def _damaged(path: Path) -> ModelError:
    return ModelError(f"{path} is truncated, damaged or no file of weights.\n{_FETCH_AGAIN}")


def _read_safetensors(path: Path) -> Any:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise _damaged(path) from error


def _read_torch(path: Path, file: BinaryIO, is_zip: bool) -> Any:
    resave = "Where you trust it, load it and save model.state_dict() with torch.save's defaults."
    allowed: list[Any] = [argparse.Namespace, *((_Skipped, name) for name in _SKIPPED_NAMES)]
    try:
        if is_zip:
            _verify_archive(path, file)
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They announce the errors below.
            return torch.load(file, map_location="cpu", weights_only=True)
    except (ModelError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        what = needed[1] if needed else "objects other than tensors"
        raise ModelError(
            f"{path} holds {what}, and loading that could run code.\n{resave}"
        ) from error
    except Exception as error:  # A damaged file raises nearly any exception.
        if "TorchScript" in str(error):
            raise ModelError(f"{path} is a TorchScript program, not weights.\n{resave}") from error
        raise _damaged(path) from error


def _verify_archive(path: Path, file: BinaryIO) -> None:
    """torch.load itself unpacks any amount, and does not notice changed bytes inside a tensor."""
    archive = zipfile.ZipFile(file)
    unpacked_bytes = sum(member.file_size for member in archive.infolist())
    file_bytes = os.fstat(file.fileno()).st_size
    if unpacked_bytes > max(UNPACKED_FREELY_BYTES, MOST_UNPACKING * file_bytes):
        raise ModelError(
            f"{path} unpacks to more than the limit of {MOST_UNPACKING} times its size.\n"
            "Check that it is the right file. If it is, store it without compression."
        )
    has_checksums = any(member.CRC for member in archive.infolist())  # torch.save can omit them.
    member = archive.testzip() if has_checksums else None
    if member:
        raise zipfile.BadZipFile(f"wrong checksum in {member}")
    file.seek(0)
