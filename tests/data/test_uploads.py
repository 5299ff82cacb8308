"""The copies on a side stream, with a stand-in for the stream that is as late as a GPU may be."""

import time

import pytest
import torch

from ringdance.data import uploads
from ringdance.data.loaders.prefetch import Prefetcher
from ringdance.data.loaders.shared_batches import Request, SharedBatches
from ringdance.data.pixels.views import Rendering, View
from ringdance.training.guards import device_guard
from tests.support.pictures import TINY, cut_short
from tests.support.runs import assert_bit_equal, load, records

CPU = torch.device("cpu")


class LateCopy:
    """An event whose copy happens only when the host waits for it."""

    def __init__(self, source):
        self.source, self.copy = source, torch.zeros_like(source)

    def synchronize(self):
        time.sleep(0.02)  # Time for a worker that was given the slot too early.
        self.copy.copy_(self.source)


def copy_late(stream, source):
    event = LateCopy(source)
    return event.copy, event


@pytest.fixture
def side_stream(monkeypatch):
    return lambda: monkeypatch.setattr(uploads, "DEVICES", {"cpu"})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slot_is_not_used_again_before_its_copy_has_ended(side_stream, monkeypatch, workers):
    side_stream()
    monkeypatch.setattr(uploads, "CHECKED_UPLOADS", 0)
    monkeypatch.setattr(uploads.SideStream, "copy", copy_late)
    shades = [torch.full((8, 8, 3), shade, dtype=torch.uint8) for shade in range(1, 10)]
    requests = [Request([View(shade.numpy())] * 2, 8) for shade in shades]
    engine = SharedBatches(Rendering(8, 8), workers, 2 * 8 * 8 * 3, CPU)
    abandoned, _ = next(engine.render(requests[::-1]))
    batches = [images for images, _ in engine.render(requests)]
    engine.close()
    assert [batch.unique().item() for batch in (abandoned, *batches)] == [9, *range(1, 10)]


def test_a_run_is_the_same_with_prefetching_and_late_records(call, own_photos, side_stream):
    broken = cut_short(own_photos / "train/bee/1_03.jpg")
    flags = "--recipe imagenet-v2 --precision fp32 --crop-padding 2 --cutout 4 --log-every 1"
    flags = [own_photos, TINY, flags, "--repeats 1 --epochs 2"]
    call(flags, "--out plain").succeeded()
    side_stream()
    assert call(flags, "--out ahead").succeeded().err.count(str(broken)) == 1
    call(flags, "--out resumed --stop-after-steps 3 --checkpoint-minutes 1e-9").succeeded()
    call("--resume resumed").succeeded()
    for run in ("ahead", "resumed"):
        assert_bit_equal(run, "plain")
        assert [r["train"] for r in records(run)] == [r["train"] for r in records("plain")]


def test_over_the_budget_a_run_that_prefetches_resumes_exactly(
    call, own_photos, side_stream, monkeypatch
):
    for file in sorted(own_photos.glob("train/*/*"))[:12]:
        cut_short(file)
    side_stream()
    monkeypatch.setattr(device_guard, "DEVICES", {"cpu"})
    flags = [own_photos, TINY, "--epochs 1 --log-every 1"]
    call(flags, "--out run").refused("--max-broken allows 5")
    assert 0 < load("run")["progress"]["step"] < 6
    call("--resume run --max-broken 12").succeeded()
    call(flags, "--max-broken 12 --out unbroken").succeeded()
    assert_bit_equal("run", "unbroken")


def fail_to_copy(stream, source):
    raise RuntimeError("CUDA error: operation not supported\nSearch for it.")


@pytest.mark.parametrize(
    ("copy", "cause"), [(copy_late, "other values"), (fail_to_copy, "operation not supported.")]
)
def test_a_faulty_side_stream_spoils_no_batch(call, photos, side_stream, monkeypatch, copy, cause):
    call(photos, TINY, "--epochs 1 --out plain").succeeded()
    side_stream()
    monkeypatch.setattr(uploads.SideStream, "copy", copy)
    err = call(photos, TINY, "--epochs 1 --out faulty").succeeded().err
    assert err.count("falls back to blocking copies") == 1
    assert cause in err
    assert_bit_equal("faulty", "plain")


def test_an_error_of_a_prefetched_item_waits_for_its_turn():
    made = []

    def items():
        for number in (2, 1, 0):
            made.append(number)
            yield 2 // number

    prefetcher = Prefetcher(items())
    assert next(prefetcher) == 1
    prefetcher.prefetch()
    prefetcher.prefetch()
    assert made == [2, 1]
    assert next(prefetcher) == 2
    prefetcher.prefetch()
    with pytest.raises(ZeroDivisionError):
        next(prefetcher)
