"""Zip archives, read in place, against the trees that they were made of."""

import random
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ringdance.data.files import file_list
from ringdance.data.files.copies import with_copy_notes
from ringdance.data.files.file_list import FileReader
from ringdance.data.files.listing import list_images
from ringdance.data.files.pooled_reader import PooledReader
from ringdance.data.files.zips import as_place, read_place
from ringdance.data.pixels.decoding import BrokenImage
from ringdance.data.readers.source import Source, find_files
from ringdance.disk import limits
from ringdance.utils import UserError
from tests.support.pictures import TINY, assert_same_feed, cut_short, everything, write_classes

METHODS = {"stored": 0, "deflated": 8, "bzip2": 12, "lzma": 14}


def zipped(folder, name="photos.zip", method=zipfile.ZIP_DEFLATED, rename=str):
    """The files in a shuffled order, and without members for the folders."""
    files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
    random.Random(0).shuffle(files)
    Path(name).parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(name, "w", method) as archive:
        for file in files:
            archive.writestr(rename(str(file.relative_to(folder))), file.read_bytes())
    return Path(name)


def edit_directory(path, offset, change):
    """Change the two bytes at `offset` of each entry in the table of contents."""
    content = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        at, count = archive.start_dir, len(archive.infolist())
    for _ in range(count):
        (old,) = struct.unpack_from("<H", content, at + offset)
        struct.pack_into("<H", content, at + offset, change(old))
        at += 46 + sum(struct.unpack_from("<3H", content, at + 28))
    path.write_bytes(content)


def contents(data):
    reader = FileReader()
    return data.classes, data.digest, [
        (split.name(n), split.labels[n], reader.read(split.location(n)))
        for split in (data.train, data.val, data.test)
        for n in range(len(split))
    ]  # fmt: skip


def assert_same_data(path, folder, **options):
    assert contents(find_files(Source(path, **options))) == contents(find_files(Source(folder)))


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_a_zip_is_the_tree_that_it_unpacks_to(own_photos, method):
    write_classes(own_photos / "train/bee", 1, ["day", "Zürich", "day 2"])
    write_classes(own_photos / "test", 1, seed=2)
    write_classes(own_photos / "__MACOSX/train", 1)
    (own_photos / "train/ant/0_00.jpg").rename(own_photos / "train/ant/no extension")
    for name in ("._0_01.jpg", "notes.txt", "README"):
        (own_photos / "train/ant" / name).write_text("x")
    archive = zipped(own_photos, method=method)
    assert_same_data(archive, own_photos)
    ours, theirs = list_images(as_place(archive / "train")), list_images(own_photos / "train")
    assert (ours.files.containers, ours.facts) == (theirs.files.containers, theirs.facts)
    assert next(ours.files.paths()) == str(archive.absolute() / "train/ant/0_01.jpg")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("/", "\\"),
        lambda name: f"./{name}",
        lambda name: f"/home/me/work/sets/new/photos/{name}",
        lambda name: f"{'w' * 600}/{name}",
        lambda name: name.replace("train/", "seg_train/seg_train/").replace("val/", "seg_test/"),
    ],
    ids=["backslashes", "dots", "absolute", "long", "other names"],
)
def test_paths_as_programs_write_them(photos, rename):
    assert_same_data(zipped(photos, rename=rename), photos)


