"""Checkpoints from the first release, which converted some kinds of BatchNorm wrongly.

Its --sync-bn dropped the activation of timm's BatchNormAct2d, and its --ghost-batch-size passed
over all but plain BatchNorm2d layers. Such a checkpoint lacks the key `converted_norms`.
"""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ringdance.config.settings import Settings
from ringdance.models import (
    has_earlier_sync_norms,
    is_norm_with_activation,
    is_usual_norm,
    use_ghost_norms,
)
from ringdance.parallel import Group, SyncBatchNorm
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.utils import UserError, some_of, warn


def count_converted_norms(model: nn.Module) -> int:
    """How many layers are synchronised or ghost norms. A checkpoint stores it."""
    return sum(
        isinstance(layer, SyncBatchNorm) or getattr(layer, "ghost_size", 0) > 0
        for layer in model.modules()
    )


def report_lost_activations(model: nn.Module, checkpoint: Checkpoint, will_train: bool) -> None:
    """Refuses to train on, or else warns of, weights that were trained without activations.

    `model` is not yet converted.
    """
    if has_earlier_sync_norms(checkpoint):
        report_activations_in_norms(model, checkpoint["settings"]["arch"], refuse=will_train)


def report_activations_in_norms(model: nn.Module, arch: str, refuse: bool) -> None:
    """For weights of the earlier --sync-bn. It did no harm to a network without such layers."""
    lost = sum(
        is_norm_with_activation(layer) and not isinstance(layer.act, nn.Identity)
        for layer in model.modules()
    )
    if not lost:
        return
    cause = (
        f"run was trained by an earlier ringdance, whose --sync-bn left out {lost} activations of "
        f"{arch}. Its weights do not fit the real network, and its logged scores do "
        "not hold for it."
    )
    # Going on would keep that run's best.pt and its score, which no sound epoch may beat.
    if refuse:
        raise UserError(f"This {cause}\nStart a new run. --sync-bn now keeps the activations.")
    warn(f"this {cause} Train it again.")


def keep_earlier_ghost_norms(
    model: nn.Module, checkpoint: Checkpoint | None, settings: Settings, group: Group
) -> bool:
    """If the stored run has ghost norms in only some layers, converts those and returns True.

    That run's network is sound, so it goes on as it began.
    """
    if not checkpoint or not settings.ghost_batch_size:
        return False
    norms = {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}
    passed_over = [name for name, norm in norms.items() if not is_usual_norm(norm)]
    had_ghost_norms = checkpoint["settings"].get("ghost_batch_size")
    if not had_ghost_norms or not passed_over or checkpoint.get("converted_norms") == len(norms):
        return False
    for name, norm in norms.items():
        if name not in passed_over:
            use_ghost_norms(norm, settings.ghost_batch_size)
    if group.rank == 0:
        warn(
            "this run began under an earlier ringdance, whose --ghost-batch-size passed over "
            f"{some_of(passed_over)}. It goes on so, and therefore depends on the number of ranks."
        )
    return True
