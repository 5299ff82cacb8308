"""That the benchmarks run and count rightly. Their figures are never asserted."""

import pytest

from benchmarks import slow_link
from benchmarks.throughput import Result, format_table
from tests.support.launch import PYTHON, launch


def test_ratios_are_taken_round_by_round():
    ours, peer = [Result(40, 110), Result(90, 110)], [Result(20, 100), Result(30, 100)]
    row = format_table({"ringdance": ours, "peer": peer}).splitlines()[-1]
    assert row.split(" | ")[2::2] == ["2.50 (2.00 to 3.00)", "1.10 (1.10 to 1.10) |"]


@pytest.mark.long
def test_both_benchmarks_run(cifar):
    small = "--rounds 1 --steps 1 --batch-size 2 --tuning=--precision=fp32"
    table = launch(PYTHON, "-m benchmarks.throughput", cifar, small).succeeded().out
    for name in ("ringdance", "no communication", "tuned DDP", "stock Horovod", "stock DDP"):
        assert f"| {name} |" in table
    table = (
        launch(PYTHON, "-m benchmarks.quick_recipe", cifar, "--seeds 1 --epochs 1").succeeded().out
    )
    assert table.splitlines()[-1].startswith("| 0 |")


@pytest.mark.long
def test_the_record_benchmark_and_the_command_for_all_run(cifar):
    small = "--seeds 0 --baseline-batch 4 --epochs 1 --global-batch-size 100"
    small += " --tuning=--precision=fp32"
    table = launch(PYTHON, "-m benchmarks.record_recipe", cifar, small).succeeded().out
    assert "\n| 0 |" in table and "speed relative to tuned E1" in table
    table = launch(PYTHON, "-m benchmarks", cifar, cifar, "projection").succeeded().out
    assert "| 100 Gbit/s |" in table


@pytest.mark.long
def test_the_slow_link_benchmark_runs():
    small = "--arch lenet --rounds 1 --steps 1 --delays 0"
    outcome = launch(PYTHON, "-m benchmarks.slow_link", small)
    if "hosts cannot be made" in outcome.err:
        pytest.skip(outcome.err)
    for name in ("no communication", "allreduce", "gossip", "powersgd", "local in 8 bits"):
        assert f"| {name} |" in outcome.succeeded().out


@pytest.mark.long
def test_the_recovery_benchmark_runs(cifar):
    outcome = launch(PYTHON, "-m benchmarks.recovery", cifar, "--kills 1 --every 50")
    assert "It keeps " in outcome.succeeded().out


def test_the_hidden_share_of_an_exchange():
    seconds = {"no communication|0": 2, "allreduce|0": 5, "gossip|0": 2.5}
    table = slow_link.format_table([seconds | {"bare swap": 2, "bare sum": 4}], 0)
    cells = [cell.partition(" (")[0] for cell in table.splitlines()[-1].split(" | ")[1:]]
    assert cells[:4] == ["2.50", "2.00", "20%", "75%"]


@pytest.mark.long
def test_the_benchmarks_of_input_and_head_run(photos):
    def table(*arguments):
        return launch(PYTHON, "-m", *arguments).succeeded().out

    assert "| ringdance, pack of" in table("benchmarks.loading", photos, "--rounds 1 --batches 1")
    assert "| 2,560 | cached |" in table("benchmarks.large_index --millions 0.003")
    assert table("benchmarks.large_table --millions 0.003").count("| 3,000 |") == 4
    head = "benchmarks.sharded_head --classes 10 --contenders ringdance --steps 1 --rounds 1"
    assert "| 10 | ringdance |" in table(head)
    assert "| arcface |" in table("benchmarks.millions --classes 10 --rounds 1")


@pytest.mark.long
def test_the_benchmark_of_the_kernels_runs():
    table = launch(PYTHON, "-m benchmarks.kernels --rounds 1").succeeded().out
    assert table.count("% |") == 14


@pytest.mark.long
def test_the_benchmark_of_the_audits_searches_runs():
    table = launch(PYTHON, "-m benchmarks.audit_scaling 500").succeeded().out
    assert table.splitlines()[-1].startswith("| 500 |")
