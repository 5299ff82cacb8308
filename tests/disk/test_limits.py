"""Inputs that are too large, too deep or of the wrong kind, and odd ones that must still read."""

import codecs
import hashlib
import itertools
import json
import os
import pickle
import random
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

import main
from models import hub, weight_files
from ringdance import commands
from ringdance.config.files import read_config
from ringdance.data.files import list_cache as cache
from ringdance.data.files.file_list import FileReader, Location
from ringdance.data.files.label_files import read_labels
from ringdance.data.files.listing import list_images
from ringdance.data.files.pooled_reader import PooledReader
from ringdance.data.readers.source import Source, find_files
from ringdance.disk import limits
from ringdance.runs.records import RunRecords, parse_records
from tests.support.bad_files import GIB, MIB, oversize, tar_bomb, write_parquet, zip_bomb
from tests.support.caps import run_capped
from tests.support.cifar_files import write_cifar
from tests.support.imagenet_files import write_flat
from tests.support.launch import ROOT, Outcome
from tests.support.pictures import TINY, encoded, picture, write_classes, write_splits
from utils import decode_text

DEEP = "[" * 5000 + "]" * 5000
STORED_RUN = ROOT / "tests/training/run_of_format_1"


def capped(program, *arguments):
    """It may take a small part of the memory that reading the file would."""
    ending = run_capped(lambda: program.main(Outcome.words(arguments)), seconds=30)
    assert ending.grown_bytes < 256 * MIB, ending
    return ending


@pytest.fixture
def piped():
    """Gives the name that a shell would for `<(command)`."""
    readers = []

    def piped(content):
        reader, writer = os.pipe()
        os.write(writer, content)
        os.close(writer)
        readers.append(reader)
        return Path(f"/dev/fd/{reader}")

    yield piped
    for reader in readers:
        os.close(reader)


@pytest.fixture
def run(call, photos):
    call(photos, TINY, "-j 0 --stop-after-steps 1 --out run").succeeded()
    return Path("run/last.pt")


def test_the_manual_has_every_limit():
    page = (ROOT / "docs/limits.md").read_text()
    rows = re.findall(r"^\| (.+?) \| (.+?) \|", page, re.MULTILINE)[1:]
    known = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert sorted(rows) == sorted((limit.subject, str(limit)) for limit in known)
    assert f"may unpack to {limits.UNPACKED_FREELY_BYTES // MIB} MiB" in page


def test_the_zoo_has_the_same_limits():
    assert limits.WEIGHTS_CONFIG.most == hub.MOST_CONFIG_BYTES
    assert limits.UNPACKING.most == weight_files.MOST_UNPACKING
    assert limits.UNPACKED_FREELY_BYTES == weight_files.UNPACKED_FREELY_BYTES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: tar_bomb("data_batch_1", GIB), "200 times its size"),
        (lambda: tar_bomb("data_batch_1", 6 * GIB), "data_batch_1 in cifar.archive"),
        (lambda: tar_bomb("unrelated", GIB), "200 times its size"),
        (lambda: tar_bomb("name", GIB, tarfile.GNUTYPE_LONGNAME), "limit of 1 MiB"),
        (lambda: tar_bomb("attributes", GIB, tarfile.XHDTYPE), "limit of 1 MiB"),
        (lambda: tar_bomb("small", 0) + tar_bomb("after the end", GIB), "200 times its size"),
        (lambda: zip_bomb("data_batch_1"), "200 times its size"),
    ],
)
def test_a_compression_bomb_is_refused_by_name(make, phrase):
    Path("cifar.archive").write_bytes(make())
    capped(commands, "data check cifar.archive").refused("cifar.archive", phrase)


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_an_archive_of_too_many_members(tool, monkeypatch, kind):
    archive = shutil.make_archive("cifar", kind, write_cifar(Path("files"), 10, 2))
    tool("data check", Path(archive)).succeeded()
    monkeypatch.setattr(limits, "ARCHIVE_MEMBERS", limits.Limit("it", 5, "members", "Unpack it."))
    tool("data check", Path(archive)).refused("limit of 5 members")


def test_a_tar_that_ends_with_a_zip_is_a_tar(tool):
    folder = write_cifar(Path("files"), 10, 2)
    with zipfile.ZipFile(folder / "zz.zip", "w") as notes:
        notes.writestr("readme", "text")
    tool("data check", Path(shutil.make_archive("cifar", "tar", folder))).succeeded()


