"""The options of one command, which a run does not store."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ringdance.config.durations import parse_duration
from ringdance.config.ranges import (
    MOST_AMOUNT,
    MOST_WORKERS,
    Range,
)
from ringdance.config.schema import (
    Amount,
    Count,
    SettingsGroup,
    Text,
    setting,
)

TIME_LIMIT_SECONDS = Range(0, MOST_AMOUNT, includes_lowest=False)


class Invocation(SettingsGroup):
    """These options apply to this command only. They are not stored with the run."""

    heading = "Output, resuming and hardware"

    out: Text | None = setting(
        None,
        "The folder for the run's checkpoints and logs. The default is a new folder "
        "checkpoints/<dataset>-<arch>, with a number added if that exists.",
        reads_as="path",
        per_host=True,
        metavar="DIR",
    )
    resume: str | None = setting(
        None,
        "Continue training from this run's folder or checkpoint. Without PATH, continue the run in "
        "--out, or else the newest run in checkpoints/.",
        "-r",
        reads_as="path",
        per_host=True,
    )
    auto_resume: bool = setting(
        False,
        "Resume the run in --out if there is one, and otherwise start it. Use this for jobs that a "
        "scheduler may requeue.",
    )
    overwrite: bool = setting(False, "Replace the run that is already in --out.")
    evaluate: bool = setting(
        False, "Only validate the model of --resume or --weights, without training.", "-e"
    )
    dry_run: bool = setting(
        False,
        "Show the resolved settings, the number of steps and an estimate of the memory, without "
        "training or writing a run.",
    )
    stop_after_steps: Count | None = setting(
        None,
        "Save a checkpoint and exit once the run has taken this many optimizer steps, including "
        "those already taken.",
    )
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = setting(
        "auto",
        "The device to train on: auto, cpu, cuda, or cuda:N for a particular GPU. auto uses a GPU "
        "if there is one.",
    )
    share_gpu: bool = setting(
        False,
        "Let several ranks use one GPU. This is slow, and is meant for trying out a distributed "
        "job.",
    )
    engine: Literal["native", "ddp"] = setting(
        "native",
        "What averages the gradients: ringdance's own allreduce (native), or PyTorch's "
        "DistributedDataParallel (ddp), which needs torchrun.",
    )
    cpu_kernels: Literal["auto", "on", "off"] = setting(
        "auto",
        "Use ringdance's faster convolution and BatchNorm kernels on CPUs. auto uses them when a "
        "rank has at most 8 threads, but not for bf16 on a CPU with AMX.",
    )
    capture_graphs: bool = setting(
        False,
        "Capture the forward and backward passes as CUDA graphs, for each shape of the input. It "
        "takes the place of a recipe's torch.compile.",
    )
    data_parallel: bool = setting(
        False, "Train on all GPUs from a single process, with nn.DataParallel."
    )
    workers: Annotated[int, Field(ge=0, le=MOST_WORKERS)] | None = setting(
        None,
        "The number of data loader processes for each rank. With 0, each rank decodes its own "
        "images. The default depends on the number of CPU cores.",
        "-j",
        per_host=True,
        metavar="N",
    )
    loader: Literal["standard", "dali"] = setting(
        "standard",
        "The data loader that decodes image files: ringdance's own (standard), or NVIDIA DALI "
        "(dali).",
    )
    preload: Text | None = setting(
        None,
        "Copy the packed data set to this folder on each node, such as one on a local disk, and "
        "train from the copy.",
        reads_as="path",
        per_host=True,
        metavar="DIR",
    )
    progress: Literal["auto", "bar", "lines"] = setting(
        "auto",
        "Show progress as a bar or as plain lines. auto shows a bar on a terminal, and lines "
        "elsewhere.",
        per_host=True,
    )
    quiet: bool = setting(False, "Print only warnings and errors.")
    plugin: tuple[Text, ...] = setting(
        (),
        "Import this module, which defines or registers parts of your own, such as a network or a "
        "loss. The flag may be repeated.",
        reads_as="list",
        repeatable=True,
        metavar="MODULE",
    )
    callbacks: tuple[Text, ...] = setting(
        (),
        "The callbacks to run during training, separated by commas. Name each as module:name. The "
        "flag may be repeated.",
        reads_as="list",
        repeatable=True,
        metavar="NAMES",
    )
    mirror: Annotated[str, Field(pattern=r"^(https?|file)://\S+$")] | None = setting(
        None,
        "Download CIFAR from the folder at this URL, instead of from the official site.",
        per_host=True,
        metavar="URL",
    )
    mirror_checksum: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{32}){1,2}$")] | None = setting(
        None,
        "The SHA-256 or MD5 checksum of the mirror's archive. It is needed if that archive differs "
        "from the official one.",
        per_host=True,
    )


class Stopping(SettingsGroup):
    """These options save or stop a run by the clock. They are not stored with the run."""

    heading = "Timers"

    checkpoint_minutes: Amount = setting(
        10.0,
        "Save a checkpoint once in this many minutes, in addition to the one after each epoch. 0 "
        "turns the timer off.",
    )
    checkpoint_overhead: Annotated[float, Field(ge=0, le=1)] = setting(
        0.0,
        "Also save as often as takes this fraction of the time, by the measured cost of a "
        "checkpoint. 0 turns that off. ringdance launch sets 0.03.",
        metavar="FRACTION",
    )
    time_limit: Text | None = setting(
        None,
        "Save a checkpoint and exit before this much time has passed. Give it as 90s, 30m, 4h or "
        "2d, or in the form of Slurm's --time.",
        per_host=True,
        metavar="DURATION",
    )
    stall_timeout: Amount = setting(
        600.0,
        "End the job with an error if a rank hangs or is silent for this many seconds. 0 turns the "
        "check off.",
        metavar="SECONDS",
    )

    @field_validator("time_limit", mode="before")
    @classmethod
    def _is_a_duration(cls, value: Any) -> Any:
        if value is None:
            return None
        seconds = parse_duration(str(value))
        if not 0 < seconds <= TIME_LIMIT_SECONDS.highest:
            raise ValueError(f"it must be {TIME_LIMIT_SECONDS} seconds")
        return str(value)
