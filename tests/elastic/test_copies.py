"""One host's copy of a run: it is replaced whole, by a newer one of the same run, or not at all."""

import io
import shutil
from pathlib import Path

import pytest

from ringdance.elastic import copies
from ringdance.runs.folder import RunFolder
from tests.support.runs import assert_bit_equal, load, snapshot


def sent(run, is_at_rest=False):
    stream = io.BytesIO()
    copies.send(Path(run), stream, is_at_rest)
    return b"Welcome to this host.\n" + stream.getvalue()


def receive(run, content):
    return copies.receive(Path(run), io.BytesIO(content))


def files(run):
    return {path: content for path, content in snapshot(run).items() if path.name != ".lock"}


@pytest.fixture
def two_states(lenet):
    """The streams of the run `run` at the steps 4 and 13."""
    lenet("--stop-after-steps 4 --out run")
    early = sent("run")
    lenet("--stop-after-steps 13 --resume run")
    return early, sent("run")


def test_a_copy_goes_on_as_the_run_does(two_states, call):
    early, late = two_states
    assert receive("copy", early)[:2] == (4, 0)
    Path("copy/notes.txt").write_text("mine")
    assert receive("copy", late) == copies.survey(Path("run")) == (13, 1, load("run")["run_id"])
    assert not Path("copy/summary.json").exists()
    for run in ("run", "copy"):
        assert not call("--resume", run).succeeded().err
    assert_bit_equal("run", "copy")
    assert Path("copy/notes.txt").read_text() == "mine"
    receive("other", sent("run", is_at_rest=True))
    assert {file.name for file in RunFolder(Path("other")).own_files()} == {
        file.name for file in RunFolder(Path("run")).own_files() if file.name != "previous.pt"
    }


def test_a_sender_on_the_same_disk_is_noticed(two_states):
    before = files("run")
    assert receive("run", two_states[1]) is None
    assert files("run") == before


def test_nothing_replaces_a_copy_but_a_whole_and_newer_one(two_states, lenet):
    early, late = two_states
    receive("copy", late)
    lenet("--out stranger")
    before, middle = files("copy"), len(late) // 3
    refusals = {
        early: "already at step 13",
        sent("stranger"): "holds another run",
        late[:middle] + bytes(64) + late[middle + 64 :]: "arrived damaged",
        late[:middle]: "unexpected end",
        late[: late.rindex(b"config.toml\0")]: "longer than",
        late.replace(b'"config.toml"', b'"../config.toml"'): "no file of a run",
        b"": "nothing was sent",
    }
    for content, cause in refusals.items():
        with pytest.raises(ValueError, match=cause):
            receive("copy", content)
        assert files("copy") == before
    folder = RunFolder(Path("copy"))
    folder.lock()
    assert copies.is_busy(folder.path)
    with pytest.raises(ValueError, match="a job is running"):
        receive("copy", late)
    folder.unlock()
    Path("mine").mkdir()
    Path("mine/config.toml").write_text("epochs = 3")
    with pytest.raises(ValueError, match="belongs to no run"):
        receive("mine", late)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(two_states):
    with Path("run/last.pt").open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(64))
    assert copies.survey(Path("run")).step == 10
    assert receive("copy", sent("run", is_at_rest=True)).step == 10
    Path("run/previous.pt").unlink()
    assert copies.survey(Path("run")) is copies.survey(Path("nowhere")) is None


def test_a_large_classifiers_files_travel_with_it(lenet, call, monkeypatch):
    monkeypatch.setattr("ringdance.training.head_state.LARGEST_INLINE_BYTES", 0)
    for steps in (3, 14):
        lenet("--enable-model-parallel --auto-resume --out run --stop-after-steps", steps)
        receive("copy", sent("run"))
    named = {e["file"] for name in ("last.pt", "best.pt") for e in load("copy", name)["head_files"]}
    assert {str(file.relative_to("copy")) for file in Path("copy").glob("head-*/*")} == named
    shutil.copytree("copy", "broken")
    Path("broken", load("copy")["head_files"][0]["file"]).write_bytes(b"cut")
    assert copies.survey(Path("broken")) is None
    for run in ("run", "copy"):
        call("--resume", run).succeeded()
    assert_bit_equal("run", "copy")
