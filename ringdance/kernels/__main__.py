"""Builds all kernels now, so that no run has to wait for one."""

from concurrent.futures import ThreadPoolExecutor

from ringdance.kernels.library import load
from ringdance.kernels.winograd import LARGEST_TILE

if __name__ == "__main__" and all(map(load, ("norm", "head", "pointwise"))):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda tile: load("winograd", tile), range(2, LARGEST_TILE + 1)))
