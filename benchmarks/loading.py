"""Training images per second on one core, beside torchvision's ImageFolder.

python -m benchmarks.loading PHOTOGRAPHS
"""

import argparse
import contextlib
import importlib.util
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from benchmarks.measure import describe_machine, spread
from benchmarks.photographs import image_folder, lay_out
from benchmarks.trainer_input import training_batches
from ringdance import commands
from ringdance.runtime.cpu import keep_freed_memory

_BATCH = 25
_PEER = "ImageFolder"


def _loaders(data: Path, packs: Path) -> dict[str, Callable[[int], Iterator[object]]]:
    """Each gives an epoch's batches of normalised floats."""
    full, small = packs / "full", packs / "small"
    with contextlib.redirect_stdout(io.StringIO()):
        assert not commands.main(["data", "pack", str(data), str(full)])
        assert not commands.main(["data", "pack", str(data), str(small), "--short-side", "256"])

    def ours(source: Path, *flags: str) -> Callable[[int], Iterator[object]]:
        batches = training_batches(source, "-b", str(_BATCH), "-j", "0", *flags)
        return lambda epoch: batches.train(epoch, 0)

    peer = DataLoader(image_folder(data), _BATCH, shuffle=True, drop_last=True)
    loaders = {
        _PEER: lambda _: iter(peer),
        "ringdance, folders": ours(data),
        "ringdance, full-size pack": ours(full),
        "ringdance, pack of 256 px": ours(small),
    }
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        loaders["ringdance with DALI on the CPU, folders"] = ours(data, "--loader", "dali")
    return loaders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("photographs", type=Path, help="a folder with JPEGs, such as ImageNet's")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--batches", type=int, default=24, help=f"of {_BATCH} images in a round")
    options = parser.parse_args()

    print(describe_machine("torch", "torchvision", "pillow"))
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    keep_freed_memory()  # For the peer too.
    count = options.batches * _BATCH
    with tempfile.TemporaryDirectory() as scratch:
        loaders = _loaders(
            lay_out(options.photographs, Path(scratch, "data"), count), Path(scratch)
        )
        rates: dict[str, list[float]] = {name: [] for name in loaders}
        for epoch in range(options.rounds + 1):
            for name, loader in loaders.items():
                began = time.perf_counter()
                assert sum(1 for _ in loader(epoch)) == options.batches
                if epoch:  # The first round warms up.
                    rates[name].append(count / (time.perf_counter() - began))
    print(f"| Loader | Images/s per core | Speed over {_PEER} |\n|---|---|---|")
    for name, own in rates.items():
        ratios = [rate / peer for rate, peer in zip(own, rates[_PEER], strict=True)]
        print(
            f"| {name} | {spread(own, ',.0f')} | {'' if name == _PEER else spread(ratios, '.2f')} |"
        )


if __name__ == "__main__":
    main()
