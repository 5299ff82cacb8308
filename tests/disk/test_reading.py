"""Bounded reads, the kinds of file that they take, and the limits on JSON and TOML."""

import os
import threading
import time
import tomllib
from pathlib import Path

import pytest

from ringdance.disk import limits
from ringdance.disk.limits import GIB, Limit, Refused
from ringdance.disk.reading import cannot_read, open_file, parse_json, parse_toml, read_file
from tests.support.caps import run_capped

TEN_BYTES = Limit("a note", 10, "bytes", "Shorten it.")


def test_a_file_is_read_up_to_its_limit_and_refused_by_name_beyond_it():
    Path("note").write_bytes(b"0123456789")
    assert read_file("note", TEN_BYTES) == b"0123456789"
    Path("note").write_bytes(b"0123456789!")
    with pytest.raises(Refused) as raised:
        read_file("note", TEN_BYTES)
    assert str(cannot_read(raised.value, "other", "Other remedy.")) == (
        "note cannot be read: it is over the limit of 10 bytes for a note.\nShorten it."
    )


@pytest.mark.parametrize("read", [open_file, lambda path: read_file(path, TEN_BYTES)])
def test_only_regular_files_are_opened(read):
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    causes = {"pipe": "a pipe", "/dev/zero": "a device", "loop": "symbolic links", ".": "directory"}
    for path, cause in causes.items():
        with pytest.raises(OSError, match=cause):
            read(path)


def test_a_pipe_is_read_if_it_has_a_writer_however_slow():
    os.mkfifo("pipe")

    def write(content, delay_seconds):
        with open("pipe", "wb") as pipe:
            time.sleep(delay_seconds)
            pipe.write(content)

    for content, delay_seconds in ((b"late", 1.3), (b"", 0)):
        writer = threading.Thread(target=write, args=(content, delay_seconds))
        writer.start()
        assert read_file("pipe", TEN_BYTES, allow_pipe=True) == content
        writer.join()
    with pytest.raises(Refused, match="nothing writes to"):
        read_file("pipe", TEN_BYTES, allow_pipe=True)


def test_a_pipe_has_the_limit_too_and_the_null_device_is_an_empty_file():
    reader, writer = os.pipe()
    os.write(writer, b"0123456789!")
    with pytest.raises(Refused, match="over the limit"):
        read_file(f"/dev/fd/{reader}", TEN_BYTES, allow_pipe=True)
    os.close(reader)
    os.close(writer)
    assert read_file(os.devnull, TEN_BYTES, allow_pipe=True) == b""
    with pytest.raises(Refused, match="a device"):
        read_file("/dev/zero", TEN_BYTES, allow_pipe=True)


@pytest.mark.parametrize("depth", [limits.NESTING.most, 5000])
def test_deep_nesting_is_refused(depth):
    arrays = "[" * depth + "1" + "]" * depth
    with pytest.raises(Refused, match="32 levels"):
        parse_json(f'{{"a": {arrays}}}'.encode(), "file")
    for text in (f"a = {arrays}", "a." * depth + "a = 1", "[" + "'a' . " * depth + "a]"):
        with pytest.raises(Refused, match="32 levels"):
            parse_toml(text, "file")


@pytest.mark.parametrize("digits", [101, 5000])
def test_long_numbers_are_refused(digits):
    with pytest.raises(Refused, match="100 digits"):
        parse_json(b"[-" + b"9" * digits + b"]", "file")
    for number in ("9" * digits, "0x" + "f" * digits):
        with pytest.raises(Refused, match="100 digits"):
            parse_toml(f"a = {number}", "file")


def test_what_is_within_the_limits_is_parsed_and_bad_syntax_keeps_its_error():
    text = f"a = {'[' * 31}{'9' * 100}{']' * 31}\nrates = [{'0.5, ' * 1000}]"
    assert parse_toml(text, "file") == tomllib.loads(text)
    assert parse_json('{"é": [1.5]}'.encode("utf-16"), "file") == {"é": [1.5]}
    with pytest.raises(tomllib.TOMLDecodeError):
        parse_toml("a = ", "file")
    with pytest.raises(ValueError, match="Expecting"):
        parse_json(b"{", "file")


@pytest.mark.slow
def test_the_cap_stops_a_command_and_a_file_that_does_not_fit_is_named():
    with open("large", "wb") as file:
        file.truncate(2 * GIB)
    assert "MemoryError" in run_capped(Path("large").read_bytes).output
    assert (
        "does not fit in memory: 'large'"
        in run_capped(lambda: read_file("large", limits.IMAGE_FILE)).output
    )
    assert run_capped(lambda: time.sleep(60), seconds=0.2).timed_out
    assert run_capped(lambda: 0).succeeded().grown_bytes < GIB // 8
