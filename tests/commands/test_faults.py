"""Each writing command, killed or failed at each of its operations on files."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest

from ringdance import commands
from ringdance.bench import plots
from ringdance.data.packs.manifest import open_pack, read_manifest
from ringdance.data.packs.preload import copy_folder, preload
from ringdance.reports import page
from tests.support.file_faults import COMMAND_FAULTS, after_each_fault
from tests.support.launch import Outcome
from tests.support.pictures import TINY
from utils import UserError, say

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("fault", COMMAND_FAULTS)]
OLD = b"an earlier result"
LINES = {
    "labels.csv": "predict {run} {data}",
    "model.safetensors": "export {run}",
    "model.pt": "export {run}",
    "report.html": "report {run} --curves-only",
    "preview.png": f"data preview {{data}} {TINY} -j 0 --seed 1 --count 2",
    "bench.json": "bench --workers 0",
}


def seen(folder):
    """The content of each visible file, as any program would read it."""
    return {file.name: content_of(file) for file in Path(folder).glob("[!.]*") if file.exists()}


def content_of(file):
    content = file.read_bytes()
    if file.suffix == ".safetensors" and content != OLD:
        # Its header lists the metadata in any order.
        end = 8 + int.from_bytes(content[:8], "little")
        return json.loads(content[8:end]), content[end:]
    return content


def command_of(words):
    return functools.partial(commands.main, Outcome.words([words]))


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing would take most of the time, and touches no file."""
    monkeypatch.setattr(page, "draw_charts", lambda runs: [])
    monkeypatch.setattr(plots, "draw", lambda results, file: file.write(repr(results).encode()))


@pytest.mark.usefixtures("measured", "undrawn")
@pytest.mark.parametrize(
    ("name", "replaces"),
    [
        *((name, True) for name in LINES),
        ("model.pt", False),
        *(
            pytest.param(name, False, marks=pytest.mark.long)
            for name in LINES
            if name != "model.pt"
        ),
    ],
)
def test_an_output_is_the_old_or_the_new_one(tool, small, fault, name, replaces):
    line = LINES[name].format(run=small / "run", data=small / "data") + f" -o out/{name}"
    tool(line).succeeded()
    new = seen("out")
    if replaces:
        for file in new:
            Path("out", file).write_bytes(OLD)
    else:
        shutil.rmtree("out")
    old = seen("out")
    for ending in after_each_fault(command_of([line, "--overwrite" * replaces]), fault):
        assert seen("out") in (old, new), ending
        assert seen("out") == new or ending.code != 0, ending
        # Where no file is to be seen, the same command must not ask for --overwrite.
        tool(line, "--overwrite" * bool(seen("out"))).succeeded()
        assert seen("out") == new, ending
        assert sorted(os.listdir("out")) == sorted(new), ending


def is_usable(pack):
    try:
        open_pack(Path(pack))
    except UserError:
        return False
    return True


def test_a_new_pack_is_refused_or_whole_and_is_continued(tool, small, fault):
    line = ["data pack -j 0", small / "data", "pack"]
    tool(line).succeeded()
    whole = seen("pack")
    shutil.rmtree("pack")
    for ending in after_each_fault(command_of(line), fault):
        assert seen("pack") == whole or not is_usable("pack"), ending
        tool(line).succeeded()
        assert seen("pack") == whole, ending
        assert sorted(os.listdir("pack")) == sorted([".lock", *whole]), ending


def test_a_repack_leaves_the_old_or_the_new_pack(tool, small, fault):
    """The new pack has no validation shard, so the old one's has to go with the rest."""
    line = ["data pack -j 0 --short-side 16 --overwrite", small / "data/train", "pack"]
    tool(line).succeeded()
    new = seen("pack")
    tool("data pack -j 0 --overwrite", small / "data", "pack").succeeded()
    old, states = seen("pack"), []
    for ending in after_each_fault(command_of(line), fault):
        states.append(seen("pack"))
        assert seen("pack") in (old, new) and is_usable("pack"), ending
        tool(line).succeeded()
        assert seen("pack") == new, ending
        assert sorted(os.listdir("pack")) == sorted([".lock", *new]), ending
    assert old in states and new in states


def test_a_local_copy_has_whole_shards_and_is_completed(tool, small, fault):
    tool("data pack -j 0", small / "data", "pack").succeeded()
    manifest = read_manifest(Path("pack"))
    copy = copy_folder(manifest, Path("local"))
    shards = {name: content for name, content in seen("pack").items() if name.endswith(".tar")}

    def command():
        try:
            preload(Path("pack"), manifest, Path("local"))
        except UserError as error:
            say(f"error: {error}")
            return 2
        return 0

    for ending in after_each_fault(command, fault):
        assert seen(copy).items() <= shards.items(), ending
        assert command() == 0
        assert seen(copy) == shards, ending
        assert not list(copy.glob("*.partial")), ending
