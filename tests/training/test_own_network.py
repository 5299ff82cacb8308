"""A user's own network, in training and in the tools."""

import copy
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import ringdance
from models.custom import build_custom
from ringdance import models, registry
from ringdance.inference.trained import load_trained
from ringdance.training import head_state
from ringdance.training.converting import compiling
from ringdance.training.guards import device_guard
from tests.support import own_networks
from tests.support.launch import horovodrun, on_ranks, torchrun
from tests.support.own_networks import Normed, Plain, Quirky, Routed
from tests.support.runs import assert_bit_equal, assert_close, assert_same_weights, load, train

SMALL = {"image_size": 8, "global_batch_size": 12, "epochs": 2, "crop_padding": 1, "workers": 0}
SMALL |= {"recipe": "cifar", "lr": 0.05, "weight_decay": 0.01, "precision": "fp64"}
NOISE = SMALL | {"dataset": "synthetic", "synthetic_samples": 48, "num_classes": 4}
FLAGS = [f"--{name.replace('_', '-')} {value}" for name, value in NOISE.items()]


def fit(model, out="run", **flags):
    return ringdance.train(model=model, out=out, quiet=True, **NOISE | flags)


def named(network):
    return f"-a {own_networks.__name__}:{network}"


def tensors(count, shape, classes=4):
    generator = torch.Generator().manual_seed(count)
    inputs = torch.randn(count, *shape, generator=generator, dtype=torch.float64)
    return torch.utils.data.TensorDataset(inputs, torch.arange(count) % classes)


# Every step takes all samples, so that plain PyTorch needs to know nothing of their order.
WHOLE_BATCH = {"global_batch_size": 12, "epochs": 5, "precision": "fp64", "workers": 0}
WHOLE_BATCH |= {"lr": 0.05, "schedule": "step", "lr_milestones": [99], "warmup_epochs": 0}
WHOLE_BATCH |= {"momentum": 0.9, "nesterov": False, "label_smoothing": 0, "quiet": True}
WHOLE_BATCH |= {"weight_decay": 0.01, "decay_norms_and_biases": True, "out": "run"}


def test_an_awkward_module_trains_as_in_plain_pytorch():
    data, module = tensors(12, (3, 8, 8)), Quirky(4).double()
    inputs, labels = data.tensors
    module.module.initialize_parameters(torch.zeros(1, 128))
    expected, before = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    optimizer = torch.optim.SGD(expected.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(expected(inputs)["logits"], labels).backward()
        optimizer.step()

    result = ringdance.train(data, val=data, model=module, **WHOLE_BATCH)
    assert_close(module.state_dict(), expected.state_dict(), 1e-12)
    assert_close(load("run")["model"], dict(expected.state_dict()), 1e-12)
    moved = {key for key, value in module.state_dict().items() if not value.equal(before[key])}
    layers = {key.partition(".")[0] for key in moved}
    assert layers == {"conv", "module", "tied", "twin", "late", "out", "passes"}
    assert isinstance(module(inputs), dict) and module.training and not module.stem.training
    loss = F.cross_entropy(expected.eval()(inputs)["logits"], labels).item()
    assert result.summary["val"]["loss"] == pytest.approx(loss, abs=1e-9)
    scored = ringdance.evaluate(result, data, model=module.requires_grad_(False), workers=0)
    assert scored.summary["val"]["loss"] == pytest.approx(loss, abs=1e-9)


def test_a_module_that_is_wholly_in_evaluation_mode_is_not_frozen():
    fit(Normed(4).eval())
    assert load("run")["model"]["layers.4.num_batches_tracked"] == 8


@pytest.mark.parametrize(
    "flags", [{"cpu_kernels": "on"}, {"sync_bn": True}, {"ghost_batch_size": 4}]
)
def test_inputs_of_one_channel_need_not_be_square(flags, tool):
    def grey(num_classes):
        layers = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(8 * 6 * 10, num_classes))

    data = tensors(12, (1, 6, 10))
    flags = WHOLE_BATCH | flags | {"precision": "fp32"}
    result = ringdance.train(data, val=data, model=grey, **flags)
    plain = grey(4).eval()
    plain.load_state_dict(load("run")["model"])
    loss = F.cross_entropy(plain(data.tensors[0].float()), data.tensors[1]).item()
    assert result.summary["val"]["loss"] == pytest.approx(loss, abs=1e-4)


