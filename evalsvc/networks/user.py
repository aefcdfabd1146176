"""Runs the user's own module without disturbing it, or the training loop that it came from."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.overrides import TorchFunctionMode

from evalsvc.networks.q_network import scale_observations
from evalsvc.spec.agent import UserModule
from evalsvc.spec.network import Observation
from evalsvc.system.errors import BadInput, EvalsvcError
from evalsvc.system.global_random import keeping_global_generators

_LEAST_PROBABILITY = 1e-30


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """Puts the global random generators back afterwards, and explains a failure."""
    try:
        with keeping_global_generators(), torch.autocast("cpu", enabled=False):
            yield
    except EvalsvcError:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"{name} raised {type(error).__name__}: {error!s:.500}. The module must map a "
            "float batch of observations to Q [batch, actions]."
        ) from error


def private_copy(module: Any, dtype: torch.dtype = torch.float32) -> nn.Module:
    """A copy on the CPU, in eval mode, with no gradients."""
    if not isinstance(module, nn.Module):
        raise BadInput(f"it is a {type(module).__name__}, not a path or a torch.nn.Module.")
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif hasattr(module, "_orig_mod"):  # torch.compile's wrapper
            module = module._orig_mod
        else:
            break
    # deepcopy would copy on the device, and refuses tensors that belong to a graph.
    copies: dict[int, Any] = {}
    held = [value for part in module.modules() for value in vars(part).values()]
    for value in (*module.parameters(), *module.buffers(), *held):
        if isinstance(value, torch.device):
            copies[id(value)] = torch.device("cpu")
        elif isinstance(value, Tensor):
            kind = dtype if value.is_floating_point() else value.dtype
            tensor = value.detach().to("cpu", kind, copy=True)
            is_parameter = isinstance(value, nn.Parameter)
            copies[id(value)] = nn.Parameter(tensor, False) if is_parameter else tensor
    with users_code("copying the module"):
        duplicate: nn.Module = copy.deepcopy(module, copies)
        duplicate.eval()
    return duplicate


def example_inputs(observation: Observation, count: int = 8) -> list[Tensor]:
    """Batches of one. On zeros, a module may take a path that play never does."""
    generator, shape = np.random.default_rng(0), (count, 1, *observation.shape)
    values: Any
    if observation.dtype == "float32":
        scales = np.logspace(-2, 1, count).reshape(-1, *[1] * (len(shape) - 1))
        values = generator.standard_normal(shape) * scales
    else:
        values = observation.first + generator.integers(observation.one_hot or 256, size=shape)
    return list(torch.from_numpy(values.astype(observation.dtype)))


class InFloat64(TorchFunctionMode):
    """Widens what a module narrows, as with `x.float()`, so that it meets float64 weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.double() if getattr(result, "dtype", None) is torch.float32 else result


class _EachStateAlone(TorchFunctionMode):
    """A batch norm that was kept in training mode normalises each state by its own statistics.

    That is what it did when the agent acted, and torch's exporter cannot write it as it stands.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.batch_norm or not kwargs.get("training") or args[0].ndim != 4:
            return func(*args, **kwargs)
        x = args[0] - args[0].mean((2, 3), keepdim=True)
        x = x / (x.square().mean((2, 3), keepdim=True) + kwargs["eps"]).sqrt()
        weight, bias = kwargs["weight"], kwargs["bias"]
        x = x if weight is None else x * weight[:, None, None]
        return x if bias is None else x + bias[:, None, None]


class ScaledModule(nn.Module):
    """Maps observations, as the game gives them, to Q or logits [B, A], with any V beside them."""

    def __init__(self, body: UserModule, dtype: torch.dtype) -> None:
        super().__init__()
        self.module = body.module if dtype == torch.float32 else private_copy(body.module, dtype)
        self.observation, self.actions, self.dtype = body.observation, body.actions, dtype
        self.gives, self.reward_scale, self.training = body.gives, body.reward_scale, False

    def answers(self, observations: Tensor) -> list[Any]:
        with _EachStateAlone():
            given = self.module(scale_observations(observations, self.observation, self.dtype))
        # Tianshou's networks also return a hidden state, which is None.
        return [x for x in given if x is not None] if isinstance(given, tuple) else [given]

    def forward(self, observations: Tensor) -> Tensor:
        answers = self.answers(observations)
        if self.reward_scale:  # V may come first or second
            value = answers.pop(0 if is_value(answers[0]) else 1).reshape(-1, 1)
        q = answers[0] if len(answers) == 1 else tuple(answers)
        q = q.logits if isinstance(q, Categorical) else q
        if not isinstance(q, Tensor) or not q.is_floating_point() or q.shape[1:] != (self.actions,):
            found = f"{q.dtype} {list(q.shape)}" if isinstance(q, Tensor) else type(q).__name__
            raise BadInput(
                f"its module returns {found}, not Q [batch, {self.actions}]. Check --env, or "
                "have forward return one Q-value or logit for each action."
            )
        q = q.to(self.dtype)
        q = q.clamp(min=_LEAST_PROBABILITY).log() if self.gives == "probabilities" else q
        return torch.cat([q, value * self.reward_scale], dim=1) if self.reward_scale else q


def is_value(answer: Any) -> bool:
    return (
        isinstance(answer, Tensor) and answer.is_floating_point() and answer.shape[1:] in ((), (1,))
    )
