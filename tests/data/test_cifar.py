import os
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from ringdance.data.readers import safe_pickle
from ringdance.data.readers.sources import Source, load_data
from tests.support.cifar_files import FOLDERS, pack, pictures, write_cifar
from tests.support.launch import ROOT
from tests.support.runs import snapshot
from utils import UserError

LAY_OUT = ROOT.parent / "shared/data/lay_out.py"


def assert_holds_pictures(data, classes=10):
    assert data.classes == [f"class{index}" for index in range(classes)]
    for split, count, seed in ((data.train, 23, 1), (data.val, 7, 2)):
        images, labels = pictures(count, classes, seed)
        assert np.array_equal(split.images.permute(0, 3, 1, 2), images)
        assert np.array_equal(split.labels, labels)


@pytest.mark.parametrize(("dataset", "binary"), FOLDERS)
@pytest.mark.parametrize("form", ["parent", "folder", "archive", "archive's folder", "zip"])
def test_every_layout_is_read_without_a_write(tmp_path, dataset, binary, form):
    folder = write_cifar(tmp_path / "unpacked", 23, 7, dataset, binary)
    archive = pack(folder, tmp_path / "packed" / f"{folder.name}.tar.gz")
    zipped = Path(shutil.make_archive("renamed", "zip", folder.parent))
    paths = {"parent": folder.parent, "folder": folder, "archive": archive, "zip": zipped}
    for read_only in (folder, folder.parent, archive.parent):
        read_only.chmod(0o555)
    before = snapshot(tmp_path)
    data = load_data(Source(paths.get(form, archive.parent)))
    assert data.name == dataset
    assert_holds_pictures(data, 10 if dataset == "cifar10" else 100)
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(
    not LAY_OUT.exists(), reason="the reference photographs are not beside the tree"
)
def test_real_images_in_python_2_pickles(tmp_path):
    reference = runpy.run_path(str(LAY_OUT))
    reference["cifar_python"](tmp_path, 100, 20)
    data = load_data(Source(tmp_path))
    images, labels = reference["cifar10"]("train", 100)
    assert np.array_equal(data.train.images, images)
    assert np.array_equal(data.train.labels, labels)
    assert data.classes[:2] == ["airplane", "automobile"]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("as_labels", [list, np.asarray, lambda labels: labels.astype(">i4")])
def test_copies_pickled_again_by_python_3(tmp_path, protocol, as_labels):
    folder = write_cifar(tmp_path, 23, 7)
    images, labels = pictures(7, 10, 2)
    content = {b"data": np.asfortranarray(images.reshape(7, -1)), b"labels": as_labels(labels)}
    (folder / "test_batch").write_bytes(pickle.dumps(content, protocol))
    assert_holds_pictures(load_data(Source(folder)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_class_names_saved_on_windows(tmp_path, encoding):
    names = write_cifar(tmp_path, 23, 7, binary=True) / "batches.meta.txt"
    names.write_bytes(names.read_text().replace("\n", " \r\n").encode(encoding))
    assert_holds_pictures(load_data(Source(tmp_path)))


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (write_cifar(tmp_path) / "data_batch_2").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(UserError, match=r"data_batch_2.*mkdir, which could run code"):
        load_data(Source(tmp_path))
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(pickle.UnpicklingError, match="not of integers"):
        safe_pickle.loads(pickle.dumps(np.array([None])))


ROWS = np.zeros((2, 3072), np.uint8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "EOFError"),
        (b"<html>503</html>", "not a valid"),
        (pickle.dumps({"data": ROWS, "labels": [0, 1]})[:-900], "truncated"),
        (pickle.dumps([1]), "no entry 'data'"),
        (pickle.dumps({"data": ROWS}), "no entry 'labels'"),
        (pickle.dumps({"data": ROWS, "labels": [0]}), "2 images and 1 labels"),
        (pickle.dumps({"data": ROWS, "labels": [0, 10]}), "label 10"),
        (pickle.dumps({"data": ROWS, "labels": [0, -1]}), "label -1"),
        (pickle.dumps({"data": ROWS, "labels": [0.5, 1]}), "not whole numbers"),
        (pickle.dumps({"data": ROWS, "labels": [[0], 1]}), "not a regular array"),
        (pickle.dumps({"data": ROWS[:, :100], "labels": [0, 1]}), "not rows of 3,072"),
        (pickle.dumps({"data": ROWS[:0], "labels": []}), "no images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, content, cause):
    (write_cifar(tmp_path, 5, 2) / "test_batch").write_bytes(content)
    with pytest.raises(UserError, match=f"test_batch.*{cause}"):
        load_data(Source(tmp_path))


def test_a_cut_binary_file_is_named(tmp_path):
    os.truncate(write_cifar(tmp_path, binary=True) / "data_batch_4.bin", 5000)
    with pytest.raises(UserError, match=r"data_batch_4\.bin.*not whole records"):
        load_data(Source(tmp_path))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: whole[: len(whole) // 2], "not a whole"),
        (lambda whole: whole[:-8] + bytes(8), "CRC"),
        (lambda _: b"<!DOCTYPE html>", "web page"),
    ],
)
def test_a_damaged_archive_is_named(tmp_path, damage, cause):
    archive = pack(write_cifar(tmp_path, 23, 7), tmp_path / "d" / "cifar-10-python.tar.gz")
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(UserError, match=f"{archive.name}.*{cause}"):
        load_data(Source(archive.parent))


def test_a_half_unpacked_folder_is_refused_unless_the_archive_is_there(tmp_path):
    folder = write_cifar(tmp_path, 23, 7)
    archive = pack(folder, tmp_path / "cifar-10-python.tar.gz")
    (folder / "data_batch_3").unlink()
    assert_holds_pictures(load_data(Source(tmp_path)))
    archive.unlink()
    with pytest.raises(UserError, match="lacks data_batch_3"):
        load_data(Source(tmp_path))


def test_the_data_set_is_never_guessed_or_substituted(tmp_path):
    ten = write_cifar(tmp_path / "data", 23, 7)
    write_cifar(tmp_path / "data", 23, 7, "cifar100")
    with pytest.raises(UserError, match="both"):
        load_data(Source(Path("data")))
    assert load_data(Source(Path("data"), "cifar100")).name == "cifar100"
    assert load_data(Source()).name == "cifar10"
    with pytest.raises(UserError, match="holds cifar10, not cifar100"):
        load_data(Source(ten, "cifar100"))
    with pytest.raises(UserError, match="made by the program"):
        load_data(Source(ten, "demo"))
    with pytest.raises(UserError, match="does not exist"):
        load_data(Source(Path("dta"), "cifar10"))
    Path("empty").mkdir()
    with pytest.raises(UserError, match="No CIFAR"):
        load_data(Source(Path("empty")))
