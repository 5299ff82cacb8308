"""The cache of compiled kernels. A source of one line, which builds at once, stands in."""

import errno
import fcntl
import os
import pwd
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest

from ringdance.kernels import library
from tests.support.file_faults import FAULTS, after_each_fault, run_with_fault


@pytest.fixture(autouse=True)
def builds(monkeypatch, tmp_path):
    """Has an entry for each call of the compiler in this process."""
    Path("sources").mkdir()
    Path("sources/tiny.cpp").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(library, "_SOURCES", tmp_path / "sources")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    calls, compile_source = [], library._compile

    def counted(*arguments):
        calls.append(arguments)
        return compile_source(*arguments)

    def forget():
        library.load.cache_clear()
        library._folder.cache_clear()
        library._failures.clear()

    monkeypatch.setattr(library, "_compile", counted)
    forget()
    yield calls
    forget()


def answer():
    return library.build("tiny").answer()


def answer_in_new_process():
    """A process loads a library only once, and a damaged one would kill it."""
    return run_with_fault(answer, "kill", number=-1).code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tiny.so", lambda content: b""),
        ("tiny.so", lambda content: content[:4096]),
        ("tiny.so", lambda content: content[: len(content) // 2]),
        ("tiny.so", lambda content: content[:4096] + bytes(4096) + content[8192:]),
        ("tiny.sha256", lambda content: b"\xff" + content[1:]),
    ],
    ids=["empty", "one page", "half", "a page of zeros", "checksum"],
)
def test_a_damaged_library_is_built_again(name, damage):
    assert answer_in_new_process() == 42
    file = library._folder() / name
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert answer_in_new_process() == 42
    assert file.read_bytes() == whole


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_library_loads_after_any_fault_in_its_build(fault):
    for ending in after_each_fault(lambda: answer() - 42, fault):
        assert answer_in_new_process() == 42, ending
        assert not list(library._folder().glob(".*")), ending


def test_ranks_that_start_together_build_once(builds):
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(lambda _: answer(), range(4))) == [42] * 4
    assert answer() == 42
    assert len(builds) == 1


def test_a_frozen_builder_holds_no_other_job_for_ever(monkeypatch):
    library._folder().mkdir(parents=True)
    lock = filelock.FileLock(library._folder() / "tiny.lock")
    impatient = filelock.FileLock(library._folder() / "tiny.lock", timeout=0)
    monkeypatch.setattr(filelock, "FileLock", lambda *_, timeout: impatient)
    with lock:
        assert answer() == 42


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_the_library_loads_where_files_cannot_be_locked(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert answer() == 42


def test_a_user_without_a_home_gets_the_kernels(monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert answer() == 42
    assert os.listdir() == ["sources"]


@pytest.mark.parametrize("variable", ["CXX", "CXXFLAGS"])
def test_an_unclosed_quote_in_the_compilers_variables_is_named(monkeypatch, capsys, variable):
    monkeypatch.setenv(variable, "g++ '")
    assert library.load("tiny") is None
    assert f"{variable} is not a valid command line" in capsys.readouterr().err
