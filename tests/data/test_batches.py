import pickle

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as reference

from ringdance.data.batches import Batches
from ringdance.data.images import ImageData, Split
from ringdance.data.order import BatchPlan, _mix, epoch_order
from ringdance.data.readers.generated import demo_data, synthetic_data
from ringdance.data.transforms.augment import Augmentation, Preprocessing, Preprocessor

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
IMAGES = torch.from_numpy(np.random.default_rng(0).integers(1, 256, (103, 8, 8, 3), np.uint8))


def batches(global_size, largest_pass, ranks, rank):
    """Each sample's label is its own number."""
    split = Split(IMAGES, torch.arange(len(IMAGES)))
    preprocess = Preprocessor(Preprocessing(8, MEAN, STD), torch.float32, torch.device("cpu"))
    data = ImageData("test", [], MEAN, STD, split, split)
    plan = BatchPlan(global_size, largest_pass, ranks)
    return Batches(data, plan, rank, 7, Augmentation(2, "zeros", "random"), preprocess, 10)


def epoch_of(global_size, largest_pass, ranks, epoch=0, samples_done=0):
    """The inputs and the samples of all ranks together, step after step."""
    streams = [
        batches(global_size, largest_pass, ranks, rank).train(epoch, samples_done)
        for rank in range(ranks)
    ]
    passes = [one for step in zip(*streams, strict=True) for batch in step for one in batch.passes]
    return tuple(map(torch.cat, zip(*passes, strict=True)))


@pytest.mark.parametrize(("largest_pass", "ranks"), [(25, 2), (4, 3), (1, 7), (50, 50)])
def test_ranks_and_passes_only_cut_the_same_batches(largest_pass, ranks):
    torch.testing.assert_close(
        epoch_of(50, largest_pass, ranks), epoch_of(50, 50, 1), rtol=0, atol=0
    )


def test_an_image_is_augmented_alike_in_any_batch_and_after_a_resume():
    inputs, samples = epoch_of(50, 50, 1)
    later_inputs, later_samples = epoch_of(10, 3, 2, samples_done=30)
    assert len(samples.unique()) == 100
    assert torch.equal(later_samples, samples[30:])
    assert torch.equal(later_inputs, inputs[30:])


def test_epochs_differ_in_order_and_in_augmentation():
    (inputs, samples), (next_inputs, next_samples) = (epoch_of(103, 103, 1, e) for e in (0, 1))
    assert (samples == next_samples).sum() < 10
    same = inputs[samples.argsort()] == next_inputs[next_samples.argsort()]
    assert same.flatten(1).all(1).sum() < 10
    assert not np.array_equal(epoch_order(0, 1, 103), epoch_order(1, 0, 103))


def test_the_order_of_stored_runs_never_changes():
    assert _mix(np.zeros(1, np.uint64))[0] == 0xE220A8397B1DCDAF  # SplitMix64's first output
    assert epoch_order(3, 5, 10).tolist() == [2, 0, 1, 5, 6, 7, 8, 9, 3, 4]
    assert Augmentation(4, "zeros", "random").draw(3, 5, 3).tolist() == [
        [3, -4, 0],
        [3, -3, 0],
        [1, -4, 1],
    ]


@pytest.mark.parametrize("global_size", [7, 50, 64])
@pytest.mark.parametrize("ranks", [1, 3, 7])
@pytest.mark.parametrize("largest_pass", [1, 5, 100])
def test_slices_are_even_and_within_the_limit(global_size, ranks, largest_pass):
    plan = BatchPlan(global_size, largest_pass, ranks)
    sizes = [[len(part) for part in plan.positions(rank)] for rank in range(ranks)]
    assert max(map(sum, sizes)) - min(map(sum, sizes)) <= 1
    assert {len(own) for own in sizes} == {plan.passes}
    assert plan.pass_sizes == sorted({size for own in sizes for size in own})
    assert plan.pass_sizes[-1] <= largest_pass


@pytest.mark.parametrize("ranks", [1, 3, 20])
def test_validation_has_each_image_once_in_the_same_batches(ranks):
    seen = [one.labels.tolist() for r in range(ranks) for one in batches(50, 50, ranks, r).val()]
    assert sorted(seen) == [list(range(at, min(at + 10, 103))) for at in range(0, 103, 10)]


@pytest.mark.parametrize(("mode", "their_mode"), [("zeros", "constant"), ("reflect", "reflect")])
def test_augmentation_is_torchvisions_pad_crop_and_flip(mode, their_mode):
    augmentation = Augmentation(3, mode, "random")
    draws = augmentation.draw(0, 0, len(IMAGES))
    results = augmentation.apply(IMAGES, draws)
    for image, result, (row, column, mirrored) in zip(IMAGES, results, draws.tolist(), strict=True):
        padded = reference.pad(image.permute(2, 0, 1), [3], padding_mode=their_mode)
        crop = reference.crop(padded, 3 + row, 3 + column, 8, 8)
        assert torch.equal(result.permute(2, 0, 1), crop.flip(-1) if mirrored else crop)


def test_draws_are_uniform_and_independent():
    draws = Augmentation(1, "zeros", "random").draw(0, 0, 18_000)
    counts = draws.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 3 * 3 * 2
    assert (counts - 1000).abs().max() < 130


def test_an_alternating_flip_shows_each_image_both_ways():
    first, second, third = (
        Augmentation(0, "zeros", "alternating").draw(0, e, 999) for e in range(3)
    )
    assert torch.equal(first[:, 2], 1 - second[:, 2])
    assert torch.equal(first, third)
    assert 400 < first.sum() < 600
    assert not Augmentation(0, "zeros", "none").draw(0, 0, 999).any()


@pytest.mark.parametrize("size", [4, 8, 20])
def test_preprocessing_is_torchvisions_resize_and_normalise(size):
    ours = Preprocessor(Preprocessing(size, MEAN, STD), torch.float32, torch.device("cpu"))(IMAGES)
    resized = reference.resize(IMAGES.permute(0, 3, 1, 2) / 255, [size, size])
    torch.testing.assert_close(ours, reference.normalize(resized, MEAN, STD))
    assert ours.is_contiguous(memory_format=torch.channels_last)


def test_batches_pickle():
    original = batches(50, 50, 1, 0)
    copy = pickle.loads(pickle.dumps(original))
    torch.testing.assert_close(next(copy.train(0, 0)), next(original.train(0, 0)))


def test_generated_data_is_fixed_and_small():
    assert torch.equal(demo_data().train.images, demo_data().train.images)
    noise = synthetic_data(100_000, 1000, 16)
    images, labels = noise.train.take(torch.tensor([0, 99_999]))
    assert (images.shape, labels.shape) == ((2, 16, 16, 3), (2,))
    assert (len(noise.classes), len(noise.train.images)) == (1000, 256)
