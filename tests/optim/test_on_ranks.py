"""Layer-wise optimizers, a user's optimizers and a user's strategy, on two real ranks."""

import shutil
from pathlib import Path

import pytest
import torch

from ringdance.runtime.failures import AgreedFailure
from tests.support.cifar_files import write_cifar
from tests.support.launch import mpirun, on_ranks
from tests.support.runs import assert_bit_equal, assert_close, assert_same_weights, load, train

pytestmark = pytest.mark.slow

EXACT = "-a lenet --precision fp64 --global-batch-size 6 --epochs 1 --bucket-mb 0.05"
EXACT += " --warmup-epochs 0 --quiet"
PARTS, PLUGIN = "tests.optim.parts", "--plugin tests.optim.plugin"
LION, ROW_WISE = f"--optimizer {PARTS}:Lion --lr 0.5", f"--optimizer {PARTS}:RowWise --lr 0.5"
GOSSIP, ZERO = "--strategy gossip", "--strategy zero"

# Each takes two steps on two ranks, and then the other two in one process.
MOVED = {
    "lion-zero": (LION, ZERO),
    "nadam-zero": ("--optimizer torch.optim:NAdam", ZERO),
    "adamw-sharded": (f"--optimizer {PARTS}:adamw", f"{ZERO} --enable-model-parallel"),
    "rows": (ROW_WISE, ""),
    "lamb": ("--optimizer lamb", ""),
    "lars-early": ("--optimizer lars --lr 0.5", "--step-in-backward"),
}
# Each is stopped and resumed on two ranks.
RESUMED = {
    "lion-zero": f"{PLUGIN} --optimizer lion {ZERO}",
    "lamb-gossip": f"--optimizer lamb {GOSSIP}",
    "rows-gossip": f"{ROW_WISE} {GOSSIP}",
    "lion-powersgd": f"{LION} --strategy powersgd --powersgd-start-epoch 0",
    "signs": f"{PLUGIN} --strategy signs --no-quiet",
}


def on_two_ranks(group, data):
    for name, flags in MOVED.items():
        train(group, data, EXACT, *flags, "--stop-after-steps 2 --out", f"moved-{name}")
    for name, flags in RESUMED.items():
        train(group, data, EXACT, flags, "--out", f"unbroken-{name}")
        train(group, data, EXACT, flags, "--stop-after-steps 2 --out", f"resumed-{name}")
        train(group, flags, "--resume", f"resumed-{name}")
    signs = "--strategy signs --lr 1 --wd 0 --momentum 0 --stop-after-steps 1 --out one-step"
    train(group, data, EXACT, PLUGIN, signs)
    with pytest.raises(AgreedFailure, match="draws random numbers"):
        train(group, data, EXACT, f"--optimizer {PARTS}:Noisy --out refused")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    data = write_cifar(folder, 24, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        outcome = on_ranks(mpirun(2), on_two_ranks, data).succeeded()
    assert not (folder / "refused").exists()
    return folder, data, outcome


@pytest.mark.parametrize("name", MOVED)
def test_two_ranks_and_then_one_equal_one_process(call, launched, name):
    folder, data, _ = launched
    optimizer = MOVED[name][0]
    shutil.copytree(folder / f"moved-{name}", "moved")
    plain = "--strategy allreduce --no-enable-model-parallel --no-step-in-backward"
    call("--resume moved", optimizer, plain).succeeded()
    call(data, EXACT, optimizer, "--out alone").succeeded()
    assert_same_weights("moved", "alone")
    assert_close(load("moved")["optimizer"], load("alone")["optimizer"], 1e-9)


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_equals_an_unbroken_one(launched, name):
    assert_bit_equal(launched[0] / f"resumed-{name}", launched[0] / f"unbroken-{name}")


def test_under_gossip_lamb_counts_steps_and_not_buckets(launched):
    saved = load(launched[0] / "resumed-lamb-gossip")["optimizer"]
    assert {int(entries["group/step"]) for entries in saved.values()} == {4}


def test_gossip_goes_on_from_the_mean_of_state_of_any_shape(call, launched):
    shutil.copytree(launched[0] / "resumed-rows-gossip", "run")
    saved = load("run")
    for name, entries in saved["optimizer"].items():
        first, second = (rank["optimizer"][name]["squares"] for rank in saved["ranks"])
        assert not torch.equal(first, second)
        assert_close(entries["squares"], (first + second) / 2, 1e-12)
    call("--resume run --epochs 2", ROW_WISE).succeeded()
    assert {int(entries["steps"]) for entries in load("run")["optimizer"].values()} == {8}


def test_a_plugins_strategy_takes_the_steps_and_keeps_its_state(call, launched):
    folder, data, outcome = launched
    assert "strategy  signs, with error feedback" in outcome.out
    assert load(folder / "resumed-signs")["strategy"] == {"steps_seen": 4}
    assert "strategy" not in load(folder / "resumed-signs", "best.pt")
    # What was sent and what each rank has kept back add up to the batch's gradient.
    call(data, EXACT, "--lr 1 --wd 0 --momentum 0 --stop-after-steps 1 --out plain").succeeded()
    signs, plain = load(folder / "one-step"), load("plain")["model"]
    residuals = zip(*(rank["residuals"] for rank in signs["ranks"]), strict=True)
    for (name, weight), (first, second) in zip(signs["model"].items(), residuals, strict=True):
        assert first.any() and not torch.equal(first, second)
        assert_close(weight - first - second, plain[name], 1e-9)


def test_without_its_plugin_such_a_run_is_validated_but_not_resumed(call, launched):
    shutil.copytree(launched[0] / "resumed-signs", Path("run"))
    call("--resume run --evaluate").succeeded()
    call("--resume run --epochs 2").refused("no strategy signs", "--plugin")
