"""A user's own Dataset and augmentation: what the network is fed, exactness, and each error."""

import contextlib
import json
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

import ringdance
from ringdance import UserError, models, registry
from ringdance.config.keywords import flags_from_keywords
from ringdance.data.parcel import Parcel
from ringdance.data.transforms.augment import IMAGENET_MEAN, IMAGENET_STD
from ringdance.data.transforms.mixing import Mixing
from ringdance.parallel import SoloGroup
from ringdance.training.run import open_trainer
from tests.support.launch import horovodrun, launch
from tests.support.pictures import cut_short, picture, write_classes, write_splits
from tests.support.runs import assert_bit_equal, assert_close, assert_same_run, load

SMALL = {"model": "lenet", "global_batch_size": 6, "epochs": 1, "lr": 0.01}
UNCHANGED = {"flip": "none", "crop_padding": 0}
HALVES = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}


class Items:
    """A Dataset with only what it must have. Item i is `make(i)`."""

    def __init__(self, make, length=12, **attributes):
        self.make, self.length, self.loaded = make, length, set()
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.add(index)
        return self.make(index)


def small_picture(index):
    return picture(index, (32, 32), index), index % 3


def tensors(count=12, shape=(3, 32, 32), seed=0, classes=3):
    images = torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(images, torch.arange(count) % classes)


def train(data, **keywords):
    return ringdance.train(data, **SMALL | {"out": "run"} | keywords)


@contextlib.contextmanager
def opened(data, val=None, augment=None, **keywords):
    """The batches of a run that is not trained."""
    keywords = {"arch": "lenet", "global_batch_size": 6, "dry_run": True} | keywords
    with (
        registry.DATASETS.holding("<data>", (data, val)),
        registry.AUGMENTATIONS.holding("<augment>", augment),
    ):
        keywords |= {"data": data} if isinstance(data, Path) else {"dataset": "<data>"}
        if augment:
            keywords["augment"] = "<augment>"
        with open_trainer(flags_from_keywords(keywords), SoloGroup()) as trainer:
            yield trainer.batches


def joined(micro_batches):
    return [torch.cat(column) for column in zip(*micro_batches, strict=True)]


def fed(data, val=None, epoch=0, **keywords):
    """The inputs and labels of one epoch's training and of validation."""
    with opened(data, val, **keywords) as batches:
        passes = [one for batch in batches.train(epoch, 0) for one in batch.passes]
        return {"train": joined(passes), "val": joined(batches.val())}


def as_bytes(inputs, mean=IMAGENET_MEAN, std=IMAGENET_STD):
    colours = inputs.permute(0, 2, 3, 1) * torch.tensor(std) + torch.tensor(mean)
    return (255 * colours).round().byte()


def test_an_image_folder_is_fed_as_its_files_are():
    folder = write_splits("photos", train=4, val=2, suffix=".png")
    settings = {"recipe": "imagenet-v2", "image_size": 32, "crop_padding": 2, "stem": "small"}
    settings |= {"mixup_alpha": 0, "cutmix_alpha": 0, "augment": transforms.RandAugment()}
    splits = [datasets.ImageFolder(folder / name) for name in ("train", "val")]
    assert_close(fed(*splits, **settings), fed(folder, **settings), 0)


def test_torchvisions_cifar_is_fed_as_ringdances_own(cifar, monkeypatch):
    # The tests' small CIFAR has other checksums than the real one.
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    splits = [datasets.CIFAR10(cifar, train=is_training) for is_training in (True, False)]
    settings = HALVES | {"flip": "none", "global_batch_size": 100}
    assert_close(fed(*splits, **settings), fed(cifar, **settings), 0)


