"""The gap, end to end, for a table of Q whose error is known."""

import duckdb
import numpy as np
import pytest

import evalsvc
from evalsvc.spec.agent import TrainingFacts, Weights
from evalsvc.spec.network import Layer, Network, Observation
from tests.evaluation.corridor import (
    LIFE_STEPS,
    LIMIT,
    LIVES,
    REWARD,
    BreaksPastTheLimit,
    Corridor,
    TimeLimited,
    TruncatesItself,
)
from tests.support import save_checkpoint

GAMMA, BIAS, LENGTH = 0.5, 0.25, LIFE_STEPS * LIVES
HIDDEN = 7  # 0.5 ** 7 is the first power under 0.01


def true_values(clip, life_ends):
    place = np.arange(LENGTH + 1)
    left = LIFE_STEPS - place % LIFE_STEPS if life_ends else LENGTH - place
    return (1 if clip else REWARD) * (1 - GAMMA**left) / (1 - GAMMA)


def evaluate(db, values, facts, env=Corridor, **options):
    """Action 0 is overestimated by BIAS and action 1 underestimated by 1."""
    network = Network(
        observation=Observation(shape=(), dtype="int64", one_hot=LENGTH + 1),
        actions=2,
        torso=(),
        q_stream=(Layer(units=2, activation="none"),),
    )
    arrays = {
        "q_stream.0.weight": np.float32([values, values]),
        "q_stream.0.bias": np.float32([BIAS, -1]),
    }
    path = save_checkpoint(db.parents[1] / "table.pt", Weights(network, arrays), "custom", facts)
    return evalsvc.evaluate(path, env_factory=env, episodes=2, workers=1, db=db, **options)


def facts(clip, life_ends):
    return TrainingFacts(gamma=GAMMA, reward_clip=clip, life_loss_terminal=life_ends)


@pytest.mark.parametrize(("clip", "life_ends"), [(False, False), (True, False), (False, True)])
def test_the_gap_is_in_trainings_units_and_the_score_is_raw(db, clip, life_ends):
    run = evaluate(db, true_values(clip, life_ends), facts(clip, life_ends))
    assert run.gap.mean == pytest.approx(BIAS, abs=1e-6)
    assert (run.gap.coverage, run.score.mean) == (1, REWARD * LENGTH)


def test_the_gap_pairs_the_return_with_the_executed_action(db):
    run = evaluate(db, true_values(False, False), facts(False, False), epsilon=0.5)
    with duckdb.connect(db, read_only=True) as store:
        (second,) = store.execute("SELECT avg(action) FROM states").fetchone()
    assert 0.1 < second < 0.4
    assert run.gap.mean == pytest.approx(BIAS * (1 - second) - second, abs=1e-6)


def test_a_cap_drops_the_states_whose_tail_it_hides(db):
    run = evaluate(db, true_values(False, False), facts(False, False), max_steps=30)
    kept_with = np.arange(30, HIDDEN, -1)  # steps that each kept state saw
    unseen = REWARD * (GAMMA**kept_with - GAMMA ** (kept_with + LENGTH - 30)) / (1 - GAMMA)
    assert run.gap.mean == pytest.approx(BIAS + unseen.mean(), abs=1e-6)
    assert run.gap.coverage == (30 - HIDDEN) / 30
    with duckdb.connect(db, read_only=True) as store:
        first_null = store.execute(
            "SELECT min(step) FROM states WHERE mc_return IS NULL"
        ).fetchone()
    assert first_null == (30 - HIDDEN,)


def test_a_lost_life_before_the_cap_keeps_its_states(db):
    run = evaluate(db, true_values(True, True), facts(True, True), max_steps=LIFE_STEPS + 3)
    assert run.gap.mean == pytest.approx(BIAS, abs=1e-6)
    assert run.gap.coverage == LIFE_STEPS / (LIFE_STEPS + 3)


def test_an_episode_with_no_known_return_is_played_on_past_the_limit_unscored(db):
    run = evaluate(db, true_values(False, False), facts(False, False), TimeLimited)
    unseen = REWARD * GAMMA ** (LIMIT + HIDDEN - np.arange(LIMIT)) / (1 - GAMMA)
    assert run.gap.mean == pytest.approx(BIAS + unseen.mean(), abs=1e-6)
    assert (run.gap.coverage, run.score.mean, run.steps) == (1, REWARD * LIMIT, 2 * LIMIT)
    checks = evalsvc.verify(run.run_id, db=db, env_factory=TimeLimited, workers=1).checks
    assert {check.name: check.status for check in checks}["actions"] == "ok"


@pytest.mark.parametrize("env", [TruncatesItself, BreaksPastTheLimit])
def test_where_it_cannot_go_on_the_other_episodes_count_and_the_run_says_so(db, env):
    run = evaluate(db, true_values(True, False), facts(True, False), env, max_steps=LIMIT)
    assert run.gap.mean == pytest.approx(BIAS, abs=1e-6)
    assert (run.gap.episodes_left_out, run.gap.coverage) == (1, 2 / (2 + LIMIT))


def test_facts_that_matter_and_are_not_stated_null_the_gap(db):
    run = evaluate(db, true_values(False, False), TrainingFacts(), gamma=GAMMA)
    assert run.gap.mean is None
    assert "reward_clip or life_loss_terminal" in run.gap.null_reason
    stated = {"gamma": GAMMA, "reward_clip": False, "life_loss_terminal": False}
    run = evaluate(db, true_values(False, False), TrainingFacts(), **stated)
    assert run.gap.mean == pytest.approx(BIAS, abs=1e-6)
    assert "--no-reward-clip --no-life-loss-terminal" in run.command
