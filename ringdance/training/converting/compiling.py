"""torch.compile or CUDA graphs for the training passes. All else sees the plain model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ringdance.config.settings import Invocation, Settings
from ringdance.models import PatchWhitening
from ringdance.parallel import Group
from ringdance.registry import find_strategy
from ringdance.runtime.failures import fail_together
from ringdance.training.converting.compile_check import Forward, compiled_difference
from ringdance.training.converting.graphing import GraphedForward
from ringdance.utils import UserError, first_line, warn

BACKEND = "inductor"


def compile_training(
    model: nn.Module, settings: Settings, call: Invocation, group: Group, device: torch.device
) -> bool:
    """Compile the training passes if the settings ask for it, and tell whether it did.

    All ranks call it.
    """
    if call.capture_graphs and not (call.evaluate or call.dry_run):
        _use_graphs(model, settings, group, device)
        return True
    is_possible = not (call.data_parallel or settings.sync_bn)
    is_welcome = settings.compile_on_gpu and device.type == "cuda" and is_possible
    if call.evaluate or call.dry_run or not (settings.compile or is_welcome):
        return False
    obstacle = _obstacle(device)
    with fail_together(group):
        if obstacle and settings.compile:
            raise UserError(
                f"--compile cannot work here: {obstacle}.\n"
                "Install g++, and for a GPU also triton, or give --no-compile."
            )
    obstacles = [of_rank for of_rank in group.allgather_object(obstacle) if of_rank]
    if obstacles:
        if group.rank == 0:
            warn(f"the run is not compiled, and so slower: {obstacles[0]}.")
        return False
    # A layer that the compiler cannot take then runs as it is, in place of ending the job.
    torch._dynamo.config.suppress_errors = True
    backend: str | Callable[..., Any] = BACKEND
    # Gossip sends no gradients, and DistributedDataParallel has the graph split by itself.
    if group.size > 1 and find_strategy(settings.strategy).sums_gradients and call.engine != "ddp":
        backend = _splitting_backend(int(settings.bucket_mb * 2**20))
    compiled = torch.compile(model.forward, backend=backend, dynamic=False)
    model.forward = _CheckedForward(model, lambda: compiled, group.rank)
    return True


def _use_graphs(model: nn.Module, settings: Settings, group: Group, device: torch.device) -> None:
    with fail_together(group):
        if settings.global_batch_size > settings.batch_size * group.size:
            # A weight's gradient is the graph's own buffer, which the next pass would overwrite.
            raise UserError(
                "--capture-graphs does not combine with gradient accumulation.\n"
                "Leave it out, or raise -b until a step takes one pass on each rank."
            )
        if device.type != "cuda":
            raise UserError("--capture-graphs needs a GPU, and the run is on a CPU.\nLeave it out.")
    make = functools.partial(GraphedForward, model, model.forward)
    model.forward = _CheckedForward(model, make, group.rank)


def _splitting_backend(bucket_bytes: int) -> Callable[..., Any]:
    """Compiles a graph in parts that each hold about one bucket of parameters.

    A compiled graph hands over all its gradients when its backward ends. In parts, each bucket's
    allreduce can begin while the earlier layers still run. The splitter is the one that torch
    uses under DistributedDataParallel.
    """
    compile_part = torch._dynamo.lookup_backend(BACKEND)

    def compile_in_parts(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Any:
        from torch._dynamo.backends.distributed import DDPOptimizer

        splitter = DDPOptimizer(bucket_bytes, compile_part, first_bucket_cap=bucket_bytes)
        return splitter.compile_fn(graph, example_inputs)

    return compile_in_parts


class _CheckedForward:
    """Runs training passes compiled, after comparing each new graph with the plain model.

    `compiled` returns the compiled pass for a new case of input. After one disagreement this rank
    runs the plain model. The ranks need not agree on that, since both forms give the same gradients
    to the same buckets.
    """

    def __init__(self, model: nn.Module, compiled: Callable[[], Forward], rank: int) -> None:
        self._model, self._rank = model, rank
        self._plain = model.forward
        self._compiled = compiled
        self._whitening = [m for m in model.modules() if isinstance(m, PatchWhitening)]
        self._checked_cases: set[tuple[object, ...]] = set()
        self._case: tuple[object, ...] = ()
        self._current: Forward = self._plain
        self._has_failed = False

    def __call__(self, inputs: Tensor) -> Any:
        if self._model.training and torch.is_grad_enabled() and not self._has_failed:
            # The compiler makes a new graph for each of these cases.
            case = (inputs.shape, *(layer.learns_bias for layer in self._whitening))
            if case != self._case:  # This also frees the last case's CUDA graph.
                self._case, self._current = case, self._compiled()
            if case not in self._checked_cases:
                self._checked_cases.add(case)
                self._check(inputs)
            return self._current(inputs)
        return self._plain(inputs)

    def _check(self, inputs: Tensor) -> None:
        try:
            difference = compiled_difference(self._model, self._plain, self._current, inputs)
        except torch.OutOfMemoryError:
            warn(
                f"on rank {self._rank}, the compiled model is not checked against the plain one, "
                "which does not fit in memory. Lower -b to have it checked."
            )
            return
        if difference:
            self._has_failed, self._current = True, self._plain
            warn(
                f"on rank {self._rank}, the compiled model does not agree with the plain one: "
                f"{difference}. The rank goes on uncompiled, and so slower."
            )


def _obstacle(device: torch.device) -> str | None:
    """Tries a small function, so that a missing compiler shows before anything is written."""
    import torch._dynamo

    try:
        with torch._dynamo.config.patch(suppress_errors=False):
            torch.compile(lambda x: x.sin() + 1, backend=BACKEND)(torch.zeros(8, device=device))
    except Exception as error:  # Each stage of the compiler has errors of its own.
        return first_line(error) or type(error).__name__
    return None
