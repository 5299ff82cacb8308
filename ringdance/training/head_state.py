"""A sharded or large classifier on its way between the ranks and a checkpoint, piece by piece."""

import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ringdance.config.settings import Settings
from ringdance.parallel import Group, HeadLayout, ShardedLinear
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.runs.folder import RunFolder
from ringdance.runs.head_files import (
    HeadFiles,
    HeadWriter,
    Key,
    StoredHead,
    remove_unused_folders,
)
from ringdance.runs.heads import classifier_name
from ringdance.runs.initial_weights import model_errors
from ringdance.runtime.failures import fail_together
from ringdance.training.guards.overflow import diverged
from ringdance.utils import UserError

LARGEST_INLINE_BYTES = 256 * 2**20


def _keys(checkpoint: Mapping[str, Any], classifier: str) -> Iterator[Key]:
    """Yield the keys of the tensors that have a row for each class."""
    for name in (f"{classifier}.weight", f"{classifier}.bias"):
        for section in ("model", "live_model"):
            if name in checkpoint.get(section, ()):
                yield section, name
        for kind, value in checkpoint.get("optimizer", {}).get(name, {}).items():
            if _is_like(value, checkpoint["model"].get(name)):
                yield "optimizer", name, kind


def _is_like(value: Any, weights: Tensor | None) -> bool:
    """An optimizer may also keep counts, and tensors of other shapes, which are stored whole."""
    if not isinstance(value, Tensor) or weights is None:
        return False
    return (value.shape, value.dtype) == (weights.shape, weights.dtype)


def _pop(checkpoint: Any, key: Key) -> Tensor:
    return functools.reduce(operator.getitem, key[:-1], checkpoint).pop(key[-1])


def _put(checkpoint: Any, key: Key, tensor: Tensor) -> None:
    holder: dict[str, Any] = checkpoint
    for part in key[:-1]:
        holder = holder.setdefault(part, {})
    holder[key[-1]] = tensor


def take_out_head(
    checkpoint: Checkpoint, source: Path, settings: Settings, files: HeadFiles | None = None
) -> StoredHead | None:
    """Take a sharded or large classifier out of rank 0's checkpoint. None if it may stay.

    The checkpoint can then be broadcast without it. In a user's network the classifier is known
    only later, and `move_head` completes the result then.
    """
    entries = checkpoint.pop("head_files", [])
    if not (entries or settings.enable_model_parallel):
        return None
    stored = StoredHead({}, entries, source if source.is_dir() else source.parent, files)
    with model_errors():
        move_head(checkpoint, classifier_name(settings), stored)
    return stored


def move_head(checkpoint: Checkpoint, classifier: str, stored: StoredHead) -> None:
    """Move what `checkpoint` still has of the layer `classifier` into `stored`."""
    for key in list(_keys(checkpoint, classifier)):
        stored.whole[key] = _pop(checkpoint, key)
        stored.keys.append(key)


@dataclass(frozen=True)
class HeadState:
    """Loads and collects the classifier `name` of `model`. All ranks call each method."""

    model: nn.Module
    name: str
    layout: HeadLayout
    is_large: bool

    @classmethod
    def of(cls, model: nn.Module, settings: Settings, group: Group) -> Self | None:
        """Describe the classifier of `model`. Returns None if that is no plain linear layer."""
        name = classifier_name(settings)
        head = model.get_submodule(name)
        if not name or not isinstance(head, nn.Linear | ShardedLinear):
            return None
        shape = head.out_features, head.in_features
        layout = head.layout if isinstance(head, ShardedLinear) else HeadLayout.whole(group, *shape)
        is_large = shape[0] * shape[1] * head.weight.itemsize > LARGEST_INLINE_BYTES
        return cls(model, name, layout, is_large)

    @property
    def needs_collecting(self) -> bool:
        """Whether a checkpoint needs more than rank 0's own state dict."""
        return self.is_large or self.layout.shards.size > 1

    def load(self, checkpoint: Checkpoint, section: str, stored: StoredHead | None) -> None:
        """Put this rank's part of rank 0's `stored` tensors into a section of its checkpoint.

        Weights go straight into the model, so that they are never held twice.
        """
        group = self.layout.world
        for key in group.broadcast_object(stored.keys if stored else []):
            if key[0] != section:
                continue
            local = self.model.get_parameter(key[1]).detach()
            if section == "optimizer":
                local = torch.empty_like(local)
            for rows in self.layout.pieces(local):
                with fail_together(group):
                    dense = stored.rows(key, rows) if stored else None
                    expected = (len(rows), self.layout.features)[: local.ndim]
                    if dense is not None and dense.shape != expected:
                        raise UserError(
                            f"The checkpoint's {'.'.join(key)} does not fit the network.\n"
                            "Resume an unchanged checkpoint."
                        )
                self.layout.distribute(local, rows, dense)
            _put(checkpoint, key, local)

    def collect(self, content: Checkpoint, folder: RunFolder | None, step: int) -> None:
        """In rank 0's `content`, replace its own parts by whole tensors, or by `head_files`."""
        writer = HeadWriter(folder.path, step) if folder and self.is_large else None
        for key in list(_keys(content, self.name)):
            local, pieces = _pop(content, key), []
            for rows in self.layout.pieces(local):
                dense = self.layout.collect(local, rows)
                with fail_together(self.layout.world):
                    if dense is not None and not dense.isfinite().all():
                        raise diverged(step)
                    if dense is not None and writer and folder:
                        self._write(writer, folder, key, rows, dense)
                    elif dense is not None:
                        pieces.append(dense)
            if pieces:
                _put(content, key, torch.cat(pieces))
        if writer:
            content["head_files"] = writer.entries

    @staticmethod
    def _write(writer: HeadWriter, folder: RunFolder, key: Key, rows: range, dense: Tensor) -> None:
        with folder.writing():
            if not writer.entries:
                remove_unused_folders(folder.path)  # What a killed save has left takes room.
            writer.write(key, rows, dense)
