"""The collectives and what is built on them, on real ranks, against one process's arithmetic."""

import copy

import pytest
import torch
from torch import nn

from parallel import AdasumReducer, GradientReducer, convert_sync_batch_norm
from parallel.group import broadcast_tensors, mean_over_ranks
from tests.runtime.sharing_checks import check_gpu_sharing
from tests.strategies.transport_checks import check_transport
from tests.support.launch import horovodrun, mpirun, on_ranks
from tests.support.runs import assert_close

pytestmark = pytest.mark.slow


def check_collectives(group):
    for dtype in (torch.float16, torch.float32, torch.float64, torch.int64):
        assert group.sum_(torch.tensor([group.rank, 1], dtype=dtype)).tolist() == [3, 3]
    assert group.broadcast_object({"from": 0} if group.rank == 0 else None) == {"from": 0}
    assert group.allgather_object("x" * group.rank) == ["", "x", "xx"]

    def odd_tensors(seed):
        torch.manual_seed(seed)
        image = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
        return [image, torch.randn(5).bfloat16(), torch.rand(9) > 0.5, torch.tensor(seed)]

    tensors = odd_tensors(group.rank)
    broadcast_tensors(group, tensors)
    assert_close(tensors, odd_tensors(0), 0)
    means = mean_over_ranks(group, [tensors[0], torch.tensor(float(group.rank))])
    assert_close(means, [tensors[0], torch.tensor(1.0)], 0)


def small_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten()]
    layers += [nn.Linear(16, 5), nn.BatchNorm1d(5, affine=False, momentum=None)]
    layers += [nn.ReLU(inplace=True), nn.Linear(5, 2)]
    return nn.Sequential(*layers).double().to(memory_format=torch.channels_last)


def check_sync_batch_norm_and_buckets(group):
    """With 5, 0 and 2 samples on the ranks, over two steps of two passes."""
    whole = small_network()
    shared = convert_sync_batch_norm(copy.deepcopy(whole), group)
    reducer = GradientReducer(shared.parameters(), group, bucket_bytes=200)
    assert len(reducer.buckets) > 1
    for _ in range(2):
        whole.zero_grad()
        reducer.begin_step()
        for is_last in (False, True):
            images = torch.randn(7, 3, 4, 4, dtype=torch.float64) + 10
            whole(images).square().sum().backward()
            if is_last:
                reducer.expect_last_pass()
            shared(images.split([5, 0, 2])[group.rank]).square().sum().backward()
        reducer.finish_step()
        assert_close(*([p.grad for p in net.parameters()] for net in (shared, whole)), 1e-9)
        assert all(p.grad.stride() == p.stride() for p in shared.parameters())
    assert_close(shared.state_dict(), whole.state_dict(), 1e-9)
    assert_close(shared.eval()(images), whole.eval()(images), 1e-9)


def check_each_bucket_leaves_once_and_during_backward(group):
    network, events = small_network(), []

    class Watched(GradientReducer):
        def _start(self, tensor, name):
            events.append(name)
            return super()._start(tensor, name)

    reducer = Watched(network.parameters(), group, bucket_bytes=200)
    network[0].weight.register_hook(lambda _: events.append("first layer"))
    network(torch.randn(4, 3, 4, 4).double()).sum().backward()
    assert events == ["first layer"]
    events.clear()
    reducer.expect_last_pass()
    network(torch.randn(4, 3, 4, 4).double()).sum().backward()
    reducer.finish_step()
    assert events == ["bucket.0", "first layer", "bucket.1"]


def reduced(reducer_type, group, gradients, **options):
    """What the reducer makes of this rank's `gradients`, of which some may be None."""
    parameters = [nn.Parameter(torch.zeros(2)) for _ in gradients]
    reducer = reducer_type(parameters, group, **options)
    reducer.expect_last_pass()
    pairs = zip(parameters, gradients, strict=True)
    sum(p @ torch.tensor(g).float() for p, g in pairs if g is not None).backward()
    reducer.finish_step()
    return torch.stack([parameter.grad for parameter in parameters])


def check_unused_parameters_and_float16(group):
    rarely = [1, 2] if group.rank == 1 else None
    assert reduced(GradientReducer, group, [[1, 1], rarely]).tolist() == [[3, 3], [1, 2]]
    # Each rank's mean gradient is 30,000, so their sum is beyond float16.
    large = [[10_000, 0.1]]
    assert reduced(GradientReducer, group, large, compress=True)[0, 0].isinf()
    divided = reduced(GradientReducer, group, large, compress=True, predivide_factor=3)
    exact = reduced(GradientReducer, group, large, predivide_factor=2)
    torch.testing.assert_close(exact, torch.tensor([[30_000, 0.3]]))
    torch.testing.assert_close(divided, exact, rtol=2e-3, atol=0)
    assert divided[0, 1] != exact[0, 1]


def check_three_ranks(group, cifar):
    check_collectives(group)
    check_sync_batch_norm_and_buckets(group)
    check_each_bucket_leaves_once_and_during_backward(group)
    check_unused_parameters_and_float16(group)
    assert "Adasum" in group.adasum_obstacle(torch.device("cpu"))
    check_gpu_sharing(group, cifar)
    check_transport(group, cifar)


@pytest.mark.parametrize("launcher", [mpirun(3), horovodrun(3, "--gloo")], ids=["mpi", "gloo"])
def test_three_ranks(launcher, cifar):
    on_ranks(launcher, check_three_ranks, cifar).succeeded()


def check_adasum(group):
    """Layer by layer: parallel gradients average, orthogonal ones add, the rest lie between."""
    means = torch.tensor([[[2, 0], [4, 0], [1, 2]], [[2, 0], [0, 6], [3, 1]]]).float()
    a, b = means[:, 2]
    between = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
    expected = torch.stack([torch.tensor([2.0, 0]), torch.tensor([4.0, 6]), between])
    shares = (means[group.rank] / group.size).tolist()
    assert_close(reduced(AdasumReducer, group, shares), expected, 1e-6)
    assert_close(reduced(AdasumReducer, group, shares, compress=True), expected, 1e-2)


def test_adasum_follows_its_formula():
    on_ranks(mpirun(2), check_adasum).succeeded()
