"""Trees whose splits and classes are not obvious, and what a run says about them."""

import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ringdance.data.files import copies
from ringdance.data.files import list_cache as cache
from ringdance.data.files.file_list import FileReader
from ringdance.data.files.folders import TEST_PICKS_BEST
from ringdance.data.files.listing import list_images
from ringdance.data.pixels.decoding import Decoding
from ringdance.data.readers.source import Source, find_files
from ringdance.utils import UserError
from tests.support.pictures import TINY

SCENES = ["forest", "sea", "street"]


def tree(*folders, count=2, top="data"):
    """Each folder gets `count` different files of one size. A last part * stands for SCENES."""
    for folder in folders:
        for inner in [folder.replace("*", name) for name in SCENES] if "*" in folder else [folder]:
            Path(top, inner).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                random = np.random.default_rng([zlib.crc32(inner.encode()), number])
                pixels = random.integers(0, 256, (8, 8, 3), np.uint8)
                Image.fromarray(pixels).save(Path(top, inner, f"{number}.bmp"))
    return Path(top)


def read(path="data", **options):
    named = {name: Path(value) for name, value in options.items() if name.endswith("_dir")}
    return find_files(Source(path and Path(path), **(options | named)))


def tops(data):
    """The folder in data/ that each split comes from."""
    splits = (data.train, data.val, data.test)
    found = [{Path(p).relative_to(Path.cwd() / "data").parts[0] for p in s.paths()} for s in splits]
    return [" ".join(sorted(names)) for names in found]


def said(data):
    return "\n".join(data.notes).replace(f"{Path.cwd()}/", "")


def labels_by_path(data, split):
    return dict(zip(split.relative_paths(), (data.classes[n] for n in split.labels), strict=True))


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "val", "test"),
        ("seg_train", "seg_test", ""),
        ("training_set", "test_set", ""),
        ("Train_Data", "Validation Data", "TestData"),
        ("train2017", "val2017", "test2017"),
        ("trainset", "valset", ""),
        ("train", "dev", "eval"),
        ("train", "eval", "test"),
        ("Training", "val", "hold-out"),
        ("train", "holdout", ""),
        ("1_train", "test", ""),
        ("scenes-train-large", "small test", ""),
        ("训练集", "验证集", "测试集"),
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("layout", ["{0}/*", "{0}/{0}/*"], ids=["plain", "doubled"])
def test_splits_under_other_names(splits, layout):
    data = read(tree(*(layout.format(name) for name in splits if name)))
    assert (data.classes, tops(data)) == (SCENES, list(splits))
    for split in filter(len, (data.train, data.val, data.test)):
        assert split.labels.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "folders",
    [
        ("bus/day", "bus/night", "car/day", "car/night", "train/day", "train/night"),
        ("bus/day", "car/night", "train/day", "train/night"),
        ("bus/day", "bus/night", "train/day", "train/night"),
        ("bus", "car", "train/steam", "train/diesel"),
        ("bullet_train", "test_tube"),
        ("beaker/top", "beaker/side", "test_tube/top", "test_tube/side"),
        ("pre_test/anna", "pre_test/bert", "post_test/anna", "post_test/bert"),
        ("part_a/top", "part_a/side", "part_b/top", "part_b/side"),
        ("freight_train/a", "freight_train/b", "passenger_train/a", "passenger_train/b"),
        ("valid_signature", "invalid_signature"),
        ("mask/anna", "mask/bert", "no_mask/anna", "no_mask/bert"),
        ("cat/train", "cat/test", "dog/train", "dog/test"),
        ("constraint", "contest", "device"),
    ],
    ids=" ".join,
)
def test_classes_that_only_sound_like_splits(folders):
    data = read(tree(*folders))
    assert data.classes == sorted({folder.split("/")[0] for folder in folders})
    assert (len(data.train), len(data.val)) == (2 * len(folders), 0)


