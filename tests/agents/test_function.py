"""A Python function as an agent, against the same function in a plain loop."""

import json
import os
import random
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest

import evalsvc
from evalsvc.api.compare import compare
from evalsvc.checkpoints.hub import fetched
from evalsvc.comparison.selection import select_best
from evalsvc.evaluation.play import episodes, play
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.reading import read_agent
from evalsvc.evaluation.record import record
from evalsvc.gating.golden import check_golden
from evalsvc.gating.inputs import read_inputs
from evalsvc.gating.run import run_gate
from evalsvc.rollout.shards import is_whole
from evalsvc.spec.gate import gate_options
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput
from tests.support import run_cli

CARTPOLE = "CartPole-v1"


def lean(observation):
    return observation[2] + observation[3] > 0


def push_left(observation):
    return 0


class Smoothed:
    """Remembers, so interleaved episodes or a shared object would change its play."""

    angle = 0.0

    def __call__(self, observation):
        self.angle = 0.9 * self.angle + observation[2]
        return int(self.angle > 0)


def plain_score(function, env, seed):
    game = gym.make(env)
    (observation, _), score, over = game.reset(seed=seed), 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = game.step(int(function(observation)))
        score, over = score + reward, terminated or truncated
    return score


def played(function, warm, seeds, **options):
    return list(episodes(prepare(fetched(function), EvaluateOptions(**options), *warm), seeds))


@pytest.mark.parametrize("given", [Smoothed(), Smoothed])
def test_what_it_remembers_ends_with_the_episode(warm, given):
    scores = [one.score for one in played(given, warm, range(6), env=CARTPOLE)]
    assert scores == [plain_score(Smoothed(), CARTPOLE, seed) for seed in range(6)]


def test_a_tuple_arrives_as_a_tuple(warm):
    def stick(hand):
        total, _, _ = hand
        return int(total < 17)

    scores = [one.score for one in played(stick, warm, range(20), env="Blackjack-v1")]
    assert scores == [plain_score(stick, "Blackjack-v1", seed) for seed in range(20)]


def test_it_answers_in_the_numbers_of_the_action_space(warm):
    def from_five():
        space = gym.spaces.Discrete(2, start=5)
        return gym.wrappers.TransformAction(gym.make(CARTPOLE), lambda action: action - 5, space)

    [episode] = played(
        lambda seen: 5 + int(seen[2] + seen[3] > 0), warm, [0], env_factory=from_five
    )
    assert episode.score == plain_score(lean, CARTPOLE, 0)


def test_its_draws_follow_the_seed_and_it_may_take_the_mask(warm):
    def wander(observation, mask):
        return random.choice(mask.nonzero()[0])

    options = {"env": "Taxi-v4", "action_mask": True, "max_steps": 20, "no_cache": True}
    together, [alone] = (played(wander, warm, seeds, **options) for seeds in (range(4), [3]))
    assert together[3].trace_sha256 == alone.trace_sha256 and len(set(alone.actions)) > 2


class Seeded:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, observation):
        return self.generator.integers(4)


def test_a_generator_of_its_own_draws_anew_for_each_seed(warm):
    generator, options = random.Random(0), {"env": "CliffWalking-v1", "max_steps": 20}
    team = {"members": [Seeded()]}
    for agent in (Seeded(), lambda _: generator.randrange(4), lambda x: team["members"][0](x)):
        first, second = played(agent, warm, [0, 1], **options)
        [again] = played(agent, warm, [1], no_cache=True, **options)
        assert first.trace_sha256 != second.trace_sha256 == again.trace_sha256


@pytest.mark.parametrize("answer", [2, 0.5, None])
def test_an_answer_that_is_no_action_is_refused(warm, answer):
    with pytest.raises(BadInput, match="a whole number from 0 to 1"):
        played(lambda _: answer, warm, [0], env=CARTPOLE)


def test_its_identity_is_its_content(warm):
    def threshold(limit):
        return fetched(lambda observation: int(observation[2] > limit))

    options = EvaluateOptions(env=CARTPOLE)
    first, same, other = (prepare(threshold(x), options, *warm).model for x in (0, 0, 1))
    assert first.sha256 == same.sha256 != other.sha256


def test_evaluate_verify_compare_and_gate(db):
    options = {"env": CARTPOLE, "db": db, "workers": 1, "max_steps": 40, "episodes": 4}
    run = evalsvc.evaluate(lean, **options)
    assert (run.score.mean, run.gap.mean, run.reproducible) == (40, None, True)
    assert "max_abs_error" not in run.metrics()
    assert evalsvc.verify(run.run_id, db=db, workers=1).mismatch is None
    assert compare([push_left, run.run_id], **options).score_difference.value > 25
    words = ("--env", CARTPOLE, "--db", db, "--workers", 1, "--max-steps", 40)
    gate = run_cli(
        "gate", f"{__name__}:push_left", "--baseline", f"{__name__}:lean", "--max-drop", 5, *words
    )
    assert gate.exit_code == 1, gate.output
    assert run_cli("gate", f"{__name__}:lean", "--max-error", 1, *words).exit_code == 2


