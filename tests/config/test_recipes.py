"""The ImageNet recipes against their published settings, and each ingredient against a formula."""

from random import Random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import beta, ks_1samp, ks_2samp
from torchvision import transforms

import models
from ringdance.config.resolve import Ranks, resolve_new
from ringdance.data.order import epoch_order, epoch_views
from ringdance.data.transforms.mixing import Mixing, erased_box
from ringdance.objectives.one_vs_rest import one_vs_rest
from ringdance.optim.ema import update_weight
from ringdance.optim.schedule import learning_rate
from ringdance.runs.progress import Progress
from ringdance.training.input import train_sizes
from tests.support.pictures import TINY, batches_of, everything
from tests.support.runs import assert_bit_equal, assert_close, load, summary

IMAGENET_COUNT = 1_281_167


def recipe(name, ranks, **typed):
    return resolve_new({"recipe": name, **typed}, Ranks(ranks)).settings


def test_imagenet_is_goyals_at_a_batch_of_8k():
    settings = recipe("imagenet", 256)
    assert (settings.global_batch_size, settings.epochs) == (8192, 90)
    rates = [learning_rate(settings, epoch) for epoch in (0, 2.5, 5, 29.9, 30, 60, 80)]
    assert rates == pytest.approx([0.1, 1.65, 3.2, 3.2, 0.32, 0.032, 0.0032])
    assert (settings.nesterov, settings.weight_decay) == (True, 1e-4)


def test_imagenet_v2_is_torchvisions_on_8_gpus():
    settings = recipe("imagenet-v2", 8)
    assert (settings.global_batch_size, settings.epochs) == (1024, 600)
    rates = [learning_rate(settings, epoch) for epoch in (0, 5, 302.5, 600)]
    assert rates == pytest.approx([0.005, 0.5, 0.25, 0])

    def weight(epoch, step):
        return update_weight(settings, Progress(IMAGENET_COUNT, 1024, epoch, step * 1024))

    assert (weight(0, 32), weight(32, 1)) == (1, 0)
    assert weight(32, 32) == pytest.approx((1 - 0.99998) * 1024 * 32 / 600, rel=2e-3)


def test_imagenet_fast_grows_and_keeps_its_proportions():
    settings = recipe("imagenet-fast", 8)
    assert (settings.global_batch_size, settings.peak_lr) == (4096, 1.7)
    sizes = [train_sizes(settings).at(epoch) for epoch in (0, 65, 70.5, 76, 88)]
    assert sizes == [160, 160, 176, 192, 192]
    half = recipe("imagenet-fast", 8, image_size=128, epochs=44)
    assert [train_sizes(half).at(epoch) for epoch in (32, 38)] == [80, 96]
    assert half.val_resize == 146


def test_imagenet_lars_is_mlperfs_at_a_batch_of_8k():
    settings = recipe("imagenet-lars", 64)
    assert (settings.optimizer, settings.global_batch_size, settings.epochs) == ("lars", 8192, 42)
    rates = [learning_rate(settings, epoch) for epoch in (0, 2.5, 5, 23.5, 42)]
    assert rates == pytest.approx([0, 8.5, 17, 17 / 4, 0])


def test_imagenet_a3_is_timms():
    settings = recipe("imagenet-a3", 8)
    assert (settings.optimizer, settings.peak_lr, settings.weight_decay) == ("lamb", 0.008, 0.02)
    assert (settings.train_size, settings.rand_augment, settings.epochs) == (160, 6, 100)


def test_imagenet_mild_is_mosaics():
    settings = recipe("imagenet-mild", 8)
    sizes = [train_sizes(settings).at(36 * share) for share in (0, 0.4, 0.62, 0.8)]
    assert sizes == [88, 88, 136, 176]
    assert settings.ema_decay ** (100 / settings.ema_every) == pytest.approx(0.5, abs=0.002)
    shrinking = settings.peak_lr * settings.weight_decay / (1 - settings.momentum)
    assert shrinking == pytest.approx(5e-4, rel=0.001)


