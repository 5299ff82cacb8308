"""The sharded classifier on real ranks, against nn.Linear and F.cross_entropy."""

import copy
import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parallel
from parallel import ShardedLinear, SoloGroup, head_layout, head_step
from tests.support.launch import ROOT, horovodrun, launch, mpirun, on_ranks

CLASSES, FEATURES = 11, 7
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01),
    "nesterov": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    "plain": lambda p: torch.optim.SGD(p, 0.1),
    "adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
}


def close(first, second, tolerance=1e-11):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def follows_the_dense_layer(group, counts, dim, shards, budget, optimizer, kind, device="cpu"):
    """Every rank also trains the dense layer on all ranks' samples. Two steps of two passes."""
    torch.manual_seed(0)
    dense = nn.Linear(FEATURES, CLASSES, bias=optimizer != "plain").to(device, torch.float64)
    model = nn.Sequential(copy.deepcopy(dense))
    head = parallel.shard_classifier(model, "0", group, dim, shards)
    head.budget_bytes = budget
    ours, theirs = (OPTIMIZERS[optimizer](layer.parameters()) for layer in (head, dense))
    own, total = slice(sum(counts[: group.rank]), sum(counts[: group.rank + 1])), sum(counts)
    for _ in range(2):
        for _ in range(2):
            inputs, weights = torch.randn(total, FEATURES).double(), torch.rand(total).double()
            labels, others = torch.randint(CLASSES, (2, total)).to(device)
            inputs, weights = inputs.to(device).requires_grad_(), weights.to(device)
            soft = F.one_hot(labels, CLASSES).double()
            if kind == "labels":
                targets = labels[own]
            elif kind == "pairs":
                soft = 0.7 * soft + 0.3 * F.one_hot(others, CLASSES).double()
                targets = [(labels[own], 0.7), (others[own], 0.3)]
            else:
                soft = torch.rand(total, CLASSES).double().to(device)  # Rows need not sum to 1.
                targets = soft[own]
            logits, local = dense(inputs), inputs.detach()[own].requires_grad_()
            losses = F.cross_entropy(logits, soft, reduction="none", label_smoothing=0.1)
            scored = model(local).score(targets, 0.1, k=5)
            (losses @ weights).backward()
            (scored.losses @ weights[own]).backward()
            close(scored.losses, losses[own])
            close((scored.logits, scored.best), tuple(logits.detach()[own].topk(5)))
            close(local.grad, inputs.grad[own])
        norm = nn.utils.get_total_norm([p.grad for p in dense.parameters()]).item()
        assert head.gradient_norm() == pytest.approx(norm, rel=1e-11)
        assert head.weight.grad is None
        head.step(ours, scale=1)
        theirs.step()
        theirs.zero_grad()
    collected = parallel.collect_state_dict(head)
    assert (collected is None) == (group.rank > 0)
    close(group.broadcast_object(collected), {k: v.cpu() for k, v in dense.state_dict().items()})


def all_layouts_follow_the_dense_layer(group, device="cpu"):
    head_layout._PIECE_VALUES, head_step._CHUNK_BYTES["cpu"] = 30, 100
    choices = zip(itertools.cycle(OPTIMIZERS), itertools.cycle(["labels", "pairs", "soft"]))
    # Replicas exchange factors of few samples, and products of many.
    batches = ([1, 0, 0, 0], [2, 3, 0, 4])
    sizes = [count for count in (1, 2, 3, 4) if group.size % count == 0]
    for counts, dim, shards, budget in itertools.product(batches, (1, 0), sizes, (2**20, 200)):
        counts = counts[: group.size]
        follows_the_dense_layer(group, counts, dim, shards, budget, *next(choices), device)


def first_weights_do_not_depend_on_the_shards(group):
    alone = ShardedLinear(FEATURES, 2500, SoloGroup(), seed=3).state_dict()
    assert len(alone["weight"].unique(dim=0)) == 2500
    for dim in (0, 1):
        head = ShardedLinear(FEATURES, 2500, group, dim=dim, seed=3)
        close(group.broadcast_object(parallel.collect_state_dict(head)), dict(alone), 0)


