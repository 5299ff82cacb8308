"""Gossip, local steps, PowerSGD, zero and the step in backward, as runs on real ranks."""

import time
from pathlib import Path

import pytest
import torch

from ringdance.config.resolve import Ranks, resolve_new
from ringdance.optim.schedule import learning_rate
from ringdance.runtime.failures import AgreedFailure
from tests.parallel import gossip_checks, local_checks
from tests.parallel.test_powersgd import check_powersgd
from tests.strategies import local_runs
from tests.support.cifar_files import write_cifar
from tests.support.launch import horovodrun, launch, mpirun, on_ranks
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_weights,
    before_each_step,
    load,
    observing,
    records,
    summary,
    train,
)

EXACT = "-a lenet --precision fp64 --global-batch-size 50 --epochs 2 --log-every 3 --bucket-mb 0.05"
QUICK = "--recipe cifar-quick --image-size 16 --global-batch-size 10 --epochs 2 --log-every 1"
GOSSIP, ZERO = "--strategy gossip", "--strategy zero"
LOCAL = "--strategy local"
POWERSGD = "--strategy powersgd --powersgd-start-epoch 0.3"
SHARDED = "--enable-model-parallel"

# What one process runs, and what must give the same weights on three ranks.
AS_ALONE = {
    "sgd": (
        EXACT,
        [
            f"{ZERO} -b 7 --gradient-predivide-factor 2",
            f"{ZERO} {SHARDED}",
            "--step-in-backward -b 7",
            f"--step-in-backward {SHARDED}",
            f"{GOSSIP} --topology complete --gossip-order step-then-mix -b 7",
            f"{GOSSIP} --gossip-average-every 1 --gossip-order step-then-mix",
            f"{LOCAL} --local-steps 1 --outer-momentum 0 -b 7",
        ],
    ),
    "clipped": (f"{EXACT} --optimizer adamw --clip-grad-norm 0.1 --ema-decay 0.5", [ZERO]),
    "accumadam": (f"{EXACT} --optimizer accumadam", [ZERO, "--step-in-backward"]),
    "muon": (f"{EXACT} --optimizer muon", [ZERO, "--step-in-backward"]),
    "powersgd": (f"{EXACT} {POWERSGD} --clip-grad-norm 0.3", ["-b 7"]),
}
RESUMED = {
    "zero-muon": f"{ZERO} --fp16-allreduce",
    "zero-adam": f"{ZERO} {SHARDED} --optimizer adam --precision fp16",
    "powersgd": f"{POWERSGD} --precision bf16 {SHARDED}",
    "powersgd-fp16": f"{POWERSGD} --optimizer sgd --precision fp16",
    "early-step": "--step-in-backward --bucket-mb 0.1",
    "gossip-ema": f"{GOSSIP} --ema-decay 0.5 --optimizer accumadamw --adam-window 2",
    # Step 3 has an average in flight.
    "local": f"{LOCAL} --local-steps 2 --local-delay 2 --outer-momentum 0.5 --ema-decay 0.5",
    "local-8": f"{LOCAL} --local-steps 3 --local-delay 2 --wire-bits 8",
    "gossip-16": f"{GOSSIP} --wire-bits 16",
}


def stopped_and_unbroken(group, data, flags, name):
    train(group, data, QUICK, flags, "--out", f"{name}-unbroken")
    train(group, data, QUICK, flags, "--out", name, "--stop-after-steps 3")
    train(group, "--resume", name)


def overflow_on_one_rank(group, data, flags):
    """Returns whether this rank skipped the step."""
    skips = []

    def poison(strategy, batch):
        if strategy.steps_taken == 2 and group.rank == 1:
            batch.passes[0].inputs.fill_(torch.inf)
        skips.append(strategy.skipped_steps)

    with before_each_step(poison):
        train(group, data, QUICK, flags, "--epochs 1 --out overflow --overwrite")
    assert summary("overflow")["skipped_steps"] == 1
    assert summary("overflow")["val"]["loss"] < 100
    return skips[-1] == 1


