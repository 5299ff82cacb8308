"""That `data pack` never harms its inputs, the pack that it replaces, or a user's files."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ringdance.data.files.file_list import FileReader
from ringdance.data.packs import packer
from ringdance.data.packs.manifest import open_pack
from tests.data.test_packs import contents, write_parquet
from tests.support.pictures import encoded, picture, write_classes, write_splits
from tests.support.runs import snapshot
from utils import open_locked


@pytest.fixture
def pack(tool):
    write_splits("data", 2, 1, size=(40, 30))
    tool("data pack -j 0 data pack").succeeded()
    return Path("pack")


@pytest.fixture
def written(monkeypatch):
    """The names of the shards that are written. The disk is full at the second."""
    names, write_shard = [], packer.write_shard

    def until_full(task):
        names.append(task.path.name)
        if len(names) == 2:
            raise OSError(28, "No space left on device")
        return write_shard(task)

    monkeypatch.setattr(packer, "write_shard", until_full)
    return names


def test_the_target_is_no_input_and_lies_in_none(tool, pack):
    Path("alias").symlink_to("pack")
    Path("cats").symlink_to("data/train/cat")
    write_parquet("hub/train.parquet", [encoded(picture(0))] * 2, [0, 1])
    before = snapshot(".")
    for arguments in (
        "pack/ringdance-pack.json pack",
        "alias/ringdance-pack.json data/../pack",
        "pack alias",
        "pack pack/inner",
        "data data/pack",
        "data cats/pack",
        "hub hub/pack",
        "--train-dir data/train data/train/pack",
        "--train-dir data/train --val-dir data/val data/val/pack",
        "pack/train-000000.tar pack",
        "--train-dir alias/train-000000.tar pack",
        "data --val-dir pack/val-000000.tar pack",
        "data --val-labels pack/_info.json pack",
    ):
        *inputs, target = arguments.split()
        tool("data pack -j 0 --short-side 16 --overwrite", inputs, "-o", target).refused("input")
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("link", "destination", "target"),
    [
        ("data/train/ant/linked.jpg", "pack/train-000000.tar", "pack"),
        ("data/train/dog", "pack", "pack"),
        ("data/train/dog", "new", "new"),
        ("data/val/ant/more", "elsewhere", "elsewhere/new"),
    ],
)
def test_no_link_in_the_data_leads_into_the_target(tool, pack, link, destination, target):
    Path("elsewhere").mkdir()
    Path(link).symlink_to(Path(destination).absolute())
    before = contents(pack)
    tool("data pack -j 0 --overwrite data", target).refused("through the link", link)
    assert contents(pack) == before


def test_a_pack_of_links_does_not_replace_the_pack_behind_them(tool, pack):
    Path("links").mkdir()
    for file in pack.iterdir():
        Path("links", file.name).symlink_to(file.absolute())
    tool("data pack -j 0 --short-side 16 --overwrite links pack").refused("would be replaced")
    assert len(open_pack(Path("links")).train) == 6


def test_an_input_that_is_not_replaced_may_lie_in_the_target(tool, pack):
    shutil.move("data", "pack/originals")
    tool("data pack -j 0 --short-side 16 --overwrite pack/originals pack").succeeded()
    assert "16 px" in open_pack(pack).notes[0]
    assert len(list(pack.glob("originals/*/*/*.jpg"))) == 9


def test_a_refused_repack_leaves_the_old_pack_and_nothing_else(tool, pack):
    before = contents(pack)
    for file in Path("data/val").glob("*/*"):
        file.write_text("no picture")
    tool("data pack -j 0 --short-side 16 --overwrite data pack").refused("are broken")
    assert contents(pack) == before
    assert not Path("pack/.repacking").exists()


def test_an_interrupted_repack_is_named_and_continued(tool, pack, written):
    repack = "data pack -j 0 --short-side 16 --overwrite data"
    tool(repack, pack).refused("No space left", "pack/.repacking keeps", code=1)
    assert "All 9 images" in tool("data check -j 0 pack").succeeded().out
    assert "pack/.repacking keeps" in tool("data pack -j 0 data pack").succeeded().err
    assert "1 shard(s) are from an earlier try" in tool(repack, pack).succeeded().out
    assert written == ["train-000000.tar", "val-000000.tar", "val-000000.tar"]
    tool(repack, "fresh").succeeded()
    assert contents(pack) == contents("fresh")


def test_an_interrupted_repack_with_other_settings_is_not_mixed_in(tool, pack, written):
    tool("data pack -j 0 --short-side 16 --overwrite data pack").refused(code=1)
    for target in ("pack", "fresh"):
        tool("data pack -j 0 --short-side 20 --overwrite data", target).succeeded()
    assert contents(pack) == contents("fresh")


def test_an_unfinished_pack_of_the_first_release_is_continued(tool, pack, written):
    """Its marker has the name that the first release gives for this data and these settings."""
    shard = (pack / "train-000000.tar").read_bytes()
    extents = sorted(open_pack(pack).train.extents.tolist())
    Path("begun/.unfinished").mkdir(parents=True)
    marker = "f3decdcf723d8b7c3e71d6ca5980f2902ad8786187ae88aa3d94991eff591709"
    Path("begun/.unfinished", marker).touch()
    Path("begun/train-000000.tar").write_bytes(shard)
    Path("begun/.val-000000.tar.partial").write_bytes(b"cut short")
    record = [len(shard), hashlib.sha256(shard).hexdigest(), extents, {}]
    Path("begun/.unfinished/train-000000.tar.json").write_text(json.dumps(record))
    tool("data pack -j 0 data begun").succeeded()
    assert written == ["val-000000.tar"]
    assert contents("begun") == contents(pack)


def test_overwrite_removes_the_old_packs_files_and_no_others(tool, pack):
    Path("pack/train-000001.tar").write_text("mine")
    write_classes("larger", 33, ("ant", "bee"), size=(16, 16))
    tool("data pack -j 0 --overwrite larger pack").refused("train-000001.tar is no part")
    tool("data pack -j 0 --overwrite data/train pack").succeeded()
    assert Path("pack/train-000001.tar").read_text() == "mine"
    assert not Path("pack/val-000000.tar").exists()


def test_a_pack_with_a_damaged_manifest_is_made_again(tool, pack):
    before = contents(pack)
    Path("pack/ringdance-pack.json").write_text("{")
    tool("data pack -j 0 data pack").refused("--overwrite")
    tool("data pack -j 0 --overwrite data pack").succeeded()
    assert contents(pack) == before


def test_targets_that_cannot_be_written_are_refused(tool, pack):
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    for target in ("loop", "loop/pack"):
        tool("data pack data", target).refused("form a loop")
    for target in ("x" * 300, f"new/{'x' * 300}"):
        tool("data pack data", target).refused("too long")
    tool("data pack data pipe").refused("is no pack")
    with open_locked(pack / ".lock"):
        tool("data pack --overwrite data pack").refused("Another job")


def test_an_image_too_long_for_a_jpeg_is_stored_as_it_is(tool):
    write_classes("data", 1)
    strip = Path("data/ant/00.png")
    Image.new("RGB", (100_000, 10), "red").save(strip)
    assert not tool("data pack -j 0 --short-side 8 data pack").succeeded().err
    assert FileReader().read(open_pack(Path("pack")).train.location(0)) == strip.read_bytes()


def test_names_in_messages_stay_on_their_line_and_lose_their_control_codes(tool):
    write_classes("data", 2)
    Path("data/ant/\x1b[31mred\n\x1b]0;title\a.jpg").write_text("no picture")
    outcome = tool("data pack -j 0 data", Path("two\nlines")).succeeded()
    assert r"\x1b[31mred\n\x1b]0;title\x07.jpg is broken" in outcome.err
    assert r"two\nlines: 7 training" in outcome.out
