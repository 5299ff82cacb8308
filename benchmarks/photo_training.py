"""Training on photographs on one device, beside a tuned PyTorch loop with ImageFolder.

python -m benchmarks.photo_training PHOTOGRAPHS [-a resnet18 resnet50]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from benchmarks.measure import ROOT, describe_machine, measure, spread
from benchmarks.peers import TunedTrainer
from benchmarks.photographs import image_folder, lay_out
from ringdance.runtime.cpu import usable_cpus

_WARM_EPOCHS = 1


def _peer(data: Path, arch: str, options: argparse.Namespace) -> None:
    """Prints each epoch's rate."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images = image_folder(data, as_bytes=True)
    loader = DataLoader(
        images,
        options.batch_size,
        shuffle=True,
        num_workers=options.workers,
        pin_memory=device.type == "cuda",
        drop_last=True,
        persistent_workers=True,
    )
    trainer = TunedTrainer(arch, len(list((data / "train").iterdir())), device)
    rates = []
    for _ in range(options.epochs):
        began = time.perf_counter()
        for inputs, labels in loader:
            loss = trainer.step(inputs, labels)
        loss.item()
        rates.append(len(loader) * options.batch_size / (time.perf_counter() - began))
    print(json.dumps(rates))


def _ours(data: Path, arch: str, options: argparse.Namespace) -> tuple[list[float], float]:
    """Each epoch's rate, and the last one's share of waiting."""
    precision = "bf16" if torch.cuda.is_available() else "fp32"
    flags = ["-a", arch, "-b", options.batch_size, "-j", options.workers, "--lr", 0.01]
    flags += ["--epochs", options.epochs, "--precision", precision]
    with tempfile.TemporaryDirectory() as out:
        measure([sys.executable, ROOT / "main.py", data, *flags, "--out", out])
        records = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    epochs = [record for record in records if record["kind"] == "epoch"]
    return [epoch["images_per_second"] for epoch in epochs], epochs[-1]["data_wait_fraction"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("photographs", type=Path, help="a folder with JPEGs, such as ImageNet's")
    parser.add_argument("-a", "--arch", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("-b", "--batch-size", type=int, default=256)
    parser.add_argument("-j", "--workers", type=int, default=max(1, usable_cpus() - 1))
    parser.add_argument("--steps", type=int, default=100, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=4, help="the first only warms up")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return _peer(options.photographs, options.arch[0], options)

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{device}; {describe_machine('torch', 'torchvision', 'pillow')}")
    print("| Network | Trainer | Images/s | Speed over PyTorch | Data wait |\n" + "|---" * 5 + "|")
    shape = ["-b", options.batch_size, "-j", options.workers, "--epochs", options.epochs]
    with tempfile.TemporaryDirectory() as scratch:
        data = lay_out(
            options.photographs, Path(scratch, "data"), options.steps * options.batch_size
        )
        pack, tool = Path(scratch, "pack"), "from ringdance.commands import main; exit(main())"
        measure([sys.executable, "-c", tool, "data", "pack", data, pack, "--short-side", 256])
        for arch in options.arch:
            run = measure([sys.executable, "-m", __spec__.name, data, "--peer", "-a", arch, *shape])
            peer = json.loads(run.output.splitlines()[-1])[_WARM_EPOCHS:]
            print(f"| {arch} | PyTorch | {spread(peer, ',.0f')} | | |", flush=True)
            for name, source in (("folders", data), ("pack of 256 px", pack)):
                rates, waiting = _ours(source, arch, options)
                rates = rates[_WARM_EPOCHS:]
                ratios = [own / other for own, other in zip(rates, peer, strict=True)]
                cells = f"{spread(rates, ',.0f')} | {spread(ratios, '.2f')} | {waiting:.0%}"
                print(f"| {arch} | ringdance, {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
