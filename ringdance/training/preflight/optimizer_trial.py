"""Trying a user's optimizer on a tiny network, to learn what it can do before a run depends on it.

A trial can show that an optimizer lacks a property. It cannot prove that it has one, so an
`OptimizerSpec` that says False is believed.
"""

import inspect
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ringdance.config.settings import Settings
from ringdance.optim.optimizers import Optimizer
from ringdance.parallel import can_step_head, step_parameters
from ringdance.registry.plugins import users_code_failed
from ringdance.runs.checkpoint_file import portable
from ringdance.runtime.precision import weight_type
from ringdance.utils import UserError

_LEARNING_RATE = 0.1
# Large and small gradients in turn, so that an optimizer which clips them does so.
_GRADIENT_SCALES = (1.0, 30.0, 0.01, 1.0, 3.0, 1.0, 1.0, 0.3)
_STEPS = range(len(_GRADIENT_SCALES))
_STEPS_BEFORE_SAVING = 3
_ORTHOGONAL_STEP = 4


class OptimizerTrial:
    """Compares other ways of stepping with the plain one. Making it checks that this one works."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        # The tiny network has no classifier by the run's name for it.
        self._settings = settings.model_copy(update={"classifier_lr_factor": 1.0})
        self._name, self._device = settings.optimizer, device
        model, self._optimizer = self._start()
        self._refuse_closure()
        try:
            self._train(model, self._optimizer.step, _STEPS, [self._optimizer])
        except Exception as error:
            raise users_code_failed(f"A trial step of the optimizer {self._name}", error) from error
        self._expected = list(model.parameters())

    def _refuse_closure(self) -> None:
        try:
            inspect.signature(self._optimizer.main.step).bind()
        except TypeError:
            raise UserError(
                f"The optimizer {self._name} needs an argument for its step, such as a closure "
                "that computes the loss again.\nringdance computes one gradient for each step, so "
                "choose an optimizer whose step() takes no arguments."
            ) from None

    def follows_learning_rate(self) -> bool:
        """Whether it uses the `lr` of its groups, and leaves it as it is."""
        rates = [group["lr"] for group in self._optimizer.main.param_groups]
        self._optimizer.set_rate(_LEARNING_RATE)
        if rates != [group["lr"] for group in self._optimizer.main.param_groups]:
            return False
        model, optimizer = self._start()
        self._train(model, lambda: optimizer.step(_LEARNING_RATE / 2), _STEPS, [optimizer])
        return not self._matches(model, tolerance=0)

    def resumes_exactly(self) -> bool:
        """Whether a new optimizer goes on from the stored state as the old one would."""
        model, optimizer = self._start()
        self._train(model, optimizer.step, _STEPS[:_STEPS_BEFORE_SAVING], [optimizer])
        saved = portable(optimizer.state_dict(), copy=True)

        def resume() -> None:
            resumed = Optimizer(model, self._settings)
            resumed.load_state_dict(saved)
            self._train(model, resumed.step, _STEPS[_STEPS_BEFORE_SAVING:], [resumed])

        return _succeeds(resume) and self._matches(model)

    def is_deterministic(self) -> bool:
        """Whether it draws no random numbers, which would differ between the ranks."""
        model, optimizer = self._start()
        self._train(model, optimizer.step, _STEPS, [optimizer], seed=len(_STEPS))
        return self._matches(model)

    def steps_by_bucket(self) -> bool:
        """Whether one call for each parameter does the same as one call for all."""
        model, optimizer = self._start()

        def step() -> None:
            for parameter in model.parameters():
                step_parameters(optimizer.parts, [parameter])

        is_done = _succeeds(lambda: self._train(model, step, _STEPS, [optimizer]))
        return is_done and self._matches(model)

    def is_elementwise(self) -> bool:
        """Whether two optimizers on flat halves of the parameters do the same as one on all."""
        model, _ = self._start()
        halves: list[dict[Tensor, Tensor]] = [
            {p: p.detach().view(-1).chunk(2)[half] for p in model.parameters()} for half in (0, 1)
        ]

        def train() -> None:
            optimizers = [Optimizer(model, self._settings, pieces) for pieces in halves]

            def step() -> None:
                for half, optimizer in enumerate(optimizers):
                    for parameter, piece in halves[half].items():
                        assert parameter.grad is not None
                        piece.grad = parameter.grad.view(-1).chunk(2)[half]
                    optimizer.step()

            self._train(model, step, _STEPS, optimizers)

        return self._has_sliceable_state() and _succeeds(train) and self._matches(model)

    def _has_sliceable_state(self) -> bool:
        """A checkpoint joins the ranks' slices, which must be of the weights' own type."""
        per_weight, dtype = self._optimizer.state_form.per_weight, self._expected[0].dtype
        for entries in self._optimizer.state_dict().values():
            for key, value in entries.items():
                if isinstance(value, list | tuple | dict):
                    return False
                is_array = isinstance(value, Tensor) and value.ndim > 0
                if is_array and (key not in per_weight or value.dtype != dtype):
                    return False
        return True

    def steps_sharded_head(self) -> bool:
        """Whether a sharded classifier knows its step. A subclass may have changed that step."""
        optimizer = self._optimizer.main
        is_torchs = type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
        return is_torchs and all(
            can_step_head(optimizer, group) for group in optimizer.param_groups
        )

    def _start(self) -> tuple[nn.Module, Optimizer]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.GroupNorm(2, 4), nn.Linear(6, 5))
            model.to(self._device, weight_type(self._settings.precision))
            return model, Optimizer(model, self._settings)

    def _train(
        self,
        model: nn.Module,
        step: Callable[[], object],
        numbers: Iterable[int],
        optimizers: list[Optimizer],
        seed: int = 0,
    ) -> None:
        for number in numbers:
            _set_gradients(model, number)
            for optimizer in optimizers:
                optimizer.set_rate(_LEARNING_RATE)
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed + number)
                step()

    def _matches(self, model: nn.Module, tolerance: float = 1e-5) -> bool:
        pairs = zip(model.parameters(), self._expected, strict=True)
        return all(torch.allclose(a, b, tolerance, tolerance, equal_nan=True) for a, b in pairs)


@torch.no_grad()
def _set_gradients(model: nn.Module, step: int) -> None:
    generator = torch.Generator().manual_seed(step)
    for parameter in model.parameters():
        gradient = torch.randn(parameter.shape, generator=generator).to(parameter)
        if step == _ORTHOGONAL_STEP and parameter.ndim > 1:
            # As for a layer before BatchNorm. Some optimizers, such as AdamP, act only on those.
            rows, weights = gradient.flatten(1), parameter.flatten(1)
            along = (rows * weights).sum(1, keepdim=True) / weights.square().sum(1, keepdim=True)
            rows -= along * weights
        parameter.grad = gradient * _GRADIENT_SCALES[step]


def _succeeds(work: Callable[[], object]) -> bool:
    """An optimizer that is used in a way that it does not support may raise any exception."""
    try:
        work()
    except Exception:
        return False
    return True
