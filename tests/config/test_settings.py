import os
from pathlib import Path

import pytest

from ringdance.commands import parse_arguments
from ringdance.config.files import read_config, recipe_names
from ringdance.config.flags import parse_flags
from ringdance.config.resolve import Ranks, combine_typed, resolve_new, resolve_resumed
from ringdance.config.settings import Options, flag
from tests.support.launch import ROOT
from tests.support.runs import assert_bit_equal, load
from utils import UserError


def typed(flags):
    return combine_typed(parse_flags(flags.split()))


def resolved(flags, ranks=1):
    return resolve_new(typed(flags), Ranks(ranks))


def batch_and_rate(run):
    return run.settings.global_batch_size, run.settings.batch_size, run.settings.peak_lr


@pytest.mark.parametrize(
    ("flags", "ranks", "expected"),
    [
        ("", 1, (128, 128, 0.1)),
        ("", 4, (512, 128, 0.4)),
        ("-b 32", 2, (64, 32, 0.05)),
        ("--batches-per-allreduce 2", 2, (512, 128, 0.4)),
        ("--global-batch-size 64", 3, (64, 22, 0.05)),
        ("--global-batch-size 64 -b 8", 2, (64, 8, 0.05)),
        ("--global-batch-size 64 --batches-per-allreduce 2", 2, (64, 16, 0.05)),
        ("--global-batch-size 64 --batches-per-allreduce 2 -b 16", 2, (64, 16, 0.05)),
        ("--lr 0.3", 8, (1024, 128, 0.3)),
        ("--base-lr 0.01 -b 16 --batches-per-allreduce 3", 4, (192, 16, 0.12)),
        ("--base-lr 0.01 --global-batch-size 64 -b 8", 2, (64, 8, 0.08)),
        ("--base-lr 0.01 --use-adasum --batches-per-allreduce 2", 4, (1024, 128, 0.02)),
        ("--use-adasum", 4, (512, 128, 0.1)),
        ("--optimizer adam", 4, (512, 128, 0.002)),
        ("--lr-scaling none", 4, (512, 128, 0.1)),
        ("--recipe cifar-quick --lr 1", 4, (250, 63, 1)),
        ("--recipe cifar-quick --lr 1 -b 10", 4, (40, 10, 1)),
        ("--recipe cifar-quick --lr 1 --batches-per-allreduce 5", 2, (250, 25, 1)),
    ],
)
def test_batch_and_rate(flags, ranks, expected):
    assert batch_and_rate(resolved(flags, ranks)) == pytest.approx(expected)


def test_a_pixel_range_may_begin_with_a_minus():
    assert typed("--pixel-range -1000,400 -b 2")["pixel_range"] == (-1000, 400)
    spaced, joined = (
        parse_arguments(f"data check scans --pixel-range{between}-.5,1".split()) for between in " ="
    )
    assert spaced == joined


def test_the_default_recipe_and_its_warm_up():
    run = resolved("").settings
    assert (run.arch, run.epochs, run.schedule, run.warmup_epochs) == ("resnet18", 200, "cosine", 5)
    assert resolved("--epochs 20").settings.warmup_epochs == 0.5
    assert resolved("--epochs 20 --warmup-epochs 3").settings.warmup_epochs == 3


def test_another_optimizer_takes_nothing_from_the_recipes():
    assert resolved("--recipe cifar-quick --optimizer sgd").settings.shift_lr_factor == 1


def test_precedence_of_recipe_files_and_flags():
    Path("a.toml").write_text("recipe = 'cifar-quick'\nepochs = 7\nseed = 1\nwd = 0.5\nlr = 3")
    Path("b.toml").write_text("seed = 2\nlabel-smoothing = 0\nbase_lr = 0.25")
    run = resolved("--epochs 9 --config a.toml --config b.toml", ranks=2).settings
    assert (run.arch, run.epochs, run.seed, run.weight_decay) == ("quicknet", 9, 2, 0.5)
    assert (run.label_smoothing, run.peak_lr) == (0, 0.5)
    assert resolved("--config b.toml --lr 7").settings.peak_lr == 7


def test_a_flag_replaces_a_files_way_of_cutting_the_batch():
    Path("a.toml").write_text("global_batch_size = 64\nbatch_size = 64\nlr = 1")
    assert batch_and_rate(resolved("--config a.toml --batches-per-allreduce 4")) == (64, 16, 1)


FIRST = "-b 16 --batches-per-allreduce 2 --base-lr 0.01"


