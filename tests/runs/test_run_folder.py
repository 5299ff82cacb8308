"""What a call may replace in its folder, and which best.pt a resumed run has."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from ringdance.runs import checkpoint_file, open_checkpoint
from ringdance.training.step import TrainStep
from tests.support.launch import mpirun, on_ranks
from tests.support.pictures import write_classes
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    before_each_step,
    load,
    records,
    snapshot,
    summary,
    train,
)
from tests.training.test_faults import flip_a_byte
from tests.training.test_resume import score_in_turn
from tests.training.test_sharded_runs import treat_the_head_as_large


def run_out_of_memory(*_):
    raise MemoryError


def best_of(run):
    progress = load(run, "best.pt")["progress"]
    assert summary(run)["best_top1"] == progress["val"]["top1"]
    return progress["step"], progress["val"]["top1"]


def test_an_overwrite_that_fails_at_its_start_leaves_the_old_run(call, lenet, cifar, monkeypatch):
    lenet("--out run")
    before = snapshot("run")
    failed = call(cifar, "-a lenet --out run --overwrite --classifier-std 1e39")
    failed.refused("Nothing in run was overwritten", code=1)
    assert "last good checkpoint" not in failed.err
    assert snapshot("run") == before
    monkeypatch.setattr(TrainStep, "step", run_out_of_memory)
    call(cifar, "-a lenet --out run --overwrite").refused("memory", "Nothing in run", code=1)
    call("--resume run/previous.pt --lr 1").refused("memory", code=1)
    assert snapshot("run") == before


def test_ctrl_c_before_the_first_step_of_an_overwrite_leaves_the_old_run(call, lenet, cifar):
    lenet("--out run")
    before = snapshot("run")
    with before_each_step(lambda *_: signal.raise_signal(signal.SIGINT)), pytest.raises(SystemExit):
        call(cifar, "-a lenet --out run --overwrite")
    assert snapshot("run") == before


def test_a_users_hidden_folders_stay(lenet):
    notes = Path("project/.staging/notes.txt")
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    lenet("--out project --stop-after-steps 1")
    assert notes.read_text() == "mine"


def overwrite_with_a_failing_rank(group, data):
    step = TrainStep.step

    def fail_after(*arguments):
        outcome = step(*arguments)
        if group.rank == 1:
            raise MemoryError
        return outcome

    train(group, data, "-a lenet --out gossip --overwrite --strategy gossip --stop-after-steps 2")
    TrainStep.step = fail_after
    train(group, data, "-a lenet --out run --overwrite")


@pytest.mark.slow
def test_the_old_run_stays_unless_every_rank_gets_through_a_step(lenet, cifar):
    lenet("--out run")
    shutil.copytree("run", "gossip")
    before = snapshot("run")
    assert on_ranks(mpirun(2), overwrite_with_a_failing_rank, cifar).code != 0
    assert summary("gossip")["steps"] == 2
    assert before.items() <= snapshot("run").items()


def test_a_users_summary_is_replaced_only_when_asked(call, lenet, cifar):
    lenet("--out run --stop-after-steps 1")
    Path("mine").mkdir()
    for command in ([cifar, "-a lenet --stop-after-steps 1"], ["-e --resume run"]):
        Path("mine/summary.json").write_text('{"my": "results"}')
        call(command, "--out mine").refused("summary.json", "--overwrite")
        assert summary("mine") == {"my": "results"}
        call(command, "--out mine --overwrite").succeeded()
        assert summary("mine")["steps"] == 1
        shutil.rmtree("mine")
        Path("mine").mkdir()
    shutil.copytree("run", "other")
    call("-e --resume run --out other --overwrite").refused("already holds a run")


def test_no_run_replaces_what_it_reads(call, lenet, cifar):
    lenet("--out run")
    Path("mine").mkdir()
    Path("mine/config.toml").write_text("# My notes\nepochs = 1\n")
    Path("alias").symlink_to("run")
    Path("weights.pt").symlink_to("run/best.pt")
    before = snapshot(".")
    for flags in (
        "--weights run --out alias",
        "--weights weights.pt --out run",
        "--weights alias/last.pt --out run/../run",
        "--config mine/config.toml --out mine",
    ):
        call(cifar, "-a lenet --overwrite", flags).refused("would replace it", "another --out")
    assert snapshot(".") == before
    call("--config run/config.toml --out run --overwrite --stop-after-steps 1").succeeded()


def test_no_run_is_written_among_its_images(call, tool, own_photos):
    tool("data pack", own_photos, "pack").succeeded()
    Path("alias").symlink_to(own_photos / "val")
    before, flags = snapshot("."), "-a lenet --image-size 32 -b 4 -j 0 --stop-after-steps 1"
    for data, out in (("photos", "photos/train"), ("photos", "alias/run"), ("pack", "pack/run")):
        call(data, flags, "--out", out).refused("the input", "outside the data")
    assert snapshot(".") == before
    call("photos", flags, "--out photos/run").succeeded()


def test_nor_among_images_that_are_small_enough_for_memory(call):
    write_classes("small", 12, size=(32, 32))
    call("small -a lenet -b 4 --out small/run").refused("the input", "outside the data")


def test_paths_that_lead_nowhere_get_a_message(call, lenet, cifar):
    Path("loop").symlink_to("loop")
    os.mkfifo("fifo")
    call(cifar, "-a lenet --out", "x" * 300).refused("too long")
    call(cifar, "-a lenet --out loop").refused("leads nowhere")
    call(cifar, "-a lenet --out loop/run").refused("loop/run")
    call("loop -a lenet --out run").refused("loop")
    for name in ("loop", "fifo", "x" * 300):
        call("--resume", name).refused(name)
    assert sorted(os.listdir()) == ["fifo", "loop"]


def test_a_branch_gets_no_model_from_the_other_runs_future(call, lenet, monkeypatch):
    score_in_turn(monkeypatch, 40, 80, 99, 70)
    lenet("--out first --epochs 3")
    before = snapshot("first")
    assert not call("--resume first/previous.pt --out second --lr 0").succeeded().err
    assert best_of("second") == (20, 80)
    assert_close(load("second", "best.pt")["model"], load("first", "previous.pt")["model"], 0)
    assert load("second", "best.pt").keys() == load("first", "best.pt").keys()
    assert [record["val"]["top1"] for record in records("second", "epoch")] == [40, 80, 70]
    assert snapshot("first") == before


def test_a_branch_says_when_its_best_model_is_gone(call, lenet, monkeypatch):
    score_in_turn(monkeypatch, 80, 60, 99, 70)
    lenet("--out first --epochs 3")
    warning = call("--resume first/previous.pt --out second").succeeded().err
    assert "first/best.pt is from step 30" in warning
    assert "scored 80.00% is not available" in warning
    assert best_of("second") == (30, 70)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(("name", "flags"), [("last.pt", ""), ("latest.pt", "--overwrite")])
def test_a_link_to_a_checkpoint_resumes_its_run(call, lenet, link, name, flags):
    lenet("--out unbroken")
    lenet("--out run --stop-after-steps 12")
    link(Path(name), "run/last.pt")
    call("--resume", name, "--out run", flags).succeeded()
    assert_bit_equal("run", "unbroken")
    assert best_of("run") == best_of("unbroken")


def test_a_link_brings_its_runs_files_to_another_folder(call, tool, lenet, photos, monkeypatch):
    treat_the_head_as_large(monkeypatch.setattr)
    lenet("--out run --stop-after-steps 12")
    Path("latest.pt").symlink_to("run/last.pt")
    tool("predict latest.pt", photos / "val", "-j 0").succeeded()
    call("--resume latest.pt --out other --stop-after-steps 13").succeeded()
    shutil.rmtree("run")
    call("-e --resume other/best.pt").succeeded()
    assert len(records("other", "epoch")) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda p: os.truncate(p, 1000), flip_a_byte, Path.unlink],
    ids=["cut", "flipped", "deleted"],
)
def test_a_resume_restores_a_damaged_best_model(call, lenet, monkeypatch, damage):
    score_in_turn(monkeypatch, 80, 70)
    lenet("--out run")
    best = load("run", "best.pt")
    damage(Path("run/best.pt"))
    was_kept = Path("run/best.pt").exists()
    assert ("run/best.pt is" in call("--resume run").succeeded().err) or not was_kept
    assert best_of("run") == (10, 80)
    assert_close(load("run", "best.pt")["model"], best["model"], 0)
    assert Path("run/best.pt.damaged").exists() == was_kept


def test_the_best_score_is_that_of_a_model_which_exists(call, tool, lenet, monkeypatch):
    score_in_turn(monkeypatch, 90, 50, 60, 55)
    lenet("--out run --epochs 4 --stop-after-steps 32")
    Path("run/best.pt.damaged").write_text("from an earlier fault")
    os.truncate("run/best.pt", 1000)
    warning = call("--resume run").succeeded().err
    assert "scored 90.00% is not available" in warning
    assert best_of("run") == (30, 60)
    assert Path("run/best.pt.damaged").read_text() == "from an earlier fault"
    assert "60.00%" in tool("runs .").succeeded().out


def test_another_runs_best_model_is_kept_aside(call, lenet, monkeypatch):
    score_in_turn(monkeypatch, 99, 99, 10, 20)
    lenet("--out other")
    lenet("--out run --stop-after-steps 10")
    foreign = Path(shutil.copy("other/best.pt", "run")).read_bytes()
    assert "from another run" in call("--resume run").succeeded().err
    assert best_of("run") == (20, 20)
    assert Path("run/best.pt.other").read_bytes() == foreign


def test_a_lone_checkpoint_claims_no_score_that_it_has_no_model_for(call, lenet, monkeypatch):
    score_in_turn(monkeypatch, 80, 30)
    lenet("--out run --stop-after-steps 12")
    shutil.copy("run/last.pt", "copy.pt")
    assert "without its run's best.pt" in call("--resume copy.pt --out new").succeeded().err
    assert best_of("new") == (20, 30)


@pytest.mark.parametrize("name", ["best.pt", "last.pt"])
@pytest.mark.parametrize("function", ["open_file", "open_zip"])
def test_a_failed_read_is_no_damage(call, lenet, monkeypatch, name, function):
    lenet("--out run")
    before, read = snapshot("run"), getattr(checkpoint_file, function)

    def fail(*arguments):
        if arguments[-1].name == name:
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(*arguments)

    monkeypatch.setattr(checkpoint_file, function, fail)
    call("--resume run --epochs 3").refused(name, "Stale file handle")
    assert snapshot("run") == before


def test_damage_to_the_best_models_classifier_is_noticed(call, lenet, monkeypatch):
    treat_the_head_as_large(monkeypatch.setattr)
    score_in_turn(monkeypatch, 90, 50, 60)
    lenet("--out run --epochs 3")
    flip_a_byte(Path("run", load("run", "best.pt")["head_files"][0]["file"]))
    assert "fails its checksum" in call("--resume run").succeeded().err
    assert best_of("run") == (30, 60)


@pytest.mark.parametrize("moment", ["before loading", "after loading"])
def test_a_reader_gets_a_whole_classifier_while_the_run_saves(
    call, tool, lenet, photos, monkeypatch, moment
):
    treat_the_head_as_large(monkeypatch.setattr)
    lenet("--out early --stop-after-steps 4")
    lenet("--out late --stop-after-steps 13")
    read = open_checkpoint.read_checkpoint

    def save_meanwhile():
        if Path("next").exists():
            shutil.rmtree("live")
            Path("next").rename("live")

    def read_slowly(path):
        if moment == "before loading":
            save_meanwhile()
        content = read(path)
        save_meanwhile()
        return content

    monkeypatch.setattr(open_checkpoint, "read_checkpoint", read_slowly)
    expected = "late" if moment == "before loading" else "early"
    for reader in (
        lambda run: tool("predict -j 0", f"{run}/last.pt", photos / "val").succeeded().out,
        lambda run: call("-e --resume", run).succeeded().out.partition("evaluated")[2],
    ):
        shutil.copytree("early", "live")
        shutil.copytree("late", "next")
        assert reader("live") == reader(expected)
        shutil.rmtree("live")


def test_a_checkpoint_with_a_wrong_part_is_refused_by_that_part(call, tool, lenet, photos):
    lenet("--out run --stop-after-steps 12")
    saved = load("run")
    outside = {"key": ["model", "w"], "rows": [0, 1], "file": "../x", "bytes": 1, "crc32": 1}
    for key, value in (
        ("progress", None),
        ("progress", saved["progress"] | {"global_batch_size": 0}),
        ("progress", saved["progress"] | {"val": {"top1": "x"}}),
        ("classes", 10),
        ("preprocessing", {}),
        ("settings", []),
        ("model", {"weight": "x"}),
        ("head_files", [outside]),
    ):
        torch.save(saved | {key: value}, "changed.pt")
        call("--resume changed.pt").refused("changed.pt", key)
        tool("predict changed.pt", photos).refused("changed.pt", key)
    torch.save({key: value for key, value in saved.items() if key != "ranks"}, "changed.pt")
    call("--resume changed.pt").refused("changed.pt", "ranks")


def test_lack_of_memory_does_not_make_a_checkpoint_count_as_damaged(call, lenet, monkeypatch):
    lenet("--out run")
    before = snapshot("run")
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    refused = call("--resume run").refused("run/last.pt", "does not fit in memory")
    assert "damaged" not in refused.err
    assert snapshot("run") == before