def on_three_ranks(group, cifar, small):
    check_powersgd(group)
    local_checks.check_local_steps(group)
    local_runs.check_the_mean_is_reduced_once_in_an_epoch(group, small)
    local_runs.check_the_statistics_are_the_averaged_models(group, small)
    train(group, small, QUICK, RESUMED["local"], "--stop-after-steps 5 --out moved-local")
    for name, (flags, variants) in AS_ALONE.items():
        for number, variant in enumerate(variants):
            train(group, cifar, flags, variant, "--out", f"{name}-{number}")
    train(group, "--resume moved-powersgd --stop-after-steps 14")
    train(group, "--resume moved-zero --stop-after-steps 9", ZERO)
    train(group, "--resume moved-zero --stop-after-steps 14", SHARDED)
    for name, flags in RESUMED.items():
        stopped_and_unbroken(group, small, flags, f"resumed-{name}")
    for flags in (ZERO, POWERSGD, "--step-in-backward"):
        assert overflow_on_one_rank(group, small, flags)
    for flags in (GOSSIP, f"{LOCAL} --local-steps 2"):
        assert overflow_on_one_rank(group, small, flags) == (group.rank == 1)
    with pytest.raises(AgreedFailure, match="needs gossip in pairs"):
        train(group, small, QUICK, GOSSIP, "--topology complete --wire-bits 8 --out refused")
    with pytest.raises(AgreedFailure, match=r"even number of ranks, not 3.\nUse --topology base2"):
        train(group, small, QUICK, GOSSIP, "--topology ring --out refused")


@pytest.mark.slow
def test_three_ranks_equal_one_process_and_resume_bit_equal(call, cifar, tmp_path):
    moved = {"moved-powersgd": "powersgd", "moved-zero": "clipped"}
    for name, (flags, _) in AS_ALONE.items():
        call(cifar, flags, "--out", name).succeeded()
    for name, like in moved.items():
        call(cifar, AS_ALONE[like][0], "--stop-after-steps 5 --out", name).succeeded()
    on_ranks(mpirun(3), on_three_ranks, cifar, write_cifar(tmp_path / "small", 43, 9)).succeeded()

    for name, (_, variants) in AS_ALONE.items():
        for number in range(len(variants)):
            assert_same_weights(f"{name}-{number}", name)
            assert_close(load(f"{name}-{number}")["optimizer"], load(name)["optimizer"], 1e-9)
            for one, other in zip(records(f"{name}-{number}"), records(name), strict=True):
                assert one["train"] == pytest.approx(other["train"], abs=1e-9)
    call("--resume moved-powersgd").succeeded()
    call("--resume moved-zero --strategy allreduce --no-enable-model-parallel").succeeded()
    for name, like in moved.items():
        assert_same_weights(name, like)
    for name in RESUMED:
        assert_bit_equal(f"resumed-{name}", f"resumed-{name}-unbroken")
    assert not Path("refused").exists()
    assert "starts from the mean of the 3" in call("--resume moved-local").succeeded().out
    for name in ("local", "local-8"):
        assert_close(
            load(f"resumed-{name}")["strategy"], load(f"resumed-{name}-unbroken")["strategy"], 0
        )


def check_no_step_waits_for_all(group, photos, slow_rank, strategy):
    """The slow rank stays at its first step until rank 1 has ended two, each of which is logged."""

    def hold(run):
        if (run.rank, run.step) == (1, 2):
            Path("ahead").touch()
        deadline = time.monotonic() + 100
        while run.rank == slow_rank and not Path("ahead").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with observing(on_step=hold):
        flags = "-a lenet --image-size 32 -b 1 -j 0 --epochs 1 --log-every 1 --out held"
        train(group, photos, flags, strategy, "--overwrite")
    if group.rank == 0:
        Path("ahead").unlink()
    group.barrier()