@pytest.mark.parametrize(
    ("flags", "expected", "notes"),
    [
        ("", (128, 16, 0.08), 0),
        (FIRST, (128, 16, 0.08), 0),
        ("-b 64", (128, 64, 0.08), 1),
        ("--batches-per-allreduce 8", (128, 8, 0.08), 1),
        ("--base-lr 0.02", (128, 16, 0.16), 1),
        ("--lr 0.5 --epochs 3", (128, 16, 0.5), 2),
    ],
)
def test_resuming_four_ranks_on_two(flags, expected, notes):
    run = resolve_resumed(resolved(FIRST, ranks=4), typed(flags), Ranks(2))
    assert batch_and_rate(run) == pytest.approx(expected)
    assert len(run.notes) == notes


@pytest.mark.parametrize(
    "flags",
    [
        "-a lenet",
        "--seed 1",
        "--global-batch-size 64",
        "--optimizer adam",
        "--recipe cifar-quick",
        "--image-size 64",
        "--reference-lr 1",
    ],
)
def test_what_cannot_change_is_refused_on_resume(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        resolve_resumed(resolved(""), typed(flags), Ranks(1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_toml_saved_on_windows(encoding, newline):
    text = "epochs = 3 # größer\nlr_milestones = [\n1,\n2.5]\ndata = 'D:\\bilder\\ü'\n"
    Path("a.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    expected = {"epochs": 3, "lr_milestones": (1, 2.5), "data": "D:\\bilder\\ü"}
    assert read_config(Path("a.toml")) == expected


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--epoch 3", "Did you mean --epochs?"),
        ("--batch_size=3", "Did you mean --batch-size?"),
        ("--epochs", "expected one argument"),
        ("--epochs 0", "--epochs cannot be '0'"),
        ("--epochs two", "integer"),
        ("-b -4", "--batch-size"),
        ("--lr nan", "finite"),
        ("--lr -0.1", "--lr cannot be"),
        ("--lr 0.1 --base-lr 0.1", "Keep one"),
        ("--momentum 1", "less than 1"),
        ("--precision fp8", "'bf16'"),
        ("--desired-acc 120", "0.75 or 75"),
        ("--device gpu", "cuda:N"),
        ("--device cuda", "sees none"),
        ("-a resnet81", "Did you mean resnet18?"),
        ("--recipe quick", "Did you mean cifar-quick?"),
        ("--lr-milestones 3", "--schedule step"),
        ("--schedule linear --lr-knots 1,2", "epoch:share"),
        ("--schedule linear --lr-knots 2:1,1:0", "must increase"),
        ("-b 531", "no step"),
        ("-b 8 --global-batch-size 64 --batches-per-allreduce 2", "two of the three"),
        ("--use-adasum --gradient-predivide-factor 2", "Keep one"),
        ("--num-classes 7", "the data has 10"),
        ("--crop-padding 32", "less than 32"),
        ("-a lenet --image-size 8", "larger --image-size"),
        ("-a resnet18 --image-size 8 -b 1", "single value"),
        ("--mirror example", "--mirror"),
        ("--config absent.toml", "No such file"),
        ("--evaluate", "--resume"),
        ("--resume", "nothing to resume"),
        ("--resume typo", "does not exist"),
        ("--resume --out new", "nothing to resume"),
        ("--auto-resume", "--out"),
        ("--auto-resume --overwrite --out new", "Keep one"),
        ("--out /dev/null", "is a file"),
        ("-a lenet --out /dev/null/run", "cannot be written"),
        ("second-data", "unrecognized"),
    ],
)
def test_a_mistake_in_flags_writes_nothing(call, cifar, flags, phrase):
    call(cifar, flags).refused(phrase)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"epoch = 3", "Did you mean epochs?"),
        (b"epochs = true", "not a switch"),
        (b"epochs = 2.5", "epochs in bad.toml"),
        (b"seed = 1\nepochs 3", "line 2"),
        (b"[train]\nepochs = 3", "flat"),
        (b"lr = 1\npeak_lr = 2", "twice"),
        (b"lr = 1\nbase_lr = 2", "both"),
        (b"format_version = 2", "Update"),
        (b"# \xe9", "UTF-8"),
    ],
)
def test_a_mistake_in_toml_writes_nothing(call, cifar, content, phrase):
    Path("bad.toml").write_bytes(content)
    call(cifar, "--config bad.toml").refused("bad.toml", phrase)
    assert os.listdir() == ["bad.toml"]


def test_a_runs_config_repeats_it(call, cifar):
    flags = (
        "--recipe cifar-quick -a lenet -b 20 --batches-per-allreduce 3 --base-lr 0.01 --epochs 1"
    )
    call(cifar, flags, "--lr-knots 0:0.5,1:0.1 --out first").succeeded()
    call("--config first/config.toml --out second").succeeded()
    assert_bit_equal("first", "second")
    assert load("first")["settings"] == load("second")["settings"]


def test_help_and_manual_name_every_choice():
    assert all(name in Options.model_fields["recipe"].description for name in recipe_names())
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in Options.model_fields if f"`{flag(name)}" not in manual] == []
