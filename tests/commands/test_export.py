"""Each export is loaded by its own library alone, and set beside the checkpoint."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import models
from ringdance.inference import exporting
from ringdance.inference.trained import load_trained
from tests.support.runs import assert_close, load


def from_weights(state, about):
    model = models.create_model(about["arch"], len(about["classes"]), about["stem"]).eval()
    model.load_state_dict(state)
    return model, about


def decoded(texts):
    return {key: json.loads(text) for key, text in texts.items() if key != "format"}


def read_safetensors(file):
    with safetensors.safe_open(file, "pt") as opened:
        return from_weights(safetensors.torch.load_file(file), decoded(opened.metadata()))


def read_state_dict(file):
    about = json.loads(Path(f"{file}.json").read_text())
    return from_weights(torch.load(file, weights_only=True), about)


def read_onnx(file):
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    about = decoded(session.get_modelmeta().custom_metadata_map)
    return lambda x: torch.from_numpy(session.run(["logits"], {"images": x.numpy()})[0]), about


def read_program(file):
    extra = {"ringdance.json": ""}
    return torch.export.load(file, extra_files=extra).module(), json.loads(extra["ringdance.json"])


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("model.safetensors", read_safetensors),
        ("model.pt", read_state_dict),
        ("model.onnx", read_onnx),
        ("model.pt2", read_program),
    ],
)
@torch.no_grad()
def test_an_export_is_the_best_checkpoint(tool, trained, file, read):
    tool("export", trained / "run", "-o", file).succeeded()
    best, (exported, about) = load(trained / "run", "best.pt"), read(file)
    assert (about["classes"], about["preprocessing"]) == (best["classes"], best["preprocessing"])
    model, _ = from_weights(best["model"], best["settings"] | {"classes": best["classes"]})
    for images in (torch.randn(1, 3, 24, 24), torch.randn(7, 3, 24, 24)):
        assert_close(exported(images), model(images), 1e-3)
    tool("export", trained / "run", "-o", file).refused("--overwrite")


def test_nothing_wrong_is_written(tool, trained, monkeypatch):
    run = trained / "run"
    tool("export", run, "-o model.h5").refused(".onnx")
    tool("export", run, "--overwrite -o", run / "last.pt").refused("own checkpoint")
    monkeypatch.setattr(exporting, "_LARGEST_ONNX_BYTES", 1000)
    tool("export", run, "-o model.onnx").refused("one ONNX file")
    monkeypatch.setattr(exporting, "portable", lambda state: {k: 2 * v for k, v in state.items()})
    tool("export", run, "-o model.pt").refused("differ", code=1)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("change", "version"),
    [
        ({}, 1),
        ({"resize_mode": "squash"}, 2),
        ({"image_width": 40}, 2),
        ({"pixel_range": (0, 4095)}, 2),
    ],
)
def test_the_version_rises_only_if_an_old_reader_would_go_wrong(trained, change, version):
    model = load_trained(trained / "run")
    model = replace(model, preprocessing=replace(model.preprocessing, **change))
    about = exporting.export(model, ".safetensors").metadata
    assert (about["format_version"], about["thresholds"]) == (version, None)
    assert about["input_shape"] == [3, 24, change.get("image_width", 24)]
