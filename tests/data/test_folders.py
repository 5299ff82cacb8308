"""Class folders as people keep them."""

import os
import shutil
import time
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from ringdance.data.files import list_cache as cache
from ringdance.data.files import listing
from ringdance.data.images import ImageData
from ringdance.data.readers.source import Source, find_files
from ringdance.data.splits import held_out
from tests.support.pictures import (
    CLASSES,
    TINY,
    assert_same_feed,
    batches_of,
    cut_short,
    everything,
    picture,
    write_classes,
    write_splits,
)
from tests.support.runs import load, summary


def labelled(files, classes):
    return [(files.name(n), classes[files.labels[n]]) for n in range(len(files))]


@pytest.mark.parametrize("patience", [60, -1], ids=["quick disk", "slow disk"])
def test_the_list_is_image_folders(own_photos, monkeypatch, patience):
    monkeypatch.setattr(listing, "_PATIENCE_SECONDS", patience)
    write_classes(own_photos / "train" / "bee", 2, ["day", "night"])
    data, theirs = find_files(Source(own_photos)), ImageFolder(own_photos / "train")
    ours = [(data.train.location(n).path, data.train.labels[n]) for n in range(len(data.train))]
    assert (data.name, data.classes, ours) == ("folder", theirs.classes, theirs.samples)


@pytest.mark.parametrize(
    ("train", "val", "flags"),
    [
        ("Train", "VALID", ""),
        ("TRAIN", "Validation", ""),
        ("train", "test", ""),
        ("wrapper/train/train", "wrapper/val/val", ""),
        ("x/a", "y/b", "--train-dir moved/x/a --val-dir moved/y/b"),
    ],
)
def test_the_splits_names(photos, train, val, flags):
    shutil.copytree(photos / "train", f"moved/{train}")
    shutil.copytree(photos / "val", f"moved/{val}")
    assert_same_feed(everything("moved", flags), everything(photos))


def test_val_comes_before_test_and_a_flat_test_is_not_used(own_photos):
    write_classes(own_photos / "test", 1)
    assert len(find_files(Source(own_photos)).val) == 15
    shutil.rmtree(own_photos / "test")
    (own_photos / "val" / "ant").rename(own_photos / "test")
    shutil.rmtree(own_photos / "val")
    (own_photos / "test" / "0_00.jpg").rename(own_photos / "test" / "1.jpg")
    data = batches_of(own_photos).data
    assert (len(data.train), len(data.val)) == (33, 3)
    assert "has no labels" in data.notes[0]


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("invalid", "valid")])
def test_a_class_may_have_a_splits_name(classes):
    assert find_files(Source(write_classes("one", 2, classes))).classes == list(classes)


def test_an_untidy_folder_gives_the_clean_result(photos, own_photos):
    for folder in [own_photos, *own_photos.glob("*"), *own_photos.glob("*/*")]:
        for name in (".DS_Store", "._0_00.jpg", "Thumbs.db", "notes.txt", "0_00.jpg.xmp", "README"):
            (folder / name).write_bytes(b"\0\5\26\7")
        for name in ("__MACOSX", ".ipynb_checkpoints", "@eaDir"):
            write_classes(folder / name, 1)
    ant = own_photos / "train" / "ant"
    for number, suffix in enumerate([".JPG", ".Jpeg", ".png", "", " (é 猫).jpg", "\udcff.jpg"]):
        (ant / f"0_{number:02d}.jpg").rename(ant / f"0_{number:02d}{suffix}")
    (ant / "up").symlink_to(ant.parent)
    os.mkfifo(ant / "pipe.jpg")
    assert_same_feed(everything(own_photos), everything(photos))
    assert "4 .txt" in find_files(Source(own_photos)).notes[0]


def test_class_names_match_across_unicode_forms(own_photos):
    for split, form in (("train", "NFD"), ("val", "NFC")):
        (own_photos / split / "cat").rename(own_photos / split / unicodedata.normalize(form, "é猫"))
    data = find_files(Source(own_photos))
    assert (data.classes, data.val.labels[-1]) == (["ant", "bee", "é猫"], 2)


