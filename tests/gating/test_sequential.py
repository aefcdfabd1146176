"""The betting test against closed forms, and its error rates in seeded simulations."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.gate_simulation import JUST_PAST, forecasts, games, simulate, unseen_collapses
from evalsvc.gating.sequential import Claim, decide, forecast

GAMES = {game.name: game for game in games()}


def claim(low, high, *, paired=True, **settings):
    return Claim(
        score_range=(low, high),
        paired=paired,
        pass_alpha=0.05,
        fail_alpha=0.05,
        **settings,
    )


def at_least(minimum, scores, low=0, high=500, ask=decide, **settings):
    scores = np.array(scores, dtype=float)
    rule = claim(low, high, paired=False, points=-minimum, **settings)
    return ask(rule, scores, np.zeros(len(scores)))


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.parametrize("collapse", [False, True])
def test_a_candidate_just_past_the_margin_rarely_passes(name, collapse):
    assert simulate(GAMES[name], JUST_PAST, 500, collapse=collapse).passed <= 0.05


@pytest.mark.parametrize("name", GAMES)
def test_an_equal_candidate_rarely_fails_and_on_lunar_lander_mostly_passes(name):
    rates = simulate(GAMES[name], 0, 400)
    assert rates.failed <= 0.05
    assert rates.passed >= 0.8 or "LunarLander" not in name


def test_the_collapse_simulation_breaks_a_t_test():
    game, rng = GAMES["Unknown game, steady"], np.random.default_rng(0)
    differences = [np.subtract(*game.pairs(rng, 20, JUST_PAST, True)) for _ in range(500)]
    jittered = differences + rng.normal(0, 1, (500, 20))
    test = stats.ttest_1samp(jittered, -game.margin_points, axis=1, alternative="greater")
    assert (test.pvalue < 0.05).mean() > 0.2


def test_a_perfect_score_needs_few_more_episodes_than_any_valid_test():
    # An agent that scores 0 in 5% of episodes has a mean of 475, and hides for n with 0.95^n.
    fewest = math.ceil(math.log(0.05) / math.log(0.95))
    decision = at_least(475, [500] * 500)
    assert decision.outcome == "pass"
    assert fewest <= decision.episodes <= 1.2 * fewest


@pytest.mark.parametrize("budget", [1, 10, 30])
def test_a_small_budget_is_undecided_and_says_what_it_lacks(budget):
    decision = at_least(475, [500] * budget)
    assert decision.outcome == "undecided"
    more = at_least(475, [500] * budget, ask=forecast)
    assert budget + more == at_least(475, [500] * 99).episodes


@pytest.mark.parametrize("name", ["LunarLander, SB3 DQN", "Pong, DQN", "Unknown game, steady"])
def test_forecasts_come_true(name):
    assert forecasts(GAMES[name], 30, 120)[0] >= 0.85


def test_a_score_at_the_limit_promises_no_end():
    assert at_least(500, [500] * 200, ask=forecast) is None
    assert at_least(500, [500] * 200 + [499]).outcome == "fail"


def test_limits_outside_the_range_need_one_episode():
    assert (at_least(0, [0] * 9).outcome, at_least(0, [0] * 9).episodes) == ("pass", 1)
    assert (at_least(501, [500] * 9).outcome, at_least(501, [500] * 9).episodes) == ("fail", 1)


def test_a_collapse_beyond_the_range_counts_in_full():
    # Clipped to the range, these would have a mean of 490.
    assert at_least(475, ([-5000] + [500] * 49) * 10).outcome != "pass"


@given(st.integers(20, 60), st.floats(-3000, -0.01))
def test_a_score_below_the_range_never_ends_in_a_pass_on_that_range(place, collapse):
    scores = [500] * place + [collapse] + [500] * 3000
    decision, low = at_least(475, scores), at_least(475, scores).score_range[0]
    assert decision.outcome == "pass" and low < collapse
    assert decision.episodes == at_least(475, scores, low=low).episodes


def test_a_pass_rarely_rules_out_the_true_rate_of_collapse():
    passed, untrue = unseen_collapses(300)
    assert passed > 0.2 and untrue <= 0.05


@pytest.mark.parametrize(
    ("baseline", "candidate", "outcome"),
    [(-100, -105, "pass"), (-100, -115, "fail"), (100, 95, "pass"), (100, 85, "fail")],
)
def test_a_percent_margin_is_of_the_baselines_size(baseline, candidate, outcome):
    scores = [np.full(500, float(score)) for score in (candidate, baseline)]
    assert decide(claim(-200, 200, share=0.1), *scores).outcome == outcome


@pytest.mark.parametrize("mean", [-0.5, 0.0, 0.5])
def test_a_percent_margin_stays_valid_when_the_baselines_sign_is_unclear(mean):
    rng, rule = np.random.default_rng(0), claim(-21, 21, share=0.5)

    def scores(centre):
        return rng.choice([-15.0, 15.0], 500) + centre

    limit = mean - 0.5 * abs(mean)
    outcomes = [decide(rule, scores(limit), scores(mean)).outcome for _ in range(600)]
    assert max(outcomes.count("pass"), outcomes.count("fail")) <= 0.05 * 600


@pytest.mark.parametrize("population", [None, 30])
@pytest.mark.parametrize(("rare", "usual", "wrong"), [(0, 500, "pass"), (500, 0, "fail")])
def test_the_hardest_scores_are_misjudged_at_most_alpha_of_the_time(population, rare, usual, wrong):
    """Exactly, over every order of 30 episodes of which 3 are rare, or of 10 independent ones."""
    share = 0.1 if population else 0.35
    limit = share * rare + (1 - share) * usual + (1e-3 if wrong == "pass" else -1e-3)
    count, sizes = (30, [3]) if population else (10, range(11))
    chance = 0.0
    for size in sizes:
        weight = 1 / math.comb(30, 3) if population else share**size * (1 - share) ** (10 - size)
        for places in itertools.combinations(range(count), size):
            scores = [rare if place in places else usual for place in range(count)]
            chance += weight * (at_least(limit, scores, population=population).outcome == wrong)
    assert 0.01 < chance <= 0.05


def test_a_whole_population_decides_exactly_and_a_clear_one_early():
    close = at_least(475, [476] * 30, population=30)
    assert (close.outcome, close.exact) == ("pass", True)
    assert at_least(475, [476] * 12, population=30, ask=forecast) == 18
    assert at_least(475, [100] * 30, population=30).episodes < 3


@given(
    st.lists(st.tuples(st.integers(-30, 30), st.integers(-30, 30)), min_size=1, max_size=60),
    st.sampled_from([{"points": 0}, {"points": 5}, {"share": 0.2}, {"share": 1.5}]),
)
def test_later_episodes_never_change_a_decision(pairs, margin):
    candidate, baseline = np.array(pairs, dtype=float).T
    rule = claim(-21, 21, **margin)
    whole = decide(rule, candidate, baseline)
    assert decide(rule, candidate[: whole.episodes], baseline[: whole.episodes]) == whole
    assert math.isfinite(whole.pass_evidence + whole.fail_evidence)
