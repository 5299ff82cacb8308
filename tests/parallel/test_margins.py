"""ArcFace and CosFace, dense and sharded, against pytorch-metric-learning."""

import copy
import itertools
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses as reference
from torch import nn

import parallel
from parallel import ArcFace, CosFace, CosineLinear, ShardedLinear, SoloGroup, head_step
from tests.parallel.test_sharded_linear import OPTIMIZERS, close
from tests.support.launch import ROOT, horovodrun, launch, mpirun, on_ranks

CLASSES, FEATURES = 11, 7
MARGINS = [ArcFace(), CosFace(), ArcFace(0.9, 10), CosFace(0.1, 30)]


def reference_loss(margin, weight):
    is_arc = isinstance(margin, ArcFace)
    kind = reference.ArcFaceLoss if is_arc else reference.CosFaceLoss
    size = math.degrees(margin.size) if is_arc else margin.size
    loss = kind(*weight.shape, margin=size, scale=margin.scale)
    loss.W = nn.Parameter(weight.detach().T.clone())
    return loss


def examples(weight, count):
    """The first two lie nearly opposite to their class, where ArcFace has another formula."""
    features, labels = torch.randn(count, FEATURES).double(), torch.randint(CLASSES, (count,))
    features[:2] = 0.05 * features[:2] - 4 * weight.detach()[labels[:2]]
    return features.requires_grad_(), labels


@pytest.mark.parametrize("margin", MARGINS, ids=str)
def test_the_dense_loss_and_gradients_are_the_references(margin):
    torch.manual_seed(0)
    layer = CosineLinear(FEATURES, CLASSES, margin).double()
    theirs, (features, labels) = reference_loss(margin, layer.weight), examples(layer.weight, 20)
    loss = F.cross_entropy(margin.apply(layer(features), labels), labels)
    expected = theirs(features, labels)
    close(loss, expected)
    found = torch.autograd.grad(loss, (features, layer.weight))
    of_features, of_weight = torch.autograd.grad(expected, (features, theirs.W))
    close(found, (of_features, of_weight.T))
    close(layer(features), theirs.get_logits(features))


def follows_the_reference(group, counts, dim, shards, budget, optimizer, margin):
    """Two steps of two passes. Every rank also trains the reference on all ranks' samples."""
    torch.manual_seed(0)
    model = nn.Sequential(CosineLinear(FEATURES, CLASSES, margin).double())
    theirs = reference_loss(margin, model[0].weight)
    head = parallel.shard_classifier(model, "0", group, dim, shards)
    head.budget_bytes = budget
    optimizers = [OPTIMIZERS[optimizer](layer.parameters()) for layer in (head, theirs)]
    own, total = slice(sum(counts[: group.rank]), sum(counts[: group.rank + 1])), sum(counts)
    for _ in range(2):
        for _ in range(2):
            features, labels = examples(theirs.W.T, total)
            local = features.detach()[own].requires_grad_()
            scored, expected = model(local).score(labels[own], k=3), theirs(features, labels)
            (scored.losses.sum() / total).backward()
            expected.backward()
            close(group.sum_(scored.losses.detach().sum(0, keepdim=True))[0] / total, expected)
            close(local.grad, features.grad[own])
            close((scored.logits, scored.best), tuple(theirs.get_logits(features)[own].topk(3)))
        assert head.gradient_norm() == pytest.approx(theirs.W.grad.norm().item(), rel=1e-10)
        assert head.weight.grad is None
        head.step(optimizers[0], scale=1)
        optimizers[1].step()
        optimizers[1].zero_grad()
    found = group.broadcast_object(parallel.collect_state_dict(head))
    close(found, {"weight": theirs.W.detach().T}, 1e-9)


def sampling_is_a_dense_step_on_the_chosen_rows(group, margin):
    torch.manual_seed(0)
    before = CosineLinear(FEATURES, 100, margin).double()
    head = parallel.shard_classifier(nn.Sequential(before), "0", group)
    features = torch.randn(group.size, 3, FEATURES).double()
    labels = torch.randint(100, (group.size, 3))
    head.sample_classes(labels[group.rank], 0.4, seed=5)
    head(features[group.rank]).cross_entropy(labels[group.rank], 0.1).backward()
    head.step(OPTIMIZERS["sgd"](head.parameters()))
    after = group.broadcast_object(parallel.collect_state_dict(head))["weight"]
    chosen = (after != before.weight).any(1).nonzero()[:, 0]
    small = CosineLinear(FEATURES, 40, margin).double()
    small.load_state_dict({"weight": before.weight[chosen]})
    targets = torch.searchsorted(chosen, labels.flatten())
    logits = margin.apply(small(features.flatten(0, 1)), targets)
    F.cross_entropy(logits, targets, label_smoothing=0.1).backward()
    OPTIMIZERS["sgd"](small.parameters()).step()
    close(after[chosen], small.weight.detach())


