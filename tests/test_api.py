"""`ringdance.train` and `ringdance.evaluate`, with a user's losses, metrics and callbacks."""

import atexit
import copy
import functools
import os
import random
import signal
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ringdance
from ringdance import UserError
from tests.support.cifar_files import pictures
from tests.support.launch import PYTHON, horovodrun, launch, mpirun, torchrun
from tests.support.runs import (
    assert_bit_equal,
    assert_close,
    assert_same_run,
    load,
    records,
    summary,
)

LENET = {"model": "lenet", "global_batch_size": 50, "epochs": 2, "lr": 0.05, "precision": "fp64"}


@pytest.fixture
def train(cifar):
    """A run of 10 steps an epoch."""
    return lambda **keywords: ringdance.train(cifar, **LENET | {"out": "run"} | keywords)


def focal(logits, targets):
    losses = F.cross_entropy(logits, targets, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


def is_right(logits, targets):
    return logits.argmax(1) == targets


def test_keywords_are_the_flags(lenet, train):
    lenet("--precision fp64 --wd 0.01 --schedule step --lr-milestones 1 --out typed")
    result = train(wd=np.float64(0.01), schedule="step", lr_milestones=[1], out=Path("run"))
    assert (result.folder, result.summary) == (Path("run"), summary("run"))
    assert_bit_equal("run", "typed")


def test_a_call_can_be_repeated_and_leaves_the_process_as_it_was(train, capsys):
    before = torch.get_rng_state(), signal.getsignal(signal.SIGINT), torch.get_num_threads()
    with torch.no_grad():
        assert train(quiet=True, stop_after_steps=3).summary["status"] == "stopped"
    assert capsys.readouterr() == ("", "")
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (signal.getsignal(signal.SIGINT), torch.get_num_threads())

    result = ringdance.train(resume=True, out="run")
    assert "finished at step 20" in capsys.readouterr().out
    scored = ringdance.evaluate(result)
    assert (scored.folder, scored.summary["val"]) == (Path("run"), result.summary["val"])
    assert summary("run")["status"] == "finished"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epoch": 1}, "Did you mean epochs"),
        ({"epochs": 0}, "--epochs cannot be 0"),
        ({"arch": "lenet"}, "given twice"),
        ({"loss": "fokal"}, "There is no loss fokal"),
        ({"loss": nn.CrossEntropyLoss()}, 'reduction="none"'),
        ({"loss": lambda logits, targets: is_right(logits, targets).float()}, "no gradient"),
        ({"loss": lambda logits: logits}, "TypeError"),
        ({"loss": lambda logits, _: nn.Linear(10, 1).double()(logits)[:, 0]}, "has parameters"),
        ({"loss": focal, "enable_model_parallel": True}, "does not combine"),
        ({"metrics": [is_right]}, "needs a name"),
        ({"metrics": {"top1": is_right}}, "already has a score named top1"),
        ({"metrics": {"mean": lambda logits, _: logits.mean()}}, "one value for each sample"),
        ({"metrics": {"bad": lambda *_: 1 / 0}}, "ZeroDivisionError"),
        ({"callbacks": [print]}, "none of the methods"),
    ],
)
def test_a_part_that_does_not_fit_raises_before_anything_is_written(train, keywords, message):
    with pytest.raises(UserError, match=message):
        train(**keywords)
    assert os.listdir() == []


class Replay:
    """Takes the run's steps again with plain PyTorch, from the weights after its first one."""

    def __init__(self, loss):
        self.loss, self.model, self.norms = loss, None, []

    def on_step(self, run):
        if self.model is None:
            self.model = copy.deepcopy(run.model)
            return
        ((inputs, labels),) = run.batch.passes
        self.model.zero_grad()
        loss = self.loss(self.model(inputs), labels, inputs).mean()
        loss.backward()
        self.norms.append(nn.utils.clip_grad_norm_(self.model.parameters(), 0.1).item())
        torch.optim.SGD(self.model.parameters(), run.lr).step()
        assert (run.loss, run.grad_norm) == pytest.approx((loss.item(), self.norms[-1]))
        assert_close(run.model.state_dict(), self.model.state_dict(), 1e-12)


def needs_inputs(logits, targets, inputs):
    return focal(logits, targets) * inputs.flatten(1).std(1)


