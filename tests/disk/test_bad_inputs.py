"""A seeded property: whatever a file holds, its reader ends in a run or a clear error.

Each reader is reached through a real command, under a cap on memory and time.
"""

import contextlib
import copy
import gzip
import hashlib
import io
import json
import os
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import openpyxl
import pytest
import safetensors.torch
import torch

import main
import models
from ringdance import commands
from ringdance.data.files import list_cache
from ringdance.runs.restarts import Restart, write_restarts
from tests.support.bad_files import oversize, write_bomb, write_parquet
from tests.support.caps import run_capped
from tests.support.cifar_files import pack, write_cifar
from tests.support.imagenet_files import (
    VAL_WNIDS,
    kaggle_table,
    write_devkit,
    write_flat,
    write_tars,
)
from tests.support.pictures import TINY, picture, write_splits

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("RINGDANCE_TEST_SEED", "0"))
DRAWS = int(os.environ.get("RINGDANCE_TEST_DRAWS", "6"))
ODD_VALUES = (None, "x", "", -1, 0, 1.5, 10**30, 1e308, float("inf"), True, [], [[1]], {}, {"a": 1})
IMAGE_KINDS = ("jpg", "png", "webp", "gif", "tiff", "bmp")


class Reader(NamedTuple):
    """`command` reads `file`. `mend` makes the rest agree with a changed file."""

    file: str
    command: str
    mend: Callable[[], None] = lambda: None


def update_manifest():
    """So that the index passes its checksum, and is opened."""
    index, path = Path("pack/train.index.npz"), Path("pack/ringdance-pack.json")
    if index.is_file() and index.stat().st_size < 2**24:
        manifest, content = json.loads(path.read_bytes()), index.read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        manifest["files"][index.name] = {"bytes": len(content), "sha256": digest}
        path.write_text(json.dumps(manifest))


CHECK = "data check -j 0"
TRAIN = f"train photos {TINY} -j 0 --stop-after-steps 0 --out out"
RESUME = "train --resume run --epochs 3 --stop-after-steps 3 -j 0 --out run"
PREDICT = "predict run/last.pt -j 0"
DEVKIT = "devkit/ILSVRC2012_devkit_t12"
READERS = {
    "cifar pickle": Reader("cifar/cifar-10-batches-py/data_batch_1", f"{CHECK} cifar"),
    "cifar names": Reader("cifar/cifar-10-batches-py/batches.meta", f"{CHECK} cifar"),
    "cifar binary": Reader("binary/cifar-10-batches-bin/test_batch.bin", f"{CHECK} binary"),
    "cifar text": Reader("binary/cifar-10-batches-bin/batches.meta.txt", f"{CHECK} binary"),
    "cifar tar": Reader("cifar.tar.gz", f"{CHECK} cifar.tar.gz"),
    "cifar zip": Reader("cifar.zip", f"{CHECK} cifar.zip"),
    **{kind: Reader(f"photos/val/ant/extra.{kind}", f"{CHECK} photos") for kind in IMAGE_KINDS},
    "image to predict": Reader("one.jpg", f"{PREDICT} one.jpg"),
    "image tar": Reader("tars/ILSVRC2012_img_train.tar", f"{CHECK} tars"),
    "table": Reader("table.csv", f"{CHECK} flat --val-labels table.csv"),
    "image zip": Reader("photos.zip", f"{CHECK} photos.zip"),
    **{
        f"{kind} of labels": Reader(
            f"labels.{kind}", f"{CHECK} photos/train --labels labels.{kind}"
        )
        for kind in ("csv", "jsonl", "xlsx")
    },
    "meta.bin": Reader("meta.bin", f"{CHECK} flat --val-labels meta.bin"),
    "meta.mat": Reader(f"{DEVKIT}/data/meta.mat", f"{CHECK} flat --val-labels {DEVKIT}"),
    "ground truth": Reader(
        f"{DEVKIT}/data/ILSVRC2012_validation_ground_truth.txt",
        f"{CHECK} flat --val-labels {DEVKIT}",
    ),
    "devkit tar": Reader("tars/ILSVRC2012_devkit_t12.tar.gz", f"{CHECK} tars"),
    "manifest": Reader("pack/ringdance-pack.json", f"{CHECK} pack"),
    "index": Reader("pack/train.index.npz", f"{CHECK} pack", update_manifest),
    "shard": Reader("pack/val-000000.tar", f"{CHECK} pack"),
    "parquet": Reader("train.parquet", "data pack -j 0 train.parquet out"),
    "config": Reader("settings.toml", f"{TRAIN} --config settings.toml"),
    "a run's config": Reader("run/config.toml", "runs run"),
    "summary": Reader("run/summary.json", "runs run"),
    "metrics": Reader("run/metrics.jsonl", "runs run"),
    "torch weights": Reader("weights.pt", f"{TRAIN} --weights weights.pt"),
    "safetensors": Reader("hub/model.safetensors", f"{TRAIN} --weights hub"),
    "config.json": Reader("hub/config.json", f"{TRAIN} --weights hub"),
    "checkpoint as weights": Reader("run/last.pt", f"{TRAIN} --weights run/last.pt"),
    "checkpoint to predict": Reader("run/last.pt", f"{PREDICT} one.jpg"),
    "checkpoint to resume": Reader("run/last.pt", RESUME),
    "metrics to resume": Reader("run/metrics.jsonl", RESUME),
    "restarts": Reader("run/restarts.json", RESUME),
}


