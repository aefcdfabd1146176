"""The user's own `nn.Module`: built by a factory and filled from a file, or live."""

import hashlib
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.overrides import TorchFunctionMode

from evalsvc.checkpoints.contents import Contents, OnnxModel
from evalsvc.checkpoints.matching import match_arrays
from evalsvc.checkpoints.observation import is_image, scaled_observation
from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.layers import as_float32
from evalsvc.checkpoints.structure.names import words
from evalsvc.networks.parts import TakesParts
from evalsvc.networks.q_network import scale_observations
from evalsvc.networks.user import ScaledModule, example_inputs, is_value, private_copy, users_code
from evalsvc.spec.agent import Described, UserModule
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Observation
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code, code_name, load_code

_LARGEST_SCALED = 16
"""White reaches a layer as 1 to 5 under the usual scalings."""


def build_module(code: Code, contents: Contents, env: EnvInfo, reading: Reading) -> UserModule:
    if isinstance(contents.body, OnnxModel):
        raise BadInput("an ONNX file is its own network. Leave out --model.")
    tree = contents.body.arrays if isinstance(contents.body, Described) else contents.body
    with users_code(code_name(code)):
        factory = load_code(code)
        built = factory if isinstance(factory, nn.Module) else factory(**_arguments(factory, env))
    module = private_copy(built)
    wanted = {key: x for key, x in module.state_dict().items() if isinstance(x, Tensor)}
    shapes = {key: tuple(x.shape) for key, x in wanted.items()}
    arrays = match_arrays(shapes, tree, env.observation.shape, reading)
    for key, array in arrays.items():
        # Buffers may hold anything; the check of Q below catches those that matter.
        wanted[key].copy_(torch.tensor(np.array(array, np.float64)))
    return adopt_module(module, env, reading)


def adopt_module(module: Any, env: EnvInfo, reading: Reading) -> UserModule:
    """A checked copy, so that `module` keeps its mode, device and type."""
    module = private_copy(module)
    for name, parameter in module.named_parameters():
        as_float32(name, parameter.detach().numpy())
    tables = (part for part in module.modules() if isinstance(part, nn.Embedding))
    if any(table.num_embeddings == env.observation.one_hot for table in tables):
        module = _TakesIndex(module)
    if env.observation.parts and _takes_parts(module, env.observation):
        module = _with_parts(module, env.observation, reading)
        env = replace(env, observation=_packed(env.observation))
    self_scaling = _takes_raw_pixels(module, env.observation, env.observation)
    observation = scaled_observation(env, reading, self_scaling=self_scaling)
    body = _with_its_head(UserModule(module, observation, len(env.action_names)), reading)
    scaled, examples = ScaledModule(body, torch.float32), example_inputs(observation)
    with users_code("its module"), torch.no_grad():
        first, second = (scaled(examples[0]) for _ in range(2))
        paths = {_values_read(scaled, example) for example in examples}
    if not first.isfinite().all():
        raise BadInput("its module gives NaN or infinite Q. Evaluate an earlier checkpoint.")
    if not torch.equal(first, second):
        raise BadInput(
            "its module gives two answers for one state. In eval mode, have it use mean "
            "weights and fixed taus, and keep no state between calls."
        )
    if len(paths) > 1:
        raise BadInput(
            "its module takes a Python value from the observation, as `if x.max() > 1` or "
            "`.item()` does, and an export would keep one such value for every state. Write that "
            "step with tensor operations, such as torch.where."
        )
    return body


def _with_its_head(body: UserModule, reading: Reading) -> UserModule:
    with users_code("its module"), torch.no_grad():
        answers = ScaledModule(body, torch.float32).answers(example_inputs(body.observation)[-1])
    others = [answer for answer in answers if not is_value(answer)]
    has_critic = (len(answers), len(others)) == (2, 1)
    if not (reading.head == "policy" or any(isinstance(x, Categorical) for x in others)):
        if has_critic and not reading.head:
            raise Undecided(
                "its module returns V beside a row of numbers. If those are a policy, set head = "
                '"policy" in a spec. If they are Q, have forward return Q alone.',
                either("head", "policy"),
            )
        return body
    first = others[0] if others else None
    sums_to_one = isinstance(first, Tensor) and first.min() >= 0 and abs(first.sum() - 1) < 1e-5
    scale = (reading.reward_scale or 1.0) if has_critic else None
    return replace(body, gives="probabilities" if sums_to_one else "logits", reward_scale=scale)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256(type(module).__qualname__.encode())
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        digest.update(name.encode() + tensor.detach().numpy().tobytes())
    return digest.hexdigest()


