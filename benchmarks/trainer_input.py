"""The trainer's own input pipeline, made from its flags, without a network."""

from pathlib import Path

import torch

from parallel import SoloGroup
from ringdance.config.flags import parse_flags
from ringdance.config.resolve import Ranks, combine_typed
from ringdance.config.settings import Invocation, pick
from ringdance.data.batches import Batches
from ringdance.runs.placement import Placement
from ringdance.training.input import make_batches, share_data
from ringdance.training.plan import decide_plan


def training_batches(data: Path, *flags: str) -> Batches:
    typed, group, device = (
        combine_typed(parse_flags([str(data), *flags])),
        SoloGroup(),
        torch.device("cpu"),
    )
    call = Invocation(**pick(typed, Invocation))
    start, loaded = decide_plan(typed, Placement(call), Ranks(1), group, device)
    return make_batches(
        start, share_data(loaded, start.resolved.settings, call, group), call, group, device
    )