@pytest.mark.slow
def test_a_small_pickle_cannot_take_much_memory():
    folder = write_cifar(Path(), 10, 2)
    doubled = [0]
    for _ in range(30):
        doubled = [doubled, doubled]
    (folder / "test_batch").write_bytes(pickle.dumps({"data": doubled, "labels": doubled}))
    capped(commands, "data check", folder).refused("test_batch", "not a regular array")
    far_memo_index = b"\x80\x02}r" + (2**25).to_bytes(4, "little") + b"."
    (folder / "test_batch").write_bytes(far_memo_index)
    capped(commands, "data check", folder).refused("test_batch", "more objects")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "cause"), [(8 * GIB, "limit of 4 GiB"), (GIB, "its format is video")]
)
def test_a_video_among_the_images_is_named_without_being_read(run, own_photos, size, cause):
    video = oversize(own_photos / "train/ant/video.jpg", b"\0\0\0\x20ftypisom", size)
    endings = [
        capped(commands, "data check -j 0", own_photos).refused("1 file(s) are broken"),
        capped(commands, "predict -j 0", run, video.parent).succeeded(),
        capped(main, own_photos, TINY, "-j 0 --epochs 1 --global-batch-size 37").succeeded(),
    ]
    for ending in endings:
        assert re.search(f"video.jpg.*{cause}", ending.output), ending.output


def test_large_images_and_members_are_read_and_large_junk_is_not():
    content = encoded(picture(0)).ljust(40 * MIB, b"\0")
    Path("large.jpg").write_bytes(content)
    assert FileReader().read(Location("large.jpg")) == content
    sizes = [(0, len(content)), (1, len(content) - 1), (0, 8 * GIB)]
    reader = PooledReader(1)
    sound, junk, vast = reader.start([Location("large.jpg", "member", *size) for size in sizes])
    reader.close()
    assert sound == content
    assert "no image" in str(junk) and "limit of 4 GiB" in str(vast)


@pytest.mark.slow
def test_vast_config_files_and_tables_are_named():
    oversize("vast")
    capped(main, "--config vast").refused("vast cannot be read", "limit of 1 MiB")
    write_flat("flat")
    capped(commands, "data check flat --val-labels vast").refused("vast cannot be read", "4 GiB")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (f"lr_milestones = {DEEP}", "32 levels"),
        ("a." * 100_000 + "a = 1", "32 levels"),
        (f"epochs = {'9' * 5000}", "100 digits"),
    ],
    ids=["arrays", "keys", "digits"],
)
def test_toml_beyond_the_limits(call, text, phrase):
    Path("a.toml").write_text(text)
    assert len(call("--config a.toml").refused("a.toml", phrase).err) < 300


def test_pipes_with_a_writer_are_read(tool, run, piped):
    assert read_config(piped(b"epochs = 3")) == {"epochs": 3}
    assert read_labels(piped(b"a.jpg,ant"), ["a.jpg"], ["ant"]) == ["ant"]
    image = piped(encoded(picture(0)))
    assert str(image) in tool("predict -j 0", run, image).succeeded().out


@pytest.mark.slow
def test_a_pipe_with_no_writer_ends_the_command(run, photos):
    os.mkfifo("pipe")
    capped(main, "pipe").refused("pipe cannot be read", "a pipe")
    capped(commands, "data check pipe").refused("pipe cannot be read", "a pipe")
    ending = capped(commands, "predict -j 0", run, "pipe", photos / "val/ant").succeeded()
    assert "nothing writes to" in ending.output


def write_ladder(top, rungs):
    """Each folder has two links to the next."""
    for number in range(rungs):
        Path(top, str(number)).mkdir(parents=True)
    for number, name in itertools.product(range(rungs - 1), "ab"):
        Path(top, str(number), name).symlink_to(f"../{number + 1}")
    picture(0).save(Path(top, str(rungs - 1), "end.jpg"))


@pytest.mark.slow
def test_a_ladder_of_links_ends_the_listing(own_photos):
    write_ladder(own_photos / "train/ant/ladder", 26)
    capped(commands, "data check", own_photos).refused("ant/ladder/", "1,000 paths")


