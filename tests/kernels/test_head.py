"""The kernels of the sharded classifier, against torch's products in float64."""

import pytest
import torch

from parallel import ArcFace, Factors, HeadProducts, ShardedLinear, SoloGroup
from ringdance.kernels import head, library
from ringdance.kernels.head import KernelProducts

SHAPES = [(1, 32, 1), (13, 64, 5), (200, 96, 37), (77, 1088, 64), (131, 128, 256)]
SGDS = [
    {"lr": 0.1, "weight_decay": 0.01, "momentum": 0.9, "nesterov": False},
    {"lr": 0.1, "weight_decay": 0.0, "momentum": 0.5, "nesterov": True},
    {"lr": 0.3, "weight_decay": 0.1, "momentum": 0.0, "nesterov": False},
]


def results(products, dtype, rows, features, samples):
    torch.manual_seed(0)
    shapes = [(rows, features), (rows, features), (samples, features), (rows, samples), (rows,)]
    weight, buffer, inputs, gradient, radial = (torch.randn(shape).to(dtype) for shape in shapes)
    logits, squares = torch.empty_like(gradient), torch.empty_like(radial)
    products.logits(weight, inputs.T.contiguous(), logits, squares)
    of_inputs = products.of_inputs(gradient, weight)
    for sgd, own_radial in zip(SGDS, (None, radial, radial), strict=True):
        factors = Factors(gradient, inputs, own_radial)
        products.sgd_step(weight, buffer if sgd["momentum"] else None, factors, sgd)
    return [tensor.double() for tensor in (logits, squares, of_inputs, weight, buffer)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_products_are_torchs_on_any_number_of_threads(shape, monkeypatch):
    calls, call = [], head._call
    monkeypatch.setattr(head, "_call", lambda *given: calls.append(call(*given)))
    found = results(KernelProducts(), torch.float32, *shape)
    assert len(calls) == 5
    expected = results(HeadProducts(), torch.float64, *shape)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(
        results(KernelProducts(), torch.float32, *shape), found, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.float64, SHAPES[1]), (torch.float32, (9, 40, 3))]
)
def test_other_types_and_widths_are_left_to_torch(dtype, shape, monkeypatch):
    monkeypatch.setattr(library, "load", None)
    found, expected = (results(each(), dtype, *shape) for each in (KernelProducts, HeadProducts))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("margin", [None, ArcFace(scale=8)], ids=str)
@pytest.mark.parametrize("rate", [1, 0.5])
def test_a_classifier_trains_alike_with_the_kernels(margin, rate):
    weights = []
    for products in (KernelProducts(), HeadProducts()):
        torch.manual_seed(0)
        layer = ShardedLinear(64, 301, SoloGroup(), margin=margin, budget_bytes=20_000)
        layer.products = products
        optimizer = torch.optim.SGD(layer.parameters(), **SGDS[0])
        features, labels = torch.randn(20, 64, requires_grad=True), torch.randint(301, (20,))
        for step in range(3):
            layer.sample_classes(labels, rate, step)
            layer(features).cross_entropy(labels).backward()
            layer.step(optimizer)
        weights.append((layer.state_dict(), features.grad))
    torch.testing.assert_close(*weights)
