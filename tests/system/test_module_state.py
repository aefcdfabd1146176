"""A worker imports the user's module anew, and must get what the calling script set there."""

import sys
import threading
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import onnx
import pytest

import evalsvc
from evalsvc.checkpoints.hub import fetched
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system import module_state
from evalsvc.system.errors import BadInput
from tests.checkpoints.kit import mlp, saved

MODULE = """
import functools
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

PRICE, COSTS, config, PID = 1, {"step": 0}, SimpleNamespace(tax=0), os.getpid()
LEVEL, DEFAULTS, DATA, CLIENT = 0, {"stock": 1}, {"file": Path("a.csv")}, None
net = SimpleNamespace(weights=np.random.rand(4), calls=0)
FEES = {"card": lambda: FEE}
FEE = 0

class Rules:
    def __init__(self):
        self.rent, self.lock = 0, threading.Lock()

    def set_rent(self, rent):
        self.rent = rent

def scaled_by(rules):
    def decorate(function):
        return functools.wraps(function)(lambda: function() * rules.scale)
    return decorate

RULES, TIPS = Rules(), SimpleNamespace(scale=1)

@scaled_by(TIPS)
def tip():
    return 1

class Shop(gym.Wrapper):
    bonus, level = 0, 0

    def __init__(self, env, settings=DEFAULTS):
        super().__init__(env)
        self.settings = settings

    @classmethod
    def set_level(cls, level):
        cls.level = level

    def step(self, action):
        global LEVEL
        observation, reward, _, _, info = self.env.step(action)
        if reward > 1:
            LEVEL += 1
        terms = [PRICE, COSTS["step"], config.tax, self.bonus, self.level, self.settings["stock"]]
        terms += [len(str(DATA["file"])), LEVEL, RULES.rent, tip(), FEES["card"](), bool(CLIENT)]
        return observation, sum(terms) + action + (PID != os.getpid()), True, False, info

def make():
    return Shop(gym.make("CartPole-v1"))

def learned(observation):
    net.calls += 1
    return int(net.weights.sum() < 0)

DRAWN, _ready = int.from_bytes(os.urandom(4)), False

def paying(amount):
    return gym.wrappers.TransformReward(gym.make("CartPole-v1", max_episode_steps=1), amount)

def make_drawn():
    return paying(lambda _: DRAWN)

def make_set_up():
    global _ready, PRICE
    if not _ready:
        gym.shop_fee, PRICE, _ready = 10, 1, True
    return paying(lambda _: getattr(gym, "shop_fee", 0) + PRICE)
"""
SESSION = """
import onnxruntime

def load(name):
    return onnxruntime.InferenceSession(str(Path(__file__).with_name(name)))

agent = SimpleNamespace(session=load("0.onnx"), calls=0)

def act(observation):
    return int(agent.session.run(None, {})[0])
"""


@pytest.fixture
def module(tmp_path, monkeypatch, warm):
    """Each test has a module of its own, which the warm worker can import too."""
    name = f"shop_{id(tmp_path)}_{tmp_path.name}"

    def imported(text, folder=tmp_path):
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(folder)
        warm[1].run(lambda: sys.path.append(str(folder)), 60)
        return import_module(name)

    yield imported
    del sys.modules[name]


@pytest.fixture
def shop(module):
    return module(MODULE)


def played(warm, agent=lambda _: 0, **options):
    ready = prepare(fetched(agent), EvaluateOptions(**options), *warm)
    return next(iter(episodes(ready, [0]))).score


def by_the_caller(shop, action=0):
    (env := shop.make()).reset()
    return env.step(action)[1]


def test_workers_play_what_the_script_has_changed(warm, shop):
    changes = ["PRICE = 2", "COSTS['step'] = 2", "config.tax = 2", "Shop.bonus = 2", "LEVEL = 2"]
    changes += ["Shop.set_level(2)", "RULES.set_rent(2)", "DEFAULTS['stock'] = 2", "FEE = 2"]
    changes += ["DATA['file'] = Path('bb.csv')", "TIPS.scale = 2", "tip = lambda: 5", "PRICE = 1"]
    for change in changes:
        before = by_the_caller(shop)
        exec(change, vars(shop))
        assert played(warm, env_factory=shop.make) == by_the_caller(shop) != before, change