def test_repeated_folders_are_listed_once_for_each_path():
    write_ladder("ladder", 5)
    files = list_images(Path("ladder/0")).files
    paths = [os.path.relpath(file.path, "ladder/0") for file in files.spread(len(files))]
    assert paths == ["/".join([*steps, "end.jpg"]) for steps in itertools.product("ab", repeat=4)]

    write_classes("shared", 1, ["inner"])
    for number in range(1500):
        Path(f"classes/{number}").mkdir(parents=True)
        Path(f"classes/{number}/common").symlink_to("../../shared")
        Path(f"classes/{number}/up").symlink_to("..")
    assert sorted(find_files(Source(Path("classes"))).train.labels) == list(range(1500))


@pytest.mark.slow
def test_searches_end_in_a_folder_of_links_to_itself():
    Path("maze").mkdir()
    Path("maze/self").symlink_to("self")
    for number in range(200):
        Path(f"maze/{number}").symlink_to(".")
    capped(commands, "data check maze").refused("holds no folders of images")
    shutil.copytree(STORED_RUN, "maze/run")
    assert capped(commands, "runs maze").succeeded().output.count("stopped") == 1


def test_a_link_to_itself_is_a_broken_image_or_no_data(tool, own_photos):
    for name in ("train/ant/loop.jpg", "train/loop", "loop"):
        (own_photos / name).symlink_to(Path(name).name)
    assert "ant/loop.jpg" in tool("data check -j 0", own_photos).refused("1 file(s)").out
    tool("data check", own_photos / "loop").refused("a link that leads nowhere")
    tool("runs", own_photos / "loop").refused("is no folder")
    tool("runs", "x" * 300).refused("is no folder")


def test_names_cannot_break_a_table(tool):
    name, shown = "\x1b[31mred\nline\x07", r"\x1b[31mred\nline\x07"
    write_splits("data", 2, 1, classes=[name, "other"])
    Path("data/val/other", f"{name}.jpg").touch()
    lines = tool("data check -j 0 data").refused("1 file(s)").out.splitlines()
    assert lines[1].split() == ["0", "2", "1", shown]
    assert lines[-1].startswith("broken") and f"{shown}.jpg" in lines[-1]
    shutil.copytree(STORED_RUN, Path("runs", name))
    _, row = tool("runs runs").succeeded().out.splitlines()
    assert row.startswith(f"runs/{shown} ")


def test_no_advice_to_delete_a_file_that_is_no_archive(tool):
    Path("thesis.docx").write_text("years of work")
    error = tool("data check thesis.docx").refused("not a whole tar or zip").err
    assert not re.search("delete|remove", error, re.IGNORECASE)


def test_only_sound_records_are_returned():
    sound = json.loads((STORED_RUN / "metrics.jsonl").read_text())
    with_nulls = sound | {"lr": None, "val": {"loss": None, "top1": 3}, "later_field": [None]}
    changes = [{"step": "x"}, {"step": 2**70}, {"val": None}, {"time": None}, {"kind": 1}]
    changes += [{"epoch": "1"}, {"train": {"loss": "low"}}, {"lr": []}, {"epoch": 10**400}]
    lines = [json.dumps(sound | change) for change in changes]
    lines = [json.dumps(sound), DEEP, "[]", *lines, json.dumps(with_nulls), '{"step": 2, "ti']
    assert parse_records("\n".join(lines).encode()) == [sound, with_nulls]


@pytest.mark.parametrize("name", ["config.toml", "metrics.jsonl", "summary.json"])
def test_a_runs_unreadable_file_is_named_and_the_run_is_listed(tool, name):
    shutil.copytree(STORED_RUN, "run")
    Path("run", name).write_text(f"a = {DEEP}" if name.endswith("toml") else DEEP)
    assert tool("runs run").succeeded().out.splitlines()[1].startswith("run ")
    oversize(Path("run", name))
    assert f"run/{name} is left out: it is over the limit" in tool("runs run").succeeded().err


def test_a_summary_keeps_its_sound_fields():
    shutil.copytree(STORED_RUN, "run")
    stored = json.loads(Path("run/summary.json").read_text())
    assert RunRecords.read(Path("run")).summary == stored
    Path("run/summary.json").write_text('{"status": "stopped", "val": 3, "epochs": "x"}')
    assert RunRecords.read(Path("run")).summary == {"status": "stopped"}


def test_a_packs_deep_manifest_and_inflated_index(tool, photos):
    tool("data pack -j 0", photos, "pack").succeeded()
    path, bomb = Path("pack/ringdance-pack.json"), zip_bomb("labels.npy")
    manifest = json.loads(path.read_text())
    entry = {"bytes": len(bomb), "sha256": hashlib.sha256(bomb).hexdigest()}
    manifest["files"]["train.index.npz"] = entry
    Path("pack/train.index.npz").write_bytes(bomb)
    path.write_text(json.dumps(manifest))
    tool("data check pack").refused("train.index.npz", "200 times its size")
    path.write_text(DEEP)
    tool("data check pack").refused("ringdance-pack.json", "32 levels")


