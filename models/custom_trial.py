"""Trying a user's network on a few inputs, to learn what it needs and whether it can be used."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .custom import keep_plain_layout, return_plain_logits, use_channels_last
from .errors import ModelError, running_custom_code

CLASSIFIER_KINDS = (nn.Linear, nn.Conv1d, nn.Conv2d)


class Inputs(NamedTuple):
    """What a network will be given. Shapes are C x H x W, and only training has `train_shapes`."""

    device: torch.device
    dtype: torch.dtype
    val_shape: Sequence[int]
    train_shapes: Sequence[Sequence[int]] = ()

    def example(self, shape: Sequence[int]) -> Tensor:
        """Make a batch of noise. It has two images, since BatchNorm cannot train on fewer."""
        noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        return noise.to(self.device, self.dtype)


def fit_to_inputs(model: nn.Module, name: str, num_classes: int, inputs: Inputs) -> str:
    """Make `model` ready for `inputs`, and return the name of its classifier, or "".

    It takes their device and type, its lazy layers get weights, and it returns plain logits.
    Raises `ModelError` if it cannot be validated or saved, or with `train_shapes` be trained.
    """
    val_inputs = inputs.example(inputs.val_shape)
    train_inputs = [inputs.example(shape) for shape in inputs.train_shapes]
    _refuse_complex_numbers(model, name)
    with running_custom_code(f"Moving {name} to {val_inputs.device}"):
        model.to(val_inputs.device, val_inputs.dtype)
    for buffer in model.buffers():
        if not is_lazy(buffer) and buffer.layout == torch.strided and 0 in buffer.stride():
            buffer.data = buffer.contiguous()  # Nothing can be copied into an expanded tensor.
    return_plain_logits(model)
    trial = _Trial(model, name, num_classes)
    with _noting_outputs(model) as outputs:
        logits = trial.validate(val_inputs.clone())
    _check_state(model, name)
    if not trial.bears_channels_last(val_inputs, train_inputs):
        keep_plain_layout(model)
        for batch in train_inputs:
            trial.train(batch)
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    model.train()
    return _classifier_among(outputs, logits, model)


class _Trial:
    """Runs passes that leave the network's weights, gradients and buffers as they are."""

    def __init__(self, model: nn.Module, name: str, num_classes: int) -> None:
        self._model, self._name, self._num_classes = model, name, num_classes

    def validate(self, inputs: Tensor) -> Tensor:
        with self._running(inputs, training=False), torch.no_grad():
            return self._checked_logits(inputs)

    def train(self, inputs: Tensor) -> None:
        buffers = dict(self._model.named_buffers())
        with self._running(inputs, training=True), torch.enable_grad():
            logits = self._checked_logits(inputs)
            gradients = self._gradients(logits)
        self._refuse_replaced(buffers)
        if not gradients:
            raise ModelError(
                f"{self._name} has no trainable parameter that its output depends on.\n"
                "Leave requires_grad on for some layer, and do not detach the logits."
            )
        if any(gradient.is_sparse for gradient in gradients):
            raise ModelError(
                f"{self._name} has sparse gradients, which ringdance cannot reduce.\n"
                "Make its embeddings with sparse=False."
            )

    def _refuse_replaced(self, buffers: dict[str, Tensor]) -> None:
        """The moving average and the undoing of a skipped step hold on to the tensors."""
        saved = self._model.state_dict().keys() & buffers.keys()
        for key, buffer in self._model.named_buffers():
            if key in saved and buffer is not buffers[key]:
                raise ModelError(
                    f"{self._name} replaces its buffer {key} by a new tensor in each step.\n"
                    "Update it in place, as with copy_(), or register a cache with "
                    "persistent=False."
                )

    def bears_channels_last(self, val_inputs: Tensor, train_inputs: Sequence[Tensor]) -> bool:
        try:
            with running_custom_code("Changing the layout"):  # torch refuses 3-D convolutions.
                use_channels_last(self._model)
            self.validate(val_inputs.clone(memory_format=torch.channels_last))
            for inputs in train_inputs:
                self.train(inputs.clone(memory_format=torch.channels_last))
        except ModelError:  # If the layout is not the cause, the error comes again without it.
            return False
        return True

    def _gradients(self, logits: Tensor) -> list[Tensor]:
        """By `backward`, since torch's reentrant checkpointing refuses `autograd.grad`."""
        if logits.requires_grad:
            logits.sum().backward()
        gradients = [p.grad for p in self._model.parameters() if p.grad is not None]
        self._model.zero_grad()
        return gradients

    def _checked_logits(self, inputs: Tensor) -> Tensor:
        logits = self._model(inputs)
        if not isinstance(logits, Tensor) or not logits.is_floating_point():
            kind = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
            raise ModelError(
                f"{self._name} returns a {kind}, in which ringdance finds no logits.\n"
                "Return a float tensor: alone, first in a tuple, or under the name logits."
            )
        if logits.shape != (len(inputs), self._num_classes):
            raise ModelError(
                f"{self._name} returns logits of shape {list(logits.shape)} for {len(inputs)} "
                f"images, and the data has {self._num_classes} classes.\n"
                f"Let it return one row of {self._num_classes} values for each image."
            )
        return logits

    @contextlib.contextmanager
    def _running(self, inputs: Tensor, training: bool) -> Iterator[None]:
        buffers = self._model.named_buffers()
        before = {name: buffer.clone() for name, buffer in buffers if not is_lazy(buffer)}
        verb = "Training" if training else "Running"
        with running_custom_code(f"{verb} {self._name} on a batch of shape {list(inputs.shape)}"):
            self._model.train(training)
            self._model.zero_grad()
            try:
                yield
            finally:
                for name, buffer in self._model.named_buffers():
                    if name in before and before[name].shape == buffer.shape:
                        buffer.data.copy_(before[name])