def check_everything(group):
    head_step._CHUNK_BYTES["cpu"] = 100
    choices = zip(itertools.cycle(OPTIMIZERS), itertools.cycle(MARGINS[:3]))
    sizes = [count for count in (1, 2, 4) if group.size % count == 0]
    # Replicas exchange factors of few samples, and products of many.
    batches = ([2, 0, 0, 0], [2, 3, 0, 4])
    for counts, dim, shards, budget in itertools.product(batches, (1, 0), sizes, (2**20, 200)):
        follows_the_reference(group, counts[: group.size], dim, shards, budget, *next(choices))
    for margin in MARGINS[:2]:
        sampling_is_a_dense_step_on_the_chosen_rows(group, margin)
    head, labels = ShardedLinear(FEATURES, CLASSES, group, margin=CosFace()), torch.tensor([0])
    mixed = labels if group.rank else [(labels, 0.5), (labels + 1, 0.5)]
    with pytest.raises(ValueError, match="rank 0 has mixed targets"):
        head(torch.ones(1, FEATURES)).cross_entropy(mixed)


@pytest.mark.slow
def test_shards_on_four_ranks():
    on_ranks(mpirun(4), check_everything).succeeded()


def test_one_shard(monkeypatch):
    monkeypatch.setitem(head_step._CHUNK_BYTES, "cpu", 100)
    check_everything(SoloGroup())


@pytest.mark.parametrize("half", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("margin", [*MARGINS[:2], CosFace(1, 256)], ids=str)
def test_zero_rows_and_perfect_cosines_stay_finite(margin, half):
    torch.manual_seed(0)
    dense = CosineLinear(FEATURES, 5, margin)
    dense.weight.data[0] = 0
    rows = dense.weight.detach()
    features = torch.stack([torch.ones(FEATURES), 0 * rows[1], 3 * rows[2], -rows[3]])
    features, labels = features.requires_grad_(), torch.arange(4)
    head = parallel.shard_classifier(nn.Sequential(copy.deepcopy(dense)), "0", SoloGroup())
    with torch.autocast("cpu", half, enabled=half is not None):
        loss = F.cross_entropy(margin.apply(dense(features), labels), labels)
        of_shard = head(features).cross_entropy(labels)
    (loss + of_shard).backward()
    head.step(torch.optim.SGD(head.parameters(), 1))
    for tensor in (loss, of_shard, features.grad, dense.weight.grad, head.weight):
        assert tensor.isfinite().all()
    assert of_shard.item() == pytest.approx(loss.item(), rel=0.05 if half else 1e-3)
    assert 0 < head.weight[0].norm() < 2 * margin.scale


def test_evaluation_mode_has_no_margin():
    dense = CosineLinear(FEATURES, CLASSES, ArcFace()).double()
    head = parallel.shard_classifier(nn.Sequential(dense), "0", SoloGroup()).eval()
    features, labels = examples(dense.weight, 5)
    close(head(features).cross_entropy(labels), F.cross_entropy(dense(features), labels))


def test_a_margin_in_degrees_is_refused():
    with pytest.raises(ValueError, match="from 0 to 1"):
        ArcFace(28.6)


@pytest.mark.slow
@pytest.mark.long
def test_the_manuals_script_with_its_margin():
    script = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/sharded-classifier.md").read_text(), re.S
    )
    lines = re.search(
        r"```python\n(margin = .*?)```", (ROOT / "docs/embeddings.md").read_text(), re.S
    )
    Path("script.py").write_text(re.sub(r"model = .*\nhead = .*\n", lines[1], script[1]))
    assert launch(horovodrun(2), "script.py").succeeded().out.count("32 of 32 correct") == 2
    assert "2.bias" not in torch.load("model.pt")
