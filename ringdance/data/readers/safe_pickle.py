"""Reads pickles of plain values and integer arrays, and runs no code that a file names."""

import contextlib
import io
import pickle
import pickletools
from typing import Any, ClassVar

import numpy as np


class _Dtype:
    """Stands in for numpy's dtype, with which a crafted file could forge object pointers."""

    def __init__(self, code: str, *_flags: object) -> None:
        if code not in {kind + size for kind in "iu" for size in "1248"}:
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}, not of integers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


def _as_bytes(raw: str | bytes, _encoding: str = "latin1") -> bytes:
    return raw.encode("latin1") if isinstance(raw, str) else raw


def _from_buffer(raw: str | bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> np.ndarray:
    values = np.frombuffer(_as_bytes(raw), dtype.dtype)
    return values.reshape(shape, order="F" if order == "F" else "C")


class _Array:
    """Stands in for an array that is made empty and filled afterwards. `np.asarray` opens it."""

    def __init__(self, *_empty: object) -> None:
        self._values = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, by_columns, raw = state[-4:]
        self._values = _from_buffer(raw, dtype, shape, "F" if by_columns else "C")

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self._values


class _Unpickler(pickle.Unpickler):
    _STAND_INS: ClassVar[dict[str, Any]] = {
        "_codecs.encode": _as_bytes,
        "numpy.dtype": _Dtype,
        "numpy.ndarray": _Array,
        "numpy.core.multiarray._reconstruct": _Array,
        "numpy.core.multiarray.scalar": lambda dtype, raw: int(_from_buffer(raw, dtype, (), "C")),
        "numpy.core.numeric._frombuffer": _from_buffer,
    }

    def find_class(self, module: str, name: str) -> Any:
        stand_in = self._STAND_INS.get(f"{module}.{name}".replace("numpy._core", "numpy.core"))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        # A fresh function each time, so that no file can set attributes on a shared object.
        return lambda *arguments: stand_in(*arguments)


def _check_memo_indexes(content: bytes) -> None:
    """The unpickler fills a table up to the largest index, so one wrong byte can take 64 GiB."""
    with contextlib.suppress(ValueError):  # The unpickler has the better message for other damage.
        for opcode, index, _ in pickletools.genops(content):
            if opcode.name in ("PUT", "LONG_BINPUT") and int(index or 0) > len(content):
                raise pickle.UnpicklingError("it numbers more objects than it can hold")


def loads(content: bytes) -> Any:
    """The pickle's value. Any fault of the file raises `pickle.UnpicklingError`."""
    try:
        _check_memo_indexes(content)
        return _Unpickler(io.BytesIO(content), encoding="latin1").load()
    except pickle.UnpicklingError:
        raise
    except Exception as error:  # Damaged opcodes raise nearly any exception.
        raise pickle.UnpicklingError(f"{type(error).__name__}: {error}") from error
