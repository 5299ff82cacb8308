"""What `-o` may name, and what is done with it."""

import csv
import errno
import importlib.util
import io
import json
import os
import shutil
import socket
import stat
import sys
from pathlib import Path

import pytest

from ringdance import commands
from ringdance.commands import report
from ringdance.commands.outputs import writing
from ringdance.training import head_state
from tests.support.pictures import TINY
from tests.support.runs import snapshot

pytestmark = pytest.mark.usefixtures("copied", "measured")

PREDICT = "predict run data/val --format csv"
PREVIEW = f"data preview data {TINY} -j 0 --count 2"
BENCH = "bench --workers 0"
ENDINGS = {
    PREDICT: ".csv",
    "export run": ".safetensors",
    "export run/last.pt": ".pt",
    "report run --curves-only": ".html",
    PREVIEW: ".png",
    BENCH: ".json",
}
each_command = pytest.mark.parametrize(("command", "ending"), ENDINGS.items(), ids=ENDINGS.values())
ODD_NAME = "\x1b[31mred\n\x1b]0;title\a"


def files_in(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def test_no_file_of_any_run_or_pack_is_replaced(call, tool, monkeypatch):
    monkeypatch.setattr(head_state, "LARGEST_INLINE_BYTES", 0)
    call("data", TINY, "--enable-model-parallel --epochs 2 --out other").succeeded()
    shutil.copy("other/last.pt", "other/epoch-2.pt")
    shutil.copy("other/last.pt", "other/last.pt.damaged-2")
    tool("data pack -j 0 data pack").succeeded()
    Path("alias").symlink_to("other")
    before = snapshot(".")
    assert list(Path("other").glob("head-*/*")) and list(Path("other").glob("tensorboard/*"))
    for file in (*files_in("run"), *files_in("alias"), *files_in("pack")):
        for flag in ("", "--overwrite"):
            assert "--overwrite" not in tool(PREDICT, flag, "-o", file).refused("'s own").err
    tool("export run --overwrite -o", files_in(next(Path("other").glob("head-*")))[0]).refused()
    tool("export run --overwrite -o other/best.pt").refused("run's own")
    tool(BENCH, "--overwrite -o run/summary.json").refused("run's own")
    tool(BENCH, "--overwrite -o pack/ringdance-pack.json").refused("pack's own")
    assert snapshot(".") == before


def test_a_name_that_a_run_will_need_is_not_taken(tool):
    Path("run/summary.json").unlink()
    tool(BENCH, "-o run/summary.json").refused("run's own")


@each_command
def test_a_link_to_a_runs_file_is_refused(tool, command, ending):
    Path(f"link{ending}").symlink_to("run/previous.pt")
    tool(command, f"--overwrite -o link{ending}").refused("run's own")


def test_no_input_is_replaced(tool):
    shutil.copy("run/best.pt", "alone.pt")
    Path("data/val/ant/0_00.jpg").rename("stored.jpg")
    Path("data/val/ant/0_00.jpg").symlink_to("../../../stored.jpg")
    Path("flags.json").write_text("epochs = 1")
    before = snapshot(".")
    for command in (
        "export alone.pt -o data/../alone.pt",
        "predict alone.pt data/val --format csv -o alone.pt",
        "predict run stored.jpg --format csv -o stored.jpg",
        f"{PREDICT} -o stored.jpg",
        f"{PREVIEW} -o stored.jpg",
        f"{BENCH} --config flags.json -o flags.json",
    ):
        tool(command, "--overwrite").refused("is the input")
    assert snapshot(".") == before


def test_no_output_is_put_where_it_would_be_read_as_an_image(tool, small):
    Path("cats").symlink_to("data/train/cat")
    Path("data/train/bee").rename("bees")
    Path("data/train/bee").symlink_to("../../bees")
    before = snapshot("."), snapshot(small)
    for command in (
        f"{PREVIEW} -o data/train/ant/preview.png",
        f"{PREVIEW} -o data/train/ant/0_00.jpg",
        f"{PREVIEW} -o data/train/new/preview.png",
        f"{PREVIEW} -o data/val/preview.png",
        f"{PREVIEW} -o cats/preview.png",
        f"{PREVIEW} -o bees/preview.png",
        f"data preview --resume run -j 0 -o {small}/data/train/ant/preview.png",
        f"{BENCH} data -o data/train/ant/bench.json",
        f"{PREDICT} -o data/val/ant/labels.png",
    ):
        assert "--overwrite" not in tool(command).refused("would be read as one").err
    assert (snapshot("."), snapshot(small)) == before


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("export run -o run/model.safetensors", []),
        ("export run -o run/model.pt", ["run/model.pt.json"]),
        ("export run -o best.pt", ["best.pt.json"]),
        ("report run --curves-only -o run/report.html", []),
        ("predict run . -o labels.csv", []),
        ("predict run data -o metrics.jsonl", []),
        (f"{PREVIEW} -o data/preview.png", []),
        (f"{PREVIEW} -o data/train/preview.png", []),
        (f"{BENCH} data -o data/summary.json", ["data/summary.png"]),
    ],
)
def test_a_file_beside_the_inputs_is_written_and_replaced(tool, command, written):
    before = set(Path().rglob("*"))
    tool(command).succeeded()
    tool(command).refused("--overwrite")
    tool(command, "--overwrite").succeeded()
    assert set(Path().rglob("*")) - before == set(map(Path, [command.split()[-1], *written]))


