"""`export --int8` and `predict --calibrate`."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

import ringdance
from ringdance.inference import quantising
from tests.support.backbones import write_repository
from tests.support.labelled import write_labelled
from tests.support.pictures import TINY
from tests.support.runs import load

onnxruntime = pytest.importorskip("onnxruntime")
WIDE = {"dinov2": {"hidden_size": 128}, "resnet": {"hidden_sizes": [64, 128]}}


@pytest.mark.parametrize("kind", WIDE)
def test_an_int8_model_is_small_and_answers_as_the_run(call, tool, own_photos, kind):
    write_repository("repo", kind, initializer_range=0.05, **WIDE[kind])
    call(own_photos, "--recipe probe --weights repo --out run").succeeded()
    own_photos.rename("moved")
    tool("export run -o small.onnx --int8").refused("needs the run's validation images", "--data")
    outcome = tool("export run -o small.onnx --int8 --data moved").succeeded()
    assert "On 15 validation images, top-1 is 100.00% with int8" in outcome.out
    weight_bytes = sum(tensor.nbytes for tensor in load("run")["model"].values())
    assert Path("small.onnx").stat().st_size < 0.4 * weight_bytes
    session = onnxruntime.InferenceSession("small.onnx")
    about = session.get_modelmeta().custom_metadata_map
    assert json.loads(about["classes"]) == ["ant", "bee", "cat"]
    assert json.loads(about["quantisation"])["int8"] == 100
    colours = np.eye(3, dtype=np.float32)[:, :, None, None] * 1.7 - 0.6
    (logits,) = session.run(None, {"images": np.tile(colours, (1, 1, 32, 32))})
    assert logits.argmax(1).tolist() == [0, 1, 2]


def test_a_model_that_loses_too_much_is_not_written(call, tool, photos):
    call(photos, TINY, "--epochs 4 --out run").succeeded()
    ruined = mock.patch.object(quantising, "onnx_forward", lambda _: lambda x: x[:, :, 0, 0] * 0)
    with ruined:
        tool("export run -o small.onnx --int8").refused("33.33% with int8", "--max-drop", code=1)
        assert not Path("small.onnx").exists()
        tool("export run -o small.onnx --int8 --max-drop 70").succeeded()
    tool("export run -o small.pt2 --int8").refused("only ONNX")
    tool("export run -o other.onnx --max-drop 2").refused("without --int8")
    tool("export run -o other.onnx --int8 --max-drop nan").refused("from 0 to 100")


def mislabel_some(folder):
    for source, target in (("ant", "bee"), ("bee", "cat"), ("cat", "ant")):
        next(folder.glob(f"{source}/*_00.jpg")).rename(folder / target / f"from-{source}.jpg")


def test_calibrated_confidences_have_the_lowest_loss_and_then_need_no_data(call, tool, own_photos):
    call(own_photos, "--recipe probe --out run --weights", write_repository("repo")).succeeded()
    mislabel_some(own_photos / "val")
    shutil.copytree(own_photos / "val", "val")
    plain = list(ringdance.predict("run", "val", top_k=3))
    calibrated = list(ringdance.predict("run", "val", top_k=3, calibrate=True))
    assert [found.labels for found in plain] == [found.labels for found in calibrated]
    truth = [Path(found.path).parent.name for found in plain]

    def loss(predictions, power=1.0):
        shares = np.array(
            [[p for _, p in sorted(one.probabilities.items())] for one in predictions]
        )
        return log_loss(truth, shares**power / (shares**power).sum(1, keepdims=True))

    assert loss(calibrated) < min(loss(calibrated, 2), loss(calibrated, 0.5))
    assert np.mean([found.confidence for found in calibrated]) == pytest.approx(0.8, abs=0.1)

    shutil.rmtree(own_photos)
    assert list(ringdance.predict("run", "val", top_k=3, calibrate=True)) == calibrated
    checkpoint = load("run", "best.pt")
    checkpoint["model"]["network.classifier.bias"] += 1
    torch.save(checkpoint, "run/best.pt")
    tool("predict run val --calibrate").refused("Calibrating needs the run's validation images")
    tool("predict run val --data val").refused("without --calibrate")


def test_calibration_keeps_a_multi_label_models_answers(call):
    write_labelled("data", count=120)
    flags = "--multi-label --class-balance loss --val-fraction 0.5 --epochs 3 --out run"
    call("data/many.csv", TINY, flags).succeeded()
    plain = list(ringdance.predict("run", "data/images"))
    calibrated = list(ringdance.predict("run", "data/images", calibrate=True))
    assert [set(found.labels) for found in plain] == [set(found.labels) for found in calibrated]
    means = np.mean([list(found.probabilities.values()) for found in calibrated], 0)
    truth = np.loadtxt("data/many.csv", delimiter=",", skiprows=1, usecols=(1, 2, 3))
    assert means == pytest.approx(truth.mean(0), abs=0.06)


def test_training_images_never_stand_in_for_a_split_that_is_lost(call, tool, own_photos):
    call(own_photos / "train", TINY, "--epochs 1 --out run").succeeded()
    (own_photos / "train/ant/0_00.jpg").unlink()
    tool("predict run --calibrate", own_photos / "val").refused("have changed")
    tool("export run -o small.onnx --int8").refused("have changed")
