"""The digest by which a resumed run and a repeated `data pack` recognise a split's files."""

import hashlib

from ringdance.data.files.file_list import FileList
from ringdance.data.label_sets import LabelSets


def split_digest(files: FileList, label_sets: LabelSets | None) -> str:
    """Digest the names, labels and groups. It is the same for a tree, its zip and its pack."""
    further = [] if files.groups is None else [files.groups]
    if label_sets is not None:
        further += [label_sets.starts.astype("<i4"), label_sets.members.astype("<i4")]
    if not further:
        return files.digest()
    digest = hashlib.sha256(files.digest().encode())
    for array in further:
        digest.update(array.data)
    return digest.hexdigest()
