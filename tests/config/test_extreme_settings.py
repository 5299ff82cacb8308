"""Every number that a user can give, at its extremes, under a cap on memory and time."""

import argparse
import functools
import math
import random
import resource
import shutil
from pathlib import Path

import psutil
import pytest
import tomli_w
import torch

import main
from ringdance import commands
from ringdance.config.checking import check_layer
from ringdance.config.files import read_config
from ringdance.config.flags import _build_parser, parse_flags
from ringdance.config.settings import Options, flag
from ringdance.runtime.failures import AgreedFailure
from tests.support.caps import GIB, run_capped
from tests.support.launch import MAIN, MAIN_HOROVOD, Outcome, launch, mpirun, on_ranks, torchrun
from tests.support.pictures import write_splits
from tests.support.runs import load, summary, train
from utils import UserError

HUGE = "9" * 400
ODD_VALUES = ["0", "-1", "5e-324", "1e308", "nan", "inf", "-inf", HUGE, f"-{HUGE}"]
SMALL = "-a lenet --image-size 16 --cpu-kernels off --out run"
NOISE = "--dataset synthetic --synthetic-samples 8"
# Two steps, a validation and the saves.
SHORT = "--global-batch-size 4 --warmup-epochs 0 --stop-after-steps 2"

# What else a setting needs to take effect. Each line of a list is a run of its own.
MUON, ADAMS = "--optimizer muon", ["--optimizer adamw", "--optimizer accumadam --adam-window 1"]
NORMS, SHARDS = "-a quicknet", "--enable-model-parallel"
ANY_SIZE = "-a wrn_28_2"
NEEDS = {
    "ghost_batch_size": [NORMS],
    "peak_lr": ["", MUON, "--optimizer sutskever", *ADAMS],
    "weight_decay": ["", "--optimizer sutskever", *ADAMS],
    "warmup_start_factor": ["--warmup-epochs 1"],
    "final_lr_factor": ["--epochs 1"],
    "lr_milestones": ["--schedule step"],
    "lr_gamma": ["--schedule step --lr-milestones 0"],
    "lr_knots": ["--schedule linear", f"--schedule linear {MUON}"],
    "shift_lr_factor": [f"{NORMS} --optimizer sutskever"],
    "whitening_bias_epochs": ["-a airbench94 --image-size 32 --stop-after-steps 1"],
    "adam_beta1": ADAMS,
    "adam_beta2": ADAMS,
    "adam_eps": ADAMS,
    "adam_window": ["--optimizer accumadam"],
    "muon_momentum": [MUON],
    "muon_sgd_lr_factor": [MUON],
    "stop_after_steps": ["--epochs 1"],
    "ema_every": ["--ema-decay 0.5"],
    "growth_epochs": [f"{NORMS} --start-size 16 --train-size 48"],
    "image_size": [ANY_SIZE],
    "image_width": [ANY_SIZE],
    "start_size": [ANY_SIZE],
    "train_size": [ANY_SIZE],
    "synthetic_samples": ["--global-batch-size 1"],
    "batch_size": ["", "--weights ../trained -e"],
    "global_batch_size": ["", "--weights ../trained -e -b 1"],
    "num_classes": ["", SHARDS],
    "gossip_average_every": ["--strategy gossip"],
    **dict.fromkeys(("local_steps", "local_delay", "wire_bits"), ("--strategy local",)),
    **dict.fromkeys(("outer_momentum", "outer_lr"), ("--strategy local --local-steps 1",)),
    "powersgd_rank": ["--strategy powersgd --powersgd-start-epoch 0"],
    "powersgd_start_epoch": ["--strategy powersgd"],
    "model_parallel_dim": [SHARDS],
    "model_parallel_size": [SHARDS],
    "head_sample_rate": [SHARDS],
    "head_budget_mb": [SHARDS],
    "size_step": ["-a quicknet --image-size 24 --start-size 20"],
    "tta_fraction": ["--tta flip --epochs 1"],
    "margin_size": ["--margin arcface", "--margin cosface"],
    "margin_scale": ["--margin arcface"],
    "false_accept_rates": ["--open-set --epochs 1 --num-classes 2"],
}
ON_FILES = {
    *("val_fraction", "max_broken", "max_pixels", "val_resize", "min_crop_area", "workers"),
    *("repeats", "val_batch_size", "test_fraction", "split_seed", "pixel_range"),
}
BETWEEN_RANKS = (
    *("bucket_mb", "gradient_predivide_factor", "gossip_average_every", "powersgd_rank"),
    *("powersgd_start_epoch", "model_parallel_size", "head_sample_rate", "head_budget_mb"),
    *("log_every", "clip_grad_norm", "checkpoint_minutes"),
    *("local_steps", "wire_bits", "outer_lr"),
)
LISTS = {"lr_knots": "{0}:{0}", "growth_epochs": "0,{0}", "mean": "{0},0,1", "std": "{0},1,1"}