@pytest.mark.parametrize("name", ["imagenet-lars", "imagenet-a3", "imagenet-mild"])
def test_the_recipes_from_timms_parts_train_and_resume_exactly(call, photos, name):
    flags = f"--recipe {name} --image-size 48 --global-batch-size 4 -b 4 --lr 0.01 -j 0"
    flags += " -a timm:resnetblur18" if name == "imagenet-mild" else " -a quicknet"
    call(photos, flags, "--stop-after-steps 2 --out whole").succeeded()
    for steps in (1, 2):
        call(photos, flags, "--out parts --auto-resume --stop-after-steps", steps).succeeded()
    assert_bit_equal("whole", "parts")


def test_one_vs_rest_is_timms_loss_of_shifted_logits():
    from timm.loss import BinaryCrossEntropy

    logits, labels = torch.randn(6, 11).double(), torch.randint(11, (6,))
    expected = BinaryCrossEntropy(0.08, sum_classes=True)(logits - np.log(11), labels)
    assert_close(one_vs_rest(logits, labels, 0.08).mean(), expected, 1e-12)


@pytest.mark.slow
def test_rand_augment_is_the_same_in_workers_and_spares_validation(photos):
    plain, here, there = (
        everything(photos, flags)[1] for flags in ("", "--rand-augment 9", "--rand-augment 9 -j 1")
    )
    assert_close(here, there, 0)
    assert torch.equal(plain["val"][0], here["val"][0])
    is_changed = (plain["train"][0] != here["train"][0]).flatten(1).any(1)
    assert 0.4 < is_changed.float().mean() < 1


def test_the_default_recipe_follows_the_data(call, photos):
    call(photos, "-a resnet18 -b 6 --stop-after-steps 0 --out run").succeeded()
    saved = load("run")
    assert (saved["settings"]["recipe"], saved["settings"]["stem"]) == ("imagenet", "large")
    assert (saved["preprocessing"]["resize"], saved["preprocessing"]["crop"]) == (256, 224)
    assert not saved["model"]["layer1.0.bn2.weight"].any()
    assert saved["model"]["fc.weight"].std().item() == pytest.approx(0.01, rel=0.1)
    for size, name in ((64, "cifar"), (72, "imagenet")):
        call(f"--dataset synthetic -a lenet --stop-after-steps 1 --image-size {size} --out {name}")
        assert load(name)["settings"]["recipe"] == name


def test_images_grow_by_the_samples_seen(photos, cifar):
    growth = "--epochs 2 --start-size 32 --train-size 64 --growth-epochs 0.5,1.5"
    for data, flags in ((photos, ""), (cifar, "--global-batch-size 88")):
        batches = batches_of(data, growth, flags)
        sizes = [b.passes[0].inputs.shape[-1] for epoch in (0, 1) for b in batches.train(epoch, 0)]
        assert sizes == [32] * 5 + [48] * 3 + [64] * 4
        assert next(batches.train(0, 5 * batches.plan.global_size)).passes[0].inputs.shape[-1] == 48
        assert next(batches.val()).inputs.shape[-1] == 32


def test_repeats_show_the_first_samples_several_times():
    views = epoch_views(3, 1, 10, repeats=4)
    assert (views % 10).tolist() == epoch_order(3, 1, 10).repeat(4)[:10].tolist()
    assert len(set(views)) == 10


def test_erasing_has_torchvisions_distribution(photos):
    torch.manual_seed(0)
    draw, image = transforms.RandomErasing.get_params, torch.zeros(3, 64, 64)
    theirs = np.array([draw(image, (0.02, 0.33), (0.3, 3.3), [0])[:4] for _ in range(2000)])
    boxes = [erased_box(64, Random(key)) for key in range(2000)]
    ours = np.array([(r.start, c.start, r.stop - r.start, c.stop - c.start) for r, c in boxes])
    assert ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.001
    inputs = torch.ones(2000, 3, 16, 16)
    Mixing(erase_prob=0.1).erase_(inputs, 0, 0, np.arange(2000))
    assert (inputs == 0).flatten(1).any(1).sum().item() == pytest.approx(200, abs=40)