def check_each_ranks_share_of_the_state(group, data):
    def weigh(run):
        if run.step == 2:
            states = [s for optimizer in run.optimizers for s in optimizer.state.values()]
            sizes.append(sum(t.untyped_storage().nbytes() for s in states for t in s.values()))

    for optimizer in ("adam", "muon"):
        sizes, flags = [], [data, QUICK, "--optimizer", optimizer, "--out weighed --overwrite"]
        with observing(on_step=weigh):
            train(group, flags, "--stop-after-steps 2")
            train(group, flags, "--stop-after-steps 1", ZERO)
            train(group, "--resume weighed --stop-after-steps 2")
            train(group, flags, "--stop-after-steps 2", ZERO)
        assert sizes[1:] == pytest.approx([sizes[0] / group.size] * 2, rel=0.02)


def on_four_ranks(group, small, photos):
    for strategy in (GOSSIP, f"{LOCAL} --local-steps 2 --local-delay 2"):
        check_no_step_waits_for_all(group, photos, 2, strategy)
    check_each_ranks_share_of_the_state(group, small)


@pytest.mark.slow
def test_gossip_has_no_barrier_and_zero_keeps_a_share_of_the_state(tmp_path, photos):
    small = write_cifar(tmp_path / "small", 43, 9)
    on_ranks(mpirun(4), on_four_ranks, small, photos).succeeded()
    assert [record["step"] for record in records("held")] == list(range(1, 10))


def on_five_ranks(group, small):
    gossip_checks.check_five_ranks(group)
    stopped_and_unbroken(group, small, GOSSIP, "run")
    train(group, small, QUICK, GOSSIP, "--out moved --stop-after-steps 3")
    train(group, small, QUICK, GOSSIP, "--out lone --stop-after-steps 3")
    if (part := group.split(int(group.rank < 4))).size == 4:
        mean = load("moved")["model"]

        def compare(strategy, _):
            if strategy.steps_taken == 3:
                assert_close(dict(strategy.model.state_dict()), mean, 0)

        with before_each_step(compare):
            train(part, "--resume moved -b 3")


@pytest.mark.slow
@pytest.mark.long
def test_gossip_on_five_ranks(call, tmp_path):
    small = write_cifar(tmp_path / "small", 43, 9)
    shown = on_ranks(horovodrun(5), on_five_ranks, small).succeeded().out
    assert_bit_equal("run", "run-unbroken")
    assert shown.count("every rank starts from the mean of the 5 saved ranks' weights") == 1
    assert summary("moved")["status"] == "finished"

    saved, name = load("run"), "classifier.weight"
    weights = {
        n: torch.stack([r["weights"][n] for r in saved["ranks"]]) for n in saved["optimizer"]
    }
    assert_close(saved["model"][name], weights[name].mean(0), 1e-7)
    distance = sum((each - each.mean(0)).square().sum() / 5 for each in weights.values()) ** 0.5
    assert records("run")[-1]["consensus_distance"] == pytest.approx(distance.item(), rel=1e-4)
    assert distance > 0.01
    call("--resume run -e --out scored").succeeded()
    assert summary("scored")["val"] == pytest.approx(summary("run")["val"], rel=1e-5)
    assert "starts from the mean" in call("--resume lone --strategy allreduce").succeeded().out


@pytest.mark.slow
@pytest.mark.long
def test_gossip_in_a_users_script_over_tcp():
    over_tcp = "--mca btl tcp,self --mca btl_tcp_if_include lo"
    launch(mpirun(6, over_tcp), "-m mpi4py -m", gossip_checks.__name__).succeeded()


@pytest.mark.parametrize(
    "flags", [GOSSIP, ZERO, "--step-in-backward", f"{LOCAL} --local-steps 3 --outer-momentum 0"]
)
def test_one_rank_is_plain_training(lenet, flags):
    lenet("--precision fp64 --out plain")
    lenet("--precision fp64 --out run --stop-after-steps 7", flags)
    lenet("--resume run")
    assert_same_weights("run", "plain")