def numbers_in(schema):
    """The parts of a JSON schema that describe a number, at any depth."""
    if isinstance(schema, dict) and schema.get("type") in ("integer", "number"):
        yield schema
    elif isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from numbers_in(inner)


PROPERTIES = Options.model_json_schema()["properties"]
NUMERIC = {name: list(numbers_in(s)) for name, s in PROPERTIES.items() if any(numbers_in(s))}


def bounds(number):
    """The lowest and the highest value that are allowed, and their neighbours that are not."""
    if number["type"] == "integer":
        lowest = number["minimum"]
        highest = number["maximum"] if "maximum" in number else number["exclusiveMaximum"] - 1
        return (lowest, highest), (lowest - 1, highest + 1)
    up, down = (functools.partial(nudged, way) for way in (math.inf, -math.inf))
    lowest = number["minimum"] if "minimum" in number else up(number["exclusiveMinimum"])
    highest = number["maximum"] if "maximum" in number else down(number["exclusiveMaximum"])
    return (lowest, highest), (down(lowest), up(highest))


def nudged(way, value):
    return math.nextafter(value, way)


def as_flag(name, value):
    if name == "pixel_range":  # Its second value must be the larger one.
        return (
            f"--pixel-range={value},1"
            if str(value).startswith("-")
            else f"--pixel-range=-1,{value}"
        )
    return f"{flag(name)}={LISTS.get(name, '{0}').format(value)}"


