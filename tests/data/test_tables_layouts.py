"""Which table is taken, where its images are, and the layouts of the usual tools."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.launch import PYTHON, ROOT, launch
from tests.support.tables import labels_of, noted, read, refused, touch, write

PETS = "file,label\na.jpg,cat\nb.jpg,dog\n"
SHARED = ROOT.parent / "shared/data"


def by_name(data, split="train"):
    return {Path(path).name: label for path, label in labels_of(data, split).items()}


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"path": "data/wrapper/pets.csv"},
        {"labels": "pets.csv"},
        {"labels": "data/wrapper/pets.csv"},
        {"path": None, "labels": "data/wrapper/pets.csv"},
        {"path": None, "labels": "data/wrapper/pets.csv", "train_dir": "data/wrapper/images"},
        {"path": "data.zip"},
        {"path": "data.zip", "labels": "wrapper/pets.csv"},
        {"path": "data.zip", "labels": "data/wrapper/pets.csv"},
        {"path": "data.zip/wrapper/pets.csv"},
    ],
    ids=str,
)
def test_the_ways_to_name_a_table_and_its_images(flags):
    touch("data/wrapper", "images/a.jpg images/b.jpg masks/a.jpg masks/b.jpg README.txt")
    write("data/wrapper/pets.csv", PETS)
    shutil.make_archive("data", "zip", "data")
    data = read(**flags)
    assert by_name(data) == {"a.jpg": "cat", "b.jpg": "dog"}
    assert all("images/" in path for path in data.train.paths())


def test_a_table_may_lie_apart_from_its_images():
    touch("data/photos", "a.jpg b.jpg")
    write("data/annotations/pets.csv", PETS)
    write("up/pets.csv", PETS.replace("\n", "\n../data/photos/", 2))
    write("whole.csv", PETS.replace("\n", f"\n{Path.cwd()}/data/photos/", 2))
    shutil.move("whole.csv", "up")
    for path in ("data", "data/annotations/pets.csv", "up/pets.csv", "up/whole.csv"):
        assert by_name(read(path)) == {"a.jpg": "cat", "b.jpg": "dog"}
    assert read(labels="pets.csv").classes == ["cat", "dog"]


@pytest.mark.parametrize(
    "classes", ["ant bee", "ant_images bee_images", "drawing photo", "car train", "mask no_mask"]
)
@pytest.mark.parametrize("top", ["data", "data/train", "data/images"])
def test_class_folders_keep_their_meaning_beside_a_table(classes, top):
    one, other = classes.split()
    touch(top, f"{one}/a.jpg {other}/b.jpg")
    write("data/pets.csv", PETS)
    assert read().classes == [one, other]
    assert read(labels="pets.csv").classes == read(label_column="label").classes == ["cat", "dog"]


def test_folders_that_only_store_images_are_no_classes():
    touch("data", "HAM_images_part_1/a.jpg HAM_images_part_2/b.jpg")
    write("data/HAM_metadata.csv", "lesion_id,image_id,dx,age\nL1,a,nv,50\nL1,b,mel,60\n")
    assert by_name(read()) == {"a.jpg": "nv", "b.jpg": "mel"}


def test_two_tables_need_a_choice():
    touch("data", "a.jpg b.jpg")
    write("data/one.csv", PETS)
    write("data/other.tsv", PETS.replace("cat", "ant"))
    write("data/sizes.csv", "file,width,height\na.jpg,1,2\n")
    refused("data/one.csv, data/other.tsv.", "--labels")
    refused("--labels third.csv does not exist", "one.csv", labels="third.csv")
    data = read(labels="other.tsv")
    assert data.classes == ["ant", "dog"]
    noted(data, "passed over", "one.csv", "sizes.csv")


def test_kaggles_layout_never_takes_a_test_image_for_a_missing_one():
    touch("data", "train_images/1.png train_images/2.png test_images/1.png test_images/3.png")
    write("data/train.csv", "id,sex,target\n1,m,0\n2,f,1.0\n3,f,1\n")
    write("data/test.csv", "id,sex\n1,f\n3,m\n")
    write("data/sample_submission.csv", "id,target\n1,0\n3,0\n")
    data = read()
    assert labels_of(data) == {"train_images/1.png": "0", "train_images/2.png": "1"}
    assert len(data.val) == len(data.test) == 0
    noted(data, "1 row(s) without a file", '"3" (row 4)')
    noted(data, "test_images/ (2)")
    noted(data, "passed over", "sample_submission.csv", 'test.csv (no labels under "target")')


def test_a_faulty_table_for_training_is_not_replaced_by_the_one_for_validation():
    touch("data", "train/c.jpg train/d.jpg val/a.jpg val/b.jpg")
    write("data/val.csv", PETS)
    write("data/train.csv", "file,label\nx.jpg,cat\ny.jpg,dog\n")
    refused('data/train.csv names none of the images in data: its row 2 has "x.jpg"')
    write("data/train.csv", "file,kind\nc.jpg,cat\nd.jpg,dog\n")
    refused('data/train.csv has no column "label"', label_column="label")


def test_a_false_cell_leaves_a_row_in_the_split_of_its_table():
    touch("data", "a.jpg b.jpg c.jpg")
    write("data/train.csv", "file,label,is_test\na.jpg,cat,0\nb.jpg,dog,0\n")
    write("data/val.csv", "file,label,is_test\nc.jpg,cat,0\n")
    assert labels_of(read(), "val") == {"c.jpg": "cat"}


def test_lists_for_each_split():
    touch("data/images", "1.jpg 2.jpg 3.jpg 4.jpg")
    lists = {"train": "1 A 300\n2 B\n", "val": "3 B\n", "test": "4 A 300\n5 B\n"}
    for name, text in (lists | {"trainval": lists["train"] + lists["val"]}).items():
        write(f"data/images_variant_{name}.txt", text)
    data = read()
    found = [by_name(data, split) for split in lists]
    assert found == [{"1.jpg": "A 300", "2.jpg": "B"}, {"3.jpg": "B"}, {"4.jpg": "A 300"}]


def test_roboflows_layout():
    for split in ("train", "valid", "test"):
        touch(f"data/{split}", "a.jpg b.jpg")
    write("data/train/_classes.csv", "filename, cat, tag, id\na.jpg, 1, 0, 0\nb.jpg, 0, 1, 0\n")
    write("data/valid/_classes.csv", "filename, tag, cat\na.jpg, 1, 0\nb.jpg, 0, 1\n")
    write("data/test/_classes.csv", "filename, emu\nb.jpg, 1\n")
    write("data/README.roboflow.txt", "This dataset has 6 images, made on 1 May.\n")
    data = read()
    assert labels_of(data) == {"train/a.jpg": "cat", "train/b.jpg": "tag"}
    assert labels_of(data, "val") == {"valid/a.jpg": "tag", "valid/b.jpg": "cat"}
    assert labels_of(data, "test") == {"test/b.jpg": "emu"}
    named = read(None, train_dir="data/train", val_dir="data/valid")
    assert by_name(named, "val") == by_name(data, "val")
    assert by_name(read(None, val_dir="data/valid", val_only=True), "val") == by_name(data, "val")


def test_hugging_faces_layout_with_a_test_split_alone():
    touch("data/data", "train/x/1.jpg train/x/2.jpg test/x/1.jpg")
    write("data/data/train/metadata.csv", "file_name,label\nx/1.jpg,0\nx/2.jpg,1\n")
    write("data/data/test/metadata.jsonl", '{"file_name": "x/1.jpg", "label": 1}\n')
    data = read()
    assert (by_name(data), len(data.val)) == ({"1.jpg": "0", "2.jpg": "1"}, 0)
    assert labels_of(data, "test") == {"data/test/x/1.jpg": "1"}


def label_studio_exports(choices):
    urls = [f"/data/upload/3/0a1b2c3{n}-my_p{n}.jpg" for n in range(len(choices))]
    cells = [each[0] if len(each) == 1 else {"choices": each} for each in choices]
    quoted = [c if isinstance(c, str) else json.dumps(c).replace('"', '""') for c in cells]
    rows = [f'{n},1,"{quoted[n]}",{n},{url},2.5\n' for n, url in enumerate(urls)]
    yield "annotation_id,annotator,mood,id,image,lead_time\n" + "".join(rows)
    yield json.dumps([{"image": u, "id": 1, "choice": c} for u, c in zip(urls, cells, strict=True)])
    results = [[{"from_name": "mood", "value": {"choices": each}}] for each in choices]
    tasks = zip(urls, results, strict=True)
    yield json.dumps([{"data": {"image": u}, "annotations": [{"result": r}]} for u, r in tasks])


def test_label_studios_exports():
    touch("data", ["my p0.jpg", "0a1b2c31-my_p1.jpg"])
    for export in label_studio_exports([["no"], ["yes"]]):
        write("export", export)
        assert labels_of(read(labels="export")) == {"my p0.jpg": "no", "0a1b2c31-my_p1.jpg": "yes"}
    for export in label_studio_exports([["no"], ["yes", "a, b"]]):
        write("export", export)
        assert list(labels_of(read(labels="export", multi_label=True)).values()) == [
            "a, b+yes",
            "no",
        ]
        refused("is both", "--multi-label", labels="export")


def test_a_task_that_nobody_has_annotated_is_no_image_without_classes():
    touch("data", "a.jpg b.jpg c.jpg")
    done = {"result": [{"from_name": "choice", "value": {"choices": ["cat"]}}]}
    work = {"a.jpg": [done], "b.jpg": [{"was_cancelled": True, "result": []}], "c.jpg": []}
    tasks = [{"data": {"image": name}, "annotations": each} for name, each in work.items()]
    write("data/project.json", json.dumps(tasks))
    data = read(multi_label=True)
    assert labels_of(data) == {"a.jpg": "cat"}
    noted(data, "2 image(s) have no row", "b.jpg, c.jpg")


def test_named_folders_hold_the_splits():
    touch("data", "one/a.jpg one/b.jpg two/c.jpg")
    touch("sorted", "cat/a.jpg emu/e.jpg")
    write("t.csv", f"{PETS}c.jpg,dog\n")
    for places in ({"path": None, "train_dir": "data/one"}, {}):
        data = read(**places, labels="t.csv", val_dir="data/two", test_dir="sorted")
        assert by_name(data) == {"a.jpg": "cat", "b.jpg": "dog"}
        assert labels_of(data, "val") == {"c.jpg": "dog"}
        assert labels_of(data, "test") == {"cat/a.jpg": "cat", "emu/e.jpg": "emu"}
    write("t.csv", PETS)
    refused("data/two has 1 images", "no table has a row", labels="t.csv", val_dir="data/two")
    write("v.csv", "c.jpg,cat\n")
    data = read(labels="t.csv", val_dir="data/two", val_labels="v.csv")
    assert labels_of(data, "val") == {"c.jpg": "cat"}
    for unfit, cause in (("file,label\nx.jpg,cat\n", "names none"), ("", "has no rows")):
        write("v.csv", unfit)
        refused(f"v.csv {cause}", labels="t.csv", val_labels="v.csv")


def test_a_tables_flag_without_a_table_is_refused():
    touch("data", "ant/a.jpg bee/b.jpg")
    refused("--group-column goes with a table", group_column="patient")
    refused("--ignore-labels goes with a table", ignore_labels=["ant"])
    write("data/pets.csv", PETS)
    refused("--ignore-labels goes with a table", "--labels", ignore_labels=["ant"])


@pytest.mark.slow
def test_folders_are_read_without_pyarrow():
    touch("data", "ant/a.jpg bee/b.jpg pets.csv")
    program = (
        "import sys, pathlib; from ringdance.data.readers.source import Source, find_files; "
        "find_files(Source(pathlib.Path('data'))); assert not {'pyarrow', 'torch'} & {*sys.modules}"
    )
    launch(PYTHON, ("-c", program)).succeeded()


@pytest.mark.skipif(not (SHARED / "scenes.zip").exists(), reason="the real sets are absent")
def test_the_real_sets():
    one, other = (
        read(SHARED / "scenes.zip", labels=f"miml_labels_{n}.csv", multi_label=True) for n in (1, 2)
    )
    assert (one.digest, labels_of(one)) == (other.digest, labels_of(other))
    assert labels_of(one)["scenes/images/1992.jpg"] == "sea+trees"
    clothing = read(SHARED / "clothing.zip", group_column="sender_id")
    assert (len(clothing.train), len(clothing.classes)) == (5756 - 358, 20)
    noted(clothing, "5 row(s) without a file")