@pytest.mark.parametrize("leave_the_folder", [True, False])
def test_a_missing_val_class_changes_no_other_label(photos, own_photos, leave_the_folder):
    shutil.rmtree(own_photos / "val" / "ant")
    if leave_the_folder:
        (own_photos / "val" / "ant").mkdir()
    assert find_files(Source(own_photos)).val.labels.tolist() == [1] * 5 + [2] * 5


def test_an_empty_training_class_and_loose_images_are_reported(call, own_photos):
    (own_photos / "train" / "ape").mkdir()
    picture(0).save(own_photos / "train" / "cover.jpg")
    out = call(own_photos, TINY, "--stop-after-steps 0 --out run").succeeded().out
    assert "has no image of ape" in out
    assert "1 image(s) outside the class folders" in out
    assert load("run")["classes"] == list(CLASSES)


def test_numbered_classes_are_in_the_order_of_numbers():
    data = find_files(Source(write_classes("one", 1, ["1", "10", "2"])))
    assert data.classes == ["1", "2", "10"]
    assert labelled(data.train, data.classes)[1] == ("1_00.jpg", "10")


def test_cifar100_in_superclasses_has_its_hundred_classes():
    names = ["aquarium_fish", *(f"c{number:02d}" for number in range(99))]
    for group in range(20):
        write_classes(f"data/train/s{group}", 1, names[group::20], size=(8, 8), suffix=".png")
    assert find_files(Source(Path("data"))).classes == names


def test_mistakes_in_folders(call, own_photos):
    def refused(*phrases, data=own_photos, flags=""):
        call(data, TINY, flags, "--out run").refused(*phrases)
        assert not Path("run").exists()

    refused("no class folders", data=own_photos / "val" / "ant")
    refused("only the class ant", data=write_classes("single", 3, ["ant"]))
    refused("No class has two images", data=write_classes("sparse", 1))
    refused("--val-dir", "does not exist", flags="--val-dir nowhere")
    refused("Keep one", flags=["--val-fraction 0.2 --val-dir", own_photos / "val"])
    refused("--preload copies a pack", flags="--preload local")
    refused("validation images alone", data="", flags=["--val-dir", own_photos / "val"])
    refused("goes with image folders", data="--dataset demo", flags=["--val-dir", own_photos])
    write_classes(own_photos / "val", 1, ["Bee"])
    refused("lacks: Bee")
    write_classes(own_photos / "Train", 1)
    refused("both", "--train-dir")


def test_the_held_out_part_is_stratified_and_seeded():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 4, 5], [100, 50, 3, 2, 1]))
    chosen = held_out(labels, 0.2, seed=0)
    assert np.bincount(labels[chosen]).tolist() == [20, 10, 1, 0, 1]
    assert (held_out(labels, 0.2, seed=0) == chosen).all()
    assert (held_out(labels, 0.2, seed=1) != chosen).any()


def test_one_folder_of_classes_keeps_its_split(call, photos):
    data = batches_of(photos / "train", "--val-fraction 0.25").data
    train, val = (set(labelled(split, data.classes)) for split in (data.train, data.val))
    assert (len(train), len(val), len(train | val)) == (27, 9, 36)

    call(photos / "train", TINY, "--epochs 1 --seed 3 --out run").succeeded()
    assert (load("run")["settings"]["val_fraction"], summary("run")["val"]["count"]) == (0.1, 3)
    call(shutil.copytree(photos / "train", Path("moved")), "-e -r run --out same").succeeded()
    assert summary("same")["val"] == summary("run")["val"]
    call(photos / "val", "-e -r run --out other").succeeded()
    assert summary("other")["val"]["count"] == 15


def test_evaluation_matches_classes_by_name(call, own_photos):
    call(own_photos, TINY, "--epochs 2 --out run").succeeded()
    losses = []
    for name in CLASSES:
        shutil.copytree(own_photos / "val" / name, f"only-{name}/{name}")
        call(f"-e -r run --val-dir only-{name} --out scored-{name}").succeeded()
        losses.append(summary(f"scored-{name}")["val"]["loss"])
    assert np.mean(losses) == pytest.approx(summary("run")["val"]["loss"], rel=1e-5)
    call("-e -r run", write_classes("others", 1, ["ant", "dog"])).refused("differ in dog")


