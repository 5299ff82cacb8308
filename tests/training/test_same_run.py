"""A run depends on its settings, not on how it was launched or how often it was stopped."""

import pytest
import torch

from parallel import SoloGroup
from ringdance.config.flags import parse_flags
from ringdance.training.run import open_trainer, run_trainer
from tests.support.cifar_files import write_cifar
from tests.support.launch import MAIN, MAIN_HOROVOD, PYTHON, horovodrun, launch, mpirun, on_ranks
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_run,
    assert_same_weights,
    load,
    summary,
    train,
)

pytestmark = pytest.mark.slow


def test_the_same_command_resumes_on_fewer_ranks_and_in_the_other_script(call, cifar):
    common = [cifar, "-a lenet --precision fp64 --epochs 2 --log-every 3"]
    call(common, "-b 64 --lr 0.08 --out one").succeeded()
    command = [common, "-b 16 --base-lr 0.02 --out moved --auto-resume"]
    launch(mpirun(4), MAIN_HOROVOD, command, "--stop-after-steps 3").succeeded()
    on_two = launch(mpirun(2), MAIN_HOROVOD, command, "--stop-after-steps 10").succeeded()
    assert "global batch 64 = 2 ranks x 2 passes x 16" in on_two.out
    assert "global batch 64 = 1 rank x 4 passes x 16" in call(command).succeeded().out
    assert (summary("moved")["global_batch_size"], summary("moved")["peak_lr"]) == (64, 0.08)
    assert_same_run("moved", "one")


VARIANTS = {
    "clipped": "-a lenet -b 64 --clip-grad-norm 0.1 --label-smoothing 0.1 --nesterov",
    "adamw": "-a lenet -b 16 --optimizer adamw --no-decay-norms-and-biases",
    "empty-passes": "-a lenet -b 1 --global-batch-size 7",
    "quick": "--recipe cifar-quick --sync-bn --global-batch-size 16",
    "resnet": "-a resnet18 --sync-bn --global-batch-size 8 --image-size 8 --lr 0.01",
}


def train_variants(group, cifar):
    for name, flags in VARIANTS.items():
        common = "--precision fp64 --global-batch-size 64 --epochs 1 --stop-after-steps 3"
        train(group, cifar, common, flags, "--out", f"{name}-{group.size}")


def test_clipping_optimizers_and_sync_batch_norm(cifar):
    train_variants(SoloGroup(), cifar)
    on_ranks(mpirun(3), train_variants, cifar).succeeded()
    for name in VARIANTS:
        assert_same_weights(f"{name}-3", f"{name}-1")


RESNET = "-a resnet18 --image-size 16 --global-batch-size 10 --epochs 2 --lr 0.01 --log-every 1"


def train_resnet_with_stops(group, data):
    train(group, data, RESNET, "--out unbroken")
    train(group, data, RESNET, "--out broken --stop-after-steps 2")
    for steps in (4, 7):  # An epoch's last step, then the middle of the next.
        train(group, "--resume broken --stop-after-steps", steps)


@pytest.mark.long
def test_resnet_resumes_bit_equal_on_three_ranks(tmp_path):
    data = write_cifar(tmp_path / "small", train=43)
    on_ranks(horovodrun(3), train_resnet_with_stops, data).succeeded()
    assert (summary("broken")["status"], summary("broken")["steps"]) == ("stopped", 7)
    launch(horovodrun(3), MAIN_HOROVOD, "--resume broken").succeeded()
    assert_bit_equal("broken", "unbroken")

    saved = load("broken")
    own = torch.stack([rank["buffers"]["bn1.running_mean"] for rank in saved["ranks"]])
    assert not torch.equal(own[0], own[1])
    assert_close(saved["model"]["bn1.running_mean"], own.mean(0), 1e-6)
    all_cores = {"OMP_NUM_THREADS": None}
    launch(PYTHON, MAIN, "--resume broken --evaluate --out scored", env=all_cores).succeeded()
    assert summary("scored")["val"] == pytest.approx(summary("unbroken")["val"], rel=1e-5)


RESUMED = {
    "sgd": "-a lenet --wd 0.01",
    "plain-sgd": "-a lenet --wd 0.01 --momentum 0",
    "adamw": "-a lenet --optimizer adamw",
    "bf16": "-a lenet --precision bf16 --fp16-allreduce",
    "fp16": "-a lenet --precision fp16 --fp16-allreduce --optimizer adam",
    "adasum": "-a lenet --use-adasum --clip-grad-norm 1 --batches-per-allreduce 2",
    "quick": "--recipe cifar-quick --precision fp32",
    "sync-bn": "--recipe cifar-quick --precision bf16 --sync-bn",
}


def resume_each_variant(group, data):
    for name, flags in RESUMED.items():
        command = [data, "--global-batch-size 8 --epochs 2", flags]
        train(group, command, "--out", f"{name}-unbroken")
        train(group, command, "--out", name, "--stop-after-steps 7")
        saved = load(name)
        with open_trainer(parse_flags(["--resume", name]), group) as trainer:
            weights = {key: p.detach() for key, p in trainer.step.model.named_parameters()}
            assert_close(weights, {key: saved["model"][key] for key in weights}, 0)
            assert_close(trainer.step.optimizer.state_dict(), saved["optimizer"], 0)
            run_trainer(trainer)


def test_every_rank_resumes_with_the_files_state_in_every_mode(tmp_path):
    on_ranks(mpirun(2), resume_each_variant, write_cifar(tmp_path, 43, 9)).succeeded()
    for name in RESUMED:
        assert_bit_equal(name, f"{name}-unbroken")
        assert summary(name)["skipped_steps"] < 5


def train_uneven_sets(world, large, tiny):
    for ranks in (4, 3, 2, 1):
        group = world.split(int(world.rank < ranks))
        if world.rank < ranks:
            train(group, large, "-a lenet -b 8 --epochs 2 --out", f"large-{ranks}")
            train(group, tiny, "-a lenet -b 2 --epochs 1 --val-batch-size 1 --out", f"tiny-{ranks}")


def test_sets_that_the_ranks_do_not_divide(tmp_path):
    large, tiny = write_cifar(tmp_path / "a", 858, 183), write_cifar(tmp_path / "b", 9, 2)
    on_ranks(mpirun(4), train_uneven_sets, large, tiny).succeeded()
    for ranks in (1, 2, 3, 4):
        assert summary(f"large-{ranks}")["steps"] == 2 * (858 // (8 * ranks))
        assert summary(f"large-{ranks}")["val"]["count"] == 183
        assert summary(f"tiny-{ranks}")["val"]["count"] == 2