@contextlib.contextmanager
def _noting_outputs(model: nn.Module) -> Iterator[list[tuple[str, Tensor]]]:
    """Collect the name and output of each call of a layer that could be the classifier."""
    names = {layer: name for name, layer in model.named_modules()}
    outputs: list[tuple[str, Tensor]] = []
    with contextlib.ExitStack() as hooks:
        for layer in names:
            if isinstance(layer, CLASSIFIER_KINDS):
                hook = layer.register_forward_hook(
                    lambda layer, _, output: outputs.append((names[layer], output))
                )
                hooks.enter_context(hook)
        yield outputs


def _classifier_among(outputs: list[tuple[str, Tensor]], logits: Tensor, model: nn.Module) -> str:
    """The layer that gave the logits, or else the last to run, if it has a row for each class."""
    for name, output in outputs:
        if output is logits:
            return name
    if not outputs:
        return ""
    name, _ = outputs[-1]
    weight = model.get_submodule(name).weight
    has_class_rows = isinstance(weight, Tensor) and len(weight) == logits.shape[1]
    return name if has_class_rows else ""


def _refuse_complex_numbers(model: nn.Module, name: str) -> None:
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.dtype.is_complex:
            raise ModelError(
                f"{key} of {name} is complex, and ringdance trains real numbers.\n"
                "Store its two parts, and join them in forward with torch.view_as_complex."
            )


def _check_state(model: nn.Module, name: str) -> None:
    """Refuse what a checkpoint could not hold, since loading one runs no code."""
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if is_lazy(tensor):
            raise ModelError(
                f"{key} of {name} belongs to a lazy layer that validation does not reach.\n"
                "Give that layer its sizes, or remove it."
            )
    for key, value in model.state_dict().items():
        if type(value) is not Tensor or value.layout != torch.strided:
            raise ModelError(
                f"The state dict of {name} has a {type(value).__name__} under {key}, and a "
                "checkpoint holds only plain, dense tensors.\nKeep that state in a buffer."
            )
        if key.endswith("_extra_state"):
            raise ModelError(
                f"{name} has extra state under {key}, which ringdance cannot share among the "
                "ranks.\nKeep that state in a buffer."
            )
        if not value.isfinite().all():
            raise ModelError(
                f"{key} of {name} is not finite, so the run would count as diverged.\n"
                "Give it finite values. Register a constant mask with persistent=False."
            )
