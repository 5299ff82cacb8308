"""What the loader feeds, with and without workers, and what it does about broken images."""

import dataclasses
import importlib.util
import os
import pickle
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image
from torchvision import transforms

from ringdance.data.files import file_list
from ringdance.data.files.file_list import Location
from ringdance.data.files.pooled_reader import PooledReader
from ringdance.data.loaders.dali import DaliBatches
from ringdance.data.order import BatchPlan
from ringdance.data.pixels.views import Rendering
from ringdance.data.transforms.augment import IMAGENET_MEAN, IMAGENET_STD
from ringdance.data.workers import Workers, plain_job
from ringdance.training.input import default_workers
from tests.support.pictures import (
    TINY,
    assert_same_feed,
    batches_of,
    cut_short,
    everything,
    picture,
    write_splits,
)
from tests.support.runs import assert_bit_equal, load, summary
from utils import RunError, UserError

UNMIXED = "--recipe imagenet-v2 --mixup-alpha 0 --cutmix-alpha 0 --erase-prob 0.5 --crop-padding 2"
LEVEL = 1 / 255 / min(IMAGENET_STD)


def test_validation_is_torchvisions_with_the_stored_preprocessing(photos):
    _, feed = everything(photos, "--image-size 84")
    steps = [transforms.Resize(96), transforms.CenterCrop(84), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    expected = torch.stack([transform(Image.open(f)) for f in sorted(photos.glob("val/*/*"))])
    torch.testing.assert_close(feed["val"][0], expected, rtol=0, atol=2.1 * LEVEL)
    assert feed["val"][1].tolist() == [0] * 5 + [1] * 5 + [2] * 5


def test_training_inputs_keep_their_labels_and_about_half_are_mirrored(photos):
    inputs, labels = everything(photos)[1]["train"]
    assert torch.equal(inputs.mean((2, 3)).argmax(1), labels)
    unmirrored = everything(photos, "--flip none")[1]["train"][0]
    mirrored = (inputs == unmirrored.flip(3)).flatten(1).all(1)
    assert torch.equal(inputs[~mirrored], unmirrored[~mirrored])
    assert 10 < mirrored.sum() < 26


@pytest.mark.parametrize("in_memory", [False, True])
def test_views_depend_on_seed_epoch_and_sample_alone(own_photos, in_memory):
    data = write_splits("small", size=(24, 24)) if in_memory else own_photos
    cut_short(data / "train/bee/1_03.jpg")
    if in_memory:  # There the broken image is left out at the start.
        picture(5, (24, 24)).save(data / "train/bee/extra.jpg")
    feed = everything(data, UNMIXED)
    assert_same_feed(everything(data, UNMIXED, "-j 2 --global-batch-size 9 -b 2"), feed)
    assert len(feed[1]["train"][0].unique(dim=0)) > 33  # Repeats of an image differ.
    for other in (everything(data, UNMIXED, "--seed 1"), everything(data, UNMIXED, epoch=1)):
        assert not torch.equal(other[1]["train"][0], feed[1]["train"][0])

    batches = batches_of(data, UNMIXED)
    ranks = [dataclasses.replace(batches, plan=BatchPlan(6, 6, 4), rank=rank) for rank in range(4)]
    shares = [[batch.passes[0].inputs for batch in rank.train(0, 12)] for rank in ranks]
    joined = torch.cat([torch.cat(step) for step in zip(*shares, strict=True)])
    assert torch.equal(joined, feed[1]["train"][0][12:])


def test_an_abandoned_epoch_leaves_nothing_in_the_next(photos):
    batches = batches_of(photos, "-j 2")
    next(batches.train(0, 0))
    inputs = torch.cat([one.inputs for one in batches.val()])
    batches.close()
    assert torch.equal(inputs, everything(photos)[1]["val"][0])


def test_workers_hold_no_list_import_no_torch_and_use_no_dev_shm(photos, monkeypatch):
    sent, dump = [], pickle.dump
    monkeypatch.setattr(
        pickle, "dump", lambda m, file: sent.append(pickle.dumps(m)) or dump(m, file)
    )
    batches = batches_of(photos, "-j 2")
    assert len(list(batches.train(0, 0))) == 6
    workers = [psutil.Process(process.pid) for process in batches.loader.engine.workers.processes]
    mapped = {region.path for worker in workers for region in worker.memory_maps()}
    batches.close()
    assert sum(message.count(b".jpg") for message in sent) == 36
    assert not [path for path in mapped if "libtorch" in path or path.startswith("/dev/shm")]
    assert not any(worker.is_running() for worker in workers)


def test_a_killed_worker_is_named(photos):
    batches = batches_of(photos, "-j 2")
    victim = batches.loader.engine.workers.processes[1]
    victim.kill()
    with pytest.raises(RunError, match=f"process {victim.pid}. was killed by SIGKILL(.|\n)*-j"):
        list(batches.train(0, 0))
    batches.close()


def test_large_tasks_and_results_cannot_block_each_other():
    with Workers(plain_job(bytes.upper), 1) as workers:
        assert list(workers.map([b"a" * 2**20] * 8)) == [b"A" * 2**20] * 8
        with pytest.raises(RuntimeError, match=r"In a worker(.|\n)*TypeError"):
            list(workers.map([1]))


@pytest.mark.parametrize(
    ("cpus", "device", "count"),
    [(1, "cuda", 1), (12, "cuda", 11), (200, "cuda", 32), (2, "cpu", 0), (32, "cpu", 4)],
)
def test_default_workers(cpus, device, count):
    assert default_workers(cpus, torch.device(device)) == count


def test_broken_images_are_named_once_and_validation_substitutes_none(call, own_photos):
    bad = [cut_short(own_photos / name) for name in ("train/ant/0_00.jpg", "val/bee/1_01.jpg")]
    picture(0, (2000, 1000)).save(huge := own_photos / "val/cat/huge.png")
    err = call(own_photos, TINY, "--epochs 2 --max-pixels 1000000 --out run").succeeded().err
    assert [err.count(str(file)) for file in (*bad, huge)] == [1, 1, 1]
    assert (summary("run")["steps"], summary("run")["val"]["count"]) == (12, 14)
    bad[1].unlink()
    huge.unlink()
    call("-e -r run --out without").succeeded()
    assert summary("without")["val"] == pytest.approx(summary("run")["val"])


@pytest.mark.parametrize(("split", "name"), [("train", "training"), ("val", "validation")])
def test_over_the_budget_the_run_is_saved_and_stops(call, own_photos, split, name):
    for file in sorted(own_photos.glob(f"{split}/*/*"))[:6]:
        cut_short(file)
    flags = [own_photos, TINY, "--epochs 2"]
    call(flags, "--out run").refused("6 of the", name, "0_00.jpg", "--max-broken allows 5")
    assert (load("run")["progress"]["step"], load("run")["progress"]["val"]) == (6, None)
    call("--resume run --max-broken 6").succeeded()
    call(flags, "--max-broken 6 --out unbroken").succeeded()
    assert_bit_equal("run", "unbroken")


def test_data_with_no_sound_image_is_refused(call, own_photos):
    for file in own_photos.glob("val/*/*"):
        file.write_bytes(b"")
    call(own_photos, TINY, "--epochs 1 --max-broken 99").refused("15 of the 15 validation")
    for file in own_photos.glob("train/*/*"):
        file.write_bytes(b"version https://git-lfs")
    call(own_photos, TINY).refused("No image that was tried is sound", "data check")


needs_dali = pytest.mark.skipif(
    not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")),
    reason="DALI is installed on x86_64 alone",
)


@needs_dali
def test_dali_feeds_the_same_samples_and_views(tool, own_photos):
    ant, exif = own_photos / "train" / "ant", Image.Exif()
    exif[0x0112] = 6
    picture(1).save(ant / "0_00.jpg", exif=exif)
    picture(2).convert("CMYK").save(ant / "0_01.jpg")
    picture(3).convert("L").save(ant / "0_02.jpg")
    Image.new("RGBA", (90, 90)).save(ant / "0_03.jpg", "PNG")
    cut_short(ant / "0_04.jpg")
    cut_short(own_photos / "val/ant/0_00.jpg")
    # Its header and its end look sound, so only the decoder fails.
    (ant / "0_05.jpg").write_bytes(
        (ant / "0_05.jpg").read_bytes().replace(b"\xff\xdb", b"\xff\xfe")
    )
    tool("data pack -j 0", own_photos, "pack").succeeded()
    flags = "--recipe imagenet-fast --image-size 96 --epochs 2 --growth-epochs 1,1"
    for data, epoch in ((own_photos, 0), ("pack", 1)):
        ours, dalis = (
            everything(data, flags, f"--loader {name}", epoch=epoch)[1]
            for name in ("standard", "dali")
        )
        for split in ("train", "val"):
            assert torch.equal(ours[split][1], dalis[split][1])
            errors = (ours[split][0] - dalis[split][0]).abs().mean((1, 2, 3)) / LEVEL
            assert 0 < errors.max() < 3


@needs_dali
def test_dali_warns_once_when_it_leaves_batches_to_one_core(call, own_photos):
    file = own_photos / "train/ant/0_05.jpg"
    file.write_bytes(file.read_bytes().replace(b"\xff\xdb", b"\xff\xfe"))
    err = call(own_photos, TINY, "--loader dali --epochs 2").succeeded().err
    (warning,) = [line for line in err.splitlines() if "DALI failed on a batch" in line]
    assert "Stacktrace" not in warning and "--loader standard" in warning


@needs_dali
def test_a_pipeline_that_cannot_be_built_gives_no_traceback():
    """These tests see no GPU, so DALI's own error is the real one."""
    with pytest.raises(UserError, match=r"cannot build its pipeline on cuda:0: .+\n.*standard"):
        DaliBatches(Rendering(8, 8), 1, 2, torch.device("cuda", 0))


def test_files_are_read_side_by_side_and_come_in_order(monkeypatch):
    names = [f"{number}.tar" for number in range(4)]
    for name in names:
        Path(name).write_bytes(name.encode() * 2)
    locations = [Location(name, "member", offset, 5) for offset in (0, 5) for name in names]
    all_reading, pread = threading.Barrier(4, timeout=30), os.pread
    monkeypatch.setattr(os, "pread", lambda *where: (all_reading.wait(), pread(*where))[1])
    monkeypatch.setattr(file_list, "_MOST_OPEN_FILES", 1)
    reader = PooledReader(4)
    assert list(reader.start(locations)) == [name.encode() for name in names] * 2
    missing, whole = reader.start([Location("missing.jpg"), Location("0.tar")])
    reader.close()
    assert "No such file" in str(missing) and whole == b"0.tar0.tar"


def test_dali_says_what_it_needs(call, photos, monkeypatch):
    call(photos, TINY, "--loader dali --trivial-augment").refused("--no-trivial-augment")
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    call(photos, TINY, "--loader dali --out run").refused("[dali]")
    assert not Path("run").exists()
