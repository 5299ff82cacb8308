"""The run's classifier under --enable-model-parallel, and whether a classifier fits in memory."""

import math

import torch
from torch import Tensor, nn

from ringdance import models
from ringdance.config.settings import Settings
from ringdance.models import BLOCK_ROWS, create_meta_model, draw_block
from ringdance.parallel import CosineLinear, Group, ShardedLinear, layout_obstacle
from ringdance.runs.heads import classifier_name, is_plain_linear
from ringdance.runtime import cpu
from ringdance.runtime.precision import weight_type
from ringdance.training.preflight.weight_memory import training_memory
from ringdance.utils import UserError

_CLASSES_WORTH_A_CHECK = 20_000
_GIB = 2**30


def shard_count(settings: Settings, group: Group) -> int:
    """Return into how many parts the classifier is cut."""
    return settings.model_parallel_size or group.size


def check_sharding(model: nn.Module, settings: Settings, group: Group) -> nn.Linear:
    """Return the classifier that the shards are to replace, or raise a `UserError`."""
    chosen = models.architecture(settings.arch)
    dense = model.get_submodule(classifier_name(settings))
    if len(chosen.classifiers) != 1 or not isinstance(dense, nn.Linear):
        raise cannot_shard(settings.arch)
    if chosen.custom:
        _check_users_classifier(model, dense, settings.arch)
    shape = (settings.num_classes, dense.in_features, settings.model_parallel_dim != 0)
    obstacle = layout_obstacle(group, *shape, shard_count(settings, group))
    if obstacle:
        remedy = "Choose another --model-parallel-size, or another number of ranks"
        if group.split_obstacle():
            remedy = "Launch with mpirun, torchrun, or horovodrun without --gloo"
        raise UserError(
            f"The classifier cannot be sharded: {obstacle}.\n"
            f"{remedy}, or give --no-enable-model-parallel."
        )
    return dense


def _check_users_classifier(model: nn.Module, dense: nn.Linear, arch: str) -> None:
    own = set(dense.parameters())
    parameters = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    if not (is_plain_linear(dense) or type(dense) is CosineLinear):
        obstacle = "it computes more than a plain nn.Linear does"
    elif sum(parameter in own for parameter in parameters) > len(own):
        obstacle = "it shares its weights with another layer"
    elif not all(parameter.requires_grad for parameter in own):
        obstacle = "it is frozen"
    elif not any(parameter.requires_grad and parameter not in own for parameter in parameters):
        obstacle = "no other layer is trained"
    else:
        return
    raise UserError(
        f"The classifier of {arch} cannot be sharded: {obstacle}.\n"
        "Change that, or leave out --enable-model-parallel."
    )


def cannot_shard(arch: str) -> UserError:
    """Return the error for a network whose output is not that of one linear layer."""
    return UserError(
        f"{arch} does not end in one linear layer, so its classifier cannot be sharded.\n"
        "Choose a network that returns its last nn.Linear's output, or "
        "leave out --enable-model-parallel."
    )


def make_head(dense: nn.Linear, settings: Settings, group: Group) -> ShardedLinear:
    """Make the shards that replace `dense`. Their weights are not set."""
    return ShardedLinear(
        dense.in_features,
        settings.num_classes,
        group,
        bias=dense.bias is not None,
        margin=dense.margin if isinstance(dense, CosineLinear) else None,
        dim=settings.model_parallel_dim,
        shards=shard_count(settings, group),
        budget_bytes=math.ceil(settings.head_budget_mb * 2**20),
        seed=None,
        device=dense.weight.device,
        dtype=dense.weight.dtype,
    )


def initialise(head: ShardedLinear, settings: Settings) -> None:
    """Fill the shards with the very values of the unsharded classifier."""

    def draw(rows: range) -> Tensor:
        block, std = rows.start // BLOCK_ROWS, settings.classifier_std
        return draw_block(block, len(rows), head.in_features, settings.seed, std)

    head.fill(draw)


def refuse_oversized_head(
    settings: Settings, group: Group, device: torch.device, will_train: bool
) -> None:
    """Raise a `UserError` if the classifier cannot fit in this rank's memory."""
    if settings.num_classes < _CLASSES_WORTH_A_CHECK:
        return
    if models.architecture(settings.arch).custom:
        return  # Its size shows only by building it.
    stem = models.stem_for(settings.input_size) if settings.stem == "auto" else settings.stem
    model = create_meta_model(settings.arch, 1, stem, settings.input_size)
    row = model.get_parameter(f"{models.architecture(settings.arch).classifier}.weight").numel()
    row = settings.embedding_size or row
    weights = settings.num_classes * row * weight_type(settings.precision).itemsize
    is_sharded = settings.enable_model_parallel
    shards = shard_count(settings, group) if is_sharded else 1
    needed = weights / shards
    if will_train:
        shared, sharded = (0.0, needed) if is_sharded else (needed, 0.0)
        needed = sum(training_memory(settings, group.size, device, shared, sharded))
    if device.type == "cuda":
        free = float(torch.cuda.mem_get_info(device)[0])
    else:
        free = cpu.free_memory() / group.local_size
    if needed <= free:
        return
    if not is_sharded:
        remedy = "Shard it over the ranks with --enable-model-parallel"
    elif shards < group.size:
        remedy = "Raise --model-parallel-size"
    else:
        remedy = f"Shard it over {math.ceil(shards * needed / free):,} or more ranks of this size"
    raise UserError(
        f"The classifier for {settings.num_classes:,} classes needs {needed / _GIB:,.1f} GiB on "
        f"each rank, and {free / _GIB:,.1f} GiB are free.\n"
        f"{remedy}. --optimizer sgd needs less than Adam, and with --momentum 0 less again."
    )