def test_a_path_never_names_code(warm, tmp_path):
    """Paths are what files and requests give."""
    with pytest.raises(BadInput, match="no such file"):
        prepare(type(tmp_path)("os:getpid"), EvaluateOptions(env=CARTPOLE), *warm)


def test_a_function_whose_weights_changed_is_not_its_own_baseline(warm, tmp_path):
    (file := tmp_path / "sign.txt").write_text("1")

    def signed(observation):
        return int(float(file.read_text()) * (observation[2] + observation[3]) > 0)

    options = {"env": CARTPOLE, "max_steps": 40}
    run = record(prepare(fetched(signed), EvaluateOptions(**options), *warm), range(20), warm[0])
    file.write_text("-1")
    rules = gate_options(None, options | {"baseline": run.run_id, "max_drop": 5})
    assert run_gate(fetched(signed), rules, *warm).outcome == "fail"


def test_a_golden_states_history_reaches_its_memory(warm, tmp_path):
    row = {"history": [[0, 0, 0.2, 0]], "observation": [0, 0, -0.1, 0], "forbidden": 1}
    (file := tmp_path / "golden.json").write_text(json.dumps([row]))
    candidate = prepare(fetched(Smoothed), EvaluateOptions(env=CARTPOLE), *warm)
    assert check_golden(file, candidate).result.outcome == "fail"


SHARED = random.Random(0)


class Sharing:
    def __call__(self, observation):
        return SHARED.randrange(4)


def test_a_generator_is_reseeded_however_deep_it_lies(warm):
    env, options = gym.make("CliffWalking-v1"), {"env": "CliffWalking-v1", "max_steps": 20}
    env.action_space.seed(42)
    team = [[[[env]]]]
    for agent in (lambda _: team[0][0][0][0].action_space.sample(), Sharing()):
        first, second = played(agent, warm, [0, 1], **options)
        [again] = played(agent, warm, [1], no_cache=True, **options)
        assert first.trace_sha256 != second.trace_sha256 == again.trace_sha256


def test_a_stored_function_that_draws_gives_no_exact_verdict(warm, tmp_path):
    options = {"env": "CliffWalking-v1", "max_steps": 10}
    run = record(prepare(fetched(Seeded()), EvaluateOptions(**options), *warm), range(40), warm[0])
    np.save(table := tmp_path / "up.npy", np.eye(4)[[0] * 48])
    rules = options | {"baseline": run.run_id, "max_drop": 1, "assume": "standard"}
    [rule] = run_gate(table, gate_options(None, rules), *warm).rules
    assert (rule.test.method, rule.test.possible_episodes) == ("betting", None)


BESIDE = """
from pathlib import Path

def act(observation):
    sign = float(Path(__file__).with_suffix(".txt").read_text())
    return int(sign * (observation[2] + observation[3]) > 0)
"""