@pytest.mark.parametrize("name", ["inputs", "class_weighted", "module"])
def test_a_loss_and_the_gradients_norm_are_those_of_plain_pytorch(train, name):
    counts = torch.from_numpy(pictures(530, 10, 1)[1]).bincount().double()
    weights = 530 / 10 / counts

    def weighted(logits, targets, _):
        return F.cross_entropy(logits, targets, weights, reduction="none")

    loss, plain = {
        "inputs": (needs_inputs, needs_inputs),
        "class_weighted": ("class_weighted", weighted),
        "module": (nn.CrossEntropyLoss(weights, reduction="none"), weighted),
    }[name]
    replay = Replay(plain)
    sgd = {"momentum": 0, "wd": 0, "label_smoothing": 0, "clip_grad_norm": 0.1}
    train(loss=loss, callbacks=[replay], log_every=4, stop_after_steps=4, **sgd)
    assert len(replay.norms) == 3
    assert records("run")[-1]["grad_norm"] == pytest.approx(np.mean(replay.norms))


def test_label_smoothing_that_a_loss_cannot_take_is_announced(train, capsys):
    train(loss=focal, label_smoothing=0.1, dry_run=True)
    assert "--label-smoothing 0.1 is not applied" in capsys.readouterr().out


def smoothed(logits, targets, label_smoothing=0.3):
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)


@pytest.mark.parametrize(
    "loss", [smoothed, functools.partial(F.cross_entropy, reduction="none", label_smoothing=0.3)]
)
def test_a_loss_keeps_its_own_label_smoothing(train, loss):
    train(loss=loss, stop_after_steps=2)
    train(label_smoothing=0.3, stop_after_steps=2, out="typed")
    assert_close(load("run")["model"], load("typed")["model"], 1e-12)


def test_a_loss_with_running_statistics_is_refused(train):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, logits, targets):
            self.seen += len(targets)
            return focal(logits, targets) / self.seen

    with pytest.raises(UserError, match="changes its buffer seen"):
        train(loss=Counting())


def test_draws_from_python_and_numpy_repeat_and_resume(train):
    def noisy(logits, targets):
        return focal(logits, targets) * random.random() * np.random.rand()

    train(loss=noisy, stop_after_steps=4, out="whole")
    random.seed(1), np.random.seed(1)
    train(loss=noisy, stop_after_steps=2)
    ringdance.train(resume="run", loss=noisy, stop_after_steps=4)
    assert_close(load("run")["model"], load("whole")["model"], 0)
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(1).rand()


def test_metrics_are_scored_logged_and_not_needed_to_validate(train, capsys):
    seen = []

    def noting(logits, targets):
        seen.append((targets, is_right(logits, targets)))
        return seen[-1][1]

    metrics = {"right": noting, "balanced": "balanced_accuracy"}
    val = train(metrics=metrics, epochs=1).summary["val"]
    targets, right = (torch.cat(column)[-101:] for column in zip(*seen, strict=True))
    recalls = [right[targets == label].double().mean() for label in targets.unique()]
    assert val["balanced"] == pytest.approx(100 * np.mean(recalls))
    assert val["right"] == pytest.approx(val["top1"] / 100)
    assert records("run")[-1]["val"] == load("run")["progress"]["val"] == val

    assert "right" not in ringdance.evaluate("run").summary["val"]
    assert "metric right is left out" in capsys.readouterr().err


def test_a_resume_needs_the_loss_again_and_never_imports_it_unasked(call, lenet, train):
    train(loss=focal, stop_after_steps=1, out="object")
    train(loss=focal, optimizer=torch.optim.SGD, stop_after_steps=1, out="objects")
    call("--resume objects").refused("<focal> was given as an object", "<SGD> was given")
    Path("own_loss.py").write_text(f"from {__name__} import focal\nopen('imported', 'w').close()")
    stopped = lenet("--loss own_loss:focal --out run --stop-after-steps 1")
    assert "Go on with --resume run --plugin own_loss" in stopped.out
    del sys.modules["own_loss"]
    os.remove("imported")
    call("--resume run").refused("--plugin own_loss")
    call("--resume run --evaluate").succeeded()
    assert not Path("imported").exists()
    call("--resume run --plugin own_loss").succeeded()
    call("--resume object --loss own_loss:focal").succeeded()


