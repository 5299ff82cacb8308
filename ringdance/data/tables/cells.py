"""Columns of text as arrays, so that no Python code runs for each row of a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ringdance.data.files.file_names import IMAGE_EXTENSIONS
from ringdance.data.pixels.kinds import HEIC_EXTENSIONS
from ringdance.utils import printable

Texts = Any
"""A pyarrow array of strings without nulls. pyarrow has no type annotations."""

TEXT = pa.large_string()
_ENDINGS = "|".join(ending[1:] for ending in (*IMAGE_EXTENSIONS, *HEIC_EXTENSIONS))
_IMAGE_NAME = rf"(?i)\.({_ENDINGS})$"
_LONGEST_CELL_SHOWN = 80
# How pandas, SQL and spreadsheets write an empty cell. "None" and "NA" may well be classes.
_NO_VALUE = ("nan", "null", "n/a", "<na>", "#n/a", "#ref!", "#value!", "#div/0!", "#name?")
# As numpy.savetxt writes numbers, and as East Asian keyboards type them.
_ODD_NUMBER = r"^(-?\d(\.\d+)?[eE]\+0\d|[\x{ff10}-\x{ff19}]{1,15})$"


def quoted(cell: str) -> str:
    """Return a cell as a message shows it."""
    if len(cell) > _LONGEST_CELL_SHOWN:
        cell = f"{cell[:_LONGEST_CELL_SHOWN]}..."
    return f'"{printable(cell)}"'


def texts_of(values: Sequence[str]) -> Texts:
    return pa.array(values, TEXT)


def to_numpy(array: Any) -> NDArray[Any]:
    """Return a pyarrow array of numbers or booleans as a numpy array that may be changed."""
    return np.require(array.to_numpy(zero_copy_only=False), requirements="W")


def matches(texts: Texts, pattern: str) -> NDArray[np.bool_]:
    return to_numpy(pc.match_substring_regex(texts, pattern))


def contains(texts: Texts, part: str) -> NDArray[np.bool_]:
    return to_numpy(pc.match_substring(texts, part))


def is_among(texts: Texts, values: Sequence[str]) -> NDArray[np.bool_]:
    return to_numpy(pc.is_in(texts, texts_of(values)))


def are_image_names(texts: Texts) -> NDArray[np.bool_]:
    return matches(texts, _IMAGE_NAME)


def replaced(texts: Texts, pattern: str, replacement: str) -> Texts:
    """Replace a regular expression. Finding it is much quicker than replacing, so that is first."""
    if not matches(texts, pattern).any():
        return texts
    return pc.replace_substring_regex(texts, pattern, replacement)


def composed(texts: Texts) -> Texts:
    """Write each accented letter as one character, where macOS writes two."""
    if to_numpy(pc.string_is_ascii(texts)).all():
        return texts
    return pc.utf8_normalize(texts, "NFC")


def tidied(texts: Texts) -> Texts:
    """Return labels or groups in one spelling: 1.0 is 1, and "NaN" is nothing."""
    texts = replaced(composed(pc.utf8_trim_whitespace(texts)), r"^(-?\d+)\.0+$", r"\1")
    is_odd = matches(texts, _ODD_NUMBER)
    if is_odd.any():
        numbers = [f"{float(text):.15g}" for text in texts.filter(is_odd).to_pylist()]
        texts = pc.replace_with_mask(texts, is_odd, texts_of(numbers))
    return pc.if_else(is_among(pc.utf8_lower(texts), _NO_VALUE), pa.scalar("", TEXT), texts)


def numbered(values: NDArray[np.integer]) -> NDArray[np.int32]:
    """Number the distinct values from 0, in the order in which they first occur."""
    return to_numpy(pa.array(values).dictionary_encode().indices)


@dataclass(frozen=True)
class Coded:
    """Cell i is `values[codes[i]]`. The values are distinct, and each of them occurs."""

    codes: NDArray[np.int32]
    values: Texts

    @classmethod
    def of(cls, texts: Texts) -> Self:
        encoded = texts.dictionary_encode()
        if isinstance(encoded, pa.ChunkedArray):
            encoded = encoded.combine_chunks()
        return cls(to_numpy(encoded.indices), encoded.dictionary.cast(TEXT))

    @classmethod
    def repeating(cls, text: str, count: int) -> Self:
        return cls(np.zeros(count, np.int32), texts_of([text] if count else []))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the cells of all parts, one after another."""
        if len(parts) == 1:
            return parts[0]
        merged = cls.of(pa.chunked_array([part.values for part in parts], TEXT))
        codes = [np.empty(0, np.int32)]
        start = 0
        for part in parts:
            codes.append(merged.codes[start + part.codes])
            start += len(part.values)
        return cls(np.concatenate(codes), merged.values)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, position: int) -> str:
        return self.values[int(self.codes[position])].as_py()

    def take(self, positions: NDArray[Any]) -> Self:
        """Return the cells at `positions`, which may be a mask."""
        codes = self.codes[positions]
        occurs = np.bincount(codes, minlength=len(self.values)) > 0
        if occurs.all():
            return type(self)(codes, self.values)
        new_codes = np.cumsum(occurs, dtype=np.int32) - 1
        return type(self)(new_codes[codes], self.values.filter(occurs))

    def with_values(self, values: Texts) -> Self:
        """Put each of `values` in place of the value at its position. Equal ones are merged."""
        merged = type(self).of(values)
        return type(self)(merged.codes[self.codes], merged.values)

    def is_among(self, values: Sequence[str]) -> NDArray[np.bool_]:
        return is_among(self.values, values)[self.codes]
