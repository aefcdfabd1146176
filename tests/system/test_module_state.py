"""A worker imports the user's module anew, so it lacks what the calling script set there."""

import sys
from importlib import import_module

import gymnasium as gym
import pytest

from evalsvc.checkpoints.hub import fetched
from evalsvc.evaluation.prepare import prepare
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput

MODULE = """
import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

PRICE, COSTS, config, PID = 1, {"step": 0}, SimpleNamespace(tax=0), os.getpid()
STEPS, SEEN, COUNTS = 0, [], {"steps": 0}
net = SimpleNamespace(weights=np.random.rand(4))

@dataclass
class Rules:
    rent: int = 0

class Tally:
    def __init__(self):
        self.total = 0

    def add(self):
        self.total += 1

RULES, TALLY, start = Rules(), Tally(), SimpleNamespace(budget=9)
DEFAULTS, DATA = {"stock": 1}, {"file": Path("a.csv")}

class Shop(gym.Wrapper):
    bonus, made, level = 0, 0, 0

    def __init__(self, env, settings=DEFAULTS):
        super().__init__(env)
        self.rules, self.settings, self.data = RULES, settings, DATA
        self.budget = start.budget

    @classmethod
    def set_level(cls, level):
        cls.level = level

    def step(self, action):
        self.budget -= 1
        TALLY.add()
        global STEPS
        STEPS += 1
        Shop.made += 1
        self.tax = config.tax
        COUNTS["steps"] += 1
        SEEN.append(PID)
        observation, _, *rest = self.env.step(action)
        return observation, PRICE - COSTS["step"] - config.tax + self.bonus, *rest

def make():
    return Shop(gym.make("CartPole-v1"))

def act(observation):
    return int(observation[2] > PRICE)

def learned(observation):
    return int(getattr(net, "weights") @ observation > 0)
"""


@pytest.fixture
def shop(tmp_path, monkeypatch, warm):
    """Each test has a module of its own, which the warm worker can import too."""
    name = f"shop_{id(tmp_path)}_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    warm[1].run(lambda: sys.path.append(str(tmp_path)), 60)
    yield import_module(name)
    del sys.modules[name]


def prepared(warm, agent=lambda _: 0, **options):
    return prepare(fetched(agent), EvaluateOptions(**options), *warm)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("PRICE = 2", "PRICE"),
        ("COSTS['step'] = 2", "COSTS"),
        ("config.tax = 2", "config.tax"),
        ("Shop.bonus = 2", "Shop.bonus"),
        ("Shop.set_level(2)", "Shop.level"),
        ("RULES.rent = 2", "RULES.rent"),
        ("start.budget = 2", "start.budget"),
        ("DEFAULTS['stock'] = 2", "DEFAULTS"),
        ("DATA['file'] = Path('b.csv')", "DATA"),
    ],
)
def test_an_environment_with_a_changed_setting_is_refused(warm, shop, change, named):
    exec(change, vars(shop))
    with pytest.raises(BadInput, match=f"{shop.__name__}.{named} "):
        prepared(warm, env_factory=shop.make)


def test_what_it_changes_itself_is_no_setting(warm, shop):
    (env := shop.make()).reset()
    env.step(0)
    prepared(warm, env_factory=shop.make)


def test_a_factory_may_set_it(warm, shop):
    def make():
        shop.PRICE = 2
        return shop.Shop(gym.make("CartPole-v1"))

    make()
    prepared(warm, env_factory=make)


def test_a_function_with_changed_values_is_refused(warm, shop):
    prepared(warm, shop.act, env="CartPole-v1")
    shop.PRICE = 2
    for agent, named in ((shop.act, "PRICE"), (lambda seen: shop.learned(seen), "net")):
        with pytest.raises(BadInput, match=f"{shop.__name__}.{named} "):
            prepared(warm, agent, env="CartPole-v1")


def test_the_callback_looks_in_the_training_process(shop, db):
    from stable_baselines3 import DQN

    from evalsvc.integrations.sb3 import EvalCallback

    shop.PRICE = 2
    with pytest.raises(BadInput, match="PRICE"):
        DQN("MlpPolicy", shop.make(), buffer_size=8).learn(1, EvalCallback(db=db, workers=1))