def test_parquet_with_a_deep_description_or_too_many_rows(tool):
    write_parquet("train.parquet", [encoded(picture(0))] * 2, [0, 1], DEEP)
    tool("data pack -j 0 train.parquet pack").succeeded()
    assert find_files(Source(Path("pack"))).classes == ["0", "1"]
    write_parquet("train.parquet", [b"x"] * 3_000_000, [0] * 3_000_000)
    tool("data pack -j 0 train.parquet other").refused("train.parquet", "200 times its size")


def test_inflated_weights_and_their_unsound_config(call, photos):
    Path("weights.pt").write_bytes(zip_bomb("data.pkl"))
    call(photos, TINY, "--weights weights.pt").refused("weights.pt", "200 times its size")
    torch.save({"weight": torch.ones(1)}, "weights.pt")
    steps = {"input_size": [10**30], "mean": [0.5] * 3, "std": [0.5] * 3}
    for config in (DEEP, json.dumps({"architecture": "lenet", "pretrained_cfg": steps})):
        Path("config.json").write_text(config)
        call(photos, TINY, "--weights weights.pt").refused("config.json")
    oversize("config.json")
    call(photos, TINY, "--weights weights.pt").refused("config.json", "limit of 1 GiB")


def test_the_list_cache_heals_from_any_damage(list_cache, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)
    folder = write_classes("images", 2)

    def listed():
        files, ignored = list_images(folder)
        return files.spread(len(files)), ignored

    expected, (stored,) = listed(), list_cache.glob("*.npz")
    sound = stored.read_bytes()
    for at in random.Random(0).sample(range(len(sound)), 300):
        stored.write_bytes(sound[:at] + bytes([sound[at] ^ 0x11]) + sound[at + 1 :])
        assert listed() == expected
    for spoil in (os.mkfifo, oversize, lambda path: path.symlink_to(path.name), Path.touch):
        stored.unlink()
        spoil(stored)
        assert listed() == expected
        assert len(cache.read_list(stored, "").files) == 6


def test_images_are_listed_for_a_user_with_no_home(photos, monkeypatch, capsys):
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert len(find_files(Source(photos)).train) == 36
    assert "no home folder" in capsys.readouterr().err


WESTERN = [
    "café",
    "Müller",
    "niño",
    "Ærø",
    "Straße",
    "€5",
    "½",
    "°C",
    "l\u2019eau",
    "Škoda",
    "x",
    "",
]
OTHERS = ["猫", "собака", "고양이", "🐈", "قطة", "Łódź", "\x1b[31m", "a\u200db"]


def samples(words):
    for word in words:
        yield word
        yield f"a.jpg,{word}"
        yield f"# coding: latin-1\nout = '{word}'\n"
        yield f"file;label\r\na.jpg;{word}\r\nb.jpg;dog\r\n"
        yield "".join(f"{number}.jpg,{word}\n" for number in range(300))
        yield "".join(f"{number}.jpg\tdog\n" for number in range(300)) + f"x.jpg\t{word}\n"


@pytest.mark.parametrize("code_pages", [(), ("cp1252", "latin_1")])
def test_unicode_text_is_never_taken_for_anything_else(code_pages):
    for text in samples(WESTERN + OTHERS):
        saved = [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]
        for content in (*saved, codecs.BOM_UTF16_BE + text.encode("utf-16-be")):
            assert decode_text(content, code_pages) == text


def test_tables_may_be_in_cp1252_and_config_files_may_not(call):
    for text in samples(WESTERN):
        assert decode_text(text.encode("cp1252"), ("cp1252", "latin_1")) == text
    table = Path("labels.csv")
    for word in WESTERN[:-1]:
        table.write_text(f"a.jpg,{word}", "cp1252")
        assert read_labels(table, ["a.jpg"], [word]) == [word]
    table.write_text("a.jpg,cat,猫です、\n", "shift_jis")  # With a byte that cp1252 lacks.
    assert read_labels(table, ["a.jpg"], ["cat"]) == ["cat"]
    # A wrong guess would name another folder, and nothing would show it.
    Path("a.toml").write_text("out = 'папка'", "cp1251")
    call("--config a.toml").refused("not UTF-8")
