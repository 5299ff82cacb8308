"""Weights from a file, a folder or the Hugging Face hub."""

import os
from pathlib import Path

from . import hub
from .checkpoint_layouts import is_ringdance_checkpoint, weights_in
from .errors import ModelError
from .weight_files import read_file
from .weights import Weights

_NAMES_IN_A_FOLDER = ("best.pt", "last.pt", *hub.WEIGHT_NAMES)


def read_weights(source: str) -> Weights:
    """Read weights from a file, a run's folder, a downloaded repository or hf:REPO[@REVISION]."""
    if source.startswith(hub.PREFIX):
        path = hub.download(source)
    else:
        path = _local_file(Path(os.path.expanduser(source)))
        source = str(path)
    content = read_file(path)
    weights = weights_in(content, source)
    if is_ringdance_checkpoint(content):
        return weights
    return hub.with_config(weights, path.with_name(hub.CONFIG_NAME))


def is_checkpoint_file(path: Path) -> bool:
    """Tell whether a file of weights is a checkpoint of ringdance."""
    return is_ringdance_checkpoint(read_file(path))


def _local_file(path: Path) -> Path:
    if not os.path.exists(path):
        raise ModelError(
            f"There is no file or folder {path}.\n"
            f"Give a file of weights, a run's folder, or {hub.PREFIX}OWNER/NAME for the hub."
        )
    if not path.is_dir():
        return path
    for name in _NAMES_IN_A_FOLDER:
        if os.path.exists(path / name):
            return path / name
    raise ModelError(
        f"{path} holds none of {', '.join(_NAMES_IN_A_FOLDER)}.\nName the file of weights itself."
    )