def test_images_of_every_mode_and_layout_become_rgb():
    colour = picture(0, (32, 32))
    rgb, grey = np.array(colour), np.array(colour.convert("L"))
    as_grey, white = grey[..., None].repeat(3, 2), np.full_like(rgb, 255)
    palette, turned = colour.convert("P"), colour.rotate(90)
    exif = Image.Exif()
    exif[0x0112] = 6
    turned.info["exif"] = exif.tobytes()
    cases = [
        (colour, rgb),
        (rgb, rgb),
        (rgb.transpose(2, 0, 1), rgb),
        (torch.from_numpy(rgb), rgb),
        (torch.from_numpy(rgb).permute(2, 0, 1), rgb),
        (turned, rgb),
        (grey, as_grey),
        (torch.from_numpy(grey)[None], as_grey),
        (Image.fromarray(grey), as_grey),
        (Image.fromarray(grey.astype(np.uint16) * 257), as_grey),
        (palette, np.array(palette.convert("RGB"))),
        (np.zeros((32, 32, 4), np.uint8), white),
        (Image.new("1", (50, 7), 1), white),
    ]
    labels = [0, np.int32(1), torch.tensor(2), np.array([0]), True]
    items = [(image, labels[number % 5]) for number, (image, _) in enumerate(cases)]
    inputs, found = fed(items, items, image_size=32)["val"]
    assert_close(as_bytes(inputs), torch.from_numpy(np.stack([want for _, want in cases])), 0)
    assert found.tolist() == [0, 1, 2, 0, 1] * 2 + [0, 1, 2]


def test_float_tensors_train_as_in_plain_pytorch_whatever_the_recipe(capsys):
    data, network = tensors(shape=(2, 5, 9)), torch.nn.Sequential()
    network.extend([torch.nn.Conv2d(2, 4, 3), torch.nn.Flatten(), torch.nn.Linear(84, 3)]).double()
    F.cross_entropy(network(data.tensors[0].double()), data.tensors[1]).backward()
    expected = [weight.detach() - 0.1 * weight.grad for weight in network.parameters()]
    network.zero_grad()
    plain = {"momentum": 0, "nesterov": False, "wd": 0, "warmup_epochs": 0, "label_smoothing": 0}
    plain |= {"mixup_alpha": 0, "cutmix_alpha": 0, "ema_decay": 0, "repeats": 1}
    settings = {"recipe": "imagenet-v2", "global_batch_size": 12, "lr": 0.1, "precision": "fp64"}
    train(data, val=data, model=network, **settings, **plain)
    assert_close(list(network.parameters()), expected, 1e-12)
    assert "tensors of 2 x 5 x 9 go to the network as they are" in capsys.readouterr().out


def test_cutmix_gives_the_share_of_an_oblong_input():
    for step in range(20):
        inputs = torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 1, 8, 40)
        share = Mixing(cutmix_alpha=1).mix_(inputs, 0, 0, step)
        assert share == pytest.approx(inputs[1].mean().item())


def drawing(index):
    """An item that shows its index, and one number from each global generator."""
    numbers = [index, torch.rand(()).item(), np.random.rand(), random.random()]
    return torch.tensor(numbers).repeat(768).view(3, 32, 32), index % 3


def test_an_item_is_seeded_by_seed_epoch_and_view_and_the_process_keeps_its_random_state():
    def draws(split, **keywords):
        inputs = fed(Items(drawing), Items(drawing), **keywords)[split][0]
        return sorted(inputs[:, 0, 0, :4].tolist())

    first = draws("train")
    assert len(set(np.array(first)[:, 1:].round(6).flat)) == 36
    assert draws("train", global_batch_size=4, batch_size=1) == first
    assert draws("train", epoch=1) != first != draws("train", seed=1)
    assert len({row[1] for row in draws("train", repeats=3)}) == 12
    assert draws("val", epoch=1, val_batch_size=5) == draws("val") != draws("val", seed=1)

    def next_numbers(action):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        action()
        return drawing(0)[0]

    with opened(Items(drawing)) as batches:
        loading = [batches.train(0, 0), batches.val(), map(batches.first_inputs, [2])]
        assert_close(next_numbers(lambda: list(map(list, loading))), next_numbers(tuple), 0)


