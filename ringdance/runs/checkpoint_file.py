"""Reads and writes one checkpoint file. docs/checkpoint-format.md describes the format."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, cast

import torch

from ringdance.disk.archives import open_zip
from ringdance.disk.limits import Refused
from ringdance.disk.reading import cannot_read, is_fault_of_system, open_file, within_memory
from ringdance.runs.checkpoint_layout import check_layout
from ringdance.utils import UserError, atomic_write

FORMAT_VERSION = 1
_LATER_VERSION = 2  # For the models from which a reader of version 1 would predict wrongly.


class Checkpoint(TypedDict, total=False):
    """The sections of a checkpoint. best.pt has those up to `head_files`, and last.pt all."""

    format_version: int
    model: dict[str, torch.Tensor]
    classes: list[str]
    preprocessing: dict[str, Any]
    settings: dict[str, Any]
    rate_rule: str
    derivation: dict[str, Any]
    progress: dict[str, Any]
    selection: dict[str, Any]
    thresholds: list[float]
    has_stale_scores: bool
    data_digest: str
    run_id: str
    converted_norms: int
    decoded_size: int | None
    head_files: list[dict[str, Any]]

    live_model: dict[str, torch.Tensor]
    optimizer: dict[str, dict[str, Any]]
    strategy: Any
    powersgd: dict[str, Any]
    loss_scale: dict[str, float] | None
    skipped_steps: int
    skips_in_a_row: int
    report: dict[str, dict[str, float]]
    callbacks: dict[str, Any]
    ranks: list[dict[str, Any]]


# What resuming needs beyond the model. best.pt is a checkpoint without these.
_TRAINING_KEYS = (
    *("optimizer", "live_model", "loss_scale", "skipped_steps", "skips_in_a_row"),
    *("report", "callbacks", "powersgd", "strategy", "ranks"),
)


class DamagedCheckpoint(UserError):
    """Says that a checkpoint is truncated or corrupt, so an earlier one may be used instead."""


def portable(value: Any, copy: bool = False) -> Any:
    """Return `value` with each tensor on the CPU and contiguous, so that any machine can load it.

    Tuples become lists. With `copy`, no tensor shares its memory with the original.
    """
    if isinstance(value, torch.Tensor):
        on_host = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=copy)
        return on_host.contiguous()
    if isinstance(value, dict):
        return {key: portable(entry, copy) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [portable(entry, copy) for entry in value]
    return value


def best_part(content: Checkpoint) -> Checkpoint:
    """Return the part of a checkpoint that best.pt holds.

    The result shares the tensors with `content`, but has its own dict of the model's weights.
    """
    sections = {name: section for name, section in content.items() if name not in _TRAINING_KEYS}
    best = cast(Checkpoint, sections)
    best["model"] = dict(content["model"])
    model_files = [entry for entry in best.pop("head_files", ()) if entry["key"][0] == "model"]
    if model_files:
        best["head_files"] = model_files
    return best


def write_checkpoint(path: Path, content: Checkpoint, keep_old_as: Path | None = None) -> None:
    """Write a checkpoint atomically. The file that it replaces is kept as `keep_old_as`, if given.

    If the write fails, it raises `OSError` and leaves the old file in place.
    """
    with atomic_write(path, keep_old_as) as file:
        _save({"format_version": _needed_version(content), **content}, file)


def _needed_version(content: Mapping[str, Any]) -> int:
    """Return the lowest version whose readers use this model correctly."""
    settings = content.get("settings")
    if not isinstance(settings, dict):
        return FORMAT_VERSION
    is_cropped = settings.get("resize_mode", "crop") == "crop"
    is_square = settings.get("image_width") in (None, settings.get("image_size"))
    is_plain = not (settings.get("multi_label") or settings.get("pixel_range"))
    has_plain_head = settings.get("margin", "none") == "none" and not settings.get("embedding_size")
    if is_cropped and is_square and is_plain and has_plain_head:
        return FORMAT_VERSION
    return _LATER_VERSION


def _save(content: Checkpoint, file: BinaryIO) -> None:
    try:
        torch.save(content, file)
    except RuntimeError as error:
        # torch hides a failed write behind its own failure to close the archive.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint and check its layout, without running any code from the file.

    It raises `DamagedCheckpoint` for a corrupt file, and `UserError` for any other problem.
    """
    try:
        with open_file(path) as file, within_memory(path):
            content = _load(file, path)
    except OSError as error:
        raise cannot_read(error, path, "Check its disk and its permissions.") from error
    not_ours = f"{path} is not a ringdance checkpoint.\nName a run's folder or its last.pt."
    if not isinstance(content, dict) or not {"format_version", "model", "settings"} <= set(content):
        raise UserError(not_ours)
    # A version above what the known settings need is owed to something that is unknown here.
    needed = _needed_version(content)
    if content["format_version"] not in (FORMAT_VERSION, needed):
        raise UserError(
            f"{path} has format_version {content['format_version']!r}, and this ringdance reads "
            f"such a run only up to version {needed}.\nUpdate ringdance."
        )
    check_layout(content, path)
    return cast(Checkpoint, content)


def _load(file: BinaryIO, path: Path) -> Any:
    """Load the file, or return None if it holds objects that only code could make."""
    try:
        # torch.load itself does not notice changed bytes inside a tensor.
        damaged_member = open_zip(file, path).testzip()
        if damaged_member:
            raise zipfile.BadZipFile(f"wrong checksum in {damaged_member}")
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return None
    except (MemoryError, Refused):
        raise
    except Exception as error:  # A damaged archive raises nearly any exception.
        # A sound file must not count as damaged, or a resume would fall back to an earlier one.
        if "can't allocate memory" in str(error):
            raise MemoryError from error
        if is_fault_of_system(error):
            raise
        raise DamagedCheckpoint(f"{path} is truncated, damaged or no checkpoint") from error
