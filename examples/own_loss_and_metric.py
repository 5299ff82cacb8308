"""Train with your own loss, metric and callback.

    python examples/own_loss_and_metric.py

The command line takes the same parts by name, from this folder:

    ringdance-train --dataset demo -a lenet --loss own_loss_and_metric:focal_loss \\
        --metrics own_loss_and_metric:top2 --callbacks own_loss_and_metric:EarlyStopping
"""

import math

import torch.nn.functional as F
from torch import Tensor

import ringdance


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy that pays less attention to easy images. One value for each image."""
    losses = F.cross_entropy(logits, targets, reduction="none")
    confidence = (-losses).exp()
    return (1 - confidence) ** 2 * losses


def top2(logits: Tensor, targets: Tensor) -> Tensor:
    """100 for each image whose class is among the two likeliest. ringdance takes the mean."""
    return 100 * (logits.topk(2).indices == targets[:, None]).any(1)


class EarlyStopping(ringdance.Callback):
    """Stops the run after two epochs in which the validation loss has not fallen."""

    def __init__(self) -> None:
        self.lowest_loss, self.bad_epochs = math.inf, 0

    def on_start(self, run: ringdance.RunState) -> None:
        if self.bad_epochs >= 2:  # A run that has stopped early stays so when it is resumed.
            run.stop()

    def on_epoch(self, run: ringdance.RunState) -> None:
        if run.val["loss"] < self.lowest_loss:
            self.lowest_loss, self.bad_epochs = run.val["loss"], 0
        else:
            self.bad_epochs += 1
        run.log(bad_epochs=self.bad_epochs)
        if self.bad_epochs >= 2:
            run.stop()

    # With these two, the count is saved in each checkpoint, and goes on after a resume.
    def state_dict(self) -> dict[str, float]:
        return vars(self)

    def load_state_dict(self, state: dict[str, float]) -> None:
        vars(self).update(state)


def main() -> None:
    result = ringdance.train(
        dataset="demo",
        model="lenet",
        loss=focal_loss,
        metrics={"top2": top2},
        callbacks=[EarlyStopping()],
        optimizer="adamw",
        lr=0.003,
        epochs=4,
        global_batch_size=50,
    )
    if result.rank == 0:
        print(f"top-2: {result.summary['val']['top2']:.1f}%, in {result.folder}")


if __name__ == "__main__":
    main()