def accepted_extremes(name):
    """Asserts that the others are refused by name."""
    inside, outside = bounds(NUMERIC[name][0])
    accepted = {}
    for value in (*inside, *outside, *ODD_VALUES):
        word = as_flag(name, value)
        try:
            accepted[parse_flags([word])[name]] = word
        except UserError as error:
            cause, remedy = str(error).splitlines()
            assert value not in inside and flag(name) in cause and remedy and len(cause) < 250
        else:
            assert value not in outside, word
    return list(accepted.values())


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Has a few image files, one of them broken, and a run. Making it imports what forks need."""
    folder = tmp_path_factory.mktemp("extremes")
    write_splits(folder / "pictures", train=3, val=1)
    (folder / "pictures/train/ant/broken.jpg").write_bytes(b"no picture")
    for name, data in (("trained", [NOISE]), ("on-files", [folder / "pictures", "-j 0"])):
        assert main.main(Outcome.words([SMALL, SHORT, data, "--out", folder / name])) == 0
    return folder


@pytest.fixture
def capped(place, monkeypatch):
    """Runs the trainer or a tool in a fork, in an empty folder beside the files."""
    folder = place / "working"

    def capped(*arguments, program=main.main):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        monkeypatch.chdir(folder)
        words = Outcome.words(arguments)

        def command():
            # Each worker takes two pipes, so no machine starts more than a few.
            most = psutil.Process().num_fds() + 30
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            print(*words)
            return program(words)

        return run_capped(command, GIB).ended_clearly()

    return capped


def test_every_number_in_the_schema_has_two_bounds():
    assert {"epochs", "lr_knots", "workers", "std", "stall_timeout"} <= NUMERIC.keys()
    for name, numbers in NUMERIC.items():
        for number in numbers:
            lowest = number.get("minimum", number.get("exclusiveMinimum", -math.inf))
            highest = number.get("maximum", number.get("exclusiveMaximum", math.inf))
            assert -math.inf < lowest < highest < math.inf, name
        # Messages and the manual give one range for a list.
        assert all(number == numbers[0] for number in numbers), name


@pytest.mark.slow
@pytest.mark.parametrize("name", NUMERIC)
def test_each_extreme_value_ends_in_a_run_or_a_clear_error(capped, name):
    data = "../pictures" if name in ON_FILES else NOISE
    short = SHORT.removeprefix("--global-batch-size 4") if name == "batch_size" else SHORT
    words = accepted_extremes(name)
    for needs in NEEDS.get(name, [""]):
        outcomes = [capped(SMALL, short, data, needs, word) for word in words]
        # Otherwise the other flags may be at fault, and the setting untried.
        assert any(outcome.code == 0 for outcome in outcomes), outcomes[0].output


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_several_extreme_values_together(capped, seed):
    chance = random.Random(seed)
    factors = [name for name, found in NUMERIC.items() if found[0].get("maximum", 0) >= 1e30]
    names = chance.sample([name for name in factors if name != "base_lr"], 6)
    needs = [
        chance.choice(NEEDS.get(name, [""])) for name in names if name != "whitening_bias_epochs"
    ]
    capped(SMALL, SHORT, NOISE, needs, [chance.choice(accepted_extremes(name)) for name in names])


def extremes_on_ranks(group):
    most = psutil.Process().memory_info().vms + 2 * GIB
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    for name in BETWEEN_RANKS:
        for number, word in enumerate(accepted_extremes(name)):
            needs = NEEDS.get(name, [""])[0]
            try:
                code = train(group, SMALL, SHORT, NOISE, needs, word, f"--out {name}-{number}")
            except AgreedFailure as failure:
                assert len(str(failure).splitlines()) == 2, word
            else:
                assert code == 0, word


@pytest.mark.long
def test_extreme_values_on_two_ranks():
    on_ranks(mpirun(2), extremes_on_ranks).succeeded()
    assert all(summary(f"{name}-0")["steps"] == 2 for name in ("bucket_mb", "powersgd_rank"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("launcher", "script", "seconds"),
    [(mpirun, MAIN_HOROVOD, "1e10"), (torchrun, MAIN, "1e100")],
)
def test_a_huge_stall_timeout_on_two_ranks(launcher, script, seconds):
    launch(launcher(2), script, SMALL, SHORT, NOISE, "--stall-timeout", seconds).succeeded()
    assert summary("run")["world_size"] == 2


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("-j 100000", ["--workers cannot be '100000'", "from 0 to 4,096"]),
        ("--mixup-alpha 1e308", ["--mixup-alpha cannot be '1e308'", "from 0 to 1e30"]),
        ("--cutmix-alpha 1e308", ["--cutmix-alpha", "from 0 to 1e30"]),
        (f"--epochs {HUGE}", ["--epochs cannot be '999", "9...9", "from 1 to 1e18"]),
        (f"--epochs {HUGE * 20}", ["--epochs cannot be '999", "from 1 to 1e18"]),
        (f"--synthetic-samples {10**30}", ["--synthetic-samples", "from 1 to 1e18"]),
        ("--optimizer muon --lr 1e308", ["--lr", "from 0 to 1e30"]),
        ("--lr-knots 0:1,1e308:0", ["--lr-knots", "each item", "from 0 to 1e100"]),
        ("--std 1,0,1", ["--std", "above 0 and at most 1"]),
        (f"--time-limit {HUGE}-00:00", ["--time-limit", "at most 1e100 seconds"]),
        (f"--time-limit {HUGE}d", ["--time-limit", "at most 1e100 seconds"]),
        ("--time-limit 0", ["--time-limit", "above 0"]),
        (f"--print-freq {HUGE}", ["--log-every", "from 1 to 1e18"]),
        (f"--world-size {HUGE}", ["--world-size", "9...9", "from -1 to 1,000,000"]),
        (f"-b {10**18} --batches-per-allreduce 2", ["--global-batch-size", "follows from"]),
        ("--base-lr 1e30 --batches-per-allreduce 2", ["--lr cannot be 2e+30", "follows from"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_flag_the_value_and_the_range(call, flags, phrases):
    assert len(call("--dataset synthetic", flags).refused(*phrases).err) < 400


@pytest.mark.parametrize("value", [HUGE, f"0x{'f' * 5000}"], ids=["decimal", "hexadecimal"])
@pytest.mark.parametrize("key", ["epochs", "peak_lr", "time_limit", "arch"])
def test_a_huge_number_in_a_file_is_refused(call, key, value):
    Path("huge.toml").write_text(f"{key} = {value}")
    assert len(call("--config huge.toml").refused("huge.toml", "100 digits").err) < 500


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        (f"{NOISE} --synthetic-samples {10**13}", ["GiB are free", "--synthetic-samples"]),
        (f"{NOISE} --num-classes {10**13}", ["GiB are free", "10,000,000,000,000 classes"]),
        (
            f"{NOISE} --synthetic-samples 1000000 --global-batch-size 1000000 --train-size 2048",
            ["GiB are free", "--global-batch-size"],
        ),
        (f"{NOISE} --optimizer muon --lr 1e30 --schedule linear --lr-knots 0:1e30", ["--lr"]),
        ("../pictures -j 100", ["of 100 worker(s) could be started", "Lower -j"]),
    ],
)
def test_a_combination_that_cannot_work_is_refused(capped, flags, phrases):
    capped(SMALL, SHORT, flags).refused(*phrases)


def test_rows_of_nines_still_mean_never(lenet):
    nines = "999999999999"
    counts = ["epochs", "log-every", "max-broken", "max-pixels", "val-batch-size", "ema-every"]
    amounts = ["checkpoint-minutes", "clip-grad-norm", "stall-timeout", "bucket-mb"]
    lenet(
        [f"--{name} {nines}" for name in counts],
        [f"--{name} 1e99" for name in amounts],
        f"--time-limit {nines}d --seed 4294967295 --stop-after-steps 2 --out run",
    )
    assert summary("run")["steps"] == 2


def test_a_stored_run_with_numbers_above_the_bounds_still_opens(call, lenet, tool, photos):
    lenet("--schedule step --stop-after-steps 1 --out run")
    above = {"log_every": 10**40, "clip_grad_norm": 1e308, "lr_milestones": (1.0, 1e308)}
    checkpoint = load("run")
    checkpoint["settings"] |= above
    torch.save(checkpoint, "run/last.pt")
    Path("old.toml").write_text(tomli_w.dumps(checkpoint["settings"]))

    tool("predict run/last.pt", photos / "val/ant", "-j 0").succeeded()
    call("--resume run --stop-after-steps 2").succeeded()
    for settings in (check_layer(load("run")["settings"]), read_config(Path("old.toml"))):
        assert [settings[name] for name in above] == [10**18, 1e100, (1, 1e100)]


TEXTS = [name for name, schema in PROPERTIES.items() if "'string'" in str(schema)]


@pytest.mark.parametrize("text", ["", "a\0b", "x" * 5000, "caf\udce9"], ids=lambda t: ascii(t[:4]))
def test_unfit_text_is_refused_by_name(text):
    assert {"data", "out", "arch", "wandb_project", "mirror"} <= set(TEXTS)
    for name in TEXTS:
        if name == "resume" and text in ("", "caf\udce9"):  # The newest run, and any file's name.
            assert check_layer({name: text}) == {name: text}
            continue
        # A list may be empty.
        if name in ("metrics", "callbacks", "plugin", "ignore_labels") and text == "":
            assert check_layer({name: text}) == {name: ()}
            continue
        with pytest.raises(UserError, match=f"^{flag(name)} cannot be") as refusal:
            check_layer({name: text})
        assert len(str(refusal.value).splitlines()) == 2 and len(str(refusal.value)) < 600


def test_a_path_that_is_not_utf_8_is_refused_with_a_remedy():
    with pytest.raises(UserError, match=r"caf\\udce9/pics.*not UTF-8.*\nRename"):
        check_layer({"data": "/caf\udce9/pics"})


def whole_number_flags(parser):
    """The flags whose type is a function that reads "9"."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from whole_number_flags(inner)
        elif action.type not in (None, float) and action.type("9") in (9, [9]):
            yield parser.prog, action


