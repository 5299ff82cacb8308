"""The forms in which a cell and a file's name are compared."""

from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ringdance.data.tables.cells import (
    TEXT,
    Coded,
    Texts,
    composed,
    contains,
    matches,
    replaced,
    texts_of,
    to_numpy,
)

# Label Studio serves a file as /data/upload/3/1a2b3c4d-name.jpg, or as /data/local-files/?d=path.
_URL = r"^(\w{2,}://|/data/(upload|local-files)/)"
_UPLOAD_FOLDER = r"(^|/)upload(/\d+)?$"
_UPLOAD_PREFIX = r"^[0-9a-f]{8}-"
# A table may still have the ending of the files from which the images were made, such as .dcm.
_ANY_EXTENSION = r"\.[a-zA-Z]\w{1,4}$"


class Paths(NamedTuple):
    """The folder and the file's name in each cell."""

    folders: Coded
    names: Texts


def split_paths(cells: Texts) -> Paths:
    """Split paths and URLs, as any system writes them."""
    cells = cells.cast(TEXT)
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    if contains(cells, "\\").any():
        cells = pc.replace_substring(cells, "\\", "/")
    if not contains(cells, "/").any():
        return Paths(Coded.repeating("", len(cells)), cells)
    is_url = matches(cells, _URL)
    if is_url.any():
        cells = pc.replace_with_mask(cells, is_url, _url_paths(cells.filter(is_url)))
    halves = pc.split_pattern(cells, "/", max_splits=1, reverse=True)
    offsets = to_numpy(halves.offsets)
    folders = halves.values.take(pa.array(offsets[:-1], mask=np.diff(offsets) == 1))
    return Paths(Coded.of(folders.fill_null("")), halves.values.take(offsets[1:] - 1))


def _url_paths(urls: Texts) -> Texts:
    paths = replaced(replaced(urls, r"/\?d=", "/"), r"\?.*", "")
    is_escaped = contains(paths, "%")
    if not is_escaped.any():
        return paths
    plain = texts_of([unquote(path) for path in paths.filter(is_escaped).to_pylist()])
    return pc.replace_with_mask(paths, is_escaped, plain)


def without_upload_prefix(paths: Paths) -> Texts:
    """Return the names that files had before they were uploaded to Label Studio."""
    is_upload = matches(paths.folders.values, _UPLOAD_FOLDER)
    if not is_upload.any():
        return paths.names
    original = replaced(paths.names, _UPLOAD_PREFIX, "")
    return pc.if_else(is_upload[paths.folders.codes], original, paths.names)


def stems(names: Texts) -> Texts:
    """Return the names of files without their extensions."""
    return pc.list_element(pc.split_pattern(names, ".", max_splits=1, reverse=True), 0)


def loose_stems(names: Texts) -> Texts:
    """Return names without extensions in one spelling, whatever a spreadsheet has made of them."""
    names = pc.utf8_lower(composed(names))
    if contains(names, " ").any():  # Uploads turn spaces into underscores.
        names = replaced(names, " +", "_")
    if contains(names, ".0").any():
        names = replaced(names, r"^(\d+)\.0+$", r"\1")
    without_zeros = pc.utf8_lpad(pc.utf8_ltrim(names, "0"), 1, "0")
    return pc.if_else(pc.ascii_is_decimal(names), without_zeros, names)


def loose(names: Texts) -> Texts:
    """Return whole names in one spelling."""
    halves = pc.split_pattern(names, ".", max_splits=1, reverse=True)
    endings = Coded.of(halves.values.take(to_numpy(halves.offsets)[1:] - 1))
    usual = replaced(pc.utf8_lower(endings.values), "^(jp)e(g)$|^(tif)f$", r"\1\2\3")
    parts = loose_stems(pc.list_element(halves, 0)), usual.take(endings.codes)
    return pc.binary_join_element_wise(*parts, pa.scalar(".", TEXT))


def bare(cells: Texts) -> Texts:
    """Return the `loose_stems` of cells, which may or may not have an extension."""
    return loose_stems(pc.if_else(matches(cells, _ANY_EXTENSION), stems(cells), cells))
