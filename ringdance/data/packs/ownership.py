"""Which of the files in a pack's folder belong to the pack. All others are the user's."""

import re
from pathlib import Path

from ringdance.data.packs.manifest import MANIFEST, SPLITS, UNFINISHED, index_name, read_manifest
from ringdance.utils import UserError

TIMM_INFO = "_info.json"
LOCK = ".lock"
REPACKING = ".repacking"
"""The hidden folder in which a pack is built while an older one is still in use."""
HIDDEN_NAMES = (LOCK, UNFINISHED, REPACKING)

_FIXED_NAMES = (MANIFEST, TIMM_INFO, *map(index_name, SPLITS))
_SHARD_NAME = re.compile(r"(train|val|test)-\d{6}\.tar")


def shard_name(split: str, number: int) -> str:
    return f"{split}-{number:06d}.tar"


def is_pack_name(name: str) -> bool:
    """Whether packs give this name to a file of theirs."""
    is_fixed = name in (*_FIXED_NAMES, index_name("test"))
    return is_fixed or _SHARD_NAME.fullmatch(name) is not None


def own_files(folder: Path) -> list[Path]:
    """List the files of the pack in `folder`, with those that a killed writer left half written.

    The manifest names the shards. Without one that can be read, their names have to decide.
    """
    if not folder.is_dir():
        return []
    entries = sorted(folder.iterdir())
    partial = [file for file in entries if _is_partial(file.name)]
    whole = [file for file in entries if is_pack_name(file.name)]
    try:
        listed = {*_FIXED_NAMES, *read_manifest(folder).files}
    except UserError:
        return whole + partial
    return [file for file in whole if file.name in listed] + partial


def _is_partial(name: str) -> bool:
    match = re.fullmatch(r"\.(.*)\.partial", name)
    return match is not None and is_pack_name(match[1])