def test_powersgd_starts_after_the_warm_up(lenet):
    for steps, differs in ((13, False), (14, True)):
        for strategy in ("allreduce", "powersgd"):
            flags = ["--warmup-epochs 1.3 --stop-after-steps", steps, "--strategy", strategy]
            lenet(flags, "--overwrite --out", strategy)
        one, other = (load(run)["model"]["features.8.weight"] for run in ("allreduce", "powersgd"))
        assert torch.equal(one, other) != differs


def test_a_strategys_settings_go_with_it(call, lenet, cifar):
    call(cifar, "--topology ring").refused("no effect without --strategy gossip")
    call(cifar, GOSSIP, "--powersgd-rank 2").refused("no effect without --strategy powersgd")
    lenet("--powersgd-rank 4 --stop-after-steps 0 --out with-the-earlier-default")
    call(cifar, "--wire-bits 8").refused("no effect without --strategy gossip or local")
    call(cifar, LOCAL, "--wire-bits 12").refused("32, 16 or 8")
    call(cifar, LOCAL, "--local-steps 4 --local-delay 5").refused("more than --local-steps 4")
    lenet(GOSSIP, "--topology ring --stop-after-steps 1 --out run")
    call("--resume run --stop-after-steps 2", ZERO).succeeded()
    call("--config run/config.toml --stop-after-steps 0 --out again").succeeded()
    assert load("again")["settings"]["strategy"] == "zero"


@pytest.mark.parametrize(
    ("recipe", "own"),
    [
        ("imagenet-adam", {"strategy": "allreduce", "optimizer": "adam", "peak_lr": 1e-3}),
        (
            "imagenet-gossip",
            {"strategy": "gossip", "topology": "alternating-exp-ring", "peak_lr": 1.5e-3}
            | {"optimizer": "accumadam", "adam_window": 8},
        ),
    ],
)
def test_the_recipes_of_decent_dp(recipe, own):
    published = {"arch": "resnet50", "global_batch_size": 1024, "epochs": 90, "seed": 810975}
    published |= {"train_size": 176, "val_resize": 256, "image_size": 224, "label_smoothing": 0.1}
    published |= {"weight_decay": 2**-15, "decay_norms_and_biases": False, "adam_eps": 1e-8}
    published |= {"adam_beta1": 0.9, "adam_beta2": 0.999, "interpolation": "bilinear"} | own
    settings = resolve_new({"recipe": recipe}, Ranks(32)).settings
    assert settings.model_dump(include=set(published)) == published
    rates = [learning_rate(settings, epoch) for epoch in (0, 5, 90)]
    assert rates == pytest.approx([own["peak_lr"] / 100, own["peak_lr"], 1e-5])


def test_only_a_recipes_rate_for_muon_rises_under_gossip():
    def peak(ranks, **typed):
        typed |= {"recipe": "cifar-quick", "strategy": "gossip"}
        return resolve_new(typed, Ranks(ranks)).settings.peak_lr

    rates = [peak(1), peak(2), peak(64), peak(4, peak_lr=0.1)]
    assert rates == pytest.approx([0.1, 0.1 * 2**0.5, 0.15, 0.1])


def test_a_recipes_rate_makes_up_for_the_outer_momentum(call, tmp_path):
    small = write_cifar(tmp_path / "small", 43, 9)
    for out, flags in (("plain", ""), ("local", LOCAL), ("typed", f"{LOCAL} --lr 0.3")):
        call(small, QUICK, flags, "--stop-after-steps 1 --out", out).succeeded()
    assert summary("local")["peak_lr"] == pytest.approx(summary("plain")["peak_lr"] / 2)
    assert summary("typed")["peak_lr"] == 0.3