def test_equal_code_with_other_weights_is_another_agent(warm, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    agents = []
    for name, sign in (("beside_bad", "-1"), ("beside_good", "1")):
        (tmp_path / f"{name}.py").write_text(BESIDE)
        (tmp_path / f"{name}.txt").write_text(sign)
        cloudpickle.register_pickle_by_value(module := import_module(name))  # workers are warm
        agents.append(fetched(module.act))
    options = {"env": CARTPOLE, "max_steps": 40}
    rules = gate_options(None, options | {"baseline": agents[1], "max_drop": 5})
    assert run_gate(agents[0], rules, *warm).outcome == "fail"
    found = select_best(agents, EvaluateOptions(episodes=3, **options), *warm)
    assert Path(found.winner) == agents[1]


def test_an_edit_of_its_weights_counts_though_a_sample_misses_it(warm, tmp_path):
    (file := tmp_path / "spare.txt").write_text("1")
    options = EvaluateOptions(env=CARTPOLE, episodes=2)
    agent = fetched(lambda _: len(file.read_text()) % 2)
    record(prepare(agent, options, *warm), options.seeds, warm[0])
    assert prepare(agent, options, *warm).costs.repeats
    file.write_text("2")
    assert not prepare(agent, options, *warm).costs.repeats


def test_its_finished_episodes_outlast_a_failure(warm):
    last = gym.make(CARTPOLE).reset(seed=5)[0]
    agent = fetched(lambda observation: 0 // int((observation != last).any()))
    prepared = prepare(agent, EvaluateOptions(env=CARTPOLE), *warm)
    with pytest.raises(BadInput, match="ZeroDivisionError"):
        play(prepared, range(6))
    assert is_whole(prepared.folder, 5 - warm[1].workers)


class Fine(gym.Env):
    """Float32 holds neither of its numbers."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        price=gym.spaces.Box(0, 1, (1,), np.float64), count=gym.spaces.Box(0, 2**40, (1,), np.int64)
    )

    def reset(self, *, seed=None, options=None):
        return {"price": np.array([0.1]), "count": np.array([2**24 + 1])}, {}

    def step(self, action):
        return self.reset()[0], float(action), True, False, {}


def only(key):
    return gym.wrappers.TransformObservation(Fine(), lambda x: x[key], Fine.observation_space[key])


@pytest.mark.parametrize(
    ("factory", "function", "state"),
    [
        (lambda: only("price"), lambda x: {0.1: 1}[x.item()], [0.1]),
        (lambda: only("count"), lambda x: x[0] & 1, [2**24 + 1]),
        (
            Fine,
            lambda x: x["count"][0] & (x["price"].item() == 0.1),
            {"price": [0.1], "count": [2**24 + 1]},
        ),
    ],
)
def test_it_sees_the_environments_own_values(warm, tmp_path, factory, function, state):
    prepared = prepare(fetched(function), EvaluateOptions(env_factory=factory), *warm)
    assert record(prepared, range(2), warm[0]).score.mean == 1
    (file := tmp_path / "golden.json").write_text(
        json.dumps([{"observation": state, "expected": 1}])
    )
    assert check_golden(file, prepared).result.outcome == "pass"


def test_a_hang_or_a_crash_is_blamed_on_it(warm, tmp_path):
    options = EvaluateOptions(env=CARTPOLE, step_timeout=0.5)
    hanging = prepare(fetched(lambda _: time.sleep(30)), options, *warm)
    with pytest.raises(BadInput, match=r"agent took over 0\.5 s .* step 0 .* seed 7"):
        play(hanging, [7])
    (file := tmp_path / "golden.json").write_text('[{"observation": [0, 0, 0, 0], "expected": 1}]')
    with pytest.raises(BadInput, match="agent took over"):
        check_golden(file, hanging)
    with pytest.raises(BadInput, match="agent ended its process"):
        played(lambda _: os.abort(), warm, [0], env=CARTPOLE)


def test_an_edit_of_a_baselines_weights_ends_its_verdicts(warm, tmp_path):
    (file := tmp_path / "spare.txt").write_text("1")
    np.save(table := tmp_path / "up.npy", np.eye(4)[[0] * 48])
    baseline = fetched(lambda _: len(file.read_text()))
    options = {"env": "CliffWalking-v1", "max_steps": 3, "assume": "standard", "episodes": 4}
    rules = gate_options(None, options | {"baseline": baseline, "max_drop": 1})
    verdict = run_gate(table, rules, *warm)
    assert read_inputs(table, rules, *warm).gave(verdict, warm[0])
    file.write_text("2")
    assert not read_inputs(table, rules, *warm).gave(verdict, warm[0])


def test_an_edited_function_is_given_no_churn(warm, monkeypatch):
    for step, edited in enumerate((lean, push_left), 1):
        monkeypatch.setattr("evalsvc.checkpoints.functions._given", {"rules:act": edited})
        options = EvaluateOptions(env=CARTPOLE, max_steps=5, step=step, diagnostics=True)
        run = record(prepare(Path("rules:act"), options, *warm), range(2), warm[0])
    assert run.diagnostics.churn is None


def test_a_hang_as_its_module_loads_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "sleepy.py").write_text("import time\ntime.sleep(30)\nact = len")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=r"agent took over 0\.5 s .* loaded"):
        read_agent(fetched("sleepy:act"), EvaluateOptions(env=CARTPOLE, step_timeout=0.5))


class SeedsItself:
    def __init__(self):
        np.random.seed(0)

    def __call__(self, observation):
        return np.random.randint(4)


class Inherits(Sharing):
    pass


def draws_inside(observation):
    return max(SHARED.randrange(4) for _ in range(1))


def draws_from_a_module(observation):
    return THIS.SHARED.randrange(4)


THIS = sys.modules[__name__]


@pytest.mark.parametrize("agent", [SeedsItself, Inherits(), draws_inside, draws_from_a_module])
def test_the_seed_decides_its_draws_wherever_they_come_from(warm, agent):
    options = {"env": "CliffWalking-v1", "max_steps": 20, "no_cache": True}
    (first, second), [again] = (played(agent, warm, seeds, **options) for seeds in ([0, 1], [1]))
    assert first.trace_sha256 != second.trace_sha256 == again.trace_sha256


@dataclass
class Linear:
    weights: np.ndarray

    def __call__(self, observation):
        return int(self.weights @ observation > 0)


def test_objects_are_told_apart_whatever_their_equality_says():
    assert fetched(Linear(np.ones(4))) != fetched(Linear(np.zeros(4)))


def test_a_spec_holds_for_it(tmp_path):
    (spec := tmp_path / "spec.toml").write_text("epsilon = 0.5")
    assert read_agent(fetched(lean), EvaluateOptions(env=CARTPOLE, spec=spec)).play.epsilon == 0.5


CALLS = []


def counts_its_calls(observation):
    CALLS.append(0)
    return int(len(CALLS) > 3)


def test_state_in_its_module_is_seen_not_to_repeat(warm):
    options = EvaluateOptions(env=CARTPOLE, max_steps=3)
    run = record(prepare(fetched(counts_its_calls), options, *warm), range(2), warm[0])
    assert run.reproducible is False