def command(line):
    words = line.split()
    return main.main(words[1:]) if words[0] == "train" else commands.main(words)


@pytest.fixture(scope="module")
def sound_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    with contextlib.chdir(root), pytest.MonkeyPatch.context() as patch:
        patch.setattr(list_cache, "_SETTLING_SECONDS", 10**6)  # Nothing is stored.
        pack(write_cifar(Path("cifar"), 10, 2), Path("cifar.tar.gz"))
        shutil.make_archive("cifar", "zip", "cifar")
        write_cifar(Path("binary"), 10, 2, binary=True)
        write_splits("photos", train=2, val=1)
        for kind in IMAGE_KINDS:
            picture(0, (70, 70)).save(f"photos/val/ant/extra.{kind}")
        shutil.make_archive("photos", "zip", "photos")
        write_tables()
        picture(0).save("one.jpg")
        write_tars(write_flat("flat"), "tars")
        write_devkit("devkit")
        Path("table.csv").write_text(kaggle_table())
        torch.save(({}, VAL_WNIDS), "meta.bin")
        write_parquet("train.parquet", [Path("one.jpg").read_bytes()] * 4, [0, 1, 0, 1])
        Path("settings.toml").write_text('epochs = 3\nlr_milestones = [1, 2]\nflip = "none"\n')
        write_weights()
        assert command("data pack -j 0 photos pack") == 0
        assert command(f"train photos {TINY} -j 0 --epochs 2 --out run") == 0
        costs = {"steps_lost": 1, "seconds_lost": 9.5}
        write_restarts(Path("run"), [Restart(time=1e9, cause="killed", step=1, ranks=2, **costs)])
    return root


def write_tables():
    files = sorted(Path("photos/train").glob("*/*"))
    rows = [("file", "label"), *((str(file), file.parent.name) for file in files)]
    Path("labels.csv").write_text("".join(f"{name},{label}\n" for name, label in rows))
    records = (json.dumps(dict(zip(rows[0], row, strict=True))) for row in rows[1:])
    Path("labels.jsonl").write_text("\n".join(records))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save("labels.xlsx")


def write_weights():
    state = models.create_model("lenet", 3, "large", image_size=32).state_dict()
    torch.save({"state_dict": state, "arch": "lenet"}, "weights.pt")
    Path("hub").mkdir()
    safetensors.torch.save_file(state, "hub/model.safetensors")
    steps = {"input_size": [3, 32, 32], "crop_pct": 1, "mean": [0.5] * 3, "std": [0.2] * 3}
    config = {"architecture": "lenet", "label_names": ["ant", "bee", "cat"]}
    Path("hub/config.json").write_text(json.dumps(config | {"pretrained_cfg": steps}))


