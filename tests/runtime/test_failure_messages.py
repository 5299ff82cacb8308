"""What a failure says: its true cause, and a remedy that fits."""

import errno
import inspect
import json
import os
import re
from pathlib import Path

import pytest
import torch

import models
from ringdance.config.checking import check_layer
from ringdance.config.files import read_recipe
from ringdance.config.flags import parse_flags
from ringdance.data.batches import Batches
from ringdance.data.workers import Workers, plain_job
from ringdance.optim.optimizers import Optimizer
from ringdance.runtime.known_errors import explained
from ringdance.training import checkpoints, data_loading, evaluation, input, loss
from utils import UserError

RUN = "--dataset synthetic --synthetic-samples 8 -a lenet -b 4 --epochs 1 --out run"
BLAMES_THE_BATCH = re.compile(r"(?<![\w-])-b\b")


def allocate_too_much(*_, **__):
    return torch.empty(2**50)


def yield_too_much(*_):
    yield allocate_too_much()


@pytest.mark.parametrize(
    ("owner", "function", "activity", "advice"),
    [
        (data_loading, "load_data", "(preparing the run|reading the data)", "DATA"),
        (input, "Preprocessor", "preparing the data", "--image-size"),
        (models, "create_model", "building the model", "smaller network"),
        (Batches, "_share", "loading a batch", "--global-batch-size"),
        (loss, "score_sums", "training", "Lower -b"),
        (Optimizer, "step", "updating the weights", "--strategy zero"),
        (Batches, "_take_turns", "loading a batch", "--val-batch-size"),
        (evaluation, "score_sums", "validating", "Lower --val-batch-size"),
        (checkpoints, "portable", "saving", "more memory"),
    ],
)
def test_a_lack_of_memory_is_blamed_on_what_was_being_done(
    call, monkeypatch, owner, function, activity, advice
):
    is_lazy = inspect.isgeneratorfunction(getattr(owner, function))
    monkeypatch.setattr(owner, function, yield_too_much if is_lazy else allocate_too_much)
    cause, remedy = call(RUN).refused(advice, code=1).err.splitlines()[-2:]
    assert re.search(f"The host's memory has run out while {activity}", cause)
    assert bool(BLAMES_THE_BATCH.search(remedy)) == (activity == "training")


def test_a_tools_lack_of_memory_is_not_blamed_on_the_batch():
    with Workers(plain_job(bytearray), 1) as workers, pytest.raises(MemoryError) as raised:
        list(workers.map([2**60]))
    cause, remedy = str(explained(raised.value)).splitlines()
    assert cause == "The host's memory has run out (MemoryError)."
    assert not BLAMES_THE_BATCH.search(remedy)


def test_divergence_names_a_checkpoint_only_if_there_is_one(call):
    message = (
        call(RUN, "--classifier-std 1e39").refused("At step 0", "--classifier-std", code=1).err
    )
    assert "checkpoint" not in message and "--resume" not in message
    assert not list(Path().glob("run/*.pt"))

    call(RUN, "--lr 1e30 --overwrite").refused("goes on from step 0 in run/last.pt", code=1)
    call("--resume run --lr 0.01").succeeded()


@pytest.mark.parametrize(
    ("fail", "phrases"),
    [
        (lambda: os.mkdir("x" * 300), ["x" * 300, "File name too long", "shorter name"]),
        (lambda: os.stat("no\nsuch"), ["no\\nsuch cannot be used: No such file"]),
        (lambda: json.loads("[" * 100_000), ["nested too deeply", "json.decoder"]),
    ],
)
def test_an_escaped_error_of_a_file_gets_a_cause_and_a_remedy(call, monkeypatch, fail, phrases):
    monkeypatch.setattr(data_loading, "load_data", lambda *_, **__: fail())
    assert len(call(RUN).refused(*phrases, code=1).err.splitlines()) == 2


def test_a_long_name_of_the_runs_folder_is_no_traceback(call):
    outcome = call(RUN, "--out", "x" * 300)
    outcome.refused("too long", code=outcome.code or 2)


@pytest.mark.parametrize(
    "bug",
    [KeyError("lr"), RuntimeError("shapes differ"), OSError(errno.EBADF, "Bad file descriptor")],
)
def test_a_bug_keeps_its_traceback(bug):
    assert explained(bug) is None


def suggestion(ask, word):
    with pytest.raises((UserError, models.ModelError)) as refusal:
        ask(word)
    found = re.search(r"Did you mean (\S+)\?", str(refusal.value))
    return found[1] if found else None


def ask_flag(word):
    parse_flags([word])


def ask_key(word):
    check_layer({word: 1}, "my.toml")


@pytest.mark.parametrize(
    ("ask", "near", "far"),
    [
        (
            ask_flag,
            {
                "--epoch": "--epochs",
                "--gpus": "--gpu",
                "--num-workers": "--workers",
                "--weight_decay": "--weight-decay",
                "--batch": "--batch-size",
                "--no-nestrov": "--no-nesterov",
            },
            ["--foo", "--x", "--lr-policy", "--verbose", "--dropout", "--save-dir", "--cuda"],
        ),
        (ask_key, {"epoch": "epochs", "momentun": "momentum"}, ["foo", "x", "lr_policy", "name"]),
        (read_recipe, {"cifar10": "cifar", "fine-tune": "finetune"}, ["foo", "mnist", "default"]),
        (
            models.architecture,
            {"resnet19": "resnet18", "ResNet-50": "resnet50", "mobilenetv2": "mobilenet_v2"},
            ["foo", "unet", "yolov5", "mynetwork", "transformer"],
        ),
    ],
)
def test_a_suggestion_is_made_only_when_it_is_close(ask, near, far):
    assert {word: suggestion(ask, word) for word in near} == near
    assert {word: suggestion(ask, word) for word in far} == dict.fromkeys(far)
