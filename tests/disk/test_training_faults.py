"""The trainer, killed or failed at each of its file operations."""

import tomllib
from pathlib import Path

import pytest

import main
from ringdance.runs.open_checkpoint import open_checkpoint
from tests.support.cifar_files import write_cifar
from tests.support.file_faults import COMMAND_FAULTS, after_each_fault
from tests.support.launch import Outcome
from tests.support.runs import assert_bit_equal, assert_close, load, records, snapshot, summary
from tests.training.test_sharded_runs import treat_the_head_as_large

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("fault", COMMAND_FAULTS)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The flags of a run with one step in an epoch."""
    data = write_cifar(tmp_path_factory.mktemp("tiny"), 20, 10)
    return [data, "-a lenet -b 20 --cpu-kernels off"]


def command(*arguments):
    return lambda: main.main(Outcome.words(arguments))


def visible(run):
    """A run's files by name, apart from the hidden ones and the classifier's."""
    files = {path.relative_to(run): content for path, content in snapshot(run).items() if content}
    return {
        name: content for name, content in files.items() if not str(name).startswith((".", "head-"))
    }


def whole_checkpoints(run):
    """By name. They all load, with their classifiers, and are of the run in config.toml."""
    found = {}
    for file in Path(run).glob("*.pt"):
        if file.exists():
            opened = open_checkpoint(file)
            opened.head_files.verify(opened.content.get("head_files", ()))
            opened.head_files.close()
            config = tomllib.loads(Path(run, "config.toml").read_text())
            assert opened.content["settings"]["seed"] == config["seed"]
            found[file.name] = opened
    return found


def assert_tidy(run):
    hidden = {path.name for path in Path(run).rglob(".*")}
    assert hidden == {".lock"}
    assert not any(path.is_symlink() for path in Path(run).rglob("*"))
    assert len(list(Path(run, "tensorboard").iterdir())) == 1


def test_overwriting_leaves_the_old_run_or_the_new(call, tiny, fault, monkeypatch):
    treat_the_head_as_large(monkeypatch.setattr, piece_values=10**6)
    call(tiny, "--epochs 1 --seed 1 --out run").succeeded()
    old, seeds = visible("run"), set()
    for ending in after_each_fault(
        command(tiny, "--epochs 1 --seed 2 --out run --overwrite"), fault
    ):
        checkpoints = whole_checkpoints("run")
        seed = checkpoints["last.pt" if "last.pt" in checkpoints else "previous.pt"].content[
            "settings"
        ]["seed"]
        if seed == 1:
            assert visible("run") == old, ending
        else:
            assert not visible("run").items() & old.items(), ending
        seeds.add(seed)
    assert seeds == {1, 2}
    assert_tidy("run")


def test_a_branch_appears_with_its_best_model_and_records(call, tiny, fault):
    call(tiny, "--epochs 2 --out first --stop-after-steps 1").succeeded()
    before = snapshot("first")
    branch = command("--resume first --out second --auto-resume --stop-after-steps 1")
    for ending in after_each_fault(branch, fault):
        if whole_checkpoints("second"):
            assert records("second") == records("first"), ending
            assert_close(load("second", "best.pt")["model"], load("first", "best.pt")["model"], 0)
        assert branch() == 0, ending
        assert whole_checkpoints("second").keys() == {"last.pt", "best.pt"}, ending
        assert records("second") == records("first"), ending
        assert_tidy("second")
        assert snapshot("first") == before


def test_a_resumed_run_goes_on_to_the_same_end(call, tiny, fault):
    call(tiny, "--epochs 2 --out unbroken").succeeded()
    call(tiny, "--epochs 2 --out run --stop-after-steps 1").succeeded()
    Path("run/best.pt").write_text("damaged")
    for ending in after_each_fault(command("--resume run"), fault):
        call("--resume run").succeeded()
        # A record that cannot be appended is worth a warning, but not the run.
        if "Metrics cannot be written" not in ending.output:
            assert_bit_equal("run", "unbroken")
        assert_close(load("run")["model"], load("unbroken")["model"], 0)
        assert_close(load("run", "best.pt")["model"], load("unbroken", "best.pt")["model"], 0)
        assert Path("run/best.pt.damaged").read_text() == "damaged", ending
        assert_tidy("run")


def test_an_evaluation_leaves_the_old_summary_or_the_new(call, tiny, fault):
    call(tiny, "--epochs 1 --out run").succeeded()
    call("-e --resume run/previous.pt --out scored").succeeded()
    for ending in after_each_fault(command("-e --resume run --out scored"), fault):
        assert summary("scored")["steps"] == int(ending.code == 0), ending
    assert summary("scored")["steps"] == 1