def test_zip64_and_bytes_before_the_archive(photos, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    archive = zipped(photos)
    assert b"PK\x06\x06" in archive.read_bytes()
    archive.write_bytes(b"#!/bin/sh\n" + archive.read_bytes())
    assert_same_data(archive, photos)


def test_names_without_the_flag_for_utf8():
    archive = zipped(write_classes("own", 1, ["Käfer", "猫"]))
    edit_directory(archive, 8, lambda flags: flags & ~0x800)
    data = find_files(Source(archive))
    assert (data.classes, data.notes) == (["Käfer", "猫"], ())

    archive = zipped(write_classes("dos", 1, ["K#fer", "Maus"]), "dos.zip")
    archive.write_bytes(archive.read_bytes().replace(b"K#fer", "Käfer".encode("cp437")))
    data = find_files(Source(archive))
    assert data.classes == ["Käfer", "Maus"]
    assert "code page 437" in data.notes[0]


def test_the_ways_to_name_zips(photos):
    archive = zipped(photos)
    assert_same_data(None, photos, train_dir=archive / "train", val_dir=archive / "val")
    assert_same_data(archive / "train", photos / "train")
    assert_same_data(Path(shutil.copy(archive, "download")), photos)
    assert_same_data(zipped(photos, "alone/photos.ZIP").parent, photos)
    for split in ("train", "val"):
        zipped(photos / split, f"each/{split}.zip", rename=f"{split}/{{}}".format)
    assert_same_data(Path("each"), photos)


def test_a_flat_val_is_labelled_by_a_table_in_the_zip(photos, own_photos):
    (own_photos / "val/images").mkdir()
    rows = []
    for file in sorted(own_photos.glob("val/*/*.jpg")):
        rows.append(f"{file.name}\t{file.parent.name}\t0\t32\t44\t62\n")
        file.rename(own_photos / "val/images" / file.name)
    (own_photos / "val/val_annotations.txt").write_text("".join(rows))
    assert_same_data(zipped(own_photos), photos)


def test_a_zip_path_is_like_a_path(photos):
    top = as_place(zipped(photos))
    file = top / "val/../train" / "ant/0_00.jpg"
    assert (str(file), file.stem, file.suffix) == ("photos.zip/train/ant/0_00.jpg", "0_00", ".jpg")
    assert (file.is_file(), file.is_dir(), (top / "ant").exists()) == (True, False, False)
    assert (top.parent, [inner.name for inner in sorted(top.iterdir())]) == (
        Path(),
        ["train", "val"],
    )
    assert read_place(file, limits.IMAGE_FILE) == (photos / "train/ant/0_00.jpg").read_bytes()
    with pytest.raises(FileNotFoundError):
        read_place(top / "nothing", limits.IMAGE_FILE)
    with pytest.raises(limits.Refused, match="limit"):
        read_place(file, limits.Limit("a test", 10, "bytes", ""))
    assert as_place(Path(shutil.copy("photos.zip", "table.xlsx"))) == Path("table.xlsx")


def test_files_can_be_taken_in_any_order(photos, monkeypatch):
    monkeypatch.setattr(file_list, "_FILES_AT_ONCE", 7)
    names = {"0_00.jpg": "a.jpg", "1_03.jpg": "a much longer name é.jpg"}
    archive = zipped(photos, rename=lambda path: path[:-8] + names.get(path[-8:], path[-8:]))
    files = list_images(as_place(archive)).files
    samples = np.random.default_rng(0).integers(0, len(files), 200)
    taken = files.take(samples)
    assert [taken.location(n) for n in range(200)] == list(map(files.location, samples))
    assert list(taken.paths()) == [str(files.location(sample)) for sample in samples]
    assert list(files.take([]).paths()) == []


def test_training_and_packing_get_the_folders_images(tool, photos):
    archive, expected = zipped(photos), everything(photos)
    assert_same_feed(everything(archive), expected)
    tool("data pack photos.zip pack -j 0").succeeded()
    assert_same_feed(everything("pack"), expected)


def test_readers_never_parse_the_table_of_contents(photos, monkeypatch):
    files = find_files(Source(zipped(photos))).val
    monkeypatch.delattr(zipfile, "ZipFile")
    reader = PooledReader(3)
    found = list(reader.start(files.spread(len(files))))
    reader.close()
    assert found == [file.read_bytes() for file in sorted(photos.glob("val/*/*"))]


def test_a_large_member_is_read_only_if_it_begins_as_an_image(own_photos, monkeypatch):
    monkeypatch.setattr(file_list, "_LARGE_FILE_BYTES", 100)
    (own_photos / "val/ant/0_00.jpg").write_bytes(bytes(5000))
    files = find_files(Source(zipped(own_photos))).val
    with pytest.raises(BrokenImage, match="no image"):
        FileReader().read(files.location(0))
    assert FileReader().read(files.location(1)) == (own_photos / "val/ant/0_01.jpg").read_bytes()


def test_copies_are_found_by_their_checksums(own_photos, monkeypatch):
    shutil.copy(own_photos / "train/bee/1_04.jpg", own_photos / "val/bee/other.jpg")
    data = find_files(Source(zipped(own_photos)))
    reads, read = [], FileReader.read
    monkeypatch.setattr(FileReader, "read", lambda *given: reads.append(1) or read(*given))
    (note,) = with_copy_notes(data).notes
    assert "1 of the 16 validation images are copies" in note
    assert len(reads) == 2


def test_a_damaged_member_is_a_broken_image(tool, photos):
    archive = zipped(photos, method=zipfile.ZIP_STORED)
    content = bytearray(archive.read_bytes())
    content[content.index((photos / "val/bee/1_01.jpg").read_bytes()) + 900] ^= 1
    archive.write_bytes(content)
    out = tool("data check photos.zip -j 0").refused("1 file(s) are broken").out
    assert "photos.zip/val/bee/1_01.jpg: " in out
    assert "checksum is wrong" in out


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (cut_short, "unfinished download"),
        (lambda path: path.write_text("<html>"), "web page"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: edit_directory(path, 8, lambda flags: flags | 1), "encrypted"),
        (lambda path: edit_directory(path, 10, lambda _: 9), "Deflate64"),
        (lambda path: edit_directory(path, 26, lambda _: 0x7000), "200 times its size"),
        (lambda path: edit_directory(path, 44, lambda _: 0x7000), "outside the file"),
    ],
)
def test_an_archive_that_cannot_be_read_gives_the_cause(call, photos, spoil, cause):
    spoil(zipped(photos))
    assert "Delete" not in call("photos.zip", TINY).refused("photos.zip", cause).err


def test_a_zip_of_zips_is_told_to_be_unpacked(call, photos):
    zipped(photos / "train", "outer/train.zip")
    call(zipped("outer", "outer.zip"), TINY).refused("train.zip", "unpack")


def test_any_damage_gives_the_right_bytes_or_a_clear_error():
    folder = write_classes("own", 2, size=(8, 8), suffix=".png")
    sound, chance = zipped(folder).read_bytes(), random.Random(0)
    originals = {file.read_bytes() for file in folder.glob("*/*")}
    for number in range(200):
        at = chance.randrange(len(sound))
        path = Path(f"{number}.zip")
        path.write_bytes(sound[:at] + bytes([chance.randrange(256)]) + sound[at + 1 :])
        try:
            data = find_files(Source(path))
            found = contents(data)[2] if data else []
        except (UserError, BrokenImage):
            continue
        assert {content for *_, content in found} <= originals
