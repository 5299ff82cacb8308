"""Writing embeddings as NumPy's .npz, without holding them in memory."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 1


def write_embeddings(
    rows: Iterable[tuple[str, NDArray[np.float32]]], file: BinaryIO, scratch: Path | None
) -> tuple[int, int]:
    """Write the arrays `paths` (N) and `embeddings` (N x D), and return N and D.

    An array's header holds its size, so the vectors first go to a file in the folder `scratch`.
    """
    paths, width = [], 0
    with tempfile.TemporaryFile(dir=scratch) as vectors:
        for path, vector in rows:
            paths.append(path)
            width = len(vector)
            vectors.write(vector.astype("<f4").tobytes())
        vectors.seek(0)
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = f"ringdance embeddings, format_version {FORMAT_VERSION}".encode()
            with archive.open("paths.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.array(paths, str))
            with archive.open("embeddings.npy", "w", force_zip64=True) as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": (len(paths), width)}
                np.lib.format.write_array_header_1_0(member, header)
                shutil.copyfileobj(vectors, member)
    return len(paths), width
