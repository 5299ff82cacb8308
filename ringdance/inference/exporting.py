"""A trained model in formats that load without ringdance, each checked against the checkpoint."""

import contextlib
import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ringdance.features.embedding import Embedder
from ringdance.inference.trained import Trained
from ringdance.runs.checkpoint_file import portable
from ringdance.runs.heads import has_embedding_head, margin_of
from ringdance.utils import RunError, UserError, first_line, require

FORMAT_VERSION = 1
NEWER_FORMAT_VERSION = 2
"""Of the models that a program for format 1 would use wrongly, without noticing."""
METADATA_NAME = "ringdance.json"
_TOLERANCE = 1e-3  # Of the largest logit.
_PROBABILITY_TOLERANCE = 0.01
_LARGEST_ONNX_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the graph.

Metadata = dict[str, Any]
Forward = Callable[[Tensor], Tensor]


class Exported(NamedTuple):
    """A file's content. `difference` is the largest between its outputs and the checkpoint's."""

    content: bytes
    metadata: Metadata
    difference: float


def export(trained: Trained, suffix: str, embeddings: bool = False) -> Exported:
    """Convert the model to the format of files that end in `suffix`, and check the result.

    With `embeddings`, the classifier is taken out of the model, which then gives unit vectors.
    """
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(3, *trained.preprocessing.input_shape, generator=generator)
    model, metadata = trained.model.float(), _metadata(trained)
    if embeddings:
        model = Embedder(model, trained.classifier, trained.settings.arch).eval()
        model.drop_classifiers()
        metadata = _as_embedder(metadata, model(images).shape[1])
    content, reloaded = _WRITERS[suffix](model, metadata, images[:2])
    with torch.no_grad():
        # Neither batch is the one that was traced.
        expected = torch.cat([model(batch) for batch in (images[:1], images)])
        found = torch.cat([reloaded(batch) for batch in (images[:1], images)])
    difference = (found - expected).abs().max().item()
    if not difference <= _TOLERANCE * max(1.0, expected.abs().max().item()):
        raise _differs(metadata["output"], difference)
    if metadata["multi_label"]:
        # Each class is decided alone, so another class's large logit must not excuse its error.
        shift = (found.sigmoid() - expected.sigmoid()).abs().max().item()
        if shift > _PROBABILITY_TOLERANCE:
            raise _differs("probabilities", shift)
    return Exported(content, metadata, difference)


def _metadata(trained: Trained) -> Metadata:
    steps, is_multi_label = trained.preprocessing, trained.thresholds is not None
    is_centre_square = steps.resize_mode == "crop" and steps.frame.is_square
    fits_format_1 = is_centre_square and steps.pixel_range is None and not is_multi_label
    margin = margin_of(trained.settings)
    fits_format_1 = fits_format_1 and not has_embedding_head(trained.settings)
    return {
        "format_version": FORMAT_VERSION if fits_format_1 else NEWER_FORMAT_VERSION,
        "arch": trained.settings.arch,
        "stem": trained.settings.stem,
        "classes": trained.classes,
        "preprocessing": steps.describe(),
        "input_shape": list(steps.input_shape),
        "multi_label": is_multi_label,
        "activation": "sigmoid" if is_multi_label else "softmax",
        "thresholds": list(trained.thresholds or ()) or None,
        "output": "logits",
        "embedding_size": trained.settings.embedding_size or None,
        "cosine_scale": margin.scale if margin else None,
    }


def _as_embedder(metadata: Metadata, size: int) -> Metadata:
    unused = dict.fromkeys(("activation", "thresholds", "cosine_scale"))
    own = {"format_version": NEWER_FORMAT_VERSION, "output": "embeddings", "embedding_size": size}
    return metadata | unused | {"classes": [], "multi_label": False} | own


def _differs(outputs: str, difference: float) -> RunError:
    return RunError(
        f"The exported model's {outputs} differ from the checkpoint's by {difference:.3g}, so it "
        "is not written.\nExport to .safetensors, which holds the weights as they are."
    )


def as_texts(metadata: Metadata) -> dict[str, str]:
    """Return the metadata as ONNX and safetensors hold it, with each value as JSON text."""
    return {key: json.dumps(value) for key, value in metadata.items()}


def _weights_of(model: nn.Module) -> dict[str, Tensor]:
    """By the names that the checkpoint has."""
    return (model.network if isinstance(model, Embedder) else model).state_dict()


def _with_weights(model: nn.Module, state: dict[str, Tensor]) -> Forward:
    if isinstance(model, Embedder):
        state = {f"network.{key}": value for key, value in state.items()}
    # A file holds tied weights under each of their names, as tensors of their own.
    return lambda inputs: torch.func.functional_call(model, state, (inputs,), tie_weights=False)


def _safetensors(model: nn.Module, metadata: Metadata, _: Tensor) -> tuple[bytes, Forward]:
    state = portable(_weights_of(model), copy=True)  # It refuses tensors that share memory.
    content = safetensors.torch.save(state, as_texts(metadata) | {"format": "pt"})
    return content, _with_weights(model, safetensors.torch.load(content))


def _state_dict(model: nn.Module, metadata: Metadata, _: Tensor) -> tuple[bytes, Forward]:
    file = io.BytesIO()
    torch.save(portable(_weights_of(model)), file)
    file.seek(0)
    return file.getvalue(), _with_weights(model, torch.load(file, weights_only=True))


class _GlobalMax(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.amax((2, 3), keepdim=True)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Silences the exporters' advice, which is for their own developers, and explains a failure."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # Each stage of the exporters has errors of its own.
        cause = first_line(error.__cause__ or error)
        raise RunError(
            f"torch cannot export this network: {cause}.\nExport its weights to .safetensors."
        ) from error
    finally:
        logging.disable(logging.NOTSET)


def _traced(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    plain = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.AdaptiveMaxPool2d) and layer.output_size in (1, (1, 1)):
            plain.set_submodule(name, _GlobalMax())  # ONNX has no adaptive maximum.
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    try:
        return torch.export.export(plain, (example,), dynamic_shapes=any_batch)
    except Exception:
        # The usual tracer turns len(images) into a constant. The strict one reads the code itself.
        return torch.export.export(plain, (example,), dynamic_shapes=any_batch, strict=True)


def _program(model: nn.Module, metadata: Metadata, example: Tensor) -> tuple[bytes, Forward]:
    with _tracing():
        extra_files, file = {METADATA_NAME: json.dumps(metadata)}, io.BytesIO()
        torch.export.save(_traced(model, example), file, extra_files=extra_files)
        return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _onnx(model: nn.Module, metadata: Metadata, example: Tensor) -> tuple[bytes, Forward]:
    require("ONNX", "onnx", "onnx", "onnxscript", "onnxruntime")
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    if size > _LARGEST_ONNX_BYTES:
        raise UserError(
            f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds 2.\n"
            "Export to .safetensors or .pt2."
        )
    with _tracing():
        program = torch.onnx.export(
            _traced(model, example),
            input_names=["images"],
            output_names=[metadata["output"]],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props.update(as_texts(metadata))
        for node in program.model.graph:
            node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        content = program.model_proto.SerializeToString()
        return content, onnx_forward(content)


def onnx_forward(content: bytes) -> Forward:
    """Load an ONNX file's `content` on the CPU, as a function from images to logits."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {"images": inputs.numpy()})[0])


_WRITERS: dict[str, Callable[[nn.Module, Metadata, Tensor], tuple[bytes, Forward]]] = {
    ".safetensors": _safetensors,
    ".pt": _state_dict,
    ".pth": _state_dict,
    ".onnx": _onnx,
    ".pt2": _program,
}