class Patience:
    """Logs, keeps a count through a resume, and stops after the epoch in which it reaches 20."""

    def __init__(self):
        self.steps, self.ends = 0, []

    def on_step(self, run):
        self.steps += 1
        run.log(counted=self.steps)

    def on_epoch(self, run):
        run.log(error=100 - run.val["top1"])
        if self.steps == 20 and run.rank == run.group.size - 1:
            run.stop()

    def on_end(self, run):
        self.ends.append((run.folder, run.summary["status"], run.step))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_callback_logs_stops_and_resumes_with_its_state(train, capsys):
    train(callbacks=[Patience()], epochs=3, log_every=4, stop_after_steps=13)
    resumed = Patience()
    ringdance.train(resume="run", callbacks=resumed)
    assert resumed.ends == [(Path("run"), "stopped", 20)]
    assert "stopped by a callback at step 20" in capsys.readouterr().out
    assert all(record["logged"]["counted"] == record["step"] for record in records("run"))
    assert records("run")[-1]["logged"]["error"] == 100 - summary("run")["val"]["top1"]
    assert "callbacks" not in load("run", "best.pt")


def test_a_state_that_would_spoil_the_checkpoint_is_refused(train):
    callback = Patience()
    callback.steps = np.zeros(2)
    with pytest.raises(UserError, match="holds a ndarray"):
        train(callbacks=[callback])
    assert not list(Path().rglob("*.pt"))
    callback.steps = np.int64(0)
    train(callbacks=[callback], stop_after_steps=1)
    assert list(load("run")["callbacks"]["<Patience>"].values()) == [1]


def test_a_callback_can_keep_a_stopped_run_stopped(train):
    class StaysStopped(Patience):
        def on_start(self, run):
            assert run.folder == Path("run")
            if self.steps == 20:
                run.stop()

    first, again = (train(callbacks=[StaysStopped], epochs=3, auto_resume=True) for _ in range(2))
    assert (again.summary["status"], again.summary) == ("stopped", first.summary)


@pytest.mark.parametrize(
    ("method", "message"), [("on_epoch_end", "would never call"), ("on_epoch", "one argument")]
)
def test_a_callback_written_for_another_trainer_is_refused(train, method, message):
    callback = type("Mine", (ringdance.Callback,), {method: lambda self, epoch, logs: None})
    with pytest.raises(UserError, match=message):
        train(callbacks=[callback])
    assert not Path("run").exists()


def test_a_callback_leaves_the_network_training_and_is_told_that_it_cannot_unfreeze(train, capsys):
    class Meddling:
        def on_step(self, run):
            assert run.model.training and run.model[1].bias.grad is None
            run.model.eval().requires_grad_(True)

    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    model[1].bias.requires_grad_(False)
    train(model=model, callbacks=[Meddling], stop_after_steps=3)
    assert capsys.readouterr().err.count("has unfrozen 1.bias") == 1


def test_a_quiet_resume_warns_of_changes_and_a_finished_run_keeps_its_settings(train, capsys):
    train(stop_after_steps=1)
    result = train(lr=0.02, auto_resume=True, quiet=True)
    assert "--lr changes from 0.05 to 0.02" in capsys.readouterr().err
    before = [Path("run", name).read_bytes() for name in ("config.toml", "last.pt", "summary.json")]
    train(lr=0.5, loss="class_weighted", auto_resume=True, quiet=True)
    assert "keeps the --lr, --loss that it was trained with" in capsys.readouterr().err
    after = [Path("run", name).read_bytes() for name in ("config.toml", "last.pt", "summary.json")]
    assert after == before
    train(weights=result, out="second", stop_after_steps=1)
    assert load("second")["settings"]["weights"] == str(Path("run").absolute())
    with pytest.raises(UserError, match="paths of image files, and got a Tensor"):
        ringdance.predict(result, torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("name", "raised"), [("SIGINT", KeyboardInterrupt), ("SIGTERM", ringdance.Interrupted)]
)
def test_a_signal_saves_and_then_raises(train, name, raised):
    class Signal:
        def on_step(self, run):
            signal.raise_signal(getattr(signal, name))

    with pytest.raises(raised):
        train(callbacks=[Signal])
    assert (summary("run")["status"], load("run")["progress"]["step"]) == ("interrupted", 1)
    assert ringdance.train(resume="run").summary["status"] == "finished"


def test_a_signal_after_the_last_step_raises_too(train):
    class Signal:
        def on_end(self, run):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(ringdance.Interrupted) as raised:
        train(callbacks=[Signal], epochs=1)
    assert raised.value.result.summary["status"] == "finished"


def test_a_call_within_a_call_is_refused_and_leaves_the_outer_one_alone(train):
    class Nested:
        def on_step(self, run):
            with pytest.raises(UserError, match="another call is running"):
                ringdance.evaluate("run")
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(ringdance.Interrupted):
        train(callbacks=[Nested])
    assert load("run")["progress"]["step"] == 1


