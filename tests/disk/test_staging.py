"""Files that are replaced alone or together, and paths that are compared."""

import errno
import os
from pathlib import Path

import pytest

from ringdance.disk.paths import lies_within, refuse_overlap
from ringdance.disk.staging import Staging
from tests.support.file_faults import FAULTS, after_each_fault
from utils import Busy, UserError, atomic_write, say

OLD = {"a": "old a", "sub/b": "old b", "linked": "old target", "gone": "old", "mine": "mine"}
NEW = {"a": "new a", "sub/b": "new b", "linked": "new", "deep/added": "new", "mine": "mine"}


def seen():
    """What any program would read."""
    return {name: Path("out", name).read_text() for name in OLD | NEW if Path("out", name).exists()}


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / name) as file:
            file.write(text.encode())


@pytest.fixture
def old():
    write(Path("out"), OLD)
    Path("out/linked").rename("target")
    Path("out/linked").symlink_to("../target")


def replace():
    staging = Staging(Path("out"))
    try:
        write(staging.begin(), {name: text for name, text in NEW.items() if name != "mine"})
        staging.publish(obsolete=[Path("out/gone")])
    except OSError as error:
        say(f"error: {error}")
        return 1
    return 0


@pytest.mark.parametrize("fault", FAULTS)
def test_files_are_all_old_or_all_new_after_any_fault(old, fault):
    states = []
    for ending in after_each_fault(replace, fault):
        states.append(seen())
        assert seen() in (OLD, NEW), ending
        Staging(Path("out")).discard()
        assert seen() == states[-1], ending
        assert {path.name for path in Path("out").rglob("*") if path.is_symlink()} <= {"linked"}
        assert Path("target").read_text() == "old target"
    assert OLD in states
    assert NEW in states
    assert seen() == NEW
    assert sorted(os.listdir("out")) == ["a", "deep", "linked", "mine", "sub"]


@pytest.mark.parametrize("lacking", ["symlink_to", "hardlink_to"])
def test_files_are_replaced_where_there_are_no_links(old, monkeypatch, lacking):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, lacking, refuse)
    assert replace() == 0
    assert seen() == NEW
    assert not Path("out/.ringdance-staging").exists()


def test_a_second_writer_is_refused_and_leaves_the_first_alone():
    Path(".file.partial").write_text("what a killed writer has left")
    with atomic_write(Path("file")) as first:
        first.write(b"first")
        first.flush()
        with pytest.raises(Busy), atomic_write(Path("file")) as second:
            second.write(b"second")
    assert Path("file").read_text() == "first"
    assert os.listdir() == ["file"]


def test_a_path_lies_within_a_folder_under_any_spelling_or_link():
    Path("data/cats").mkdir(parents=True)
    Path("data/cats/1.jpg").touch()
    Path("alias").symlink_to("data/cats")
    Path("data/way-out").symlink_to("../elsewhere")
    Path("loop").symlink_to("loop")
    inside = ["data", "data/new/deep", "alias/x", "alias/..", "other/../data/x", "data/way-out"]
    for path in inside:
        assert lies_within(Path(path), Path("data").absolute()), path
    for path in ["data-2", ".", "alias/../..", "loop", "loop/x", "x" * 300]:
        assert not lies_within(Path(path), Path("data")), path
    Path("copy.jpg").hardlink_to("data/cats/1.jpg")
    with pytest.raises(UserError, match=r"copy\.jpg is the input"):
        refuse_overlap(Path("copy.jpg"), [Path("alias/1.jpg")], "Name another.")