@pytest.mark.parametrize(
    ("folders", "doubt"),
    [
        (("fold1/*", "fold2/*", "fold3/*"), "fold1, fold2, fold3, which look like splits"),
        (("learn/*", "final_test/*"), "look like splits of the classes forest, sea, street"),
        (("train_set/*", "exam/*"), "exam, train_set, which could be splits or classes"),
        (("train/*", "old/*", "new/*"), "new, old, train, which could be splits or classes"),
        (("valid/*", "invalid/*"), "has valid, but no training split is recognised in invalid"),
        (("a/a/train/*", "a/a/valid/*", "test/test"), "has test, but no training split"),
        (("a/a/train/*", "a/a/test/*", "b/b/*"), "data/a/a has splits of its own"),
        (("train_a/*", "train_b/*", "test/*"), "could be the training split: train_a, train_b"),
        (("train_set/*", "test1/*", "test2/*"), "could be the validation split: test1, test2"),
        (("full/train/*", "full/test/*", "figures"), "data/full has splits of its own"),
    ],
)
def test_the_run_asks_where_folders_do_not_tell(folders, doubt):
    with pytest.raises(UserError, match=f"(?s){doubt}.*--train-dir"):
        read(tree(*folders))
    # Both of the answers that it offers are taken.
    assert read(train_dir="data").classes == sorted({name.split("/")[0] for name in folders})
    first = Path("data", folders[0]).parent
    assert read(train_dir=first).classes == SCENES


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (("train/*", "cropped/*"), ["train", "", ""]),
        (("train/*", "test/*", "val_old/*"), ["train", "test", ""]),
        (("train/bus", "train/car", "bus", "car"), ["train", "", ""]),
    ],
)
def test_further_folders_leave_the_usual_splits_as_they_are(folders, splits):
    data = read(tree(*folders))
    assert tops(data) == splits
    assert "folders that are passed over" in said(data)


def test_validation_images_beside_other_folders_can_be_scored():
    assert tops(read(tree("val/*", "other/*"), val_only=True)) == ["", "val", ""]


def test_all_that_is_passed_over_is_named():
    tree("seg_train/*", "seg_test/*", "seg_pred/seg_pred", "train_masks/*", "", top="data/inner")
    for name in ("old.zip", "README.txt", "inner/split.csv", "inner/seg_train/sea/extra.xlsx"):
        Path("data", name).write_text("x")
    Path("data/docs").mkdir()
    notes = said(read())
    for part in (
        "folders that are passed over: data/docs, data/inner/seg_pred, train_masks.",
        "archives that are passed over: data/old.zip",
        "tables that are passed over: data/inner/split.csv.",
        "tables that are passed over: data/inner/seg_train/sea/extra.xlsx.",
        "data/inner has 2 image(s) outside the splits",
    ):
        assert part in notes
    assert "README" not in notes


def test_a_tidy_tree_has_no_notes():
    data = read(tree("train/*", "val/*", "test/*"))
    assert copies.with_copy_notes(data).notes == ()


def test_images_beside_their_segmentations_and_a_split_beside_the_classes():
    data = read(tree("images/*", "segmentations/*"))
    assert (data.classes, tops(data)[0]) == (SCENES, "images")
    assert "passed over: data/segmentations" in said(data)
    shutil.rmtree("data")
    data = read(tree("*", "val/*", "test/sea", "test/street"))
    assert (data.classes, tops(data)) == (SCENES, [" ".join(SCENES), "val", "test"])
    assert (data.test.labels.tolist(), data.notes) == ([1, 1, 2, 2], ())


def test_a_linked_split_beside_the_classes_is_no_class():
    tree("*")
    Path("data/val").symlink_to(tree("*", top="elsewhere").resolve())
    data = read()
    assert (data.classes, len(data.train), len(data.val)) == (SCENES, 6, 6)
    assert read(val_only=True).classes == SCENES


def test_unlabelled_images_to_evaluate_on_are_no_split():
    data = read(tree("training_set/*", "test_set/*", "evaluation"))
    assert tops(data) == ["training_set", "test_set", ""]
    assert "passed over: data/evaluation" in said(data)


def test_a_flat_training_folder_is_the_one_that_is_refused():
    with pytest.raises(UserError, match=r"(?s)data/train2017 has no class folders.*--labels"):
        read(tree("train2017", "val2017"))


