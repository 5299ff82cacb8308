"""Every launcher, and other trainers' launch lines, give the same run."""

import os
import re
from pathlib import Path

import pytest

from ringdance.config.flags import parse_flags
from ringdance.config.foreign_flags import Launch
from ringdance.runtime.failures import AgreedFailure
from ringdance.runtime.rendezvous import Rendezvous, find_rendezvous
from ringdance.training.launch import launch_on_each_gpu
from tests.parallel import gossip_checks, test_on_ranks
from tests.runtime.sharing_checks import check_gpu_sharing
from tests.strategies.transport_checks import check_transport
from tests.support import mixing
from tests.support.launch import (
    MAIN,
    MAIN_HOROVOD,
    PYTHON,
    ROOT,
    Job,
    free_port,
    horovodrun,
    launch,
    mpirun,
    on_ranks,
    torchrun,
)
from tests.support.runs import assert_same_run, assert_same_weights, load, summary, train

EXACT = "-a lenet --precision fp64 --global-batch-size 50 --epochs 3 --log-every 2"


@pytest.mark.slow
def test_one_run_passes_through_every_launcher(call, cifar):
    call(cifar, EXACT, "--out one").succeeded()
    assert summary("one")["val"]["count"] == 101
    assert summary("one")["val"]["correct1"] > 20  # So the weights have moved far.
    for ranks, launcher, flags in (
        (2, [torchrun(2), MAIN], "--stop-after-steps 7 --bucket-mb 0.01"),
        (3, [horovodrun(3, "--gloo"), MAIN_HOROVOD], "--stop-after-steps 13 -b 4 --strategy zero"),
        (4, [mpirun(4), MAIN_HOROVOD], "--stop-after-steps 23 --strategy allreduce"),
        (3, [torchrun(3), MAIN], "--engine ddp --val-batch-size 7"),
    ):
        shown = launch(launcher, cifar, EXACT, "--auto-resume --out run", flags).succeeded().out
        assert summary("run")["world_size"] == ranks
        assert shown.count(f"connecting {ranks} ranks") == 1
        assert shown.count("transport gradients travel through the host") == 1
    assert "at step 23, saved on 4 ranks" in shown
    assert_same_run("run", "one")


SHORT = f"{EXACT} --epochs 1 --bucket-mb 0.05"
COMPRESSED = "--strategy powersgd --powersgd-start-epoch 0.2"
SYNCED = "-a quicknet --sync-bn --image-size 16 --global-batch-size 8 --stop-after-steps 2"
# On torch.distributed, and what one process runs for the same weights.
ON_TORCH = {
    "--strategy gossip --topology complete --gossip-order step-then-mix": "",
    "--strategy zero --enable-model-parallel --model-parallel-size 2": "",
    "--step-in-backward --enable-model-parallel --model-parallel-dim 0": "",
    "--engine ddp -b 4": "",
    COMPRESSED: COMPRESSED,
    f"{SYNCED} --bucket-mb 0.01": SYNCED,
    f"{SYNCED} --engine ddp": SYNCED,
}


def everything_on_torch(group, cifar):
    gossip_checks.check_the_rule(group, "ring", mixing.ring(4))
    if (part := group.split(int(group.rank < 3))).size == 3:
        test_on_ranks.check_collectives(part)
        gossip_checks.check_the_rule(part, "base2", mixing.BASE2_OF_3)
    for number, flags in enumerate(ON_TORCH):
        train(group, cifar, SHORT, flags, "--out", number)
    train(group, cifar, SHORT, "--strategy gossip --out unbroken")
    train(group, cifar, SHORT, "--strategy gossip --out resumed --stop-after-steps 3")
    train(group, "--resume resumed")

    with pytest.raises(AgreedFailure, match=r"On rank 2 .*--lr is 0.2, but on rank 0 0.1"):
        train(group, cifar, "--lr", 0.2 if group.rank == 2 else 0.1)
    with pytest.raises(AgreedFailure, match=r"On rank 1 .*DATA is elsewhere"):
        train(group, "elsewhere" if group.rank == 1 else cifar)
    Path(f"{group.rank}.toml").write_text(f"seed = {group.rank // 3}")
    with pytest.raises(AgreedFailure, match=r"On rank 3 .*seed in 3.toml is 1"):
        train(group, cifar, f"--config {group.rank}.toml")
    with pytest.raises(AgreedFailure, match="there are 4 ranks"):
        train(group, cifar, "--data-parallel")
    check_gpu_sharing(group, cifar)
    check_transport(group, cifar)


@pytest.mark.slow
def test_every_strategy_and_the_sharded_head_under_torchrun(call, cifar):
    on_ranks(torchrun(4), everything_on_torch, cifar).succeeded()
    for number, alone in enumerate(ON_TORCH.values()):
        call(cifar, SHORT, alone, "--out one --overwrite").succeeded()
        assert_same_weights(str(number), "one")
    assert_same_weights("resumed", "unbroken", 0)


def as_a_node_with_two_gpus():
    raise SystemExit(launch_on_each_gpu(parse_flags(), count=2))


