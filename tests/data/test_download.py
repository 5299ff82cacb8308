import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ringdance.data.readers.download import download, is_damaged_download
from tests.support.cifar_files import pack, write_cifar
from tests.support.file_faults import FAULTS, after_each_fault
from tests.support.launch import MAIN_HOROVOD, horovodrun, launch, mpirun
from tests.support.runs import summary
from utils import UserError, say

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()
TARGET, PARTIAL = Path("data/file"), Path("data/file.partial")


@pytest.fixture
def fetch(server):
    server.content = CONTENT
    return lambda checksum=SHA256, **options: download(server.url, TARGET, checksum, **options)


def starts(server):
    return [start for _, start in server.requests]


@pytest.mark.parametrize("checksum", [SHA256.upper(), hashlib.md5(CONTENT).hexdigest()])
def test_it_shows_progress_and_leaves_the_file_and_its_receipt(fetch, capsys, checksum):
    fetch(checksum)
    assert sorted(os.listdir("data")) == [".file.downloaded", "file"]
    assert TARGET.read_bytes() == CONTENT
    assert "0.3 MB of 0.3 MB" in capsys.readouterr().out


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_it_goes_on_after_a_cut_and_a_503(fetch, server, honours_ranges):
    server.faults, server.honours_ranges = ["cut", 503], honours_ranges
    fetch()
    assert TARGET.read_bytes() == CONTENT
    assert starts(server) == [0, 128_000, 128_000]


def test_the_next_call_goes_on_where_one_gave_up(fetch, server):
    server.faults = ["cut", 404]
    with pytest.raises(UserError, match=r"(?s)404.*--mirror"):
        fetch()
    assert not TARGET.exists()
    fetch()
    assert TARGET.read_bytes() == CONTENT
    assert starts(server)[-1] == 128_000


@pytest.mark.parametrize("left", [b"junk", CONTENT, CONTENT + b"junk"], ids=len)
def test_whatever_an_earlier_try_left_the_file_comes_right(fetch, left):
    PARTIAL.parent.mkdir()
    PARTIAL.write_bytes(left)
    fetch()
    assert TARGET.read_bytes() == CONTENT


def test_a_damaged_download_is_fetched_again(fetch, server):
    fetch()
    fetch()
    assert len(server.requests) == 1
    TARGET.write_bytes(CONTENT[:1000])
    assert is_damaged_download(TARGET)
    fetch()
    assert TARGET.read_bytes() == CONTENT
    assert not is_damaged_download(TARGET)
    assert Path("data/file.damaged").read_bytes() == CONTENT[:1000]


def test_a_users_own_file_is_never_replaced(fetch, server):
    TARGET.parent.mkdir()
    TARGET.write_bytes(b"mine")
    assert not is_damaged_download(TARGET)
    fetch()
    assert (TARGET.read_bytes(), server.requests) == (b"mine", [])


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_file_is_absent_or_whole_after_any_fault(fetch, fault):
    def command():
        try:
            fetch()
        except UserError as error:
            say(f"error: {error}")
            return 2
        return 0

    for ending in after_each_fault(command, fault):
        assert not TARGET.exists() or TARGET.read_bytes() == CONTENT, ending
        fetch()
        assert TARGET.read_bytes() == CONTENT, ending
        assert sorted(os.listdir("data")) == [".file.downloaded", "file"], ending


def test_a_web_page_is_not_kept(fetch, server):
    server.content = b"<html>Sign in to this network</html>"
    with pytest.raises(UserError, match="its sha256 is"):
        fetch()
    assert not Path("data").exists()


def test_a_silent_server_times_out(fetch, server):
    server.faults = ["silent"] * 3
    with pytest.raises(UserError, match="timed out"):
        fetch(timeout_seconds=0.1)


def test_two_jobs_share_one_download(fetch, server):
    server.faults = [503]
    with ThreadPoolExecutor() as pool:
        for job in [pool.submit(fetch), pool.submit(fetch)]:
            job.result()
    assert sorted(os.listdir("data")) == [".file.downloaded", "file"]
    assert len(server.requests) == 2


@pytest.fixture
def mirror(server, tmp_path):
    server.content = pack(write_cifar(tmp_path / "served"), tmp_path / "a.tgz").read_bytes()
    return f"-a lenet -b 32 --epochs 1 --mirror {server.url}/cifar/"


def test_a_run_replaces_its_damaged_download_and_no_other_archive(call, mirror, server):
    flags = f"{mirror} --mirror-checksum {hashlib.sha256(server.content).hexdigest()}"
    archive = Path("data/cifar-10-python.tar.gz")
    call(flags, "--stop-after-steps 0").succeeded()
    os.truncate(archive, 1000)
    assert "had changed" in call(flags, "--stop-after-steps 0").succeeded().err
    assert archive.read_bytes() == server.content

    os.truncate(archive, 1000)
    Path("data", f".{archive.name}.downloaded").unlink()
    call(flags).refused("not a whole tar or zip archive")
    assert len(server.requests) == 2


def test_the_official_checksum_guards_a_mirror_too(call, mirror):
    call(mirror).refused("c58f30108f718f92721af3b95e74349a", "--mirror-checksum")
    assert not Path("checkpoints").exists()


@pytest.mark.slow
@pytest.mark.long
def test_four_ranks_download_once(server, mirror):
    flags = [mirror, "--mirror-checksum", hashlib.sha256(server.content).hexdigest()]
    launch(horovodrun(4), MAIN_HOROVOD, flags).succeeded()
    assert server.requests == [("/cifar/cifar-10-python.tar.gz", 0)]
    assert [file.name for file in Path("data").glob("[!.]*")] == ["cifar-10-python.tar.gz"]
    assert summary("checkpoints/cifar10-lenet")["val"]["count"] == 101


@pytest.mark.slow
@pytest.mark.long
def test_ranks_need_no_shared_disk(server, mirror, tmp_path):
    """Each rank has a working folder of its own, as on hosts with local disks."""
    flags = [mirror, "--mirror-checksum", hashlib.sha256(server.content).hexdigest()]
    for name in ("first", "second"):
        Path(name).mkdir()
    first, second = (mpirun(1, "--wdir", tmp_path / name) for name in ("first", "second"))
    for more in ("--stop-after-steps 2", "--resume"):
        script = [MAIN_HOROVOD, flags, more]
        launch(first, script, ": -np", second[1:], script).succeeded()
    assert len(server.requests) == 1
    assert os.listdir("second") == []
    assert summary("first/checkpoints/cifar10-lenet")["status"] == "finished"
