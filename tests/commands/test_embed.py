"""`ringdance embed`, exports of embeddings, and classifiers that stay on the disk."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image

import models
import ringdance
from ringdance import UserError
from ringdance.inference import large_classifier, predicting
from ringdance.inference.trained import load_trained
from tests.support.backbones import write_repository
from tests.support.identities import TINY
from tests.support.runs import assert_close, load, summary
from tests.training.test_sharded_runs import treat_the_head_as_large


@pytest.fixture
def run(call, identities):
    call(identities, TINY, "--embedding-size 12 --out run").succeeded()
    return Path("run")


def inputs_of(paths, steps):
    pixels = torch.from_numpy(np.stack([np.asarray(Image.open(path)) for path in paths])) / 255
    normalised = (pixels - torch.tensor(steps["mean"])) / torch.tensor(steps["std"])
    return normalised.permute(0, 3, 1, 2).contiguous()


def by_hand(run, paths):
    model = load_trained(run).model
    model.classifier.classifier = torch.nn.Identity()
    return model(inputs_of(paths, load(run)["preprocessing"]))


def test_the_file_has_each_readable_pictures_embedding(tool, run, identities):
    shutil.copytree(identities / "val", "new")
    Path("new/id000/broken.png").write_bytes(b"no picture")
    err = tool("embed run new -o out.npz -b 4").succeeded().err
    assert "broken.png is left out" in err
    assert "Wrote 35 embeddings of 12 values" in err
    with np.load("out.npz") as arrays:
        assert sorted(arrays) == ["embeddings", "paths"]
        paths, vectors = arrays["paths"].tolist(), torch.from_numpy(arrays["embeddings"])
    assert zipfile.ZipFile("out.npz").comment.endswith(b"format_version 1")
    assert_close(vectors, F.normalize(by_hand(run, paths)), 1e-5)
    tool("embed run new -o out.npz").refused("exists")
    tool("embed run new -o out.npz --overwrite --raw").succeeded()
    assert_close(torch.from_numpy(np.load("out.npz")["embeddings"]), by_hand(run, paths), 1e-5)
    rows = list(ringdance.embed(run, ["new"]))
    assert [row.path for row in rows if row.problem] == ["new/id000/broken.png"]
    assert [row.path for row in rows if row.vector is not None] == paths


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("run broken.png -o out.npz", "None of the files"),
        ("run absent -o out.npz", "does not exist"),
        ("absent broken.png -o out.npz", "does not exist"),
        ("broken.png run -o out.npz", "neither a torch file"),
        ("run broken.png -o out.csv", ".npz"),
        ("run broken.png -o out.npz --image-size 64", "published backbone"),
    ],
)
def test_mistakes_leave_no_file(tool, run, arguments, phrase):
    Path("broken.png").write_bytes(b"no picture")
    tool("embed", arguments).refused(phrase)
    assert not list(Path().glob("*out*"))


def test_python_refuses_at_once(run):
    with pytest.raises(UserError, match="embed takes the paths"):
        ringdance.embed(run, [np.zeros(3)])


def test_a_published_backbone_gives_its_own_librarys_features(tool, identities):
    import transformers

    write_repository(Path("tiny"))
    flags = "--image-size 32 --resize-mode squash --mean 0.4,0.5,0.6 --std 0.2,0.2,0.3 --raw"
    tool("embed tiny", identities / "test", flags, "-o out.npz").succeeded()
    arrays = np.load("out.npz")
    inputs = inputs_of(arrays["paths"], {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.2, 0.3)})
    tokens = transformers.AutoModel.from_pretrained("tiny")(inputs).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)  # As DINOv2's classifier gets.
    assert_close(torch.from_numpy(arrays["embeddings"]), expected.detach(), 1e-4)


def test_a_bare_state_dict_whose_classifier_is_a_convolution(tool, identities):
    network = models.create_model("squeezenet1_1", 7).eval()
    torch.save(network.state_dict(), "weights.pth")
    flags = "-a squeezenet1_1 --image-size 32 --resize-mode squash --raw -o out.npz"
    assert "not known how" in tool("embed weights.pth", identities / "test", flags).succeeded().err
    arrays = np.load("out.npz")
    steps = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    expected = network.features(inputs_of(arrays["paths"], steps)).mean((2, 3))
    assert_close(torch.from_numpy(arrays["embeddings"]), expected.detach(), 1e-4)


def test_exports_without_the_classifier(call, tool, run, identities):
    paths = sorted(identities.glob("val/*/*.png"))
    inputs, expected = (
        inputs_of(paths, load(run)["preprocessing"]),
        F.normalize(by_hand(run, paths)),
    )
    for suffix in ("onnx", "pt2", "safetensors", "pt"):
        assert (
            "Its embeddings are" in tool(f"export run --embeddings -o e.{suffix}").succeeded().out
        )
    found = onnxruntime.InferenceSession("e.onnx").run(["embeddings"], {"images": inputs.numpy()})
    assert_close(torch.from_numpy(found[0]), expected, 1e-5)
    assert_close(torch.export.load("e.pt2").module()(inputs), expected, 1e-5)
    weights = load(run, "best.pt")["model"]
    del weights["classifier.classifier.weight"]
    assert_close(safetensors.torch.load_file("e.safetensors"), weights, 0)
    metadata = json.loads(Path("e.pt.json").read_text())
    assert (metadata["output"], metadata["embedding_size"]) == ("embeddings", 12)
    assert (metadata["format_version"], metadata["classes"]) == (2, [])
    steps = {name: metadata["preprocessing"][name] for name in ("mean", "std")}
    rows = ringdance.embed(
        "e.pt", paths, model="lenet", image_size=32, resize_mode="squash", **steps
    )
    assert_close(torch.from_numpy(np.stack([row.vector for row in rows])), expected, 1e-5)


def test_int8_embeddings_are_scored_by_recall(tool, run, identities):
    out = tool("export run --embeddings --int8 --max-drop 20 -o e.onnx").succeeded().out
    assert f"and {summary(run)['best']['value']:.2f}% without" in out
    assert "recall@1" in out
    tool("export run --int8 -o logits.onnx").refused("--embeddings")
    tool("predict run --calibrate", identities / "test").refused("--open-set")


def test_a_margins_classifier_is_exported_and_read_again(call, tool, run, identities):
    paths = sorted(identities.glob("train/*/*.png"))
    tool("export run -o m.onnx").succeeded()
    inputs = inputs_of(paths, load(run)["preprocessing"]).numpy()
    (logits,) = onnxruntime.InferenceSession("m.onnx").run(["logits"], {"images": inputs})
    rows = F.normalize(load(run, "best.pt")["model"]["classifier.classifier.weight"])
    assert_close(torch.from_numpy(logits), 16 * F.normalize(by_hand(run, paths)) @ rows.T, 1e-4)
    tool("export run -o m.safetensors").succeeded()
    flags = [identities, "-a lenet --weights m.safetensors --open-set -b 7 --stop-after-steps 0"]
    call(flags, "--out plain").refused("Give the --margin")
    call(flags, "--margin cosface --out again").succeeded()
    assert_close(load("again")["model"], load(run, "best.pt")["model"], 0)


@pytest.mark.parametrize("head", ["", "--margin arcface --margin-scale 9 --embedding-size 20"])
def test_a_classifier_in_files_is_never_held_whole(
    call, tool, lenet, cifar, identities, monkeypatch, head
):
    lenet(head, "--out whole")
    treat_the_head_as_large(monkeypatch.setattr, piece_values=260 if not head else 80)
    lenet(head, "--out files")
    monkeypatch.setattr(large_classifier, "_MOST_LOGITS", 30)
    monkeypatch.setattr(predicting, "_PICTURES_PER_READING", 12)
    shutil.copytree(identities / "val", "new")
    Path("new/id008/broken.png").write_bytes(b"no picture")
    trained = load_trained(Path("files"), classifier="streamed")
    assert len(trained.model.get_submodule(trained.classifier).weight) == 1
    for calibrate, top_k in ((False, 1), (False, 99), (True, 5)):
        found, expected = (
            list(ringdance.predict(run, "new", top_k, calibrate=calibrate))
            for run in ("files", "whole")
        )
        for one, other in zip(found, expected, strict=True):
            assert (one.path, one.labels, one.problem) == (other.path, other.labels, other.problem)
            assert one.confidences == pytest.approx(other.confidences, abs=1e-6)
    assert tool("predict files new -b 5").succeeded().out == tool("predict whole new").out
    vectors = [next(ringdance.embed(run, "new")).vector for run in ("files", "whole")]
    assert np.array_equal(*vectors)

    for flags in ("", "--enable-model-parallel"):
        call(cifar, "--weights files -e --out scored --overwrite", flags).succeeded()
        assert summary("scored")["val"]["loss"] == pytest.approx(
            summary("whole")["best"]["val"]["loss"]
        )
    shutil.copy("files/best.pt", "alone.pt")
    out = call(cifar, "--weights alone.pt --stop-after-steps 0 --out new-head").succeeded().out
    assert "are not beside them" in out
    tool("predict alone.pt new").refused("is missing")
    tool("embed alone.pt new -o alone.npz").succeeded()


def test_the_export_of_a_margin_without_a_projection(tool, call, identities):
    call(identities, TINY, "--epochs 1 --out run").succeeded()
    tool("export run -o m.safetensors").succeeded()
    tool(
        "embed m.safetensors", identities / "test", "-a lenet --image-size 32 -o m.npz"
    ).succeeded()
    assert np.load("m.npz")["embeddings"].shape == (20, 84)
    flags = "--weights m.safetensors -a lenet --open-set -e --image-size 32"
    call(identities, flags).refused("Give the --margin")
    call(identities, "--weights run --open-set -e --embedding-size 4").refused("no projection to 4")
    call(identities / "train", "--weights run --margin none -e").refused("another --margin")


def test_the_export_of_a_users_network_keeps_its_projection(identities):
    def network(classes):
        layers = torch.nn.Flatten(), torch.nn.Linear(3072, 32), torch.nn.Linear(32, classes)
        return torch.nn.Sequential(*layers)

    flags = {"recipe": "embedding", "image_size": 32, "epochs": 1, "precision": "fp32"}
    run = ringdance.train(identities, model=network, embedding_size=8, **flags)
    torch.save(load(run.folder)["model"], "bare.pth")
    found = ringdance.embed("bare.pth", identities / "test", model=network, image_size=32)
    assert next(found).vector.shape == (8,)