@pytest.mark.slow
@pytest.mark.long
def test_the_launch_lines_of_pytorch_examples_and_apex(call, cifar):
    common = [cifar, "-a lenet --epochs 1 --lr 0.05 --print-freq 2 --no-cuda"]
    call(common, "-b 32 --opt-level O0 --out one").succeeded()
    apex = [torchrun(2, "torch.distributed.launch"), MAIN, common, "--b 16 --opt-level O0"]
    launch(apex, "--out run --stop-after-steps 3").succeeded()

    node = [PYTHON, "-c", (f"from {__name__} import *; as_a_node_with_two_gpus()",)]
    meeting = (
        f"--dist-url tcp://127.0.0.1:{free_port()} --dist-backend gloo --world-size 1 --rank 0"
    )
    flags = [common, "--resume run --enable-zero-optim --multiprocessing-distributed", meeting]
    assert "2 (torch.distributed on Gloo)" in launch(node, flags).succeeded().out
    assert load("run")["settings"]["strategy"] == "zero"
    assert_same_weights("run", "one", 1e-4)


@pytest.mark.slow
def test_a_node_that_never_comes_ends_the_wait_with_hints(cifar):
    soon = "from ringdance.runtime import watchdog; watchdog.LEAST_CONNECTING_SECONDS = 2"
    node = [PYTHON, "-c", (f"{soon}; import main; raise SystemExit(main.main())",)]
    meeting = f"--dist-url tcp://127.0.0.1:{free_port()} --world-size 2 --rank 0 --stall-timeout 1"
    with Job(node, cifar, meeting) as alone:
        outcome = alone.finish()
    assert (outcome.code, outcome.out) == (1, "connecting 2 ranks\n")
    assert "did not connect" in outcome.err
    assert "GLOO_SOCKET_IFNAME" in outcome.err


MASTER = {"MASTER_ADDR": "first", "MASTER_PORT": "1"}
TCP = "tcp://first:1"


@pytest.mark.parametrize(
    ("variables", "launch", "place", "expected"),
    [
        ({}, Launch(), (1, 0), None),
        ({}, Launch(dist_url=TCP, world_size=1, rank=0), (1, 0), None),
        ({}, Launch(dist_url=TCP, world_size=3, rank=2), (1, 0), (TCP, 2, 3, None)),
        ({}, Launch(dist_url=TCP, world_size=3, rank=2), (8, 5), (TCP, 21, 24, 5)),
        ({}, Launch(dist_url=TCP), (2, 1), (TCP, 1, 2, 1)),
        (
            MASTER | {"WORLD_SIZE": "4", "RANK": "3"},
            Launch(local_rank=1),
            (1, 0),
            ("env://", 3, 4, 1),
        ),
        (
            MASTER | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"},
            Launch(),
            (1, 0),
            ("env://", 2, 4, None),
        ),
        (
            MASTER
            | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "TORCHELASTIC_RUN_ID": "x"}
            | {"WORLD_SIZE": "8", "RANK": "6", "LOCAL_RANK": "2"},
            Launch(),
            (1, 0),
            ("env://", 6, 8, 2),
        ),
    ],
)
def test_who_is_which_rank(monkeypatch, variables, launch, place, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_rendezvous(launch, *place) == (expected and Rendezvous(*expected))


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--world-size 2", "--rank 0, 1"),
        ("--world-size 2 --rank 2", "does not fit"),
        ("--world-size 0", "does not fit"),
        ("--rank 1", "does not fit"),
        ("--world-size 2 --rank 0", "--dist-url tcp://HOST:PORT"),
        ("--world-size 2 --rank 0 --dist-url tcp://127.0.0.1:FREEPORT", "cannot be"),
        ("--world-size 2 --rank 0 --dist-url file:///none --dist-backend nccl", "needs GPUs"),
        ("--opt-level O3", "stay in fp32"),
        ("--opt-level O1 --precision bf16", "Keep one"),
        ("--b 4 -b 5", "Keep one"),
        ("--gpu 0", "torch sees none"),
        ("--gpu 0 --no-cuda", "the only choice"),
        ("--engine ddp --strategy zero", "does not combine"),
        ("--data-parallel --sync-bn", "does not combine"),
    ],
)
def test_launch_mistakes(call, cifar, flags, phrase):
    call(cifar, flags).refused(phrase)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-p 5 --b 7 --learning-rate 0.3", "--log-every 5 -b 7 --lr 0.3"),
        ("--no-cuda --enable-amp-mode", "--device cpu --precision fp16"),
        ("--enable-zero-optim --opt-level O0", "--strategy zero --precision fp32"),
        ("--opt-level O1", "--precision fp16"),
        ("--opt-level O2 --world-size -1 --rank -1", "--precision fp16"),
    ],
)
def test_other_trainers_spellings(theirs, ours):
    assert parse_flags(theirs.split()) == parse_flags(ours.split())


def test_data_parallel_and_a_node_without_gpus_train_as_one_process(lenet):
    lenet("--out plain")
    for flags in ("--data-parallel", "--engine ddp", "--multiprocessing-distributed"):
        lenet(flags, "--out run --overwrite")
        assert_same_weights("run", "plain", 0)


@pytest.mark.slow
def test_horovods_elastic_mode_is_refused(cifar):
    launch(PYTHON, MAIN_HOROVOD, cifar, env={"HOROVOD_ELASTIC": "1"}).refused("ringdance launch")
    launch(PYTHON, MAIN_HOROVOD, cifar, "--world-size 2").refused("for main.py")


def test_the_docs_name_every_foreign_flag():
    page = (ROOT / "docs/migrating.md").read_text()
    source = (ROOT / "ringdance/config/foreign_flags.py").read_text()
    flags = set(re.findall(r'"(--[a-z-]+)"', source))
    assert len(flags) > 10
    assert not [flag for flag in flags if f"`{flag}" not in page]