def test_pictures_of_another_kind_are_named():
    tree("cat")
    Path("data/dog").mkdir()
    Path("data/dog/scan.dcm").touch()
    with pytest.raises(UserError, match=r"only the class cat. .* 1 DICOM"):
        read()


@pytest.mark.parametrize("path", ["data", "data.zip"])
def test_scans_are_named_whatever_their_extension(path):
    tree("cat", "dog")
    for name in ("IM0001", "1.2.840.113"):
        Path("data/dog", name).write_bytes(bytes(128) + b"DICM")
    Path("data/dog/brain.nii.gz").touch()
    shutil.make_archive("data", "zip", "data")
    (note,) = read(path).notes
    assert note.endswith("2 DICOM (convert to PNG or TIFF), 1 NIfTI (save the slices)")


def test_a_test_split_that_picks_the_best_is_told():
    data = read(tree("train/*", "test/*"))
    assert (data.val_is_test, tops(data)) == (True, ["train", "test", ""])
    assert data.notes == (TEST_PICKS_BEST,)
    assert read(val_only=True).notes == ()
    assert tops(read(test_dir="data/test")) == ["train", "", "test"]
    tree("mine/*")
    data = read(val_dir="data/mine")
    assert (data.val_is_test, tops(data), data.notes) == (False, ["train", "mine", "test"], ())


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["test"], "data/test has no labels"),
        (["test/unknown"], "data/test has no labels"),
        (["test/sea", "test/Street"], 'lacks: Street. "Street" differs from "street"'),
    ],
)
def test_a_faulty_test_split_is_an_error_only_if_it_was_named(folders, cause):
    data = read(tree("train/*", "val/*", *folders))
    assert (data.classes, len(data.test)) == (SCENES, 0)
    assert cause in said(data)
    with pytest.raises(UserError, match=cause):
        read(test_dir="data/test")


def test_a_stored_run_keeps_the_layout_that_it_began_with():
    old = Decoding(version=1)
    assert read(tree("seg_train/*", "seg_test/*"), decoding=old).classes == [
        "seg_test",
        "seg_train",
    ]
    assert read(tree("bus/*", "car/*", "train/*", top="b"), decoding=old).classes == SCENES
    assert len(read(tree("train/*", "val/*", "test/*", top="c"), decoding=old).test) == 0


def test_heic_is_listed_only_for_new_runs_also_from_the_cache(monkeypatch):
    pytest.importorskip("pillow_heif")
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)
    folder = tree("cat")
    Path("data/cat/photo.HEIC").touch()
    assert [len(list_images(folder, version).files) for version in (1, 2, 1, 2)] == [2, 3, 2, 3]


def test_nested_classes_are_told_and_can_be_the_leaves():
    leaves = ["fruit/apple/gala", "fruit/apple/fuji", "fruit/kiwi", "milk/oat"]
    tree(*(f"train/{leaf}" for leaf in leaves), "val/fruit/kiwi", "val/milk/oat")
    assert "4 folders of images, such as fruit/apple/fuji, nested in its 2 classes" in said(read())
    assert "--class-folders leaf" in said(read())
    tree("test/gala", "test/oat")
    data = read(class_folders="leaf")
    assert (data.classes, data.notes) == (["fuji", "gala", "kiwi", "oat"], ())
    for split in (data.train, data.val, data.test):
        found = labels_by_path(data, split)
        assert found and found == {path: path.split("/")[-2] for path in found}


def test_leaves_of_one_name_stay_apart():
    leaves = ["Greek/character01", "Greek/character02", "Latin/character01", "Latin/character02"]
    tree(*(f"train/wrapper/{leaf}" for leaf in leaves), "val/Latin/character01", f"val/{leaves[3]}")
    data = read(class_folders="leaf")
    assert (data.classes, data.val.labels.tolist()) == (leaves, [2, 2, 3, 3])
    assert "named by its path" in said(data)


