"""Compiling a kernel for this very CPU, once, and calling it."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import filelock
import torch
from torch import Tensor

from ringdance.utils import atomic_write, cache_home, warn

_SOURCES = Path(__file__).parent
_FLAGS = (
    "-std=c++17",
    "-O2",
    "-march=native",
    "-ffp-contract=fast",
    "-fopenmp",
    "-shared",
    "-fPIC",
)
_PATIENCE_SECONDS = 120


class BuildError(Exception):
    """The message is the cause."""


def _command(*arguments: str) -> list[str]:
    compiler = _words_of("CXX") or ["c++"]
    return [*compiler, *_FLAGS, *_words_of("CXXFLAGS"), *arguments]


def _words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} is not a valid command line ({error})") from error


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            start_new_session=True,  # A Ctrl-C is for the run, which still needs this step.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{command[0]} does not run ({error})") from error
    if done.returncode:
        said = [line for line in done.stderr.splitlines() if "error" in line] or ["no message"]
        raise BuildError(f"{command[0]} failed ({said[0]})")
    return done.stdout


@functools.cache
def _folder() -> Path:
    """Named after the sources, the compiler and the CPU, since hosts may share a home."""
    macros = sorted(_run(_command("-dM", "-E", "-x", "c++", os.devnull)).splitlines())
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir()) if _is_source(path)]
    digest = hashlib.sha256("\n".join([*_command(), *macros, *sources]).encode()).hexdigest()
    return cache_home() / "kernels" / digest[:16]


def _is_source(path: Path) -> bool:
    return path.suffix in (".cpp", ".h")


def _compile(source: str, tile: int, folder: Path) -> Path:
    built = folder / f"{source}{tile or ''}.so"
    _run(_command(f"-DTILE={tile}", str(_SOURCES / f"{source}.cpp"), "-o", str(built)))
    return built


def _load_cached(source: str, tile: int) -> ctypes.CDLL:
    cached = _folder() / f"{source}{tile or ''}.so"
    if not _is_whole(cached):
        cached.parent.mkdir(parents=True, exist_ok=True)
        # The timeout is an OSError, so a rank that waits for a frozen job builds its own copy.
        with filelock.FileLock(cached.with_suffix(".lock"), timeout=_PATIENCE_SECONDS):
            if not _is_whole(cached):  # Another rank may have built it meanwhile.
                _build_into(cached, source, tile)
    return ctypes.CDLL(str(cached))


def _checksum_file(library: Path) -> Path:
    return library.with_suffix(".sha256")


def _is_whole(library: Path) -> bool:
    """dlopen does not check a library: a damaged one kills the process with SIGBUS or SIGSEGV."""
    try:
        with library.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return _checksum_file(library).read_bytes() == digest.encode()
    except OSError:
        return False


def _build_into(cached: Path, source: str, tile: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        content = _compile(source, tile, Path(folder)).read_bytes()
    with atomic_write(cached) as file:
        file.write(content)
    with atomic_write(_checksum_file(cached)) as file:
        file.write(hashlib.sha256(content).hexdigest().encode())


def build(source: str, tile: int = 0) -> ctypes.CDLL:
    """Load a kernel from the cache. One that is missing or damaged there is compiled first."""
    try:
        return _load_cached(source, tile)
    except OSError:  # A home that is missing, full, read-only or mounted noexec.
        pass
    try:
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_compile(source, tile, Path(folder))))
    except OSError as error:
        raise BuildError(f"the library does not load ({error})") from error


_failures: list[BuildError] = []
while_building: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
"""A build may fall within a step. A trainer replaces this, so that it is not taken for a stall."""


@functools.cache
def load(source: str, tile: int = 0) -> ctypes.CDLL | None:
    """None after a warning, if it cannot be built. torch's own layers then serve."""
    try:
        with while_building():
            return None if _failures else build(source, tile)
    except BuildError as error:
        _failures.append(error)
        warn(
            f"the CPU kernels cannot be built: {error}. torch's slower layers are used. "
            "Install g++, or give --cpu-kernels off."
        )
        return None


def activation_type() -> torch.dtype:
    """The type of a convolution's input and output, under autocast or without it."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def suits(inputs: Tensor) -> bool:
    """Whether the kernels can take this batch of images."""
    wanted = activation_type()
    has_type = wanted != torch.float16 and inputs.dtype in (torch.float32, wanted)
    return has_type and inputs.is_cpu and inputs.dim() == 4 and inputs.numel() > 0


def empty_images(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


def wanted_gradients(context: Any, *given: Tensor) -> list[Tensor | None]:
    """Return room for the gradient of each of a function's first arguments that needs one."""
    wanted = zip(given, context.needs_input_grad, strict=False)
    return [torch.empty_like(tensor) if is_wanted else None for tensor, is_wanted in wanted]


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Values(ctypes.Structure):
    """A tensor of float32 or bfloat16, as values.h declares it."""

    _fields_ = (("data", ctypes.c_void_p), ("is_half", ctypes.c_long))

    @classmethod
    def of(cls, tensor: Tensor | None) -> Self:
        return cls(address(tensor), tensor is not None and tensor.dtype == torch.bfloat16)