def users_program(cifar, out):
    """Several calls in one process, of which one fails on all ranks."""
    parts = {"loss": focal, "metrics": {"balanced": "balanced_accuracy"}, "quiet": True}
    with pytest.raises(UserError, match="nothing to resume"):
        ringdance.train(resume=".")
    settings = LENET | {"epochs": 3, "out": out, "val_batch_size": 101}
    ringdance.train(cifar, stop_after_steps=7, callbacks=[Patience], **parts, **settings)
    result = ringdance.train(resume=out, callbacks=[Patience], **parts)
    assert (result.summary["status"], result.summary["steps"]) == ("stopped", 20)
    scored = ringdance.evaluate(result, metrics=parts["metrics"], quiet=True)
    assert scored.summary["val"] == pytest.approx(result.summary["val"])
    return result


def program_that_connects_by_itself():
    if "TORCHELASTIC_RUN_ID" in os.environ:
        torch.distributed.init_process_group("gloo")
    else:
        import horovod.torch as hvd

        hvd.init()
    with pytest.raises(UserError, match="connects the ranks itself") as refusal:
        ringdance.train(dataset="demo")
    print(refusal.value, flush=True)


def watch_the_last_group():
    """Gloo's threads end with their group, and abort the process if they work during its exit."""
    groups, gather = [], torch.distributed.all_gather_object

    def noting_gather(values, value, group=None):
        groups.append(weakref.ref(group or torch.distributed.group.WORLD))
        gather(values, value, group)

    torch.distributed.all_gather_object = noting_gather
    atexit.register(lambda: groups[-1]() is None and print("the last group is gone", flush=True))


def program(cifar, out, ending):
    if "TORCHELASTIC_RUN_ID" in os.environ:
        watch_the_last_group()
    if ending == "leave":  # The first call must not tune Horovod for its own strategy alone.
        ringdance.train(cifar, strategy="gossip", dry_run=True, **LENET)
        assert os.environ.get("HOROVOD_CYCLE_TIME") in ("2", None)  # torchrun sets none.
    result = users_program(cifar, out)
    print(f"rank {result.rank} goes on", flush=True)
    if ending == "leave" and result.rank == 1:
        ringdance.evaluate(result)
    if ending == "fail":

        class Fail:
            def on_step(self, run):
                assert run.rank == 0, "the first cause"

        ringdance.train(cifar, callbacks=[Fail], out="failed", **LENET)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "ending"),
    [
        pytest.param(horovodrun(2), "leave", id="horovodrun"),
        pytest.param(mpirun(2), "fail", id="mpirun"),
        pytest.param(torchrun(2), "return", id="torchrun"),
        pytest.param(torchrun(2), "leave", id="torchrun-leaves", marks=pytest.mark.long),
        pytest.param(torchrun(2), "fail", id="torchrun-fails", marks=pytest.mark.long),
        pytest.param(horovodrun(2, "--gloo"), "return", id="gloo", marks=pytest.mark.long),
        pytest.param(PYTHON, "return", id="python", marks=pytest.mark.long),
    ],
)
def test_the_same_program_trains_on_all_ranks(cifar, launcher, ending):
    users_program(cifar, "alone")
    outcome = launch(launcher, "-m", __name__, cifar, "run", ending)
    assert outcome.out.count("goes on") == summary("run")["world_size"], outcome.err
    assert summary("run")["world_size"] == (1 if launcher is PYTHON else 2)
    assert_same_run("run", "alone")
    if ending == "fail":
        assert outcome.code != 0 and "the first cause" in outcome.err
    elif ending == "leave":
        assert outcome.code != 0 and "ended on rank 0, while rank 1 calls" in outcome.err
    else:
        outcome.succeeded()
        if "torch.distributed.run" in launcher:
            assert outcome.out.count("the last group is gone") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "call"),
    [
        pytest.param(mpirun(2), "hvd.init()", id="mpirun"),
        pytest.param(torchrun(2), "init_process_group()", id="torchrun", marks=pytest.mark.long),
    ],
)
def test_a_program_that_has_connected_the_ranks_is_told_to_leave_that_out(launcher, call):
    assert launch(launcher, "-m", __name__).succeeded().out.count(call) == 2


if __name__ == "__main__":
    if sys.argv[1:]:
        program(*sys.argv[1:])
    else:
        program_that_connects_by_itself()
