import gymnasium as gym
import numpy as np
import pytest
from evalsvc_trainer.plan import make_plan
from evalsvc_trainer.tabular import tabular_method
from evalsvc_trainer.training import train
from gymnasium.utils.env_checker import check_env

import evalsvc
from evalsvc.envs.tabular import PROBLEMS, register
from evalsvc.store.store import Store

BIAS, ROULETTE, GRID, _ = PROBLEMS


@pytest.mark.parametrize("env_id", PROBLEMS)
def test_each_problem_is_a_proper_gymnasium_env(env_id):
    register()
    check_env(gym.make(env_id).unwrapped, skip_render_check=True)


def test_optimal_values_match_their_closed_forms():
    np.testing.assert_allclose(PROBLEMS[BIAS]().optimal_q(1)[:2], [[0, -0.1] * 5, [-0.1] * 10])
    np.testing.assert_allclose(PROBLEMS[ROULETTE]().optimal_q(0.95)[0], [0] + [-2 / 38] * 170)
    distance = np.array([4, 3, 2, 3, 2, 1, 2, 1, 0])
    values = 5 * 0.95**distance - (1 - 0.95**distance) / 0.05
    np.testing.assert_allclose(PROBLEMS[GRID]().optimal_q(0.95)[:9].max(axis=1), values)


def learned_tables(algo, seeds, **settings):
    for seed in range(seeds):
        plan = make_plan({"env": BIAS, "algo": algo, "seed": seed} | settings)
        with tabular_method(plan.settings, plan.protocol, plan.info) as learner:
            step = 0
            while step < plan.settings.steps:
                step = learner.play_round(step, plan.settings.steps).end
        yield learner.weights().arrays["q_stream.0.weight"].T


def test_q_learning_overestimates_going_left_and_double_does_not():
    """Q(A, left) averages targets whose bias after n sweeps is 1.5388 / sqrt(n), or 0 for Double.

    The first target of each table is the initial 0, which is 0.1 too high.
    """
    sweeps, seeds = 30, 200
    single, double = (
        np.array([float(table[0, 1]) + 0.1 for table in learned_tables(algo, seeds, steps=sweeps)])
        for algo in ("q-learning", "double-q-learning")
    )
    expected = (0.1 + (1.5388 / np.sqrt(np.arange(1, sweeps))).sum()) / sweeps
    assert single.mean() == pytest.approx(expected, abs=3 * single.std() / seeds**0.5)
    assert single.min() > 0
    assert abs(double.mean()) < 3 * double.std() / seeds**0.5 < expected / 5


def test_a_table_is_evaluated_with_its_gap_beside_the_exact_one(tmp_path, db):
    training = train(tmp_path / "run", env=BIAS, algo="q-learning", steps=20, db=db)
    path = training.checkpoints[-1].path
    run = evalsvc.evaluate(path, epsilon=1, episodes=300, workers=1, db=db)
    states = Store(db).states(run.run_id)
    believed = np.asarray(states["q"])[np.arange(run.steps), states["action"]]
    went_right = (states["step"] == 0) & (states["action"] % 2 == 0)
    assert run.gap.exact == pytest.approx((believed - np.where(went_right, 0, -0.1)).mean())
    assert run.gap.ci_low < run.gap.exact < run.gap.ci_high