def tool_flags():
    parser = argparse.ArgumentParser("ringdance")
    commands.add_subcommands(parser, "subcommand", commands._SUBCOMMANDS)
    found = whole_number_flags(parser)
    return {(prog.removeprefix("ringdance "), a.option_strings[-1]): a for prog, a in found}


def highest_of(action):
    """By bisection."""
    accepted, refused = 9, 2**63
    while refused - accepted > 1:
        middle = (accepted + refused) // 2
        try:
            action.type(str(middle))
            accepted = middle
        except argparse.ArgumentTypeError:
            refused = middle
    return accepted


def test_every_number_outside_the_schema_has_two_bounds():
    foreign = [action for _, action in whole_number_flags(_build_parser())]
    tools = [action for (tool, _), action in tool_flags().items() if tool != "install-horovod"]
    assert len(foreign) == 4 and len(tools) > 10
    for action in (*foreign, *tools):
        for text in ("-2", "1e308", "nan", "inf", str(10**18 + 1), HUGE, HUGE * 20):
            with pytest.raises(argparse.ArgumentTypeError, match=r"from -?\d+ to \d") as refusal:
                action.type(text)
            assert len(str(refusal.value)) < 200


TOOL_LINES = {
    "predict": "../on-files ../pictures/val",
    "data check": "../pictures/val -j 0",
    "data pack": "../pictures pack -j 0 --short-side 16",
    "data preview": f"../pictures {SMALL} {SHORT}",
}


@pytest.mark.slow
@pytest.mark.parametrize(("tool", "option"), [key for key in tool_flags() if key[0] in TOOL_LINES])
def test_the_tools_extreme_values_end_in_a_result_or_a_clear_error(capped, tool, option):
    highest = highest_of(tool_flags()[tool, option])
    for value in (0, 1, highest):
        capped(tool, TOOL_LINES[tool], f"{option}={value}", program=commands.main)
    capped(tool, TOOL_LINES[tool], f"{option}={highest + 1}", program=commands.main).refused(option)