def test_classes_and_labels_come_through_wrappers_without_loading_every_item():
    targets = [index % 3 for index in range(100)]
    base = Items(small_picture, 100, targets=targets, classes=["x", "y", "z"])
    data = ConcatDataset([Subset(base, range(99, 59, -1)), Subset(base, [0, 3, 4])])
    with opened(data, Subset(base, [1])) as batches:
        assert batches.data.classes == ["x", "y", "z"]
        assert batches.data.train.labels.tolist() == [*targets[:59:-1], 0, 0, 1]
    assert len(base.loaded) < 25


def test_a_dataset_that_lists_nothing_is_loaded_only_when_its_labels_are_needed():
    data = Items(small_picture, 60)
    with opened(data, Items(small_picture), num_classes=5) as batches:
        assert (batches.data.classes, len(data.loaded) < 25) == (list("01234"), True)
        assert batches.data.train.labels.tolist() == [0, 1, 2] * 20
    with opened(data, val_fraction=0.2) as batches:
        assert batches.data.classes == list("012")
        assert sorted(joined(batches.val())[1].tolist()) == [0] * 4 + [1] * 4 + [2] * 4
        assert {*batches.data.train.indices} == {*range(60)} - {*batches.data.val.indices}


def test_a_target_transform_counts_and_validations_classes_match_by_name():
    folder = write_classes("all", 4, ["a", "b", "c"], size=(32, 32))
    with opened(datasets.ImageFolder(folder, target_transform=lambda label: label // 2)) as batches:
        assert batches.data.classes == ["0", "1"]
    some = datasets.ImageFolder(write_classes("some", 1, ["a", "c"]))
    assert fed(datasets.ImageFolder(folder), some)["val"][1].tolist() == [0, 2]


def test_validation_on_randomly_transformed_items_is_warned_of(capsys):
    fed(Items(drawing), tensors())
    assert not capsys.readouterr().err
    train(Items(drawing), quiet=True)
    assert "from the training Dataset (Items), whose transforms are" in capsys.readouterr().err
    generator = np.random.default_rng(0)
    with opened(Items(lambda index: (generator.random((3, 32, 32)), index % 2))) as batches:
        assert "will not repeat or resume exactly" in batches.data.notes[0]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(tensors())


def always(image, label=0):
    return Items(lambda _: (image, label))


IMAGE, NAMED = torch.zeros(3, 32, 32), {"classes": ["x", "y"]}


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (Stream(), {}, "is an IterableDataset"),
        (DataLoader(tensors()), {}, "loader.dataset"),
        (tensors().tensors, {}, r"TensorDataset\(images, labels\)"),
        (3, {}, "of type int, and no Dataset"),
        (Items(small_picture, 0), {}, "no item in the training Dataset"),
        (Items(lambda _: {"image": IMAGE}), {}, "Item 0 .* of type dict, and not a pair"),
        (always("cat.jpg"), {}, "image of item 0 .* of type str"),
        (always(IMAGE.long()), {}, r"a tensor of int64 and shape \(3, 32, 32\)"),
        (always(IMAGE.permute(1, 2, 0)), {}, r"floats of shape \(32, 32, 3\)"),
        (always(IMAGE, 1.0), {}, "label of item 0 .* of type float"),
        (always(IMAGE, -1), {}, "has the label -1"),
        (always(IMAGE, 10**12), {}, "more classes than items"),
        (always(IMAGE), {}, "a single class"),
        (Items(small_picture, **NAMED), {}, "Item 2 .* label 2, and the 2 classes"),
        (tensors(100, classes=100), {"num_classes": 99}, "Item 99 .* label 99"),
        (Subset(tensors(), [0, 12]), {}, "has the index 12"),
        (Items(lambda i: (IMAGE, 1 // (11 - i))), {}, "(?s)item 11 .*in __getitem__.*ZeroDivision"),
        (tensors(), {"val": tensors(shape=(3, 8, 8))}, "validation Dataset .* 3 x 8 x 8"),
        (tensors(), {"val": tensors(), "val_fraction": 0.5}, "val= is given"),
        (tensors(), {"image_size": 64}, "does not resize"),
        (tensors(), {"flip": "random"}, "--flip changes images"),
        (tensors(), {"augment": transforms.RandAugment()}, "--augment changes images"),
        (tensors(), {"mean": (0, 0, 0)}, "only one of them"),
        (tensors(), {"loader": "dali"}, "dali reads image files"),
        (tensors(), {"train_dir": "."}, "--train-dir goes with image folders"),
        (None, {"val": tensors()}, "validation images alone"),
        (lambda path: tensors(), {}, "no DATA is given"),
        (None, {"dataset": "cifar1"}, "(?s)Did you mean cifar10.*demo, synthetic or module:name"),
        (Items(small_picture, lock=threading.Lock()), {"workers": 1}, "(?s)lock.*workers=0"),
        (
            ConcatDataset([Items(drawing, **NAMED), Items(drawing, classes=["y", "x"])]),
            {},
            "different classes",
        ),
        (Items(small_picture), {"augment": transforms.ToTensor()}, "Leave out ToTensor"),
        (Items(small_picture), {"augment": lambda image: image.shape}, "(?s)in <lambda>.*shape"),
        (Items(small_picture), {"augment": [abs]}, "Compose"),
        (None, {"dataset": "demo", "augment": abs, "loader": "dali"}, "dali cannot call"),
        (None, {"dataset": "synthetic", "augment": abs}, "would have no effect"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_before_anything_is_written(data, keywords, message):
    with pytest.raises(UserError, match=message) as error:
        train(data, **keywords)
    assert "\n" in str(error.value)
    assert not list(Path().iterdir())


def test_a_resume_needs_the_same_data_and_a_validation_takes_any():
    val = tensors(seed=1)
    result = train(tensors(), val=val, num_classes=4)
    for other, message in (
        (tensors(18), "classes .* are not the run's"),
        (tensors(18, classes=4), "has 18 training images, and the run had 12"),
        (tensors(classes=5), "has the label 4"),
        (None, "given as an object"),
    ):
        with pytest.raises(UserError, match=message):
            ringdance.train(other, val=other and val, resume="run", epochs=2)
    with pytest.raises(UserError, match="the run takes a float tensor of 3 x 32 x 32"):
        ringdance.evaluate("run", tensors(shape=(1, 32, 32)))
    scores = ringdance.evaluate("run", list(val)).summary["val"]
    assert scores == pytest.approx(result.summary["val"])
    assert ringdance.train(tensors(), val=val, resume="run", epochs=2).summary["steps"] == 4


def test_a_run_on_float_tensors_takes_files_only_once_it_knows_their_normalisation(tool):
    folder = write_classes("photos", 4, size=(32, 32), suffix=".png")
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(**HALVES)])
    data = datasets.ImageFolder(folder, transform)
    scores = train(data, val=data).summary["val"]
    for use in (ringdance.evaluate, ringdance.predict):
        with pytest.raises(UserError, match="mean= and std="):
            use("run", folder)
    assert ringdance.evaluate("run", folder, **HALVES).summary["val"] == pytest.approx(scores)
    network = models.create_model("lenet", 3, "small").eval()
    network.load_state_dict(load("run")["model"])
    expected = network(torch.stack([image for image, _ in data])).softmax(1).amax(1).tolist()
    found = [each.confidence for each in ringdance.predict("run", folder, **HALVES)]
    assert found == pytest.approx(expected, abs=1e-6)
    tool("predict run photos --mean 0.5,0.5,0.5 --std 0.5,0.5,0.5").succeeded()
    tool("predict run photos --mean 0.5,0.5,0.5").refused("Only one")
    tool("export run -o model.pt --mean 0.5,0.5,0.5 --std 0.2,0.2,0.2").succeeded()
    assert (
        json.loads(next(Path().glob("model*.json")).read_text())["preprocessing"]["std"][0] == 0.2
    )

    train(data, val=data, out="told", **HALVES)
    assert_close(load("told")["model"], load("run")["model"], 0)
    assert ringdance.evaluate("told", folder).summary["val"] == pytest.approx(scores)
    train(folder, val=folder, out="on-files", **HALVES)
    of_files, of_tensors = (ringdance.evaluate("on-files", each) for each in (folder, data))
    assert of_tensors.summary["val"] == pytest.approx(of_files.summary["val"])
    assert train(folder, weights="run", out="further").summary["status"] == "finished"


SPLITTING = """\
from torch.utils.data import random_split
from torchvision import datasets

def make(folder):
    return random_split(datasets.ImageFolder(folder), [12, 6])
"""


def test_a_function_of_data_is_seeded_and_never_imported_unasked(call, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_classes("photos", 6, size=(32, 32))
    Path("splitting.py").write_text(SPLITTING)
    flags = "photos --dataset splitting:make -a lenet --global-batch-size 6 --epochs 2 --lr 0.01"
    call(flags, "--out whole").succeeded()
    call(flags, "--out parts --stop-after-steps 1").succeeded()
    del sys.modules["splitting"]
    call("--resume parts").refused("--plugin splitting")
    assert "splitting" not in sys.modules
    assert not call("--resume parts --plugin splitting").succeeded().err
    assert_bit_equal("parts", "whole")
    assert "/18)" in call("photos --dataset folder --resume parts --evaluate").succeeded().out


@pytest.mark.parametrize("size", [(32, 32), (80, 80)], ids=["in memory", "on disk"])
def test_an_augmentation_changes_each_training_image_and_no_other(size):
    folder = write_splits("photos", train=4, val=2, size=size)
    settings = UNCHANGED | HALVES | {"recipe": "cifar", "image_size": 32}

    def one_colour(image):
        assert (image.mode, image.size) == ("RGB", (32, 32))
        draws = [torch.randint(256, ()), np.random.randint(256), random.randrange(256)]
        return torch.tensor(draws, dtype=torch.uint8).view(3, 1, 1).expand(3, 20, 50)

    if size == (80, 80):  # Its stand-in is augmented too.
        cut_short(folder / "train/bee/1_03.jpg")
    before, feed = random.getstate(), fed(folder, augment=one_colour, **settings)
    assert random.getstate() == before
    colours = as_bytes(feed["train"][0], **HALVES)
    assert len(colours.flatten(0, 2).unique(dim=0)) == 12
    assert_close(fed(folder, augment=one_colour, global_batch_size=4, **settings), feed, 0)
    assert_close(fed(folder, **settings)["val"], feed["val"], 0.02)


def test_a_run_is_validated_without_its_augmentation():
    folder = write_splits("photos", train=4, val=2, size=(24, 24))
    result = train(folder, augment=transforms.RandAugment, image_size=32)
    assert ringdance.evaluate("run").summary["val"] == result.summary["val"]
    with pytest.raises(UserError, match="augmentation <RandAugment> was given as an object"):
        ringdance.train(resume="run", epochs=2)


def test_a_parcel_holds_each_array_once_and_no_mapped_file():
    np.save("large.npy", np.arange(10**6))
    mapped, weights = np.load("large.npy", mmap_mode="r"), torch.rand(100, 100)
    content = [mapped, mapped[5:9], weights, weights, weights[::9, 1], weights.bfloat16()[:1] + 0]
    with open("parcel", "w+b") as file:
        parcel = Parcel.pack(content, "It", file)
        first, second = parcel.unpack(), parcel.unpack()
        assert file.tell() < 1.1 * weights.nbytes
    first[2].zero_()
    assert all((copy == original).all() for copy, original in zip(second, content, strict=True))


# As users write it: with no guard for __main__, and with a Dataset that only this script defines.
SCRIPT = """\
import os, random, sys
import numpy as np, pytest, torch
from PIL import Image
from torchvision import transforms
import ringdance
from own_parts import jitter

out, workers = sys.argv[1], int(sys.argv[2])
print("the script runs", flush=True)

class Noisy(torch.utils.data.Dataset):
    def __init__(self, count, transform):
        self.images = np.random.default_rng(count).integers(256, size=(count, 20, 20, 3), dtype="B")
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), index % 3

def network(class_count):
    layers = [torch.nn.Conv2d(1, 4, 5, 3), torch.nn.Tanh(), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(64, class_count))

def loss(logits, targets, class_counts):
    weights = (class_counts.sum() / class_counts).to(logits.dtype)
    return torch.nn.functional.cross_entropy(logits, targets, weights, reduction="none")

steps = [transforms.RandomCrop(16), transforms.Grayscale(), transforms.ToTensor()]
transform = transforms.Compose([*steps, lambda x: jitter(x) + np.random.rand()])
parts = dict(val=Noisy(11, transform), model=network, loss=loss, workers=workers, quiet=True)
settings = dict(global_batch_size=7, val_batch_size=4, epochs=3, lr=0.01, precision="fp64", out=out)
if workers:
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    with pytest.raises(ringdance.UserError, match="has 31 training .* but on rank 0 30 training"):
        ringdance.train(Noisy(30 + rank, transform), **parts, **settings)
    with pytest.raises(ringdance.UserError, match="Subset indices"):
        shifted = torch.utils.data.Subset(Noisy(40, transform), range(3 * rank, 3 * rank + 30))
        ringdance.train(shifted, **parts, **settings)
    ringdance.train(Noisy(31, transform), stop_after_steps=6, **parts | {"workers": 0}, **settings)
    ringdance.train(Noisy(31, transform), resume=out, **parts)
else:
    ringdance.train(Noisy(31, transform), **parts, **settings)
"""


@pytest.mark.slow
def test_three_ranks_with_workers_and_a_resume_give_the_weights_of_one_process(monkeypatch):
    Path("code").mkdir()
    Path("code/script.py").write_text(SCRIPT)
    Path("code/own_parts.py").write_text("import random\njitter = lambda x: x * random.random()\n")
    monkeypatch.syspath_prepend("code")
    monkeypatch.setattr(sys, "argv", ["script.py", "one", "0"])
    exec(SCRIPT, {})
    outcome = launch(horovodrun(3), "code/script.py three 1").succeeded()
    assert (outcome.out + outcome.err).count("the script runs") == 3
    assert_same_run("three", "one")


@pytest.mark.slow
def test_workers_augment_as_the_trainer_does_and_report_a_failed_item():
    def item(index):
        if Path("unplugged").exists():
            raise OSError("the disk is gone")
        return Image.new("RGB", (40, 32), (index, 20 * index, random.randrange(256))), index % 3

    # Of a class that is defined here, workers get a copy, and need not import this module.
    data = type("Local", (), {"__len__": lambda _: 12, "__getitem__": lambda _, i: item(i)})()

    def augment(image):
        return image.rotate(90 * torch.rand(()).item())

    expected = fed(data, data, augment=augment)["train"]
    with opened(data, data, augment, workers=2) as batches:
        passes = [one for batch in batches.train(0, 0) for one in batch.passes]
        assert_close(joined(passes), expected, 0)
        Path("unplugged").touch()
        with pytest.raises(UserError, match=r"(?s)Loading item 0 .* in item\n.*the disk is gone"):
            list(batches.val())


@pytest.mark.slow
def test_workers_augment_files_as_the_trainer_does(photos):
    settings = {"augment": lambda image: image.rotate(np.random.rand() * 90), "image_size": 32}
    assert_close(fed(photos, workers=1, **settings), fed(photos, **settings), 0)


def test_images_of_12_bits_share_one_range():
    bright = np.linspace(0, 4095, 32 * 32).reshape(32, 32).astype(np.uint16)
    images = [bright, bright // 8] * 3  # By itself, a dark one would pass for one of 10 bits.
    items = [(Image.fromarray(values), number % 2) for number, values in enumerate(images)]
    shown = as_bytes(fed(items, items)["val"][0])[..., 0]
    assert_close(shown.double(), torch.tensor(np.stack(images) * (255 / 4095)), 0.51)
