"""Plain state dicts for benchmarks, which both evalsvc and the peers can read."""

import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.timing import ROOT, SHARED
from evalsvc.checkpoints.formats.detect import read_bytes, read_contents
from evalsvc.envs.catalog import describe_env
from evalsvc.envs.make import make_game
from evalsvc.envs.protocols import resolve_protocol
from evalsvc.spec.atari import Pixels
from evalsvc.spec.protocol import PlaySettings

SIZES = {"small": ((16, 32), 256), "Nature": ((32, 64, 64), 512), "wide": ((32, 64, 64), 2048)}
"""Convolution channels and hidden units: 0.7, 1.7 and 6.5 million parameters."""
KERNELS_AND_STRIDES = ((8, 4), (4, 2), (3, 1))
BREAKOUT_ACTIONS, MOST_NOISE = 4, 0.2


def untrained_atari(path: Path, env: str, size: str, seed: int = 0) -> Path:
    """Its Q is centred on real states, so that it moves about rather than holding one action."""
    torch.manual_seed(seed)
    play, (channels, hidden) = PlaySettings(env=env), SIZES[size]
    actions = len(describe_env(play, Pixels()).action_names)
    layers: list[nn.Module] = []
    for inputs, outputs, shape in zip((4, *channels), channels, KERNELS_AND_STRIDES, strict=False):
        layers += [nn.Conv2d(inputs, outputs, *shape), nn.ReLU()]
    head = nn.Linear(hidden, actions)
    network = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(hidden), nn.ReLU(), head)
    game, states = make_game(resolve_protocol(play, Pixels())), []
    game.reset(seed)
    for action in np.random.default_rng(seed).integers(actions, size=200).tolist():
        states.append(game.observation.copy())
        if game.step(action)[1]:
            break
    with torch.no_grad():
        head.bias -= network(torch.tensor(np.array(states)) / 255).mean(dim=0)
    torch.save(network.state_dict(), path)
    return path


def noisy_breakouts(folder: Path, count: int) -> Path:
    """Checkpoints that differ in strength: the Breakout agent, with seeded noise on its weights.

    The noise is up to `MOST_NOISE` times each tensor's own spread, in no order.
    """
    folder.mkdir()
    native = torch.load(ROOT / "evidence/breakout.pt", weights_only=True)["weights"]
    names = [f"{layer}.{part}" for layer in (0, 2, 5, 7) for part in ("weight", "bias")]
    weights = dict(zip(names, native.values(), strict=True))  # as in an `nn.Sequential`
    for name in names[-2:]:  # Q is the mean of an action's quantiles, which is linear
        weights[name] = weights[name].unflatten(0, (BREAKOUT_ACTIONS, -1)).mean(dim=1)
    torch.manual_seed(0)
    for number, noise in enumerate(torch.linspace(0, MOST_NOISE, count)[torch.randperm(count)]):
        noisy = {name: w + noise * w.std() * torch.randn_like(w) for name, w in weights.items()}
        torch.save(noisy, folder / f"step-{number + 1}.pt")
    return folder


def trained_cartpole(path: Path) -> Path:
    """The online network of the RL Zoo's CartPole agent."""
    with zipfile.ZipFile(SHARED / "sb3/dqn/CartPole-v1_1/CartPole-v1.zip") as archive:
        state = torch.load(BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
    torch.save({name: state[name] for name in state if name.startswith("q_net.")}, path)
    return path


def trained_lander(path: Path) -> Path:
    """Saved again, since torch no longer reads its old format safely."""
    old = SHARED / "torch/udacity_dqn_lunarlander.pth"
    state = read_contents(read_bytes(old), old).body
    torch.save({name: torch.tensor(array) for name, array in state.items()}, path)
    return path
