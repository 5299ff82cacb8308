"""A user's module with optimizers and a strategy of their own."""

import collections
import functools

import torch

import ringdance


class Lion(torch.optim.Optimizer):
    """Element-wise. It counts in its groups and in its state, and expects every gradient."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(mean=torch.zeros_like(weight), count=0, nothing=None)
                state["count"] += 1
                direction = state["mean"].lerp(weight.grad, 1 - group["betas"][0]).tanh()
                state["mean"].lerp_(weight.grad, 1 - group["betas"][1])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction, alpha=group["lr"] * state["count"] / group["calls"] ** 2)


class RowWise(torch.optim.Optimizer):
    """Layer-wise, with state of other shapes and types than its parameters', and a list."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state, rows = self.state[weight], weight.grad.reshape(len(weight), -1)
                state["squares"] = state.get("squares", 1.0) + rows.square().mean(1, keepdim=True)
                state["norms"] = [*state.get("norms", [])[-1:], weight.grad.norm()]
                state["steps"] = state.get("steps", 0) + torch.ones(1, dtype=torch.int64)
                divisor = state["squares"].sqrt() + sum(state["norms"]) / state["steps"]
                weight.sub_((rows / divisor).view(weight.shape), alpha=group["lr"])


class CountsAside(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data.sub_(weight.grad, alpha=group["lr"] / self.steps)


class KeepsQueue(torch.optim.SGD):
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["recent"] = collections.deque(maxlen=3)


class OwnSchedule(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = 0.01
        super().step()


class Noisy(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad += torch.randn_like(weight)
        super().step()


class SignCompression(ringdance.Strategy):
    """Sends each gradient's signs and mean size, and adds what that loses to the next gradient."""

    conflicts = ringdance.Strategy.conflicts | {"--precision fp16": "the residuals have no scale"}

    def __init__(self, setup):
        super().__init__(setup)
        self.residuals = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.steps_seen = 0

    def describe(self):
        return "signs, with error feedback"

    def finish_reduction(self, scale=1.0):
        self.steps_seen += 1
        for parameter, residual in zip(self.parameters, self.residuals, strict=True):
            residual += parameter.grad
            sent = residual.sign() * residual.abs().mean()
            residual -= sent
            parameter.grad.copy_(self.group.sum_(sent.contiguous()))

    def state_dict(self):
        return super().state_dict() | {"strategy": {"steps_seen": self.steps_seen}}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps_seen = state["strategy"]["steps_seen"]

    def own_state(self):
        return {"residuals": self.residuals}

    def load_own_state(self, own):
        torch._foreach_copy_(self.residuals, own["residuals"])


def network(num_classes):
    layers = [torch.nn.Conv2d(3, 4, 8, 8), torch.nn.GroupNorm(2, 4), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(64, num_classes))


adamw = functools.partial(torch.optim.AdamW, lr=0.002, betas=(0.8, 0.9))
