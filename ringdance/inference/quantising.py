"""An ONNX model with weights of 8 bits, which is scored on validation before it is given."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ringdance.data.splits import VALIDATION
from ringdance.inference.exporting import Exported, as_texts, onnx_forward
from ringdance.inference.trained import Trained
from ringdance.inference.validating import Validation
from ringdance.runs.scores import Criterion
from ringdance.training.trainer import Trainer
from ringdance.utils import RunError, chunks, first_line

_RANGE_IMAGES, _RANGE_BATCH = 128, 8


class Quantised(NamedTuple):
    """The file's `content`, and a sentence with its `scores`."""

    content: bytes
    scores: str


def quantise(
    exported: Exported, trained: Trained, validation: Validation, most_drop: float
) -> Quantised:
    """Quantise an ONNX export. Raises `RunError` if it loses more than `most_drop` points."""
    import onnx

    criterion = Criterion("top1" if trained.thresholds is None else "map")
    if validation.open_set:
        criterion = Criterion("recall_at_1")
    with validation.opened("--int8") as trainer:
        model = _quantised(exported.content, _is_convolutional(trained.model), trainer)
        forward = onnx_forward(model.SerializeToString())
        plain = trainer.score(trainer.pass_over(VALIDATION), thresholds=trained.thresholds)
        images = trainer.pass_over(VALIDATION)._replace(
            forward=lambda inputs: forward(inputs.cpu().contiguous()).to(inputs.device)
        )
        small = trainer.score(images, thresholds=trained.thresholds)
        trainer.check_broken_images()
    before, after = criterion.value(plain), criterion.value(small)
    scores = (
        f"On {small.count:,} validation images, {criterion.title} is {after:.2f}% with int8, and "
        f"{before:.2f}% without."
    )
    if not before - after <= most_drop + 1e-9:
        raise RunError(
            f"{scores} That loses more than the {most_drop:g} of --max-drop, so nothing is written."
            "\nExport without --int8, or accept the loss with a larger --max-drop."
        )
    record = {"metric": criterion.metric, "int8": after, "float32": before, "count": small.count}
    entries = exported.metadata | {"quantisation": record}
    onnx.helper.set_model_props(model, as_texts(entries))
    return Quantised(model.SerializeToString(), scores)


def _is_convolutional(model: nn.Module) -> bool:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    in_convolutions = sum(layer.weight.numel() for layer in layers)
    return in_convolutions > 0.1 * sum(parameter.numel() for parameter in model.parameters())


def _quantised(content: bytes, is_convolutional: bool, trainer: Trainer) -> Any:
    """As ONNX Runtime advises: fixed ranges for convolutions, and else ranges found at run time."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load_from_string(content)
    del model.graph.value_info[:]  # The quantiser turns weights round, and then infers shapes anew.
    with tempfile.TemporaryDirectory() as folder, _quantiser_errors():
        plain, small = Path(folder, "plain.onnx"), Path(folder, "small.onnx")
        onnx.save(model, plain)
        # Signed weights can overflow on x86 CPUs without VNNI, so scores would depend on the CPU.
        options = {"per_channel": True, "weight_type": quantization.QuantType.QUInt8}
        if is_convolutional:
            reader = _RangeImages(trainer)
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(plain, small, reader, activation_type=unsigned, **options)
        else:
            quantization.quantize_dynamic(plain, small, op_types_to_quantize=["MatMul"], **options)
        return onnx.load(small)


class _RangeImages:
    """Gives the quantiser some validation images, from which it takes the activations' ranges."""

    def __init__(self, trainer: Trainer) -> None:
        batches, count = trainer.batches, len(trainer.batches.data.val)
        samples = np.unique(np.linspace(0, count - 1, _RANGE_IMAGES).astype(np.int64))
        turns = chunks(samples, min(_RANGE_BATCH, batches.val_batch_size))
        self._inputs: Iterator[Tensor] = (
            x for _, x in batches.unchanged(VALIDATION, turns) if len(x)
        )

    def get_next(self) -> dict[str, Any] | None:
        inputs = next(self._inputs, None)
        return None if inputs is None else {"images": inputs.to("cpu", torch.float32).numpy()}


@contextlib.contextmanager
def _quantiser_errors() -> Iterator[None]:
    logging.disable(logging.WARNING)  # Its advice is for those who call it themselves.
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise RunError(
            f"ONNX Runtime cannot quantise this network: {first_line(error)}.\nLeave out --int8."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