def test_other_remarks_on_nesting():
    assert "--split-column" in said(read(tree("cat/train", "cat/test", "dog/train", top="a")))
    assert "the class all of b holds folders" in said(read(tree("*", "all/*", top="b")))
    assert "test in c is taken for a class" in said(read(tree("cat", "dog", "test", top="c")))
    assert read(tree("cat/images", "dog/images", top="d")).notes == ()


def test_masks_are_named():
    notes = said(read(tree("covid/images", "covid/masks", "normal/images", "normal/Lung Masks")))
    assert "4 files in covid/masks, normal/Lung Masks" in notes
    assert "nested" not in notes
    assert "2 files in masks, which" in said(read(tree("images", "masks", top="flat")))
    tree("with", "without", top="files")
    for name in ("with/0_mask.png", "with/1_mask_1.png", "without/face_mask_3.png"):
        Path("files", name).touch()
    assert "2 files that are named after another image, such as with/0_mask.png" in said(
        read("files")
    )


def test_nearly_equal_class_names_are_told():
    data = read(tree("Cat", "cat", "dog", "dog ", "red fox", "red_fox", "1_12", "11_2", "-1", "1"))
    assert '"Cat" and "cat", "dog" and "dog ", "red fox" and "red_fox". ' in said(data)
    assert len(data.classes) == 10


def plant_copies():
    tree("train/*", "val/*", "test/*", count=3)
    shutil.copy("data/train/sea/0.bmp", "data/val/sea/renamed.bmp")
    os.link("data/train/sea/1.bmp", "data/val/sea/hard.bmp")
    Path("data/test/forest/soft.bmp").symlink_to("../../val/forest/2.bmp")
    shutil.copy("data/train/forest/0.bmp", "data/train/street/0 (1).bmp")
    shutil.copy("data/train/street/2.bmp", "data/train/street/harmless.bmp")


COPY_NOTES = (
    "2 of the 11 validation images are copies of training images, such as data/val/sea/hard.bmp "
    "and data/train/sea/1.bmp",
    "1 of the 10 test images are copies of validation images",
    "1 picture(s) are in two classes or more, as identical files such as data/train/forest/0.bmp "
    "and data/train/street/0 (1).bmp",
)


def test_a_run_finds_copies(call):
    plant_copies()
    out = call("data", TINY, "--stop-after-steps 0 --out run").succeeded().out
    assert all(note in out.replace(f"{Path.cwd()}/", "") for note in COPY_NOTES)
    assert "a sample" not in out


def test_check_lists_all_copies_and_checks_the_test_split(tool):
    plant_copies()
    Path("data/test/sea/bad.bmp").write_text("no image")
    out = tool("data check data -j 0").refused("1 file(s)").out.replace(f"{Path.cwd()}/", "")
    lines = out.splitlines()
    assert [line.split() for line in lines[:3]] == [
        ["label", "train", "val", "test", "class"],
        ["0", "3", "3", "4", "forest"],
        ["1", "3", "5", "4", "sea"],
    ]
    assert [line.removeprefix("copies    ") for line in lines if line.startswith("copies")] == [
        "data/train/forest/0.bmp = data/train/street/0 (1).bmp",
        "data/train/sea/0.bmp = data/val/sea/renamed.bmp",
        "data/train/sea/1.bmp = data/val/sea/hard.bmp",
        "data/val/forest/2.bmp = data/test/forest/soft.bmp",
    ]
    assert COPY_NOTES[0] in out
    assert "broken    data/test/sea/bad.bmp" in out


def test_the_search_for_copies_is_bounded_and_says_so(monkeypatch):
    tree("train/*", count=30)
    shutil.copytree("data/train", "data/val")
    data = read()
    reads, read_file = [], FileReader.read
    monkeypatch.setattr(FileReader, "read", lambda *given: reads.append(1) or read_file(*given))
    monkeypatch.setattr(copies, "_MOST_FILES_COMPARED", 60)
    monkeypatch.setattr(copies, "_MOST_FILES_READ", 24)
    notes = said(copies.with_copy_notes(data))
    assert len(reads) == 24
    assert "12 of the 90 validation images are copies" in notes
    assert "a sample of 24 of the 180 files" in notes
