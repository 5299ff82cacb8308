"""Networks in the transformers format, against that library's own results."""

import hashlib
import json
import sys
from pathlib import Path

import pytest
import torch

import models
from tests.support.backbones import KINDS, from_hub, write_repository
from tests.support.pictures import PHOTOGRAPHS, needs_photographs, picture

transformers = pytest.importorskip("transformers")


def loaded(source, size, classes=3):
    weights = models.read_weights(str(source))
    _, rows = models.fit_weights(weights, weights.arch, ["large"], size)
    model = models.create_model(weights.arch, rows or classes, "large", image_size=size)
    models.apply_weights(model, weights.arch, weights, bool(rows), size)
    return weights, model.eval()


@torch.no_grad()
@pytest.mark.parametrize("kind", ["vit", "resnet", "convnext", "swin", "clip"])
def test_a_classifier_gives_the_librarys_logits(kind):
    folder = write_repository("repo", kind, id2label={0: "b", 1: "a", 2: "c"})
    weights, model = loaded(folder, 32)
    reference = transformers.AutoModelForImageClassification.from_pretrained(folder)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model(images), reference(images).logits)
    assert weights.classes == ["b", "a", "c"]
    assert model(torch.randn(2, 3, 48, 64)).shape == (2, 3)


@torch.no_grad()
@pytest.mark.parametrize("size", [(32, 32), (24, 56), (45, 45)])
def test_dinov2_is_classified_by_its_class_token_and_mean_patch_at_any_size(size):
    folder = write_repository("repo")
    weights, model = loaded(folder, size)
    images = torch.randn(2, 3, *size)
    tokens = transformers.AutoModel.from_pretrained(folder)(images).last_hidden_state
    features = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    torch.testing.assert_close(model(images), model.network.classifier(features))
    assert weights.classes is None


@torch.no_grad()
def test_a_backbone_without_a_classifier_in_the_library_gets_one():
    folder = write_repository("repo", "dinov3_vit")
    _, model = loaded(folder, 48)
    images = torch.randn(2, 3, 48, 48)
    pooled = transformers.AutoModel.from_pretrained(folder)(images).pooler_output
    torch.testing.assert_close(model(images), model.classifier(pooled))


@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet"])
def test_a_run_preprocesses_as_the_repositorys_processor(call, kind):
    from ringdance.inference.listed import Pictures
    from ringdance.inference.pictures import input_batches
    from ringdance.inference.trained import load_trained

    folder = write_repository("repo", kind)
    for name in ("a", "b"):
        Path("data", name).mkdir(parents=True)
        for number in range(2):
            picture(number, (120, 80)).save(f"data/{name}/{number}.png")
    call("data --recipe probe --out run --weights", folder).succeeded()
    pictures = Pictures([Path("data/a/0.png")])
    (batch,) = input_batches(load_trained(Path("run")), pictures, 1, 0, torch.device("cpu"))
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    expected = processor(picture(0, (120, 80)), return_tensors="pt").pixel_values
    torch.testing.assert_close(batch.inputs, expected, atol=0.04, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_names_in_checkpoints_stay(kind):
    """If a new transformers fails this, stored runs need their keys renamed when they are read."""
    expected = {
        "dinov2": "80d59653",
        "vit": "8a7dc267",
        "resnet": "f8cddaeb",
        "convnext": "d5380227",
        "clip": "8283f5ec",
        "swin": "67bfe482",
        "dinov3_vit": "ce78e842",
    }
    name = models.read_weights(str(write_repository("repo", kind))).arch
    keys = sorted(models.create_meta_model(name, 2, "large").state_dict())
    assert hashlib.sha256(" ".join([name, *keys]).encode()).hexdigest()[:8] == expected[kind]


def edit_config(folder, **entries):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def test_no_code_of_a_repository_or_a_checkpoint_is_run():
    folder = write_repository("repo")
    (folder / "theirs.py").write_text("open('ran', 'w')")
    edit_config(folder, _attn_implementation="our/kernel", attn_implementation="our/kernel")
    assert "kernel" not in loaded(folder, 32)[0].arch
    edit_config(folder, auto_map={"AutoModel": "theirs.Model"})
    with pytest.raises(models.ModelError, match="code of its own"):
        models.read_weights(str(folder))
    for entries in ("attn_implementation='our/kernel'", "hidden_size=open('ran','w')", "3"):
        with pytest.raises(models.ModelError, match="describes no network"):
            models.architecture(f"transformers:vit({entries})")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "bert"}, "'bert' is no image classifier"),
        ({"hidden_size": 32}, "do not fit the config.json"),
        ({"num_hidden_layers": 3}, "layer.2.* is missing"),
        ({"hidden_size": "wide"}, "config.json of .* cannot be used"),
    ],
)
def test_a_wrong_config_is_explained(entries, message):
    edit_config(write_repository("repo"), **entries)
    with pytest.raises(models.ModelError, match=rf"{message}.*\n."):
        loaded("repo", 32)


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    folder = write_repository("repo")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(models.ModelError, match=r"extra \[transformers\]"):
        models.read_weights(str(folder))


@needs_photographs
@torch.no_grad()
@pytest.mark.parametrize("repository", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_published_classifiers_know_imagenets_photographs(call, repository):
    for file in sorted(PHOTOGRAPHS.glob("*.JPEG"))[:8]:
        Path("val", file.stem).mkdir(parents=True)
        Path("val", file.stem, file.name).symlink_to(file)
    call("-e --val-dir val --out scored --weights", from_hub(repository)).succeeded()
    assert json.loads(Path("scored/summary.json").read_text())["val"]["correct1"] >= 7
