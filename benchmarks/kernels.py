"""The CPU kernels' arithmetic on one core, as a share of the most that the core can do.

python -m benchmarks.kernels

The products are counted as the kernels compute them. Winograd's transforms count as time alone.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.measure import describe_machine, spread
from ringdance.kernels import pointwise, winograd
from ringdance.runtime.cpu import keep_freed_memory

# Independent multiply-adds that never leave the registers. It returns their operations.
_PEAK = """
#include "vector.h"
extern "C" double peak() {
  Vec sums[12] = {}, factor = splat(0.5f);
  asm volatile("" : "+m"(factor), "+m"(sums));
  for (long k = 0; k < 20000000; k++)
    UNROLL for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + factor;
  asm volatile("" : "+m"(sums));
  return 2e7 * 12 * 2 * LANES;
}
"""
_LAYERS = {
    "3x3, 24 to 64 at 31 px, pooled": (3, winograd.Shape(384, 31, 31, 24, 64, True)),
    "3x3, 64 to 64 at 15 px": (3, winograd.Shape(384, 15, 15, 64, 64, False)),
    "3x3, 64 to 256 at 15 px, pooled": (3, winograd.Shape(384, 15, 15, 64, 256, True)),
    "3x3, 256 to 256 at 7 px": (3, winograd.Shape(384, 7, 7, 256, 256, False)),
    "3x3, 512 to 512 at 4 px": (3, winograd.Shape(32, 4, 4, 512, 512, False)),
    "1x1, 64 to 256 at 56 px": (1, winograd.Shape(8, 56, 56, 64, 256, False)),
    "1x1, 1024 to 256 at 14 px": (1, winograd.Shape(8, 14, 14, 1024, 256, False)),
}


def _build_peak(folder: Path) -> Callable[[], float]:
    built, headers = folder / "peak.so", Path(winograd.__file__).parent
    flags = f"-O2 -march=native -ffp-contract=fast -shared -fPIC -x c++ - -I {headers} -o {built}"
    subprocess.run(["c++", *flags.split()], input=_PEAK, text=True, check=True)
    function = ctypes.CDLL(str(built)).peak
    function.restype = ctypes.c_double
    return function


def _both_passes(side: int, shape: winograd.Shape, dtype: torch.dtype) -> Callable[[], float]:
    """Return a function that runs the layer forward and backward, and counts its operations."""
    inputs = torch.randn(shape.images, shape.height, shape.width, shape.channels, dtype=dtype)
    weight = torch.randn(shape.filters, side, side, shape.channels)
    given = [tensor.permute(0, 3, 1, 2).requires_grad_() for tensor in (inputs, weight)]
    convolve: Callable[..., Tensor] = pointwise.convolve
    rows = shape.images * shape.height * shape.width
    if side == 3:
        tile = winograd.best_tile(shape)
        assert tile
        convolve = partial(winograd.convolve, tile=tile, pools=shape.pools)
        rows = shape.tiles(tile) * (tile + 2) ** 2
    grads = torch.randn_like(convolve(*given))

    def run() -> float:
        torch.autograd.grad(convolve(*given), given, grads)
        return 3 * 2 * rows * shape.channels * shape.filters

    return run


def _gigaflops(work: Callable[[], float]) -> float:
    began = time.perf_counter()
    return work() / (time.perf_counter() - began) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = range(parser.parse_args().rounds)
    torch.set_num_threads(1)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        work = _build_peak(Path(folder))
        peaks = [_gigaflops(work) for _ in rounds]
    print(describe_machine("torch"))
    print(f"The peak in float32 is {spread(peaks, '.0f')} GFLOPS.")
    print("| Convolution | Images | Share in fp32 | Share in bf16 |\n|---|---|---|---|")
    for name, (side, shape) in _LAYERS.items():
        shares = []
        for dtype in (torch.float32, torch.bfloat16):
            work = _both_passes(side, shape, dtype)
            work()
            shares.append(statistics.median(_gigaflops(work) for _ in rounds) / max(peaks))
        print(f"| {name} | {shape.images} | {shares[0]:.0%} | {shares[1]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
