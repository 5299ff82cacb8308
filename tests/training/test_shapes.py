"""Whole runs on pictures and inputs that are not square."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import models
import ringdance
from ringdance.inference.listed import Pictures
from ringdance.inference.pictures import input_batches
from ringdance.inference.trained import load_trained
from tests.data.test_shapes import by_pillow, difference
from tests.support.pictures import TINY, everything, picture, write_splits
from tests.support.runs import assert_bit_equal, load, summary

NOISE = "--dataset synthetic --synthetic-samples 8 --global-batch-size 4 --stop-after-steps 1"


def write_strips(size):
    """Grey noise, whose class is the colour of its two ends."""
    random, (width, height) = np.random.default_rng(0), size
    for split, count in (("train", 12), ("val", 4)):
        for name, colour in (("red", (220, 30, 30)), ("blue", (30, 30, 220))):
            Path("strips", split, name).mkdir(parents=True)
            for number in range(count):
                strip = random.integers(110, 146, (height, width, 3), np.uint8)
                strip[:, : width // 4] = strip[:, -width // 4 :] = colour
                Image.fromarray(strip).save(f"strips/{split}/{name}/{number}.png")


@pytest.mark.parametrize("size", [(160, 40), (64, 16)], ids=["on disk", "in memory"])
def test_a_class_at_the_ends_is_learnt_from_the_whole_picture(call, size):
    write_strips(size)
    flags = ("strips", TINY, "--epochs 4 --optimizer adam --lr 0.003 --cpu-kernels off")
    assert "aspect ratio 4:1" in call(*flags, "--dry-run").succeeded().out
    for out, remedy in enumerate(
        ("--resize-mode squash", "--resize-mode pad", "--image-size 16x64")
    ):
        assert "aspect ratio" not in call(*flags, remedy, f"--out {out}").succeeded().out
        assert summary(str(out))["val"]["top1"] == 100


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        ((200, 90), "--resize-mode pad"),
        ((200, 90), "--image-size 24x70"),
        ((50, 21), "--resize-mode squash"),
        ((50, 21), "--image-size 24x70 --resize-mode pad --interpolation bicubic"),
        ((50, 21), "--image-size 24x70 --val-resize 30"),
    ],
)
def test_predict_makes_the_inputs_of_validation(call, size, flags):
    data = write_splits("data", train=2, val=1, size=size)
    call(data, TINY, flags, "--stop-after-steps 0 --out run").succeeded()
    pictures = Pictures([data / "val"])
    (batch,) = input_batches(load_trained(Path("run")), pictures, 3, 0, torch.device("cpu"))
    assert torch.equal(batch.inputs, everything(data, flags)[1]["val"][0])


def test_a_wide_run_resumes_exactly_and_its_weights_bring_its_shape(call, photos):
    flags = (photos, TINY, "--image-size 20x50 --resize-mode pad --epochs 1 --crop-padding 2")
    call(*flags, "--out whole").succeeded()
    call(*flags, "--stop-after-steps 2 --out halves").succeeded()
    call(*flags, "--resume halves").succeeded()
    assert_bit_equal("whole", "halves")
    call(
        photos, "--weights whole --global-batch-size 6 --stop-after-steps 0 --out next"
    ).succeeded()
    assert load("next")["preprocessing"] == load("whole")["preprocessing"]


@pytest.mark.parametrize("mode", ["crop", "pad"])
def test_cifar_gets_the_shape_by_the_mode(cifar, mode):
    flags = "--mean 0,0,0 --std 1,1,1 --val-batch-size 200 --global-batch-size 500"
    square = everything(cifar, flags)[1]["val"][0]
    if mode == "crop":
        wide = everything(cifar, flags, "--image-size 16x32")[1]["val"][0]
        assert torch.equal(wide, square[:, :, 8:24])
    else:
        wide = everything(cifar, flags, "--image-size 32x64 --resize-mode pad")[1]["val"][0]
        assert torch.equal(wide, torch.nn.functional.pad(square, (16, 16)))


class Recording(torch.nn.Module):
    """Takes only 16 x 40, and keeps the last batch that it validated."""

    last = None

    def __init__(self, classes):
        super().__init__()
        self.linear = torch.nn.Linear(3 * 16 * 40, classes)

    def forward(self, inputs):
        if not self.training:
            Recording.last = inputs.clone()
        return self.linear(inputs.flatten(1))


def test_a_users_dataset_and_network_get_the_shape_by_the_mode():
    items = [(picture(number, (90, 70)), number % 2) for number in range(4)]
    settings = {"image_size": (16, 40), "resize_mode": "pad", "mean": (0, 0, 0), "std": (1, 1, 1)}
    ringdance.train(
        items, val=items, model=Recording, epochs=1, batch_size=4, crop_padding=2, **settings
    )
    ours = 255 * Recording.last.permute(0, 2, 3, 1).numpy()
    expected = np.stack([by_pillow(image, "pad", 16, 40) for image, _ in items])
    assert difference(ours, expected).max() <= 2


def test_tensors_that_are_not_square_can_be_described_for_predict():
    items = [(torch.rand(3, 16, 40), number % 2) for number in range(4)]
    common = {"val": items, "model": Recording, "epochs": 1, "batch_size": 4}
    with pytest.raises(ringdance.UserError, match="--image-size is 40x16, but each item"):
        ringdance.train(items, image_size=(40, 16), **common)
    transform = {"image_size": (16, 40), "resize_mode": "squash", "mean": "0,0,0", "std": "1,1,1"}
    run = ringdance.train(items, **common, **transform)
    picture(0).save("new.png")
    list(ringdance.predict(run.folder, ["new.png"], model=Recording))
    ours = 255 * Recording.last[0].permute(1, 2, 0).numpy()
    assert difference(ours, by_pillow(picture(0), "squash", 16, 40)).max() <= 2


def test_whitening_ghost_norms_and_kernels_take_a_wide_input(call):
    flags = "-a quicknet --image-size 16x48 --ghost-batch-size 2 --tta flip-shift --cpu-kernels on"
    assert "at 16x48 px" in call(NOISE, flags, "--dry-run").succeeded().out
    call(NOISE, flags, "--stop-after-steps 2 --epochs 1 --out run").succeeded()
    assert summary("run")["val_tta"]["count"] == 8


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--resize-mode pad --val-resize 40", ["--val-resize", "shows the whole image"]),
        ("--image-size 64x16 --cutout 16", ["--cutout 16", "64x16"]),
        ("--image-size 64x16 --crop-padding 16", ["--crop-padding 16", "less than 16"]),
        ("--image-size 8x64", ["lenet cannot take images of 8x64 pixels"]),
        ("--image-size 32x64 -a vit_b_32", ["32x64", "only squares"]),
    ],
)
def test_what_cannot_work_is_refused(call, flags, phrases):
    call(NOISE, "-a lenet", flags).refused(*phrases)


def test_the_stem_follows_the_number_of_pixels():
    assert [models.stem_for(size) for size in ((32, 128), (32, 512))] == ["small", "large"]


def test_timms_vit_is_built_for_the_shape_and_moves_its_positions_to_another():
    pytest.importorskip("timm")
    name = "timm:test_vit"
    model = models.create_model(name, 3, image_size=(32, 128))
    assert model(torch.zeros(1, 3, 32, 128)).shape == (1, 3)
    stated = {"image_size": 32, "image_width": 128}
    weights = models.Weights("wide.pt", model.state_dict(), preprocessing=stated)
    assert models.fit_weights(weights, name, ["large"], (32, 128)) == ("large", 3)
    square = models.create_model(name, 3, image_size=64)  # It has as many patches.
    models.apply_weights(square, name, weights, True, 64)
    assert not square.pos_embed.equal(weights.state["pos_embed"])
