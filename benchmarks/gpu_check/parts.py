"""Which checks there are, and how they are grouped into parts."""

from typing import NamedTuple

ONE_PROCESS, HOROVODRUN, TORCHRUN = "python", "horovodrun", "torchrun"


class Check(NamedTuple):
    """One row of the report. Neighbours with the same `launcher` share a launch.

    `function` is `module:name`. Each rank calls it with a `Trial` and the `arguments`, and it
    returns a `Finding`. After `seconds` it counts as hung.
    """

    name: str
    function: str
    arguments: tuple[str, ...] = ()
    launcher: str = ONE_PROCESS
    seconds: float = 150


def _check(name: str, function: str, *arguments: str, seconds: float = 150) -> Check:
    return Check(name, f"{__package__}.{function}", arguments, seconds=seconds)


def _under(launcher: str, *checks: Check) -> list[Check]:
    return [check._replace(launcher=launcher) for check in checks]


def _like_cpu(name: str, flags: str, only_on_device: str = "") -> Check:
    return _check(name, "weights:on_small_images", flags, only_on_device)


def _learns(name: str, flags: str) -> Check:
    return _check(name, "learning:learns_shapes", flags, seconds=240)


def _speed(images: str) -> list[Check]:
    """ringdance comes last, so that its row can give the ratios."""
    return [
        _check(f"{trainer}, {label}", "speed:resnet50", trainer, images, ranks, seconds=200)
        for ranks, label in (("1", "1 rank"), ("2", "2 ranks"))
        for trainer in ("tuned DDP", "stock Horovod", "ringdance")
    ]


_GRAPHS = _check("CUDA graphs", "weights:with_cuda_graphs")
_POWERSGD = "--strategy powersgd --powersgd-start-epoch 0"
_NCCL = _check("NCCL", "step:uses_nccl")
_RESUME = _check("resume", "weights:resumed_on_photographs")
_NO_SYNC = _check("no host sync", "step:never_synchronises")
_SHARDED = _check("sharded classifier", "weights:with_sharded_classifier")
_MARGIN = _check("margin and open set", "weights:with_margin")
_ON_TWO_RANKS = [
    _like_cpu("allreduce", "--clip-grad-norm 1"),
    _RESUME,
    _NO_SYNC,
    _like_cpu("SyncBN", "--sync-bn"),
    _like_cpu("ZeRO", "--strategy zero"),
    _like_cpu("PowerSGD", _POWERSGD),
    _like_cpu("gossip", "--strategy gossip"),
    _like_cpu("local steps", "--strategy local --local-steps 2"),
    _SHARDED,
    _MARGIN,
]

PARTS: dict[str, list[Check]] = {
    "single": [
        _check("loader", "step:loader_matches_plain_copy"),
        _NO_SYNC,
        _like_cpu("fp64", "--clip-grad-norm 1"),
        _RESUME,
        _SHARDED,
        _MARGIN,
        _check("other optimizers", "weights:with_other_optimizers"),
        *(_learns(name, f"--precision {name}") for name in ("fp32", "bf16", "fp16")),
        _learns("bf16, sharded", "--precision bf16 --enable-model-parallel"),
        _check("growing images", "learning:learns_growing_photographs"),
    ],
    "horovod": _under(
        HOROVODRUN,
        _NCCL,
        *_ON_TWO_RANKS,
        _check("Adasum", "weights:with_adasum"),
        _learns("fp16 on the wire", "--precision fp16 --fp16-allreduce"),
    ),
    "torchrun": _under(
        TORCHRUN, _NCCL, *_ON_TWO_RANKS, _like_cpu("DDP engine", "", only_on_device="--engine ddp")
    ),
    "compile": [
        _check("1 rank", "learning:learns_compiled", seconds=240),
        *_under(HOROVODRUN, _check("2 ranks", "learning:learns_compiled", seconds=240)),
    ],
    "graphs": [_GRAPHS, *_under(HOROVODRUN, _GRAPHS._replace(name="CUDA graphs, 2 ranks"))],
    "recipes": [
        _check(recipe, "learning:learns_by_recipe", recipe, seconds=240)
        for recipe in ("cifar-94", "cifar-96", "cifar-bag-of-tricks")
    ],
    "speed": _speed("noise"),
    "speed-jpeg": _speed("jpeg"),
    "speed-compiled": [
        _check(f"{trainer}, compiled", "speed:resnet50", trainer, "noise", "1", "yes", seconds=260)
        for trainer in ("tuned DDP", "ringdance")
    ],
    "speed-record": [
        _check("E1, compiled", "record_speed:of_peer", seconds=330),
        _check("cifar-94, compiled", "record_speed:of_ringdance", "", seconds=150),
        _check(
            "cifar-94, CUDA graphs", "record_speed:of_ringdance", "--capture-graphs", seconds=50
        ),
    ],
}
