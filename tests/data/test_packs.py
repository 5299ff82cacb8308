"""Writing, reading and preloading packs."""

import io
import json
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest
import webdataset
from PIL import Image

from ringdance.data.files.class_map import imagenet_classes
from ringdance.data.files.file_list import FileReader
from ringdance.data.packs import packer
from ringdance.data.packs.manifest import open_pack, read_manifest
from ringdance.data.packs.preload import copy_folder, preload
from tests.support.launch import BIN, wait_until
from tests.support.pictures import (
    CLASSES,
    TINY,
    assert_same_feed,
    cut_short,
    encoded,
    everything,
    picture,
    write_splits,
)
from tests.support.runs import assert_bit_equal, snapshot
from utils import open_locked


@pytest.fixture
def pack(tool, photos):
    tool("data pack -j 0", photos, "pack").succeeded()
    return Path("pack")


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Five shards of training images."""
    return write_splits(tmp_path_factory.mktemp("many"), train=100, size=(80, 70))


def contents(folder):
    return {path.name: content for path, content in snapshot(folder).items()}


def test_a_pack_gives_the_batches_of_its_folders(tool, many):
    shutil.copytree(many, "data")
    cut_short(Path("data/train/bee/1_07.jpg"))
    picture(0).convert("RGBA").save("data/train/cat/a.b.JPG", "PNG")
    assert "1_07.jpg is broken" in tool("data pack -j 2 data -o pack").succeeded().err
    assert len(list(Path("pack").glob("train-*.tar"))) == 5
    for flags in ("", "--val-fraction 0.2 --recipe imagenet-v2"):
        assert_same_feed(everything("pack", flags, epoch=1), everything("data", flags, epoch=1))


def test_webdataset_reads_the_shards(pack, photos):
    info = json.loads((pack / "_info.json").read_text())["splits"]["train"]
    shards = [str(pack / name) for name in info["filenames"]]
    found = [(s["jpg"], int(s["cls"])) for s in webdataset.WebDataset(shards, shardshuffle=False)]
    files = sorted(photos.glob("train/*/*"))
    expected = [(file.read_bytes(), CLASSES.index(file.parent.name)) for file in files]
    assert found != expected  # Shuffled, for those who stream it.
    assert sorted(found) == sorted(expected)
    assert sum(info["shard_lengths"]) == info["num_samples"] == 36


def test_downsizing_keeps_shapes_turns_upright_and_never_enlarges(tool, own_photos):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(0, (600, 300)).save(own_photos / "train/ant/0_00.jpg", exif=exif)
    tool("data pack --short-side 110", own_photos, "pack").succeeded()
    files = open_pack(Path("pack")).train
    first, second = (FileReader().read(files.location(sample)) for sample in (0, 1))
    expected = picture(0, (220, 110)).transpose(Image.Transpose.ROTATE_270)
    assert np.abs(np.asarray(Image.open(io.BytesIO(first)), int) - np.asarray(expected)).mean() < 2
    assert second == (own_photos / "train/ant/0_01.jpg").read_bytes()


def test_packing_goes_on_after_a_full_disk(tool, call, many, monkeypatch):
    tool("data pack -j 0", many, "whole").succeeded()
    written, write_shard = [], packer.write_shard

    def until_full(task):
        written.append(task.path.name)
        if len(written) == 3:
            raise OSError(28, "No space left on device")
        return write_shard(task)

    monkeypatch.setattr(packer, "write_shard", until_full)
    tool("data pack -j 0", many, "pack").refused("No space left", "same command", code=1)
    call("pack", TINY).refused("unfinished", "goes on")
    tool("data pack --short-side 40", many, "pack").refused("--overwrite")
    tool("data pack -j 0", many, "pack").succeeded()
    assert [name[-5] for name in written] == list("0122340")
    assert contents("pack") == contents("whole")


@pytest.mark.slow
def test_packing_survives_a_kill_and_leaves_no_worker(tool, many):
    Path("data").mkdir()
    for number in range(5):
        Path(f"data/c{number}").symlink_to(many / "train")
    flags = ["data", "pack", "data", "pack", "--short-side", "64", "-j", "2"]
    with subprocess.Popen([BIN / "ringdance", *flags]) as job:
        while not list(Path("pack").glob(".unfinished/*.json")):
            assert job.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(job.pid).children()
        job.send_signal(signal.SIGKILL)
    _, alive = psutil.wait_procs(workers, timeout=15)
    assert len(workers) == 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    tool(flags).succeeded()
    assert "All 1,500 images" in tool("data check pack").succeeded().out
    assert not list(Path("pack").glob(".*.partial"))


def test_packing_replaces_nothing_unasked(tool, pack, photos, own_photos, cifar):
    before = snapshot(".")
    assert "already holds" in tool("data pack", photos, pack).succeeded().out
    tool("data pack --short-side 50", photos, pack).refused("--overwrite")
    tool("data pack --overwrite", photos, own_photos).refused("is no pack")
    tool("data pack --overwrite pack pack").refused("is the input pack itself")
    tool("data pack", photos).refused("needs one folder")
    tool("data pack", cifar, "new").refused("CIFAR needs no pack")
    assert snapshot(".") == before
    (pack / "notes.txt").write_text("mine")
    tool("data pack --short-side 50 --overwrite", photos, pack).succeeded()
    assert "50 px" in open_pack(pack).notes[0]
    assert (pack / "notes.txt").read_text() == "mine"


def flip_a_byte(file, at=3000):
    content = bytearray(file.read_bytes())
    content[min(at, len(content) // 2)] ^= 1
    file.write_bytes(content)


def replacing(old, new):
    return lambda file: file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "damage", "phrase"),
    [
        ("train-000000.tar", Path.unlink, "is missing"),
        ("val-000000.tar", cut_short, "bytes, not"),
        ("train.index.npz", flip_a_byte, "is damaged"),
        ("ringdance-pack.json", cut_short, "is damaged"),
        ("ringdance-pack.json", Path.unlink, "is missing"),
        ("ringdance-pack.json", replacing('version": 1', 'version": 3'), "Update ringdance"),
        ("ringdance-pack.json", replacing('"ant",', ""), "other classes"),
        ("ringdance-pack.json", replacing('"val-0', '"../val-0'), "is damaged"),
    ],
)
def test_a_damaged_pack_is_refused(call, pack, name, damage, phrase):
    damage(pack / name)
    call(pack, TINY).refused(name, phrase)


def test_check_finds_a_changed_byte(tool, pack):
    flip_a_byte(pack / "train-000000.tar")
    assert "train-000000.tar: its checksum has changed" in tool("data check pack").refused().out


def test_preload_copies_once_verifies_and_is_what_is_read(call, pack):
    flags = [pack, TINY, "--epochs 1"]
    call(flags, "--out direct").succeeded()
    assert "copies" in call(flags, "--preload local --out first").succeeded().out
    (copy,) = Path("local").glob("*/train-000000.tar")
    flip_a_byte(copy)
    assert "copies" in call(flags, "--preload local --out mended").succeeded().out
    (pack / copy.name).write_bytes(bytes(copy.stat().st_size))
    assert "reuses" in call(flags, "--preload local --out second").succeeded().out
    for run in ("first", "mended", "second"):
        assert_bit_equal(run, "direct")
    call(flags, "--preload elsewhere").refused(copy.name, "checksum")
    assert not list(Path("elsewhere").glob(f"*/{copy.name}"))


def test_preload_mends_its_notes_and_waits_for_another_job(pack, capsys):
    manifest = read_manifest(pack)
    preload(pack, manifest, Path("local"))
    copy = copy_folder(manifest, Path("local"))
    for note in copy.glob(".*.verified"):
        note.write_bytes(b"\xff\xfe")
    cut_short(copy / "val-000000.tar")
    with ThreadPoolExecutor() as pool:
        with open_locked(copy / ".lock"):
            job = pool.submit(preload, pack, manifest, Path("local"))
            wait_until(lambda: "waits for another job" in capsys.readouterr().out)
            assert not job.done()
        job.result()
    for name in ("train-000000.tar", "val-000000.tar"):
        assert (copy / name).read_bytes() == (pack / name).read_bytes()


def test_preload_needs_room(call, pack, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    call(pack, TINY, "--preload local").refused("--preload needs", "larger disk")


def write_parquet(path, files, labels, names=CLASSES, columns=("image", "label")):
    cells = [{"bytes": content, "path": None} for content in files]
    features = {columns[0]: {"_type": "Image"}, columns[1]: {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    table = pyarrow.table(dict(zip(columns, (cells, labels), strict=True)), metadata=metadata)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=5)


@pytest.mark.parametrize(
    ("train", "val", "columns"),
    [
        ("data/train-0000{}-of-00002", "data/validation-00000-of-00001", ("image", "label")),
        ("plain_text/train/000{}", "plain_text/test/0000", ("img", "fine_label")),
    ],
)
def test_parquet_gives_the_batches_of_the_folders(tool, call, photos, train, val, columns):
    def rows(files):
        return [file.read_bytes() for file in files], [int(file.name[0]) for file in files]

    files = sorted(photos.glob("train/*/*"))
    for part, some in enumerate((files[:17], files[17:])):
        write_parquet(f"hub/{train.format(part)}.parquet", *rows(some), columns=columns)
    write_parquet(f"hub/{val}.parquet", *rows(sorted(photos.glob("val/*/*"))), columns=columns)
    call("hub", TINY).refused("ringdance data pack")
    tool("data pack -j 2 hub pack").succeeded()
    assert_same_feed(everything("pack"), everything(photos))


def test_imagenets_parquet_gets_wnids_and_no_unlabelled_test(tool):
    names, images = ["tench, Tinca tinca", *["crane"] * 999], [encoded(picture(0))] * 2
    write_parquet("hub/train.parquet", images, [65, 999], names)
    write_parquet("hub/test.parquet", images, [-1, -1], names)
    assert "has no labels" in tool("data pack -j 0 hub pack").succeeded().out
    data = open_pack(Path("pack"))
    assert (data.classes, data.train.labels.tolist()) == (imagenet_classes(), [65, 999])
    assert len(data.val) == 0


def test_mistakes_in_parquet(tool):
    images = [encoded(picture(0))] * 2
    write_parquet("text.parquet", images, ["dog", "cat"], None)
    tool("data pack -j 0 text.parquet text").succeeded()
    assert open_pack(Path("text")).classes == ["cat", "dog"]
    tool("data pack", cut_short(Path("text.parquet")), "pack").refused("not a whole parquet")
    write_parquet("range.parquet", images, [0, 7])
    tool("data pack range.parquet pack").refused("no class: 7")
    write_parquet("captions.parquet", images, ["a", "b"], None, ("image", "caption"))
    tool("data pack captions.parquet pack").refused("none is a label")
    for name in ("train-00000-of-00003", "train-00002-of-00003"):
        write_parquet(f"part/{name}.parquet", images, [0, 1])
    tool("data pack part pack").refused("2 of the 3 files")
    assert not Path("pack").exists()
