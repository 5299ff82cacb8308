"""Bringing a user's objects to worker processes, which share one copy of the arrays in them."""

import io
import mmap
import pickle
from dataclasses import dataclass
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import torch

from ringdance.data.host_limits import require_memory
from ringdance.utils import UserError, printable

_ALIGNMENT_BYTES = 64
_WITHOUT_WORKERS = "Give workers=0 (-j 0), which loads in the training process"
_NUMPY_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


@dataclass(frozen=True)
class Parcel:
    """A pickle and its arrays, which lie at `extents` of the file behind `descriptor`.

    cloudpickle copies lambdas and whatever `__main__` defines, so a worker never runs the user's
    script. `description` names the content in errors.
    """

    descriptor: int
    extents: list[tuple[int, int]]
    description: str

    @classmethod
    def pack(cls, content: object, description: str, file: BinaryIO) -> "Parcel":
        """Write `content` to the empty `file`, which the workers must inherit."""
        stream = io.BytesIO()
        arrays: list[pickle.PickleBuffer] = []
        try:
            _Pickler(stream, protocol=5, buffer_callback=arrays.append).dump(content)
        except Exception as error:  # An object's own methods for pickling may raise anything.
            raise UserError(
                f"{description} cannot be pickled for the loader's workers: {_cause(error)}.\n"
                f"{_WITHOUT_WORKERS}, or open files and connections only on their first use."
            ) from error
        parts = [stream.getbuffer(), *(array.raw() for array in arrays)]
        needed_bytes = sum(part.nbytes for part in parts)
        require_memory(needed_bytes, f"The workers' copy of {description}", f"{_WITHOUT_WORKERS}.")
        extents = []
        for part in parts:
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            extents.append((file.tell(), file.tell() + part.nbytes))
            file.write(part)
        file.flush()
        return cls(file.fileno(), extents, description)

    def unpack(self) -> Any:
        """Make the content again. A page of an array is copied only if this process changes it."""
        memory = memoryview(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY))
        stream, *arrays = (memory[start:stop] for start, stop in self.extents)
        try:
            return pickle.loads(stream, buffers=arrays)
        except Exception as error:
            raise UserError(
                f"{self.description} cannot be unpickled in a loader's worker: {_cause(error)}.\n"
                f"{_WITHOUT_WORKERS}, or make its modules importable in a new process."
            ) from error


def unpacked_job(parcel: Parcel) -> Any:
    """The `make_job` of workers whose real `make_job` is in `parcel`."""
    return parcel.unpack()()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Only numpy's arrays hand their memory to pickle without a copy.
        if type(value) is torch.Tensor and _has_array_form(value):
            return _as_tensor, (value.numpy(),)
        # numpy would copy the whole file, which may be larger than the memory.
        if isinstance(value, np.memmap) and _is_whole_mapping(value):
            order = "C" if value.flags.c_contiguous else "F"
            return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        return super().reducer_override(value)


def _has_array_form(tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    return is_plain and tensor.dtype in _NUMPY_TYPES


def _is_whole_mapping(array: np.memmap) -> bool:
    """A slice keeps its parent's offset, and the changes of mode "c" are not in the file."""
    return isinstance(array.base, mmap.mmap) and array.filename is not None and array.mode != "c"


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


def _cause(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}".rstrip("."))