def test_a_factory_may_set_it(warm, shop):
    def make():
        shop.PRICE = 2
        return shop.Shop(gym.make("CartPole-v1"))

    make()
    assert played(warm, env_factory=make) == by_the_caller(shop)


def test_a_function_plays_by_the_values_that_it_has(warm, shop):
    for sign in (1, -1):
        shop.net.weights *= sign
        action = shop.learned(None)
        assert played(warm, shop.learned, env_factory=shop.make) == by_the_caller(shop, action)


def test_an_installed_environment_gets_them_too(warm, module, tmp_path):
    shop = module(MODULE, tmp_path / "site-packages")
    shop.PRICE = 2
    assert played(warm, env_factory=shop.make) == by_the_caller(shop)


def test_a_factory_makes_an_id_as_the_script_has_registered_it(warm, module, monkeypatch):
    monkeypatch.setitem(gym.registry, "Short-v0", None)
    del gym.registry["Short-v0"]
    entry = gym.spec("CartPole-v1").entry_point
    shop = module(
        f"import gymnasium as gym; gym.register('Short-v0', {entry!r}, max_episode_steps=2)\n"
        "def make(): return gym.make('Short-v0')"
    )
    gym.spec("Short-v0").max_episode_steps = 3
    assert played(warm, env_factory=shop.make) == 3


def test_a_number_that_is_drawn_at_import_can_be_set(warm, shop):
    shop.DRAWN = 7
    assert played(warm, env_factory=shop.make_drawn) == 7


def test_a_flag_does_not_keep_a_worker_from_setting_up(warm, shop):
    shop.make_set_up()
    del gym.shop_fee
    shop.PRICE = 2
    assert played(warm, env_factory=shop.make_set_up) == 12


def test_a_worker_does_not_keep_a_model_that_the_script_has_replaced(warm, module, tmp_path):
    for action in (0, 1):
        graph = f"g () => (int64 y) {{ y = Constant <value_int = {action}> () }}"
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
        onnx.save(model, tmp_path / f"{action}.onnx")
    shop = module(MODULE + SESSION)
    shop.agent.calls = 1
    assert played(warm, shop.act, env_factory=shop.make) == by_the_caller(shop)
    shop.agent.session = shop.load("1.onnx")
    with pytest.raises(BadInput, match=f"{shop.__name__}.agent "):
        played(warm, shop.act, env_factory=shop.make)


def test_what_cannot_be_sent_is_refused(warm, shop):
    shop.CLIENT = threading.Lock()
    with pytest.raises(BadInput, match=f"{shop.__name__}.CLIENT "):
        played(warm, env_factory=shop.make)


def test_the_callback_plays_the_values_of_the_training_process(shop, db, monkeypatch):
    from stable_baselines3 import DQN

    from evalsvc.integrations.sb3 import EvalCallback

    entry = f"{shop.__name__}:make"
    monkeypatch.setitem(gym.registry, "Shop-v0", gym.envs.registration.EnvSpec("Shop-v0", entry))
    with Path(shop.__file__).open("a") as file:
        file.write(f"gym.register('Shop-v0', {entry!r})")
    shop.PRICE, name = 20, f"{shop.__name__}:Shop-v0"
    callback = EvalCallback(lambda: gym.make(name), None, None, 1, 1, db=db, workers=1)
    DQN("MlpPolicy", shop.make(), buffer_size=8).learn(1, callback)
    assert callback.last_mean_reward - by_the_caller(shop) in (0, 1)


def test_another_script_verifies_a_run_under_the_same_values(shop, db, tmp_path, monkeypatch):
    shop.DRAWN, file = 7, saved(tmp_path, mlp(4, 2).state_dict())
    given = {"env_factory": shop.make_drawn, "db": db, "workers": 1}
    run = evalsvc.evaluate(file, assume="standard", episodes=1, **given)
    file.unlink()
    monkeypatch.setattr(module_state, "_changed", set())
    assert "mismatch" not in {one.status for one in evalsvc.verify(run.run_id, **given).checks}
