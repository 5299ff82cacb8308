"""ImageNet and Tiny-ImageNet, read in place."""

import shutil
from pathlib import Path

import pytest
import torch

from ringdance.data.files.class_map import imagenet_classes
from ringdance.data.readers.source import Source, find_files
from tests.support.imagenet_files import (
    VAL_NAMES,
    VAL_WNIDS,
    WNIDS,
    kaggle_table,
    write_devkit,
    write_flat,
    write_tars,
)
from tests.support.pictures import (
    TINY,
    assert_same_feed,
    cut_short,
    everything,
    picture,
    write_classes,
)
from tests.support.runs import load, snapshot

EXPECTED = dict(zip(VAL_NAMES, VAL_WNIDS, strict=True))


@pytest.fixture
def flat():
    return write_flat("imagenet")


def val_labels(path, **options):
    data = find_files(Source(Path(path), **options))
    return {data.val.name(n): data.classes[data.val.labels[n]] for n in range(len(data.val))}


def test_imagenets_own_indices():
    classes = imagenet_classes()
    assert [classes.index(wnid) for wnid in WNIDS] == [0, 65, 999]
    assert classes == sorted(set(classes))


def with_meta_bin(root):
    torch.save((dict.fromkeys(WNIDS, ("crane",)), VAL_WNIDS), root / "meta.bin")


def with_table(root):
    (root / "LOC_val_solution.csv").write_text(kaggle_table())


def with_packed_devkit(root):
    shutil.move(write_tars(root, "tars") / "ILSVRC2012_devkit_t12.tar.gz", root)


@pytest.mark.parametrize(
    "add_labels", [write_devkit, with_packed_devkit, with_meta_bin, with_table]
)
def test_a_flat_val_is_labelled_and_a_missing_file_shifts_nothing(flat, add_labels):
    add_labels(flat)
    before = snapshot(flat)
    assert val_labels(flat) == EXPECTED
    assert snapshot(flat) == before
    (flat / "val" / VAL_NAMES[1]).unlink()
    (flat / "val" / WNIDS[2]).mkdir()  # Sorting was begun, and interrupted.
    (flat / "val" / VAL_NAMES[2]).rename(flat / "val" / WNIDS[2] / VAL_NAMES[2])
    assert val_labels(flat) == {name: EXPECTED[name] for name in EXPECTED if name != VAL_NAMES[1]}


@pytest.mark.parametrize("start", ["kaggle", "kaggle/ILSVRC", "kaggle/ILSVRC/Data/CLS-LOC"])
def test_kaggles_tree(flat, start):
    tree = Path(shutil.move(flat, "kaggle/ILSVRC/Data/CLS-LOC"))
    shutil.copytree(tree / "val", tree / "test")
    Path("kaggle/ILSVRC/Annotations/CLS-LOC/train/n01440764").mkdir(parents=True)
    with_table(Path("kaggle"))
    assert val_labels(start) == EXPECTED
    assert find_files(Source(Path(start))).name == "imagenet"


SAVED_AS = {
    "bom and crlf": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "semicolons": lambda text: (
        "sep=;\n" + text.replace(",", ";").replace("\n", ";\n;;\n")
    ).encode(),
    "spaces": lambda text: text.replace(",", "  ").encode(),
    "quotes": lambda text: ('"' + text.replace(",", '", "').replace("\n", '"\n"')[:-1]).encode(),
    "empty rows": lambda text: ("\n" + text.replace("\n", "\n \n")).rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)
def test_label_files_as_editors_save_them(flat, saved):
    truth = write_devkit(flat)
    truth.write_bytes(saved(truth.read_text()).replace(b"sep=;\n", b""))
    assert val_labels(flat) == EXPECTED
    shutil.rmtree(truth.parents[1])
    (flat / "LOC_val_solution.csv").write_bytes(saved(kaggle_table()))
    assert val_labels(flat) == EXPECTED


def test_a_users_own_table_labels_a_flat_folder():
    write_classes("own/train", 2, ["red fox", "ürsus"])
    Path("own/val").mkdir()
    for name in ("a, b.jpg", "c.PNG"):
        picture(0).save(f"own/val/{name}")
    table = Path("labels.csv")
    table.write_text('class,file\nred fox,"a, b.jpg"\nürsus,val\\c.png\n', "cp1252")
    assert val_labels("own", val_labels=table) == {"a, b.jpg": "red fox", "c.PNG": "ürsus"}