@each_command
def test_names_that_cannot_be_written_are_refused(tool, command, ending):
    Path(f"loop{ending}").symlink_to(f"loop{ending}")
    Path("file").touch()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"socket{ending}")
    for name, phrase in (
        ("loop", "form a loop"),
        (f"loop{ending}/out", "form a loop"),
        ("x" * 300, "too long"),
        ("x" * (250 - len(ending)), "too long"),
        (f"new/{'x' * 300}/out", "too long"),
        ("file/out", "Not a directory"),
        ("socket", "socket or a disk"),
    ):
        tool(command, "--overwrite -o", f"{name}{ending}").refused(phrase)
    assert sorted(os.listdir()) == ["data", "file", f"loop{ending}", "run", f"socket{ending}"]


@each_command
def test_a_second_writer_is_refused_and_the_firsts_file_is_whole(tool, command, ending):
    out = Path(f"out{ending}")
    with writing(out, overwrite=False) as first:
        first.write(b"first")
        first.flush()
        tool(command, "-o", out).refused("Another job is writing")
        first.write(b" writer")
    assert out.read_text() == "first writer"
    assert sorted(os.listdir()) == ["data", out.name, "run"]


def test_a_pipe_is_written_into(tool):
    os.mkfifo("pipe")
    assert "--overwrite" not in tool(PREDICT, "-o pipe").refused("No program reads").err
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        tool(PREDICT, "-o pipe").succeeded()
        assert reader.read() == tool(PREDICT).succeeded().out
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize(
    ("command", "pipe"),
    [("export run -o out.pt", "out.pt.json"), (f"{BENCH} -o out.json", "out.json")],
)
def test_a_pair_of_files_takes_no_pipe(tool, command, pipe):
    os.mkfifo(pipe)
    for flag in ("", "--overwrite"):
        assert "--overwrite" not in tool(command, flag).refused("needs regular files").err
    assert Path(pipe).is_fifo()


def test_a_device_is_written_into_and_stays(tool):
    try:
        os.mknod("null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        Path("null").write_bytes(b"")
    except PermissionError:
        pytest.skip("this user may not make a device here")
    for flag in ("", "--overwrite"):
        tool("predict run data/val -o null", flag).succeeded()
    assert Path("null").is_char_device()


def test_a_link_to_a_redirected_descriptor_is_written_through(tool):
    """As /dev/stdout is after a shell's >>."""
    with open("log", "a") as log:
        print("earlier", file=log, flush=True)
        Path("stdout").symlink_to(f"/proc/self/fd/{log.fileno()}")
        tool(PREDICT, "--overwrite -o stdout").succeeded()
    assert Path("stdout").is_symlink()
    assert Path("log").read_text() == "earlier\n" + tool(PREDICT).succeeded().out


def test_bench_without_matplotlib_leaves_no_older_plot(tool, monkeypatch):
    tool(BENCH).succeeded()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "only bench.json" in tool(BENCH, "--overwrite").succeeded().err
    assert sorted(os.listdir()) == ["bench.json", "data", "run"]


def test_rows_keep_names_exactly_except_on_a_terminal(tool, monkeypatch):
    picture = Path(shutil.copy("data/val/ant/0_00.jpg", f"{ODD_NAME}.jpg"))
    piped = tool("predict run --format csv", picture).succeeded().out
    assert [row["path"] for row in csv.DictReader(io.StringIO(piped))] == [picture.name]
    line = tool("predict run --format jsonl", picture).succeeded().out
    assert json.loads(line)["path"] == picture.name
    tool("predict run -o labels.csv", picture).succeeded()
    assert Path("labels.csv").read_text() == piped
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for form in ("csv", "jsonl", "table"):
        rows = tool("predict run --format", form, picture).succeeded().out.splitlines()
        assert "red\\n" in rows[-1]
        assert all(row.isprintable() for row in rows)


def test_rows_that_a_full_disk_does_not_take_are_an_error(tool, monkeypatch):
    class FullDisk(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    redirected = io.TextIOWrapper(io.BufferedWriter(FullDisk()))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", redirected)
        tool(PREDICT).refused("No space left", code=1)
    with pytest.raises(OSError, match="No space left"):
        redirected.close()


def test_names_in_messages_stay_on_their_line(tool):
    run, shown = Path("run").rename(ODD_NAME), ascii(ODD_NAME)[1:-1]
    assert f"validating {shown}/best.pt" in tool("report", run).succeeded().err
    assert f"{shown}/best.pt at" in tool("predict", run, "data/val").succeeded().err
    assert f"Wrote {shown}/m.pt and" in tool("export", run, "-o", run / "m.pt").succeeded().out
    tool("export", run, "-o", run / "m.pt").refused(f"{shown}/m.pt exists")


@pytest.mark.parametrize(
    "words", [["export", "run", "-o", "m.pt", ODD_NAME], ["predict", "--top-k", ODD_NAME]]
)
def test_the_parsers_errors_pass_no_control_codes(capsys, words):
    with pytest.raises(SystemExit):
        commands.main(words)
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert ascii(ODD_NAME)[1:-1] in last_line
    assert "error: " in last_line


@pytest.mark.parametrize(
    ("error", "phrase"),
    [
        (PermissionError(errno.EACCES, "Permission denied", "a\nb"), r"a\nb cannot be used"),
        (OSError(errno.EIO, "Input/output error"), "Input/output error"),
        (MemoryError(), "memory has run out"),
        (RecursionError(), "nested too deeply"),
    ],
)
def test_an_error_that_escapes_a_tool_ends_in_a_message(tool, monkeypatch, error, phrase):
    def fail(_):
        raise error

    monkeypatch.setattr(report, "run", fail)
    tool("report run").refused(phrase, code=1)


def test_a_bug_keeps_its_traceback(tool, monkeypatch):
    monkeypatch.setattr(report, "run", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tool("report run")
