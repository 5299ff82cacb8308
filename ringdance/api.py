"""Training and validating from Python. docs/api.md is the reference, with examples."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ringdance import registry
from ringdance.config.keywords import flags_from_keywords
from ringdance.config.settings import Overrides
from ringdance.parallel import collect_state_dict
from ringdance.registry.table import Registry, object_name
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.runtime.library_call import ranks_for_call
from ringdance.training.run import Result, open_trainer, run_trainer
from ringdance.training.trainer import Trainer
from ringdance.utils import RunError, UserError, quietly


class Interrupted(RunError):
    """A signal has asked the program to end. The run is saved, and `result` says where."""

    def __init__(self, cause: str, result: Result) -> None:
        super().__init__(
            f"The run was interrupted by {cause}, and is saved.\n"
            f"Go on with resume={str(result.folder)!r}."
        )
        self.result = result


def train(
    data: Any = None,
    *,
    val: Any = None,
    model: Any = None,
    loss: Any = None,
    metrics: Any = None,
    optimizer: Any = None,
    augment: Any = None,
    callbacks: Any = None,
    **flags: Any,
) -> Result:
    """Train an image classifier, and return the run's folder and summary.

    Under horovodrun, mpirun, srun or torchrun, every rank calls it with the same arguments.

    Args:
        data: A path as the command line takes it, or a map-style `Dataset` of (image, class).
        val: The validation images: a folder if `data` is a path, and otherwise a `Dataset`.
        model: A name, an `nn.Module`, or a function that makes one from the number of classes.
            A module is trained as a copy, and gets the final weights when the call returns.
        loss: A name, or a function `(logits, targets)` that returns one loss for each sample.
        metrics: Further validation scores: names, or a dict of functions or `Metric`s by name.
        optimizer: A name, a class or function that takes parameter groups, or an `OptimizerSpec`.
        augment: A name, or a function that changes one training image.
        callbacks: Objects with any of the methods of `Callback`, or their names.
        flags: Any flag of the command line, such as `epochs=5`, `lr=0.1` or `quiet=True`.

    Raises:
        UserError: A setting, the data or one of the parts does not fit. Nothing was written.
        RunError: The run failed for a known cause, such as a full disk.
        Interrupted: A signal ended the run, which is saved. Ctrl-C raises `KeyboardInterrupt`.
    """
    with contextlib.ExitStack() as objects:
        names = _Names(objects)
        parts = {
            "arch": names.of(model, registry.NETWORKS),
            "loss": names.of(loss, registry.LOSSES),
            "optimizer": names.of(optimizer, registry.OPTIMIZERS),
            "augment": names.of(augment, registry.AUGMENTATIONS),
            "metrics": names.of_metrics(metrics),
            "callbacks": names.of_callbacks(callbacks),
        }
        with _running(_merged(flags, parts | names.of_data(data, val))) as trainer:
            result = run_trainer(trainer)
            if not result.summary or not trainer.plan.will_train:
                return result
            if isinstance(model, nn.Module):
                _copy_weights(trainer, model)
            # A signal may also have come after the ranks' last vote, as during the final save.
            signals = trainer.group.allgather_object(HEARTBEAT.stop_cause)
    _pass_on_signal(next(filter(None, signals), None), result)
    return result


def evaluate(
    run: str | os.PathLike[str] | Result,
    data: Any = None,
    *,
    model: Any = None,
    metrics: Any = None,
    **flags: Any,
) -> Result:
    """Validate a run's model. The scores are in the result's `summary["val"]`.

    Nothing is written, unless `out` names a folder for the summary.

    Args:
        run: A run's folder, a checkpoint such as its best.pt, or the result of `train`.
        data: Other images, as a path or a `Dataset`. By default the run's own validation images.
        model: The run's network, if it is your own. The module itself stays as it is.
        metrics: As for `train`.
        flags: As for `train`.
    """
    if not _is_path(run):
        raise UserError(f"{run!r} is not a run.\nName a run's folder or one of its checkpoints.")
    flags = _merged(flags, {"resume": run, "evaluate": True})
    if data is None or _is_path(data):
        return train(data, model=model, metrics=metrics, **flags)
    return train(val=data, model=model, metrics=metrics, **flags)


@contextlib.contextmanager
def _running(keywords: Overrides) -> Iterator[Trainer]:
    flags = flags_from_keywords(keywords)
    with (
        quietly(flags.get("quiet", False)),
        ranks_for_call(flags) as group,
        open_trainer(flags, group) as trainer,
    ):
        yield trainer


def _merged(flags: Overrides, others: Overrides) -> Overrides:
    given = {name: value for name, value in others.items() if value is not None}
    repeated = given.keys() & flags.keys()
    if repeated:
        name = min(repeated)
        raise UserError(f"{name} is given twice, once by another argument.\nLeave out {name}=.")
    return flags | given


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


class _Names:
    """Gives names to a caller's objects, by which the trainer finds them during this call."""

    def __init__(self, objects: contextlib.ExitStack) -> None:
        self._objects = objects

    def of(self, part: Any, table: Registry[Any], name: str | None = None) -> str | None:
        if part is None or isinstance(part, str):
            return part
        return self._objects.enter_context(table.holding(name or object_name(part), part))

    def of_data(self, data: Any, val: Any) -> Overrides:
        if isinstance(data, nn.Module):
            raise UserError("The first argument is the data.\nGive the network as model=.")
        given = [split for split in (data, val) if split is not None]
        if all(map(_is_path, given)):
            return {"data": data, "val_dir": val}
        if any(map(_is_path, given)):
            raise UserError(
                "One of data and val is a path, and the other is an object.\n"
                "Give two paths or two Datasets. torchvision's ImageFolder makes one of a folder."
            )
        return {"dataset": self.of((data, val), registry.DATASETS, object_name(given[0]))}

    def of_metrics(self, metrics: Any) -> Any:
        if metrics is None or isinstance(metrics, str):
            return metrics
        if isinstance(metrics, Mapping):
            return [self._of_named_metric(name, metric) for name, metric in metrics.items()]
        if isinstance(metrics, Sequence) and all(isinstance(name, str) for name in metrics):
            return metrics
        raise UserError(
            "A metric that is given as an object needs a name for its score.\n"
            'Give a dict, as in metrics={"mine": my_metric}.'
        )

    def _of_named_metric(self, name: str, metric: Any) -> str | None:
        registry.METRICS.check_name(name)
        if isinstance(metric, str):
            metric = registry.METRICS.get(metric)
        return self.of(metric, registry.METRICS, name)

    def of_callbacks(self, callbacks: Any) -> Any:
        if callbacks is None or isinstance(callbacks, str):
            return callbacks
        if not isinstance(callbacks, Sequence):
            callbacks = [callbacks]
        names: list[str | None] = []
        for callback in callbacks:
            # The stored state belongs to the name, so two callbacks of one class need two names.
            name = object_name(callback)
            while name in names:
                name = name.replace(">", "'>")
            names.append(self.of(callback, registry.CALLBACKS, name))
        return names


@torch.no_grad()
def _copy_weights(trainer: Trainer, target: nn.Module) -> None:
    """Give the caller's module the weights that were scored and saved last."""
    with trainer.step.evaluation_model() as model:
        state = model.state_dict()
        if trainer.step.head:
            state = trainer.group.broadcast_object(collect_state_dict(model))
        target.load_state_dict(state)


def _pass_on_signal(cause: str | None, result: Result) -> None:
    """A program that trains many runs must not start the next one after it was told to end."""
    if cause == "SIGINT":
        raise KeyboardInterrupt
    if cause:
        raise Interrupted(cause, result)
