"""Small agents and shortcuts that tests share."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from evalsvc.cli.main import cli
from evalsvc.envs.catalog import describe_env
from evalsvc.spec.agent import TrainingFacts, Weights
from evalsvc.spec.atari import Pixels
from evalsvc.spec.network import Head, Layer, Network
from evalsvc.spec.protocol import PlaySettings

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
FACTS = TrainingFacts(gamma=0.99, reward_clip=False, life_loss_terminal=False)


def shared(name):
    """A file under ../shared/checkpoints; skips the test where that folder is absent."""
    path = SHARED / "checkpoints" / name
    if not path.exists():
        pytest.skip("needs the third-party checkpoints in ../shared, which are not distributed")
    return path


def manifest_entry(name):
    entries = json.loads(shared("manifest.json").read_text())
    return next(entry for entry in entries if entry["file"] == name)


def run_cli(*words):
    """Run a command in this process. A traceback fails the test."""
    return CliRunner().invoke(cli, [str(word) for word in words], catch_exceptions=False)


def small_network(env="CartPole-v1", *, dueling=False, head=None, noisy=False, activation="relu"):
    head = head or Head()
    info = describe_env(PlaySettings(env=env), Pixels())
    observation, actions = info.observation, len(info.action_names)
    torso = [Layer(units=13, activation=activation)]
    if info.atari:
        observation = observation.model_copy(update={"divisor": (255.0,)})
        torso.insert(0, Layer(units=4, kernel=(8, 8), stride=8, activation=activation))

    def stream(width):
        return (Layer(units=width * head.outputs_per_action, activation="none", noisy=noisy),)

    return Network(
        observation=observation,
        actions=actions,
        torso=tuple(torso),
        q_stream=stream(actions),
        value_stream=stream(1) if dueling else (),
        head=head,
    )


def random_weights(network, seed=0):
    generator = np.random.default_rng(seed)
    arrays = {}
    for name, shape in network.weight_shapes().items():
        scale = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        values = generator.standard_normal(shape) * scale
        positive = name.endswith(("running_var", "norm.weight"))
        arrays[name] = (1 + np.abs(values) if positive else values).astype(np.float32)
    return Weights(network, arrays)


def save_checkpoint(path, weights, env="CartPole-v1", training=FACTS, step=0, **play):
    from evalsvc.checkpoints.native import write_checkpoint

    write_checkpoint(
        path,
        weights,
        algorithm="dqn",
        training=training,
        play=PlaySettings(env=env, **play),
        pixels=Pixels(),
        step=step,
        seed=0,
    )
    return path


def random_checkpoint(path, env="CartPole-v1", seed=0, **network):
    """An untrained native checkpoint."""
    return save_checkpoint(path, random_weights(small_network(env, **network), seed), env)
