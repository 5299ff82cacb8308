"""The settings of the strategies and the sharded classifier."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from ringdance.config.schema import (
    Amount,
    Count,
    PositiveAmount,
    PositiveCount,
    SettingsGroup,
    Text,
    setting,
)


class StrategySettings(SettingsGroup):
    """These settings say how several ranks train one model together."""

    heading = "Distributed training"

    strategy: Text = setting(
        "allreduce",
        "How the ranks train together. allreduce averages their gradients in every step. gossip, "
        "local and powersgd send less, for slow networks. zero shards the optimizer's state to "
        "save memory.",
        metavar="NAME",
    )
    step_in_backward: bool = setting(
        False,
        "Under allreduce, update each bucket of parameters as soon as its gradients have arrived, "
        "while later buckets are still being sent.",
    )
    topology: Literal[
        "base2", "complete", "ring", "one-peer-exp", "exp", "alternating-exp-ring"
    ] = setting(
        "base2",
        "Under gossip, which ranks average their weights with one another in each step. base2 "
        "works with any number of ranks.",
    )
    gossip_order: Literal["mix-then-step", "step-then-mix"] = setting(
        "mix-then-step",
        "Under gossip, whether the ranks average their weights before or after the optimizer's "
        "step. Only mix-then-step overlaps communication with the forward and backward pass.",
    )
    gossip_average_every: Count = setting(
        0,
        "Under gossip, average the weights exactly over all ranks once in this many steps. 0 never "
        "does.",
        metavar="STEPS",
    )
    local_steps: PositiveCount = setting(
        8, "Under local, average the ranks' weights once in this many steps.", metavar="STEPS"
    )
    local_delay: Count | None = setting(
        None,
        "Under local, the number of steps that the ranks take while an average travels. It may be "
        "from 0 to --local-steps, and the default is half of that.",
        metavar="STEPS",
    )
    outer_momentum: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.5,
        "Under local, the momentum with which the shared weights follow the ranks' mean change. "
        "0 is plain averaging.",
    )
    outer_lr: Annotated[float, Field(gt=0, le=10)] = setting(
        1.0, "Under local, the factor on the step of the shared weights."
    )
    outer_nesterov: bool = setting(True, "Under local, use Nesterov's form of --outer-momentum.")
    wire_bits: Annotated[int, Field(ge=8, le=32)] = setting(
        32,
        "Under gossip and local, the bits in which each value is sent. 16 and 8 round the values, "
        "and keep the ranks' mean. 32 sends them as they are.",
        metavar="32|16|8",
    )
    powersgd_rank: PositiveCount = setting(
        8,
        "Under powersgd, the matrix rank of the low-rank approximation that is sent in place of "
        "each gradient.",
    )
    powersgd_start_epoch: Amount | None = setting(
        None,
        "Under powersgd, use plain allreduce for this many epochs before compression begins. The "
        "default is the warm-up, or a tenth of the run if that is longer.",
    )

    @field_validator("wire_bits")
    @classmethod
    def _is_a_width(cls, bits: int) -> int:
        if bits not in (32, 16, 8):
            raise ValueError("it must be 32, 16 or 8")
        return bits


class ShardingSettings(SettingsGroup):
    """These settings split a last layer that has too many classes for one device."""

    heading = "Sharded classifier (model parallelism)"

    enable_model_parallel: bool = setting(
        False, "Shard the classifier across the ranks. The rest of the network stays data-parallel."
    )
    model_parallel_dim: Annotated[int, Field(ge=-1, le=1)] = setting(
        -1,
        "The dimension along which the classifier is sharded: 1 or -1 splits the classes, and 0 "
        "splits the input features.",
    )
    model_parallel_size: PositiveCount | None = setting(
        None,
        "The number of shards of the classifier, which must divide the number of ranks. The "
        "default is one shard for each rank.",
    )
    head_sample_rate: Annotated[float, Field(gt=0, le=1)] = setting(
        1.0,
        "Train on only this fraction of the classes in each step, as Partial FC does: those in the "
        "batch, and random others. 1 uses all classes.",
        metavar="FRACTION",
    )
    head_budget_mb: PositiveAmount = setting(
        256.0,
        "The memory that each rank may use to keep the logits of a step, in MiB. Logits that do "
        "not fit are computed again, in chunks.",
    )
