"""Reading and writing one checkpoint file. docs/checkpoints.md describes the format."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from utils import UserError, atomic_write

FORMAT_VERSION = 1
Checkpoint = dict[str, Any]


class DamagedCheckpoint(UserError):
    """The file is not as it was written. An earlier one may serve instead."""


def portable(value: Any, copy: bool = False) -> Any:
    """`value` with each tensor on the host and in plain layout, so that any machine loads it."""
    if isinstance(value, torch.Tensor):
        return (
            value.detach().to("cpu", memory_format=torch.contiguous_format, copy=copy).contiguous()
        )
    if isinstance(value, dict):
        return {key: portable(entry, copy) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [portable(entry, copy) for entry in value]
    return value


def write_checkpoint(path: Path, content: Checkpoint, keep_old_as: Path | None = None) -> None:
    """Raises OSError if the file cannot be written, and then leaves the old one in place."""
    with atomic_write(path, keep_old_as) as file:
        _save({"format_version": FORMAT_VERSION, **content}, file)


def _save(content: Checkpoint, file: BinaryIO) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:
        # torch hides a failed write behind its own failure to close the archive.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def read_checkpoint(path: Path) -> Checkpoint:
    """The file's content. It runs no code, and there is no retry that would."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}.\nCheck its permissions."
        ) from error
    with file:
        try:
            # torch.load itself does not notice changed bytes inside a tensor.
            if member := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {member}")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            content = None
        except Exception as error:  # A damaged archive raises nearly any exception.
            raise DamagedCheckpoint(f"{path} is truncated, damaged or no checkpoint") from error
    if not isinstance(content, dict) or not {"format_version", "model", "settings"} <= set(content):
        raise UserError(
            f"{path} is not a ringdance checkpoint.\nName a run's folder or its last.pt."
        )
    if content["format_version"] != FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {content['format_version']!r}, and this ringdance reads "
            f"{FORMAT_VERSION}.\nUpdate ringdance."
        )
    return content
