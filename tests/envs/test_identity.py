import importlib
import subprocess
import sys
import threading
from argparse import Namespace
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest

from evalsvc.envs.catalog import describe_env
from evalsvc.envs.identity import STOCK_GAMES, identify, is_stock, parts_of
from evalsvc.envs.open_env import open_env
from evalsvc.spec.protocol import PlaySettings
from tests.evaluation.corridor import Corridor
from tests.support import random_checkpoint, run_cli

MODULE = """
import gymnasium as gym
from {name}_rates import rate

BONUS, MADE, NAMES = 1, [], {{"a", "b", "c"}}

class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    count, price = 0, 2

    def __init__(self, size=3):
        Shop.count += 1
        MADE.append(size)

    def step(self, action):
        from {name}_taxes import tax
        return 0, self.price * rate() + BONUS - tax() * len(NAMES), False, False, {{}}

def make(size=3):
    return Shop(size)

def by_id():
    return gym.make("{name}:Shop-v0", disable_env_checker=True)

gym.register("Shop-v0", entry_point="{name}:Shop", kwargs={{"size": 5}})
"""


def identity(factory):
    return identify(factory, parts_of(open_env(factory)))


def described(factory):
    return describe_env(PlaySettings(), None, factory).identity


def paying(*arguments, **keywords):
    return Corridor()


def closing_over(value):
    return lambda: paying(value)


def with_default(value):
    return lambda pay=value: paying(pay)


def cached(value):
    return partial(paying, cache(lambda: value))


class Factory:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def __call__(self):
        return paying(self.value)


@pytest.mark.parametrize(
    "carrying",
    [
        lambda value: partial(paying, value),
        lambda value: partial(paying, pay={"rates": [value]}),
        lambda value: partial(paying, np.r_[np.zeros(2000), value, np.zeros(2000)]),
        lambda value: partial(paying, [0.0] * 2000 + [value]),
        lambda value: partial(paying, {value, "x"}),
        lambda value: Factory(value).__call__,
        closing_over,
        with_default,
        cached,
        Factory,
    ],
)
def test_factories_of_one_name_differ_by_what_they_carry(carrying):
    assert identity(carrying(1)) == identity(carrying(1))
    assert identity(carrying(1)).arguments != identity(carrying(2)).arguments


def test_lambdas_differ_by_their_code():
    assert identity(lambda: paying(1)) == identity(lambda: paying(1))
    assert identity(lambda: paying(1)) != identity(lambda: paying(2))


def test_a_setting_that_the_factory_never_reads_is_no_part_of_it():
    def of(**settings):
        config = Namespace(**settings)
        return identity(lambda: paying(config.size))

    assert of(size=1, lr=0.1) == of(size=1, lr=0.2) != of(size=2, lr=0.1)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """Writes the modules, with one replacement, and imports them anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sources = {
        "shop": MODULE.format(name="shop"),
        "shop_rates": "def rate():\n    return 0.5\n",
        "shop_taxes": "def tax():\n    return 0.25\n",
    }

    def forget():
        gym.registry.pop("Shop-v0", None)
        for name in sources:
            sys.modules.pop(name, None)

    def write(old="", new=""):
        forget()
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
        importlib.invalidate_caches()

    yield write
    forget()


@pytest.mark.parametrize("factory", ["shop:make", "shop:by_id"])
@pytest.mark.parametrize(
    "edit",
    [("0.5", "0.6"), ("0.25", "0.3"), ("= 1, []", "= 2, []"), ("= 0, 2", "= 0, 3"), ("+ B", "- B")],
)
def test_an_edit_to_any_code_that_it_reaches_is_another_environment(shop, factory, edit):
    shop()
    before = identity(factory)
    shop(*edit)
    assert identity(factory).code != before.code


@pytest.mark.parametrize("factory", ["shop:make", "shop:by_id"])
def test_comments_counters_and_the_process_are_no_part_of_it(shop, tmp_path, factory):
    shop()
    first = described(factory)
    assert described(factory) == first
    shop("class Shop", "# A shop.\n\nclass Shop")
    script = (
        "from evalsvc.envs.catalog import *; from evalsvc.spec.protocol import *;"
        f"print(describe_env(PlaySettings(), None, {factory!r}).identity)"
    )
    other = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert other.strip() == str(first)


def test_a_value_set_after_the_import_counts(shop):
    shop()
    before = identity("shop:make")
    sys.modules["shop"].BONUS = 7
    assert identity("shop:make") != before


@pytest.mark.parametrize("file", ["shop.py", "shop_rates.py"])
def test_a_file_edited_after_the_import_counts(shop, tmp_path, file):
    shop()
    before = identity("shop:make")
    (tmp_path / file).write_text((tmp_path / file).read_text().replace("return", "return 0 or"))
    assert identity("shop:make") != before


def test_an_id_is_stock_only_as_its_library_registered_it():
    assert all(is_stock(gym.spec(env_id)) for env_id in STOCK_GAMES)
    lake = gym.spec("FrozenLake-v1")
    specs = [
        gym.envs.registration.EnvSpec(lake.id, lake.entry_point, kwargs={"is_slippery": slippery})
        for slippery in (True, False)
    ]
    assert not any(map(is_stock, specs))
    assert identity(specs[0]) != identity(specs[1])


@pytest.mark.parametrize(
    "source",
    [
        "import sys\nsys.exit()",
        "import sys\ndef make():\n    sys.exit(0)",
        "import sys, gymnasium as gym\ndef make():\n    env = gym.make('CartPole-v1')\n"
        "    env.close = sys.exit\n    return env",
    ],
)
def test_a_factory_that_exits_is_bad_input(tmp_path, db, monkeypatch, source):
    (tmp_path / "leaves.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "leaves", raising=False)
    words = ("--env-factory", "leaves:make", "--min-score", 1, "--workers", 1, "--db", db)
    result = run_cli("gate", random_checkpoint(tmp_path / "a.pt"), *words)
    assert result.exit_code == 2
    assert "SystemExit" in result.stderr


def test_what_a_factory_prints_stays_out_of_the_commands_output(capsys):
    identity(lambda: print("ready") or Corridor())
    assert tuple(capsys.readouterr()) == ("", "ready\n")
