"""The peers of cifar-94: the published record recipes in plain PyTorch, in one process.

python -m benchmarks.record_peer airbench94|e1 [--precision bf16] [--compile] [--device cuda]

It times some steps at each of the recipe's sizes and some batches of its test, and prints what the
whole recipe takes at that speed. Start-up, compiling and augmentation are not counted, and the
whitening layer is frozen throughout. All of that favours the peer. Its Muon is ringdance's, which
is batched but not compiled.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models import create_model, use_channels_last
from ringdance.bench.timing import clock
from ringdance.optim.muon import Muon

_TEST_IMAGES = 10_000


class Recipe(NamedTuple):
    """`steps` has the number of steps at each size. `views` is the mean for a test image."""

    batch_size: int
    steps: dict[int, int]
    activation: type[nn.Module]
    views: float


RECIPES = {
    "airbench94": Recipe(2000, {32: 200}, nn.GELU, views=6),
    # Fulcrum's E1, with Hiverge's cheaper test: six views for the least sure quarter alone.
    "e1": Recipe(1536, {24: 96, 28: 96, 32: 92}, nn.SiLU, views=2.25),
}


class Peer:
    def __init__(self, recipe: Recipe, options: argparse.Namespace) -> None:
        self.device, self._options = torch.device(options.device), options
        self.batch_size = options.batch_size or recipe.batch_size
        self.model = create_model("airbench94", 10).to(self.device)
        use_channels_last(self.model)
        self.model.get_submodule("features.0").requires_grad_(False)
        for name, layer in list(self.model.named_modules()):
            if isinstance(layer, nn.GELU):
                self.model.set_submodule(name, recipe.activation())
        trained = [p for p in self.model.parameters() if p.requires_grad]
        others = [p for p in trained if p.ndim < 4]
        self._optimizers = [
            Muon([p for p in trained if p.ndim == 4], lr=0.01, momentum=0.6),
            torch.optim.SGD(others, 0.01, 0.85, nesterov=True, fused=True),
        ]
        self._loss: Any = self._plain_loss
        if options.compile:
            mode = "max-autotune" if self.device.type == "cuda" else None
            self._loss = torch.compile(self._plain_loss, mode=mode, dynamic=False)

    def _plain_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        precision = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self._options.precision)
        with torch.autocast(self.device.type, precision, enabled=precision is not None):
            return F.cross_entropy(self.model(inputs), labels, label_smoothing=0.2)

    def step(self, inputs: Tensor, labels: Tensor) -> None:
        self.model.train().zero_grad()
        self._loss(inputs, labels).backward()
        for optimizer in self._optimizers:
            optimizer.step()

    @torch.no_grad()
    def test(self, inputs: Tensor, labels: Tensor) -> None:
        self.model.eval()
        self._loss(inputs, labels)

    def seconds_per_image(self, work: Callable[[Tensor, Tensor], None], size: int) -> float:
        inputs = torch.randn(self.batch_size, size, size, 3, device=self.device).permute(0, 3, 1, 2)
        labels, seconds = torch.randint(10, (self.batch_size,), device=self.device), []
        # A GPU works behind the host, so it is given many steps before the clock waits for it.
        repeats = 20 if self.device.type == "cuda" else 1
        for _ in range(1 + self._options.steps):
            began = clock(self.device)
            for _ in range(repeats):
                work(inputs, labels)
            seconds.append(clock(self.device) - began)
        return statistics.median(seconds[1:]) / (repeats * self.batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--no-test", action="store_true", help="time the training alone")
    parser.add_argument("--batch-size", type=int, help="in place of the recipe's")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    recipe = RECIPES[options.recipe]
    peer = Peer(recipe, options)
    training = sum(
        steps * recipe.batch_size * peer.seconds_per_image(peer.step, size)
        for size, steps in recipe.steps.items()
    )
    test = 0.0
    if not options.no_test:
        test = recipe.views * _TEST_IMAGES * peer.seconds_per_image(peer.test, 32)
    print(f"training_seconds={training:.3f} seconds={training + test:.3f}")


if __name__ == "__main__":
    main()
