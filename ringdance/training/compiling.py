"""torch.compile for the training passes. Validation and saving see the plain model."""

from typing import Any

import torch
from torch import Tensor, nn

from parallel import Group
from ringdance.training.failures import together
from ringdance.training.settings import Invocation, Settings
from utils import UserError, warn

BACKEND = "inductor"


def compile_training(
    model: nn.Module, settings: Settings, call: Invocation, group: Group, device: torch.device
) -> bool:
    """Returns whether `model` now compiles its passes. All ranks call it."""
    is_possible = not (call.data_parallel or settings.sync_bn)
    is_welcome = settings.compile_on_gpu and device.type == "cuda" and is_possible
    if call.evaluate or call.dry_run or not (settings.compile or is_welcome):
        return False
    obstacle = _obstacle(device)
    with together(group):
        if obstacle and settings.compile:
            raise UserError(
                f"--compile cannot work here: {obstacle}.\n"
                "Install g++, and for a GPU also triton, or give --no-compile."
            )
    if obstacle := next(filter(None, group.allgather_object(obstacle)), None):
        if group.rank == 0:
            warn(f"the run is not compiled, and so slower: {obstacle}.")
        return False
    # A layer that the compiler cannot take then runs as it is, in place of ending the job.
    torch._dynamo.config.suppress_errors = True
    plain = model.forward
    compiled = torch.compile(plain, backend=BACKEND, dynamic=False)

    def forward(inputs: Tensor) -> Any:
        return (compiled if model.training else plain)(inputs)

    model.forward = forward
    return True


def _obstacle(device: torch.device) -> str | None:
    """Tries a small function, so that a missing compiler shows before anything is written."""
    import torch._dynamo

    try:
        with torch._dynamo.config.patch(suppress_errors=False):
            torch.compile(lambda x: x.sin() + 1, backend=BACKEND)(torch.zeros(8, device=device))
    except Exception as error:  # Each stage of the compiler has errors of its own.
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None
