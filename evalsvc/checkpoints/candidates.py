"""The readings of a file that are worth trying when nobody remembers the right one."""

from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any

from evalsvc.checkpoints.observation import bounds, is_image
from evalsvc.checkpoints.reading import Undecided, either
from evalsvc.spec.agent import Agent, Weights
from evalsvc.spec.environment import EnvInfo
from evalsvc.system.errors import BadInput

Settings = dict[str, Any]
Make = Callable[[Settings], Agent]

MAX_STRUCTURES = 12
ACTIVATIONS = ("leaky_relu", "tanh", "elu", "selu", "gelu", "silu")


def structures(make: Make) -> list[tuple[Settings, Agent]]:
    """Each way to settle what the reader refuses to guess. Raises if there is none."""
    found = list(islice(_settle(make, {}), MAX_STRUCTURES))
    return found or [({}, make({}))]


def _settle(make: Make, settings: Settings) -> Iterator[tuple[Settings, Agent]]:
    try:
        agent = make(settings)
    except Undecided as undecided:
        for choice in undecided.choices[:MAX_STRUCTURES]:
            if not choice.keys() & settings.keys():
                yield from _settle(make, settings | choice)
    except BadInput:
        return
    else:
        yield settings, agent


def open_keys(agent: Agent, env: EnvInfo, stated: set[str]) -> dict[str, list[Any]]:
    """What standard assumes of this agent, each with the other values that people use."""
    others: dict[str, list[Any]] = {}
    if isinstance(agent.body, Weights):
        network = agent.body.network
        others["activation"] = list(ACTIVATIONS)
        if network.head.outputs_per_action > 1:
            others["order"] = ["quantile_major"]
        if network.memory_size:
            others["cell_activation"] = ["relu"]
        if network.takes_previous:
            others["previous_reward"] = ["clip", "tanh"]
        if network.dueling:
            others["centring"] = ["max", "none"]
    if is_image(env.observation):
        others["scaling"] = ["none", "symmetric"] if agent.observation.divisor != (1,) else []
    elif bounds(env):
        others["scaling"] = ["minmax", "symmetric"]
    if env.atari:
        others["pixels"] = ["sb3", "tianshou", "cleanrl", "dopamine"]
    stated = stated | ({"scaling"} if stated & {"offset", "divisor"} else set())
    return {key: values for key, values in others.items() if values and key not in stated}


def variations(others: dict[str, list[Any]], keys: tuple[str, ...]) -> list[Settings]:
    """Every combination of `keys`, standard first."""
    axes = [[{}, *either(key, *others[key])] for key in keys if key in others]
    return [{k: v for part in parts for k, v in part.items()} for parts in product(*axes)]