def sampling_is_a_dense_step_on_the_chosen_rows(group, dim, shards, device="cpu"):
    torch.manual_seed(0)
    before = nn.Linear(FEATURES, 100).double()
    head = parallel.shard_classifier(nn.Sequential(before).to(device), "0", group, dim, shards)
    before.cpu()
    inputs, labels = (
        torch.randn(group.size, 3, FEATURES).double(),
        torch.randint(100, (group.size, 3)),
    )
    own_inputs, own_labels = inputs[group.rank].to(device), labels[group.rank].to(device)
    head.sample_classes(own_labels, 0.4, seed=5)
    head(own_inputs).cross_entropy(own_labels, 0.1).backward()
    head.step(OPTIMIZERS["sgd"](head.parameters()))
    after = group.broadcast_object(parallel.collect_state_dict(head))
    chosen = (after["weight"] != before.weight).any(1).nonzero()[:, 0]
    assert len(chosen) == 40
    assert torch.isin(labels, chosen).all()
    small = nn.Linear(FEATURES, 40).double()
    small.load_state_dict({name: value[chosen] for name, value in before.state_dict().items()})
    targets = torch.searchsorted(chosen, labels.flatten())
    F.cross_entropy(small(inputs.flatten(0, 1)), targets, label_smoothing=0.1).backward()
    OPTIMIZERS["sgd"](small.parameters()).step()
    close({name: value[chosen] for name, value in after.items()}, dict(small.state_dict()))


def half_precision_is_close(group, device="cpu"):
    for dtype in (torch.bfloat16, torch.float16):
        torch.manual_seed(0)
        dense, inputs = nn.Linear(FEATURES, CLASSES).to(device), torch.randn(6, FEATURES).to(device)
        head = parallel.shard_classifier(nn.Sequential(dense), "0", group)
        labels = torch.arange(6, device=device)
        with torch.autocast(device, dtype):
            loss = head(inputs).cross_entropy(labels)
        loss.backward()
        head.step(torch.optim.SGD(head.parameters(), 1))
        F.cross_entropy(dense(inputs), labels).backward()
        after = group.broadcast_object(parallel.collect_state_dict(head))
        close(after["weight"], (dense.weight - dense.weight.grad).detach().cpu(), 0.01)


def mistakes_raise_on_all_ranks(group):
    head, inputs = ShardedLinear(FEATURES, CLASSES, group, shards=2), torch.ones(1, FEATURES)
    with pytest.raises(ValueError, match="rank 3 has the label 11, and the classes are 0 to 10"):
        head(inputs).cross_entropy(torch.tensor([8 + group.rank]))
    with pytest.raises(ValueError, match="3 shards do not divide 4 rank"):
        ShardedLinear(FEATURES, CLASSES, group, shards=3)
    with pytest.raises(ValueError, match="4 shards are more than the 3 classes"):
        ShardedLinear(FEATURES, 3, group)
    with pytest.raises(ValueError, match="weight has the shape"):
        parallel.distribute_state_dict(head, None if group.rank else nn.Linear(2, 2).state_dict())


def check_everything(group):
    all_layouts_follow_the_dense_layer(group)
    first_weights_do_not_depend_on_the_shards(group)
    for dim, shards in ((1, 4), (1, 2), (0, 2)):
        sampling_is_a_dense_step_on_the_chosen_rows(group, dim, shards)
    half_precision_is_close(group)
    mistakes_raise_on_all_ranks(group)


@pytest.mark.slow
def test_on_four_ranks():
    on_ranks(mpirun(4), check_everything).succeeded()


def test_on_one_rank(monkeypatch):
    monkeypatch.setattr(head_layout, "_PIECE_VALUES", 30)
    monkeypatch.setitem(head_step._CHUNK_BYTES, "cpu", 100)
    all_layouts_follow_the_dense_layer(SoloGroup())
    sampling_is_a_dense_step_on_the_chosen_rows(SoloGroup(), 1, 1)


@pytest.mark.parametrize("classes", [255, 256, 700, 1024])
def test_the_best_of_many_classes_is_the_first_of_equals(classes):
    head = ShardedLinear(40, classes, SoloGroup(), bias=False)
    head.weight.data = torch.randint(200, (classes, 40)).float()
    head.weight.data[-1, 0] = 500
    logits, best = head(torch.eye(40)).topk(1)
    close((logits[:, 0], best[:, 0]), tuple(head.weight.detach().max(0)), 0)


def test_known_losses_and_ties():
    head = ShardedLinear(5, 5, SoloGroup(), bias=False, budget_bytes=40)
    head.weight.data = torch.eye(5)
    logits = head(torch.tensor([[1.0, 2, 3, 4, 5], [0, 0, 10, 0, -10]]))
    losses = logits.score(torch.tensor([4, 0]), label_smoothing=0.1).losses
    assert losses.tolist() == pytest.approx([0.6519144, 10.0001362])
    assert head(torch.zeros(1, 5)).topk(1)[1].item() == 0
    with pytest.raises(TypeError):
        logits * 2


@pytest.mark.slow
@pytest.mark.long
def test_the_manuals_script():
    manual = (ROOT / "docs/sharded-classifier.md").read_text()
    Path("script.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    assert launch(horovodrun(2), "script.py").succeeded().out.count("32 of 32 correct") == 2
    assert torch.load("model.pt")["2.weight"].shape == (1001, 64)