def test_a_resume_notices_changed_files(call, own_photos):
    call(own_photos, TINY, "--stop-after-steps 1 --out run").succeeded()
    (own_photos / "train/ant/0_00.jpg").rename(own_photos / "train/bee/0_00.jpg")
    assert "have changed" in call("--stop-after-steps 2 --out run -r", own_photos).succeeded().out
    (own_photos / "train/bee/0_00.jpg").unlink()
    call("-r run").refused("35 training images", "--weights")


def test_small_images_are_held_in_memory(call, capsys):
    folder = write_splits("small", size=(20, 20), suffix=".png")
    picture(0, (30, 20)).save(folder / "val/ant/wide.png")
    cut_short(folder / "train/ant/0_00.png")
    data = batches_of(folder).data
    assert isinstance(data, ImageData)
    assert "0_00.png is left out" in capsys.readouterr().err
    files = sorted(folder.glob("train/*/*"))[1:]
    expected = torch.tensor(np.stack([Image.open(file) for file in files]))
    assert torch.equal(data.train.images, expected)
    assert data.mean == pytest.approx((expected / 255).mean((0, 1, 2)).tolist(), abs=1e-4)
    assert data.std == pytest.approx((expected / 255).std((0, 1, 2)).tolist(), abs=1e-4)
    assert (data.val.images[5].numpy() == np.asarray(picture(0, (30, 20)))[:, 5:25]).all()

    call(folder, "-a lenet -b 6 --stop-after-steps 1 --out run").succeeded()
    settings = load("run")["settings"]
    assert (settings["recipe"], settings["image_size"], settings["stem"]) == ("cifar", 20, "small")


def test_the_list_is_made_once_and_again_after_a_change(own_photos, list_cache, monkeypatch):
    walks, walk = [], listing._walk
    monkeypatch.setattr(listing, "_walk", lambda *given: walks.append(given) or walk(*given))

    def count_and_walks():
        time.sleep(0.02)
        walks.clear()
        return len(listing.list_images(own_photos / "train").files), len(walks)

    before = set(own_photos.rglob("*"))
    assert [count_and_walks(), count_and_walks()] == [(36, 1)] * 2  # Too fresh to be trusted.
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", 0)
    assert [count_and_walks(), count_and_walks()] == [(36, 1), (36, 0)]
    assert set(own_photos.rglob("*")) == before

    times = (own_photos / "train/bee").stat()
    (own_photos / "train/bee/1_00.jpg").unlink()
    os.utime(own_photos / "train/bee", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert [count_and_walks(), count_and_walks()] == [(35, 1), (35, 0)]
    write_classes(own_photos / "train", 1, ["dog"])
    assert count_and_walks() == (36, 1)
    shutil.rmtree(own_photos / "train/ant")
    assert count_and_walks() == (24, 1)
    cut_short(*list_cache.glob("*.npz"))
    assert [count_and_walks(), count_and_walks()] == [(24, 1), (24, 0)]


def test_a_cache_that_cannot_be_written_is_no_obstacle(photos, monkeypatch, capsys):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("file").resolve()))
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", 0)
    assert len(find_files(Source(photos)).train) == 36
    assert "XDG_CACHE_HOME" in capsys.readouterr().err


def test_check_names_every_bad_file(tool, own_photos, cifar):
    assert "All 51 images can be decoded" in tool("data check", own_photos).succeeded().out
    assert "530 training and 101 validation" in tool("data check", cifar).succeeded().out
    write_classes(own_photos / "train", 40)
    bad = [cut_short(own_photos / name) for name in ("train/cat/2_39.jpg", "val/bee/1_01.jpg")]
    (dangling := own_photos / "train/ant/gone.jpg").symlink_to("nowhere")
    out = tool("data check -j 2", own_photos).refused("3 file(s) are broken").out
    assert [line.split() for line in out.splitlines()[1:3]] == [
        ["0", "41", "5", "ant"],
        ["1", "40", "5", "bee"],
    ]
    assert all(f"broken    {file}: " in out for file in (*bad, dangling))
    tool("data check nowhere").refused("does not exist")
