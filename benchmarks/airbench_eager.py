"""The baseline for cifar-94: the published airbench94 network in plain eager PyTorch.

One process on all cores, float32, channels-last, batch 2,000. It prints its steady step rate.
It steps by plain SGD on noise and never validates, all of which favours it.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F

from models import create_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    options = parser.parse_args()
    layout = torch.channels_last
    model = create_model("airbench94", 10).to(memory_format=layout)  # type: ignore[call-overload]
    model.get_submodule("features.0").requires_grad_(
        False
    )  # As in the last five of its eight epochs.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.85, nesterov=True)
    inputs = torch.randn(options.batch_size, 3, 32, 32).contiguous(memory_format=layout)
    labels, seconds = torch.randint(10, (options.batch_size,)), []
    for _ in range(1 + options.steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels, label_smoothing=0.2).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    print(f"images_per_second={options.batch_size / statistics.median(seconds[1:]):.1f}")


if __name__ == "__main__":
    main()
