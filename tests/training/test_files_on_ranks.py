"""The promises for image files, on real ranks with loader workers."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import models
from parallel import SoloGroup
from ringdance.runtime.failures import AgreedFailure
from tests.support.imagenet_files import kaggle_table
from tests.support.launch import horovodrun, mpirun, on_ranks
from tests.support.pictures import PHOTOGRAPHS, TINY, cut_short, needs_photographs
from tests.support.runs import (
    assert_bit_equal,
    assert_same_weights,
    load,
    observing,
    summary,
    train,
)

pytestmark = pytest.mark.slow

EXACT = (
    f"{TINY} --recipe imagenet-v2 --mixup-alpha 0 --cutmix-alpha 0 --precision fp64 --epochs 2 "
    "--global-batch-size 7 --ema-every 2"
)
WEIGHTS = "hf:timm/resnet18.a1_in1k"


def train_on_files(group, data):
    forks = []
    os.register_at_fork(before=lambda: forks.append("fork"))
    train(group, data, EXACT, "-j 1 --out folders")
    train(group, "pack", EXACT, "--preload local --out moved --stop-after-steps 7")
    mixed = [data, EXACT, "-a quicknet --image-size 48 --precision fp32 --mixup-alpha 1"]
    train(group, mixed, "--out unbroken")
    train(group, mixed, "--out resumed --stop-after-steps 7")
    train(group, "--resume resumed -j 1")
    assert not forks
    assert not psutil.Process().children()


def test_three_ranks_equal_one_with_broken_images_and_from_a_pack(call, tool, own_photos):
    bad = [cut_short(own_photos / name) for name in ("train/bee/1_01.jpg", "val/cat/2_04.jpg")]
    tool("data pack -j 0", own_photos, "pack").succeeded()
    job = on_ranks(mpirun(3), train_on_files, own_photos).succeeded()
    assert job.out.count("copies") == 1
    assert job.err.count(str(bad[1])) == 4  # Once by each call that validates on the folders.
    call(own_photos, EXACT, "--out one").succeeded()
    call(own_photos, "--resume moved").succeeded()
    for run in ("folders", "moved"):
        assert_same_weights(run, "one")
        assert summary(run)["val"] == pytest.approx(summary("one")["val"])
    assert summary("one")["val"]["count"] == 14
    assert_bit_equal("resumed", "unbroken")


def fail_on_files(group, data):
    """First a host without the data, which all ranks survive. Then a worker is killed."""
    exists = os.path.exists
    if group.rank == 1:
        os.path.exists = lambda path: not str(path).startswith(data) and exists(path)
    with pytest.raises(AgreedFailure, match=r"On rank 1 .*jpg is missing"):
        train(group, data, TINY)
    os.path.exists = exists

    def kill_a_worker(_):
        for worker in psutil.Process().children() if group.rank == 1 else []:
            worker.send_signal(signal.SIGKILL)

    with observing(on_step=kill_a_worker):
        train(group, data, TINY, "-j 1 --out run")


def test_missing_data_and_a_killed_worker_end_the_job_with_the_cause(photos):
    job = on_ranks(mpirun(2), fail_on_files, photos)
    assert job.code == 1
    assert "error on rank 1" in job.err
    assert "killed by SIGKILL" in job.err
    assert "Traceback" not in job.err
    assert load("run")["progress"]["step"] == 0


def score_and_train_on_photographs(group):
    train(group, "pack -e --weights", WEIGHTS, "--val-batch-size 25 --out three-ranks")
    resnet50 = "sorted -a resnet50 -b 2 --image-size 72 -j 1 --stop-after-steps"
    train(group, resnet50, "2 --out unbroken")
    train(group, resnet50, "1 --out resumed")
    train(group, resnet50, "2 --out resumed --resume")


@needs_photographs
@pytest.mark.long
def test_published_weights_score_the_photographs_alike_from_every_source(tool):
    try:
        models.read_weights(WEIGHTS)
    except models.ModelError as error:
        pytest.skip(f"the weights cannot be fetched: {error}")
    files = sorted(PHOTOGRAPHS.glob("*.JPEG"))
    names = [f"ILSVRC2012_val_{len(files) - number:08d}.JPEG" for number in range(len(files))]
    for file, name in zip(files, names, strict=True):
        for link in (f"sorted/train/{file.stem}/1.JPEG", f"flat/val/{name}"):
            Path(link).parent.mkdir(parents=True, exist_ok=True)
            Path(link).symlink_to(file)
    shutil.copytree("sorted/train", "sorted/val", symlinks=True)
    Path("flat/LOC_val_solution.csv").write_text(kaggle_table(names, [f.stem for f in files]))
    tool("data pack -j 0 sorted pack").succeeded()

    for data in ("sorted", "flat"):
        train(SoloGroup(), data, "-e --weights", WEIGHTS, "--val-batch-size 25 --out", f"of-{data}")
    on_ranks(horovodrun(3), score_and_train_on_photographs).succeeded()
    scores = [summary(run)["val"] for run in ("of-sorted", "of-flat", "three-ranks")]
    # torchvision's own transforms score 167 with the published preprocessing, and 164 with theirs.
    ((count, correct),) = {(score["count"], score["correct1"]) for score in scores}
    assert (count, correct) == (200, pytest.approx(167, abs=1))
    assert_bit_equal("resumed", "unbroken")