def _arguments(factory: Callable[..., Any], env: EnvInfo) -> dict[str, Any]:
    """A value for each required parameter, going by its name."""
    shape, arguments = env.observation.network_shape, dict[str, Any]()
    for name, parameter in inspect.signature(factory).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if variadic or parameter.default is not parameter.empty:
            continue
        seen = words(name)
        if seen & {"action", "actions", "act", "outputs"} and not seen & {"space"}:
            arguments[name] = len(env.action_names)
        elif "shape" in seen:
            arguments[name] = shape
        elif seen & {"obs", "observation", "observations", "state", "input", "inputs"} and (
            seen & {"n", "num", "size", "dim"}
        ):
            arguments[name] = math.prod(shape)
        else:
            raise BadInput(
                f"the factory needs {name!r}, which evalsvc cannot supply. Write one that takes "
                "no arguments, or observation_shape and actions."
            )
    return arguments


def _takes_parts(module: nn.Module, observation: Observation) -> bool:
    """One that does not run on the nested observation takes it flat."""
    try:
        with users_code("its module"), torch.no_grad():
            TakesParts(module, observation.parts)(torch.zeros(1, *observation.shape))
    except BadInput:
        return False
    return True


def _with_parts(module: nn.Module, observation: Observation, reading: Reading) -> nn.Module:
    raw = TakesParts(module, observation.parts)
    if not _images(observation) or _takes_raw_pixels(raw, observation, _packed(observation)):
        return raw
    if reading.scaling is None:
        raise Undecided(
            'its module takes a Dict with an image. In a spec, set scaling = "none" to give it '
            'pixels from 0 to 255, or scaling = "standard" to divide them by 255.',
            either("scaling", "none", "standard"),
        )
    scaled = TakesParts(module, observation.with_pixels_scaled().parts)
    return scaled if reading.scaling == "standard" else raw


def _packed(observation: Observation) -> Observation:
    return Observation(shape=observation.shape, dtype="float32")


class _TakesIndex(nn.Module):
    """Gives a module that begins with an `nn.Embedding` the index of each one-hot state."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.training = inner, False

    def forward(self, one_hot: Tensor) -> Any:
        return self.inner(one_hot.argmax(dim=1))


class _PythonValues(TorchFunctionMode):
    """Notes each value that leaves torch, which tracing would write into the graph."""

    _EXITS = frozenset({"__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy"})

    def __init__(self) -> None:
        super().__init__()
        self.values: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in self._EXITS:
            self.values.append(repr(result))
        return result


def _values_read(module: nn.Module, example: Tensor) -> tuple[str, ...]:
    with _PythonValues() as read:
        module(example)
    return tuple(read.values)


class _LayerInputs(TorchFunctionMode):
    _LAYERS = frozenset({"conv1d", "conv2d", "conv3d", "linear"})

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._LAYERS:
            self.seen.append(args[0].clone())
        return func(*args, **kwargs or {})


def _images(observation: Observation) -> list[slice]:
    parts = [part.columns for part in observation.parts if part.is_image]
    return [slice(None)] if is_image(observation) else parts


def _takes_raw_pixels(module: nn.Module, observation: Observation, taken: Observation) -> bool:
    """Whether it scales every image down itself, or answers alike at either scale."""

    def on_speckles(image: slice, white: float) -> tuple[list[Tensor], list[Tensor]]:
        given = torch.zeros(1, *observation.shape)
        speckles = np.random.default_rng(0).random(size=given[:, image].shape)
        given[:, image] = torch.from_numpy(speckles) * white
        with users_code("its module"), torch.no_grad(), _LayerInputs() as layers:
            answer = module(scale_observations(given, taken, torch.float32))
        answers = answer if isinstance(answer, tuple) else (answer,)
        numbers = (x.logits if isinstance(x, Categorical) else x for x in answers)
        return layers.seen, [x for x in numbers if isinstance(x, Tensor)]

    def takes_raw(image: slice) -> bool:
        inputs, answers = zip(*(on_speckles(image, white) for white in (0, 1, 255)), strict=True)
        for black, scaled, raw in zip(*inputs, strict=False):
            if not _is_near(scaled, raw):  # the first layer that the scale reaches
                linear = _is_near(black + 255 * (scaled - black), raw, 0.01)
                return linear and bool((raw - black).abs().max() < _LARGEST_SCALED)
        return all(map(_is_near, answers[1], answers[2]))

    return bool(images := _images(observation)) and all(map(takes_raw, images))


def _is_near(one: Tensor, other: Tensor, share: float = 1e-3) -> bool:
    return one.shape == other.shape and bool((one - other).abs().max() <= share * other.abs().max())