def test_mixups_share_is_beta_distributed_and_cutmix_takes_every_second_step():
    def mixed(mixing, step):
        inputs = torch.tensor([1.0, 0.0]).double().view(2, 1, 1, 1).repeat(1, 3, 32, 32)
        share = mixing.mix_(inputs, 0, 0, step)
        assert inputs.mean((1, 2, 3)).tolist() == pytest.approx([share, 1 - share])
        return share, len(inputs[0].unique()) == 2

    shares = [mixed(Mixing(mixup_alpha=0.2), step)[0] for step in range(500)]
    assert ks_1samp(shares, beta(0.2, 0.2).cdf).pvalue > 0.001
    assert 200 < sum(mixed(Mixing(0, 0.2, 1), step)[1] for step in range(500)) < 300


@pytest.mark.parametrize("mixing", ["--mixup-alpha 1", "--cutmix-alpha 1"])
def test_a_mixed_step_is_torchs_on_soft_targets(call, photos, mixing):
    flags = "--precision fp64 --warmup-epochs 0 --momentum 0 --wd 0 --label-smoothing 0.1 -b 4"
    flags += " --global-batch-size 6 --classifier-lr-factor 3"
    call(photos, TINY, flags, mixing, "--stop-after-steps 1 --out run").succeeded()
    inputs, labels = (part[:6] for part in everything(photos, flags)[1]["train"])
    share = batches_of(photos, mixing).mixing.mix_(inputs, 0, 0, 0)
    targets = F.one_hot(labels, 3).double()
    model = models.create_model("lenet", 3, classifier_std=0.01).double()
    soft = share * targets + (1 - share) * targets.roll(1, 0)
    F.cross_entropy(model(inputs), soft, label_smoothing=0.1).backward()
    rates = {name: 0.03 if "classifier" in name else 0.01 for name in model.state_dict()}
    assert 0 < share < 1
    expected = {name: p - rates[name] * p.grad for name, p in model.named_parameters()}
    assert_close(load("run")["model"], expected, 1e-12)


def test_the_average_is_torchs_and_is_scored_and_leaves_training_alone(call, photos):
    flags = [photos, TINY, "-a quicknet --precision fp64 --warmup-epochs 0 --epochs 1"]
    model = models.create_model("quicknet", 3).double()
    mean = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=mean, use_buffers=True)
    for step in (0, 2, 4, 6):
        call(flags, "--auto-resume --out plain --stop-after-steps", step).succeeded()
        model.load_state_dict(load("plain")["model"])
        average.update_parameters(model)
    call(flags, "--ema-decay 0.8 --ema-every 2 --out averaged").succeeded()
    expected = {n: t for n, t in average.module.state_dict().items() if t.is_floating_point()}
    assert_close({name: load("averaged")["model"][name] for name in expected}, expected, 1e-12)
    assert_close(load("averaged")["live_model"], load("plain")["model"], 0)
    call(photos, "--weights averaged --precision fp64 --val-batch-size 4 -e --out e").succeeded()
    assert summary("e")["val"] == summary("averaged")["val"] != summary("plain")["val"]


@pytest.mark.parametrize("name", ["imagenet", "imagenet-v2", "imagenet-fast", "finetune"])
def test_each_recipe_resumes_bit_equal_and_its_config_repeats_it(call, photos, name):
    flags = [photos, TINY, "-a quicknet --image-size 48 --no-pretrained --epochs 3 --recipe", name]
    flags.append("--precision fp32")
    call(flags, "--out unbroken").succeeded()
    call(flags, "--stop-after-steps 8 --out resumed").succeeded()
    call("--resume resumed").succeeded()
    assert_bit_equal("resumed", "unbroken")
    call("--config unbroken/config.toml --out repeated").succeeded()
    assert_bit_equal("repeated", "unbroken")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--val-resize 20", "--val-resize 20 leaves less"),
        ("--start-size 64", "--start-size 64 is above"),
        ("--start-size 8", "cannot take images of 8 pixels"),
        ("--growth-epochs 5,2", "must increase"),
        ("--mean 124,116,104", "--mean cannot be"),
        ("--std 0.2,0.2", "wrong form"),
    ],
)
def test_input_settings_that_cannot_work(call, photos, flags, phrase):
    call(photos, TINY, flags).refused(phrase)
