"""What makes short runs cheaper: small steps of size, jitter, rare validation and fewer views."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import ks_1samp, uniform
from torch import nn

from ringdance.config.resolve import Ranks, resolve_new
from ringdance.data.transforms.jitter import Jitter
from ringdance.data.transforms.tta import least_sure, views
from ringdance.inference.trained import load_trained
from ringdance.optim.muon import Muon
from ringdance.training.converting.graphing import GraphedForward
from ringdance.training.input import train_sizes
from tests.support.pictures import batches_of
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_weights,
    load,
    observing,
    records,
    summary,
)


def cifar_94(**typed):
    return resolve_new({"recipe": "cifar-94", **typed}, Ranks(1)).settings


def test_cifar_94_spends_a_third_of_the_run_at_each_size():
    settings = cifar_94()
    shares = (0, 0.33, 0.34, 0.66, 0.67, 1)
    sizes = [train_sizes(settings).at(share * settings.epochs) for share in shares]
    assert sizes == [24, 24, 28, 28, 32, 32]


def test_the_recipes_savings_give_way_to_the_user():
    for typed in ({"arch": "lenet"}, {"image_size": 16}, {"train_size": 20}):
        assert cifar_94(**typed).start_size is None
    for typed in ({"patience": 2}, {"desired_acc": 94}, {"callbacks": ("mine:watch",)}):
        assert cifar_94(**typed).val_every == 1
    assert cifar_94(patience=2, val_every=3).val_every == 3


def test_jitter_is_uniform_and_belongs_to_the_view():
    def jittered(views):
        inputs = torch.tensor([0.0, 1.0]).double().repeat(len(views), 3, 2, 1)
        Jitter(0.2, 0.1).apply_(inputs, 0, 1, views)
        assert (inputs == inputs[:, :1, :1]).all()
        return inputs[:, 0, 0]

    dark, bright = jittered(np.arange(2000)).T
    factors = bright - dark
    assert ks_1samp(factors, uniform(0.9, 0.2).cdf).pvalue > 0.001
    assert ks_1samp(dark / factors, uniform(-0.2, 0.4).cdf).pvalue > 0.001
    assert abs(np.corrcoef(factors, dark / factors)[0, 1]) < 0.1
    assert torch.equal(jittered(np.array([7, 3]))[:, 0], dark[[7, 3]])


def test_jitter_changes_training_images_alone(cifar):
    plain, jittered = batches_of(cifar, "-b 4"), batches_of(cifar, "-b 4 --brightness-jitter 0.5")
    one, other = (next(batches.train(0, 0)).passes[0].inputs for batches in (plain, jittered))
    shifts = (other - one).flatten(1)
    assert shifts.std(1).max() < 1e-6 < shifts.mean(1).std()
    assert torch.equal(next(plain.val()).inputs, next(jittered.val()).inputs)


def test_rare_validation_changes_no_weight_and_resumes_exactly(lenet, tool):
    flags, ends = "--epochs 5 --val-every 2", []
    with observing(on_epoch=lambda run: ends.append((run.epoch, "val" in run.record))):
        lenet(flags, "--out rare")
    assert ends == [(1, False), (2, True), (3, False), (4, True), (5, True)]
    assert [record["epoch"] for record in records("rare", "epoch")] == [2, 4, 5]
    lenet("--epochs 5 --out every")
    assert_same_weights("rare", "every", 0)
    per_epoch = summary("rare")["steps"] // 5
    for epochs in (1, 3):
        lenet(flags, "--out parts --auto-resume --stop-after-steps", epochs * per_epoch)
        assert Path("parts/best.pt").exists() == (epochs > 1)
        tool("report parts --overwrite").succeeded()
    lenet(flags, "--out parts --auto-resume")
    assert_bit_equal("rare", "parts")


def test_weights_that_were_not_scored_never_replace_a_lost_best_model(lenet, call):
    lenet("--epochs 1 --out one")
    lenet("--epochs 4 --val-every 2 --out run --stop-after-steps", 3 * summary("one")["steps"])
    Path("run/best.pt").unlink()
    call("--resume run --stop-after-steps", 3 * summary("one")["steps"] + 1).succeeded()
    assert load("run", "best.pt")["progress"]["epoch"] == 2


def test_resuming_a_run_that_validates_only_at_its_end(lenet, call):
    lenet("--epochs 1 --out one")
    lenet("--epochs 4 --val-every 9 --out run --stop-after-steps", summary("one")["steps"])
    assert [record["kind"] for record in records("run")][-1] == "step"
    call("--resume run --epochs 1").refused("has not validated", "--epochs 2")
    assert "only at the end" in call("--resume run --dry-run").succeeded().out
    call("--resume run --patience 9").succeeded()
    assert [record["epoch"] for record in records("run", "epoch")] == [2, 3, 4]


@pytest.mark.parametrize("flag", ["--tta-fraction 0.5", "--size-step 4"])
def test_a_setting_that_would_do_nothing_is_refused(call, cifar, flag):
    call(cifar, "-a lenet", flag).refused("has no effect without")


def test_patience_counts_validations(lenet):
    lenet("--epochs 20 --val-every 2 --patience 2 --lr 0 --out run")
    assert [record["epoch"] for record in records("run", "epoch")] == [2, 4, 6]


def test_only_the_least_sure_images_get_further_views(lenet, cifar):
    flags = "--precision fp64 --val-batch-size 10"
    lenet(flags, "--epochs 1 --tta flip-shift --tta-fraction 0.25 --out run")
    model, losses = load_trained(Path("run")).model, []
    for inputs, labels in batches_of(cifar, flags).val():
        plain = model(inputs)
        viewed = sum(model(view) * share for view, share in views(inputs, "flip-shift"))
        leads = plain.sort().values.diff()[:, -1]
        is_unsure = leads <= leads.sort().values[(len(leads) - 1) // 4]
        logits = viewed.where(is_unsure[:, None], plain)
        losses.append(nn.functional.cross_entropy(logits, labels, reduction="none"))
    expected = torch.cat(losses).mean().item()
    assert summary("run")["val_tta"]["loss"] == pytest.approx(expected, abs=1e-12)
    logits = torch.tensor([[5.0, 5.0], [9.0, -0.1]])
    assert (least_sure(logits, 0.5).item(), least_sure(logits, 0.5, True).item()) == (0, 1)


def test_muon_steps_filters_of_one_shape_as_it_steps_each_alone():
    torch.manual_seed(0)
    shapes = [(4, 3, 3, 3), (30, 2, 3, 3), (4, 3, 3, 3)]
    together = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    alone = [weight.clone() for weight in together]
    for number, (one, other) in enumerate(zip(together, alone, strict=True)):
        one.grad = other.grad = torch.randn_like(one) * 10**number
        Muon([other], 0.1, 0.6).step()
    Muon(together, 0.1, 0.6).step()
    assert_close(together, alone, 1e-12)


def test_cuda_graphs_need_a_gpu(call, cifar):
    call(cifar, "-a lenet --device cpu --capture-graphs --out run").refused("needs a GPU")
    call(cifar, "-a lenet --capture-graphs --sync-bn --out run").refused("does not combine")
    call(cifar, "-a lenet --capture-graphs --batches-per-allreduce 2 --out run").refused("accumul")
    assert not Path("run").exists()


def test_capturing_a_graph_leaves_the_statistics_alone(monkeypatch):
    """torch's capture needs a GPU. In its place, this only takes the passes that warm it up."""

    def warm_up(module, sample, **_):
        assert not torch.is_autocast_cache_enabled()
        for _ in range(3):
            module(*sample)
        return module

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", warm_up)
    model = nn.BatchNorm1d(3)
    graphed = GraphedForward(model, model.forward)
    for count in (1, 2):
        graphed(torch.randn(4, 3))
        assert model.num_batches_tracked == count
