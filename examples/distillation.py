"""Train a teacher, and then a smaller student on the teacher's answers.

python examples/distillation.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ringdance
from ringdance.models import create_model


class Distillation(nn.Module):
    """Mixes cross-entropy with the distance from the teacher's softened probabilities.

    A loss that is a module is moved to each rank's device, with the teacher in it.
    """

    def __init__(self, teacher: nn.Module, temperature: float = 2.0) -> None:
        super().__init__()
        self.teacher, self.temperature = teacher.eval(), temperature

    def forward(self, logits: Tensor, targets: Tensor, inputs: Tensor) -> Tensor:
        """The argument named `inputs` gets the augmented images that the student has seen."""
        with torch.no_grad():
            wanted = F.softmax(self.teacher(inputs).float() / self.temperature, dim=1)
        given = F.log_softmax(logits / self.temperature, dim=1)
        soft = F.kl_div(given, wanted, reduction="none").sum(1) * self.temperature**2
        hard = F.cross_entropy(logits, targets, reduction="none")
        return (soft + hard) / 2


def main() -> None:
    # The module has the trained weights when the call returns.
    teacher = create_model("quicknet", 10)
    taught = ringdance.train(
        dataset="demo", model=teacher, recipe="cifar-quick", epochs=2, global_batch_size=100
    )
    learned = ringdance.train(
        dataset="demo",
        model="lenet",
        loss=Distillation(teacher),
        optimizer="adamw",
        lr=0.003,
        epochs=3,
        global_batch_size=50,
    )
    if learned.rank == 0:
        print(f"teacher: {taught.summary['best_top1']:.1f}%")
        print(f"student: {learned.summary['best_top1']:.1f}%")


if __name__ == "__main__":
    main()