def with_odd_value(value, chance):
    """`value` with one entry, at some depth, replaced or left out."""
    if not (isinstance(value, dict | list) and value):
        return chance.choice(ODD_VALUES)
    changed = copy.copy(value)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    draw = chance.random()
    if draw < 0.15:
        del changed[key]
    elif draw < 0.4:
        changed[key] = chance.choice(ODD_VALUES)
    else:
        changed[key] = with_odd_value(value[key], chance)
    return changed


def with_odd_entry(file, sound, chance):
    """Well-formed, but with an entry of the wrong type or size."""
    if file.suffix == ".pt":
        torch.save(with_odd_value(torch.load(io.BytesIO(sound), weights_only=True), chance), file)
        return
    documents = sound.splitlines() if file.suffix == ".jsonl" else [sound]
    changed = (with_odd_value(json.loads(document), chance) for document in documents)
    file.write_text("".join(f"{json.dumps(document)}\n" for document in changed))


def damaged(content, chance):
    """Most often near an end, where formats keep their structure."""
    reach = chance.choice([40, 300, len(content)])
    at = chance.randrange(min(reach, len(content)))
    at = chance.choice([at, at, len(content) - 1 - at])
    new = chance.choice([b"\xff" * 4, b"\x7f", bytes(4), chance.randbytes(1), chance.randbytes(4)])
    dropped = chance.choice([len(new), len(new), len(new), 0, 50, len(content)])
    return content[:at] + new + content[at + dropped :]


def spoilers(file, sound, chance):
    """Each puts something at `file`, where there is nothing."""

    def writing(content):
        return lambda: file.write_bytes(content)

    deep = b"[" * 5000 + b"]" * 5000
    yield "8 GiB of zeros", lambda: oversize(file, b"")
    yield "followed by 8 GiB", lambda: oversize(file, sound)
    yield "empty", writing(b"")
    yield "a folder", file.mkdir
    yield "a link to itself", lambda: file.symlink_to(file.name)
    yield "a device", lambda: file.symlink_to("/dev/zero")
    yield "a pipe", lambda: os.mkfifo(file)
    yield "deep", writing(b"a = " + deep if file.suffix == ".toml" else deep)
    if file.suffix in (".gz", ".zip", ".xlsx", ".npz", ".pt", ".bin"):
        yield "a bomb", lambda: write_bomb(file, "data_batch_1")
    for number in range(DRAWS):
        yield f"damaged {number}", writing(damaged(sound, chance))
        if file.suffix == ".gz":
            inside = gzip.compress(damaged(gzip.decompress(sound), chance), 1)
            yield f"damaged inside {number}", writing(inside)
        if file.suffix in (".json", ".jsonl", ".pt"):
            yield f"odd entry {number}", lambda: with_odd_entry(file, sound, chance)


def remove(path):
    if os.path.isdir(path):
        shutil.rmtree(path)
    else:
        Path(path).unlink(missing_ok=True)


@pytest.mark.parametrize("name", READERS)
def test_any_content_ends_in_a_run_or_a_clear_error(name, sound_files, monkeypatch):
    reader, chance = READERS[name], random.Random(f"{SEED} {name}")
    monkeypatch.setattr("ringdance.disk.reading._WAIT_FOR_WRITER_MILLISECONDS", 10)
    shutil.copytree(sound_files, ".", dirs_exist_ok=True)
    file = Path(reader.file)
    sound = file.read_bytes()
    assert command(reader.command) == 0
    failures = []
    for how, spoil in spoilers(file, sound, chance):
        for path in (file, "out", "run"):
            remove(path)
        shutil.copytree(sound_files / "run", "run")
        remove(file)
        spoil()
        reader.mend()
        ending = run_capped(lambda: command(reader.command), seconds=20)
        try:
            ending.ended_clearly()
            assert "Lower -b" not in ending.output, ending.output
            assert ending.grown_bytes < 2**28, f"it took {ending.grown_bytes:,} bytes"
        except AssertionError as failure:
            failures.append(f"{how}: {str(failure)[-700:]}")
    remove(file)
    assert not failures, "\n\n".join(failures)