def test_a_factory_gets_the_runs_seed_and_leaves_the_callers_alone():
    def factory(num_classes):
        model = Plain(num_classes)
        model.register_buffer("drawn", torch.tensor([random.random(), np.random.rand()]))
        return model

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    for out, seed in (("one", 1), ("again", 1), ("other", 2)):
        torch.rand(1), random.random(), np.random.rand()
        before = states()
        fit(factory, out, seed=seed, stop_after_steps=1)
        assert states() == before
    assert_same_weights("one", "again", 0)
    for key in ("drawn", "head.bias"):
        assert not load("one")["model"][key].isclose(load("other")["model"][key]).any()


@pytest.mark.parametrize(
    "network, flags",
    [
        (Quirky, {"optimizer": "adamw", "ema_decay": 0.9}),
        (Quirky, {"optimizer": "muon", "precision": "bf16"}),
        (Quirky, {"enable_model_parallel": True}),
        (Normed, {"precision": "fp32", "cpu_kernels": "on", "ghost_batch_size": 6}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(network, flags):
    fit(network, "whole", **flags)
    fit(network, "parts", stop_after_steps=1, **flags)
    ringdance.train(resume="parts", model=network, quiet=True, workers=0)
    assert_bit_equal("whole", "parts")


@pytest.mark.parametrize("network", [Quirky, own_networks.normed_without_dropout])
def test_the_cpu_kernels_train_the_same_network(network):
    for kernels in ("on", "off"):
        fit(network, kernels, precision="fp32", cpu_kernels=kernels, epochs=1)
    assert_same_weights("on", "off", 1e-4)


def test_a_view_may_follow_a_ghost_norm():
    network = changed(lambda model: model.features.append(nn.BatchNorm2d(8)))
    fit(network, "ghost", ghost_batch_size=6, stop_after_steps=1)
    fit(network, "passes", batch_size=6, stop_after_steps=1)
    for key in ("features.0.weight", "head.weight"):
        assert_close(load("ghost")["model"][key], load("passes")["model"][key], 1e-12)


@pytest.mark.slow
def test_a_compiled_network_trains_the_same(monkeypatch, capsys):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    for out in ("plain", "compiled"):
        fit(own_networks.normed_without_dropout, out, compile=out == "compiled", epochs=1)
    assert_same_weights("plain", "compiled")
    assert "uncompiled" not in capsys.readouterr().err


def test_only_a_network_that_needs_it_loses_the_faster_layout():
    def layout_of(network):
        with models.custom_networks({"mine": network}.get):
            inputs = models.Inputs(torch.device("cpu"), torch.float32, (3, 8, 8), [(3, 8, 8)])
            model = models.create_model("mine", 4, inputs=inputs)
            models.use_channels_last(model)
            return models.architecture("mine").classifier, next(model.parameters()).is_contiguous()

    assert layout_of(Normed) == ("layers.7", False)
    assert layout_of(Quirky) == ("out", True)
    with pytest.raises(models.ModelError, match="no network mine"):
        models.architecture("mine")


ON_HOROVOD = {
    "allreduce": ("Quirky", "--bucket-mb 0.001"),
    "zero": ("Quirky", "--strategy zero --bucket-mb 0.001"),
    "in-backward": ("Quirky", "--step-in-backward --bucket-mb 0.001"),
    "sharded": ("Quirky", "--enable-model-parallel"),
    "routed": ("Routed", "--bucket-mb 0.001"),
    "routed-zero": ("Routed", "--strategy zero --bucket-mb 0.001"),
    "routed-in-backward": ("Routed", "--step-in-backward --bucket-mb 0.001"),
    "sync-bn": ("normed_without_dropout", "--sync-bn"),
}
OTHER_MATHEMATICS = {
    "gossip": ("Quirky", "--strategy gossip"),
    "routed-gossip": ("Routed", "--strategy gossip"),
    "powersgd": ("Quirky", "--strategy powersgd --powersgd-rank 1 --powersgd-start-epoch 0"),
    "dropout": ("Normed", "--ema-decay 0.9"),
}
ON_TORCH = {"ddp": ("Quirky", "--engine ddp"), "routed-ddp": ("Routed", "--engine ddp")}
ON_TORCH["routed-torch"] = ON_HOROVOD["routed"]
ON_TORCH["as-on-a-gpu"] = ON_HOROVOD["allreduce"]  # With the overflow guard that GPUs use.


def train_variants(group, launcher):
    variants = ON_HOROVOD | OTHER_MATHEMATICS if launcher == "horovod" else ON_TORCH
    for name, (network, flags) in variants.items():
        if name == "as-on-a-gpu":
            device_guard.DEVICES = {"cpu"}
        train(group, FLAGS, named(network), flags, "--quiet --out", name)
        if name in ("zero", "sharded", *OTHER_MATHEMATICS):
            parts = f"{name}-parts"
            train(group, FLAGS, named(network), flags, "--quiet --stop-after-steps 1 --out", parts)
            train(group, named(network), "--quiet -j 0 --resume", parts)


def assert_as_on_one_rank(call, variants):
    for network in {network for network, _ in variants.values()}:
        call(FLAGS, named(network), "--out", network).succeeded()
    for name, (network, _) in variants.items():
        assert_same_weights(name, network)


@pytest.mark.slow
def test_every_strategy_under_horovod(call):
    on_ranks(horovodrun(3), train_variants, "horovod").succeeded()
    assert_as_on_one_rank(call, ON_HOROVOD)
    for name in ("zero", "sharded", *OTHER_MATHEMATICS):
        assert_bit_equal(name, f"{name}-parts")
    for name in ("gossip", "powersgd"):
        for key in ("stem.0.weight", "stem.1.running_mean", "detached.weight", "auxiliary.weight"):
            assert_close(load(name)["model"][key], load("Quirky")["model"][key], 1e-15)


@pytest.mark.slow
def test_torchs_own_ranks_and_wrapper(call):
    assert "self-check" not in on_ranks(torchrun(2), train_variants, "torch").succeeded().err
    assert_as_on_one_rank(call, ON_TORCH)


def changed(change):
    """A factory of `Plain` networks, to which `change` is applied."""

    def factory(num_classes):
        model = Plain(num_classes)
        change(model)
        return model

    return factory


def returning(output):
    return changed(lambda model: model.register_forward_hook(lambda _, __, logits: output(logits)))


def raising(num_classes):
    raise KeyError("no such backbone")


class WithExtraState(Plain):
    def get_extra_state(self):
        return {"since": Path("yesterday")}


class FailsInTraining(Plain):
    def forward(self, images):
        return super().forward(images[:, :1] if self.training else images)


def tie_head(model):
    model.other = nn.Linear(128, 4)
    model.other.weight = model.head.weight


def with_mask(persistent):
    mask = torch.tensor(-torch.inf)
    return changed(lambda model: model.register_buffer("mask", mask, persistent))


class ReplacesBuffer(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, images):
        self.level = 0.9 * self.level + 0.1 * images.mean()
        return super().forward(images)


SHARDS = {"enable_model_parallel": True}
REFUSED = [
    (raising, {}, r"(?s)Calling <raising>\(4\).*test_own_network.py.*no such backbone"),
    (lambda width=8: Plain(4), {}, "which argument of <lambda> is the number of classes"),
    (Plain, {"pretrained": True}, "pretrained=False"),
    (lambda num_classes: None, {}, "returned a NoneType"),
    (3, {}, "which is not a network"),
    (Plain(5), {}, r"shape \[2, 5\] for 2 images, and the data has 4 classes"),
    (Plain, {"image_size": 12}, r"(?s)shape \[2, 3, 12, 12\] failed.*own_networks.py"),
    (Plain, {"train_size": 12}, r"Training <Plain> on a batch of shape \[2, 3, 12, 12\]"),
    (ReplacesBuffer, {}, "replaces its buffer level"),
    (FailsInTraining, {}, "Training <FailsInTraining>"),
    (returning(lambda logits: {"a": logits, "b": logits}), {}, "dict, in which"),
    (returning(lambda logits: logits.argmax(1)), {}, "int64, in which"),
    (returning(lambda logits: logits.detach()), {}, "no trainable parameter"),
    (Plain(4).requires_grad_(False), {}, "no trainable parameter"),
    (WithExtraState, {}, "a dict under _extra_state"),
    (changed(lambda model: model.add_module("idle", nn.LazyLinear(3))), {}, "lazy layer"),
    (with_mask(persistent=True), {}, "mask of <factory> is not finite"),
    (with_mask(persistent=False), {"ema_decay": 0.9}, "mask of <factory> has infinite values"),
    (nn.DataParallel(Plain(4)), {}, r"Give its \.module"),
    (Normed, SHARDS, "does not end in one linear layer"),
    (returning(lambda logits: logits.log_softmax(1)), SHARDS, "does not end in one linear layer"),
    (returning(lambda logits: F.log_softmax(logits, 1)), SHARDS, "does not end in one linear"),
    (changed(tie_head), SHARDS, "shares its weights"),
    (changed(lambda model: model.head.requires_grad_(False)), SHARDS, "it is frozen"),
    (changed(lambda model: model.features.requires_grad_(False)), SHARDS, "no other layer"),
    ("mine", {}, "(?s)no network mine.*--plugin MODULE"),
]


@pytest.mark.parametrize("network, flags, message", REFUSED)
def test_what_cannot_work_is_refused_before_anything_is_written(network, flags, message):
    with pytest.raises(ringdance.UserError, match=message) as refusal:
        fit(network, **flags)
    assert "\n" in str(refusal.value) and "custom_trial" not in str(refusal.value)
    assert not list(Path().iterdir())


def test_an_expanded_buffer_is_saved_and_the_network_may_come_again_as_a_module():
    factory = changed(lambda model: model.register_buffer("blur", torch.ones(3).expand(2, 3)))
    result = fit(factory, precision="fp32")
    assert load("run")["model"]["blur"].tolist() == [[1, 1, 1]] * 2
    scored = ringdance.evaluate(result, model=factory(4), quiet=True)
    assert scored.summary["val"] == result.summary["val"]


def test_another_validation_set_on_a_resume_is_named(capsys):
    data = tensors(12, (3, 8, 8))
    ringdance.train(data, val=data, model=Plain, stop_after_steps=1, **WHOLE_BATCH)
    ringdance.train(data, val=tensors(20, (3, 8, 8)), model=Plain, resume=True, **WHOLE_BATCH)
    assert "has 20 items, and the run had 12" in capsys.readouterr().err


@pytest.mark.parametrize(
    "factory",
    [
        lambda width=4, num_classes=1000: nn.Linear(width, num_classes),
        lambda *, weights=None, **more: nn.Linear(4, more["num_classes"]),
        lambda n_classes=10: nn.Linear(4, n_classes),
        lambda count, width=4: nn.Linear(width, count),
        lambda: nn.Linear(4, 7),
    ],
)
def test_a_factory_gets_the_classes_in_the_argument_that_is_meant(factory):
    assert build_custom("mine", factory, 7).weight.shape == (7, 4)


def test_the_logits_are_the_first_of_a_tuple():
    fit(Plain, "plain")
    fit(returning(lambda logits: (logits, logits.sum())), "tuple")
    assert_same_weights("plain", "tuple", 0)


def test_a_built_in_name_cannot_be_taken():
    refusal = pytest.raises(ringdance.UserError, match="name of a built-in one")
    with registry.NETWORKS.holding("lenet", Plain), refusal:
        fit("lenet")


def test_a_run_starts_from_anothers_weights(capsys):
    fit(Quirky, "first")
    first = load("first", "best.pt")["model"]
    torch.save(first, "bare.pt")
    for source in ("first", "bare.pt"):
        fit(Quirky, "same", weights=source, lr=1e-30, stop_after_steps=1, overwrite=True)
        assert_close(load("same")["model"]["out.weight"], first["out.weight"], 1e-20)
    fit(Quirky, "more", weights="first", lr=1e-30, num_classes=6, classifier_std=0.1)
    assert "--classifier-std has no effect" in capsys.readouterr().err
    more = load("more")["model"]
    assert_close(more["module.weight"], first["module.weight"], 1e-20)
    assert len(more["out.weight"]) == len(more["auxiliary.weight"]) == 6
    with pytest.raises(ringdance.UserError, match="do not fit <Plain>"):
        fit(Plain, "other", weights="first")


def test_a_classifier_in_files_of_its_own_loads_again(monkeypatch):
    monkeypatch.setattr(head_state, "LARGEST_INLINE_BYTES", 0)
    fit(Routed, "whole")
    fit(Routed, "parts", stop_after_steps=3)
    assert load("parts")["head_files"]
    ringdance.train(resume="parts", model=Routed, quiet=True, workers=0)
    one, other = (load_trained(Path(run, "last.pt"), Routed).model for run in ("whole", "parts"))
    assert_close(one.state_dict(), other.state_dict(), 0)


MARKING = """
import pathlib, ringdance
from tests.support.own_networks import Quirky as Net
pathlib.Path("imported").touch()
ringdance.register_model("marked", Net)
def loss(logits, targets):
    return -logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
"""


@pytest.fixture
def forget(monkeypatch):
    """Writes marking.py, and gives a function that undoes its import."""
    Path("marking.py").write_text(MARKING)
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    monkeypatch.setattr(registry.NETWORKS, "_parts", {})

    def forget():
        sys.modules.pop("marking", None)
        registry.NETWORKS._parts.clear()
        Path("imported").unlink(missing_ok=True)

    yield forget
    sys.modules.pop("marking", None)


@pytest.mark.parametrize(
    "arch, advice", [("marking:Net", "--plugin marking"), ("marked", "--plugin MODULE")]
)
def test_a_checkpoint_imports_nothing_unasked(arch, advice, forget, call, tool, photos):
    call(FLAGS, "-a", arch, "--plugin marking --stop-after-steps 1 --out run").succeeded()
    assert Path("imported").exists()
    forget()
    tool("predict run", photos / "val").refused(advice)
    tool("export run -o model.pt").refused(advice)
    call("--resume run").refused(advice)
    call("--resume run --evaluate").refused(advice)
    call(FLAGS, "--weights run --out new").refused(advice)
    tool("models", arch).refused()
    tool("runs run").succeeded()
    with pytest.raises(ringdance.UserError, match=advice):
        ringdance.predict("run", photos / "val")
    assert not Path("imported").exists()
    tool("predict run", photos / "val", "--plugin marking").succeeded()
    call(FLAGS, "--weights run --plugin marking --stop-after-steps 1 --out new").succeeded()
    call("--resume run --plugin marking -j 0").succeeded()


def test_the_tools_need_only_the_network(forget, tool, photos):
    module = Quirky(3)
    flags = SMALL | {"precision": "fp32", "epochs": 1, "loss": "marking:loss", "out": "run"}
    result = ringdance.train(photos, model=module, **flags)
    forget()
    tool("predict run", photos / "val").refused("<Quirky>", "model=", "-a module:name")
    for model in (module, Quirky, named("Quirky").split()[1]):
        labelled = list(ringdance.predict("run", photos / "val", model=model))
        right = sum(Path(row.path).parent.name == row.label for row in labelled)
        assert (len(labelled), right) == (15, result.summary["val"]["correct1"])
    tool("predict run", photos / "val", named("Plain")).refused("do not fit", "as its code was")
    assert tool("predict run", photos / "val", named("Quirky")).out.count("\n") == 16

    tool("export run -o model.safetensors", named("Quirky")).succeeded()
    assert_close(safetensors.torch.load_file("model.safetensors"), dict(module.state_dict()), 0)
    assert not Path("imported").exists()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pt2", pytest.param("onnx", marks=pytest.mark.long)])
def test_an_exported_program_returns_the_logits(ending, tool):
    fit(Quirky, epochs=1, precision="fp32")
    tool(f"export run -o model.{ending}", named("Quirky")).succeeded()
    if ending == "pt2":
        torch.manual_seed(load("run")["settings"]["seed"])
        plain, images = Quirky(4).eval(), torch.randn(5, 3, 8, 8)
        plain.load_state_dict(load("run")["model"])
        exported = torch.export.load("model.pt2").module()
        assert_close(exported(images), plain(images)["logits"], 1e-5)