def test_a_row_number_is_never_taken_for_a_numbered_class(call):
    write_classes("own/train", 2, ["0", "1"])
    Path("own/val").mkdir()
    for name in ("0.jpg", "1.jpg"):
        picture(0).save(f"own/val/{name}")
    (table := Path("labels.csv")).write_text("1,0.jpg\n0,1.jpg\n")
    assert val_labels("own", val_labels=table) == {"0.jpg": "1", "1.jpg": "0"}
    table.write_text(",file,class\n0,0.jpg,1\n1,1.jpg,0\n")
    assert val_labels("own", val_labels=table) == {"0.jpg": "1", "1.jpg": "0"}
    table.write_text("0,0.jpg,1\n1,1.jpg,0\n")
    call("own --val-labels labels.csv").refused("0.jpg is both 0 and 1", "other columns")


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("", "no row for that image"),
        ("a.jpg,\n", "nothing but the name"),
        ("a.jpg,CAT\n", "has CAT, and no training class has such a name. Did you mean cat?"),
        ("a.jpg,dogs\n", "Did you mean dog?"),
    ],
)
def test_an_image_without_a_class_is_named_with_the_cause(call, table, cause):
    write_classes("own/train", 2, ["cat", "dog"])
    Path("own/val").mkdir()
    picture(0).save("own/val/a.jpg")
    Path("labels.csv").write_text(table)
    call("own --val-labels labels.csv").refused("a.jpg", cause)


def test_missing_and_damaged_labels(call, flat):
    def refused(*phrases):
        call(flat, TINY).refused(*phrases)

    refused("7 images in one folder", "LOC_val_solution.csv", "ILSVRC2012_devkit_t12")
    (flat / "meta.bin").write_text("<html>")
    refused("meta.bin", "torchvision")
    truth = write_devkit(flat)
    truth.write_text("490\n449\n")
    refused("5 of the 7", VAL_NAMES[2])
    truth.write_text("65\n" * 7)
    refused("'65' in place of an ID")
    cut_short(truth.with_name("meta.mat"))
    refused("meta.mat")
    table = flat / "LOC_val_solution.csv"
    table.write_text(kaggle_table() + f"{VAL_NAMES[0]},{WNIDS[0]}\n")
    refused(f"is both {WNIDS[1]} and {WNIDS[0]}")
    table.write_text(kaggle_table().replace(WNIDS[0], "n09999999"))
    refused("lacks: n09999999")


def test_tiny_imagenet(call):
    root = Path("data/tiny-imagenet-200")
    for wnid in WNIDS:
        write_classes(root / "train" / wnid, 4, ["images"], size=(64, 64), suffix=".JPEG")
        (root / "train" / wnid / f"{wnid}_boxes.txt").touch()
    write_classes(root / "test", 2, ["images"], size=(64, 64))
    (root / "val" / "images").mkdir(parents=True)
    expected = {f"val_{number}.JPEG": WNIDS[number % 3] for number in range(12)}
    for name in expected:
        picture(0, (64, 64)).save(root / "val" / "images" / name)
    call("data", TINY).refused("val_annotations.txt")
    rows = (f"{name}\t{wnid}\t0\t32\t44\t62\n" for name, wnid in expected.items())
    (root / "val" / "val_annotations.txt").write_text("".join(rows))
    assert val_labels("data") == expected
    call("data -a lenet -b 4 --stop-after-steps 1 --out run").succeeded()
    assert (load("run")["classes"], load("run")["preprocessing"]["crop"]) == (WNIDS, 64)


def test_the_original_tars_are_read_in_place_and_packed(call, tool, flat):
    tars = write_tars(flat, "tars")
    write_devkit(flat)
    assert_same_feed(everything(tars), everything(flat))
    tool("data pack tars pack").succeeded()
    assert_same_feed(everything("pack"), everything(flat))
    for name in ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"):
        (tars / name).write_bytes((tars / name).read_bytes()[:10240])
        call(tars, TINY).refused(name, "not a whole")
