"""Pairs, rankings and groups."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

from evalsvc import BadInput, compare, evaluate
from evalsvc.analysis.scores.contrast import score_difference
from evalsvc.comparison.groups import compare_groups
from evalsvc.evaluation.reading import read_agent
from evalsvc.networks.q_network import QNetwork
from evalsvc.spec.options import EvaluateOptions
from evalsvc.store.store import Store
from tests.gating.agents import GOOD, changed, shift_values, swap_actions
from tests.support import random_checkpoint, run_cli

QUICK = {"episodes": 6, "workers": 1}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")

    def lean_right(arrays):
        arrays["q_stream.1.bias"][1] += 1

    files = GOOD, changed(folder / "leaning.pt", lean_right)
    store = Store(folder / "evalsvc.duckdb")
    result = compare(files, db=store.db, **QUICK)
    return result, [store.run(side.run_id) for side in (result.first, result.second)], store


def test_the_difference_allows_for_a_pair_that_was_not_seen(pair):
    result, runs, _ = pair
    first, second = ([episode.score for episode in run.episodes] for run in runs)
    weights = np.random.default_rng(0).dirichlet(np.ones(7), 200_000)
    difference = result.score_difference
    for found, end, level in ((difference.ci_low, -500, 0.025), (difference.ci_high, 500, 0.975)):
        means = weights @ [*np.subtract(second, first), end]
        assert found == pytest.approx(np.quantile(means, level), abs=4)
    itself = score_difference(runs[0], runs[0])[0]
    assert (itself.ci_low, itself.ci_high) == (0, 0)
    wins = stats.mannwhitneyu(second, first).statistic
    assert result.probability_of_improvement == pytest.approx(wins / 36)


def test_episodes_part_where_two_torch_networks_first_disagree(pair):
    result, runs, _ = pair
    agents = [read_agent(run.checkpoint.path, EvaluateOptions()) for run in runs]
    networks, env = [QNetwork.from_weights(agent.body) for agent in agents], gym.make("CartPole-v1")
    for parting in result.partings:
        state, _ = env.reset(seed=parting.seed)
        for step in range(parting.step + 1):
            ours, theirs = (int(net(torch.tensor(state)[None]).argmax()) for net in networks)
            assert (ours != theirs) == (step == parting.step)
            state, *_ = env.step(ours)
    assert len(result.partings) == 6


def test_the_states_that_changed_most_come_first(pair):
    changed_states = pair[0].changed_states
    assert {state.actions for state in changed_states} == {("LEFT", "RIGHT")}
    assert [state.regret for state in changed_states] == pytest.approx([1] * 10, abs=1e-3)


@pytest.mark.parametrize(("change", "share"), [(swap_actions, 1), (shift_values, 0)])
def test_the_share_of_changed_actions(change, share, pair, tmp_path):
    other = changed(tmp_path / "other.pt", change)
    result = compare([pair[0].first.run_id[:8], other], db=pair[2].db, workers=1)
    assert (result.action_disagreement, result.pairs) == (share, 6)
    assert {parting.step for parting in result.partings} == {0 if share else None}


def test_evidence_files_compare_with_no_store_and_say_what_is_missing(pair, tmp_path):
    files = [pair[2].evidence / f"{run.run_id}.json" for run in pair[1]]
    result = compare(files, db=tmp_path / "empty.duckdb", workers=1)
    assert (result.partings, result.score_difference) == (
        pair[0].partings,
        pair[0].score_difference,
    )
    assert result.action_disagreement is None and "not compared" in result.notes[0]


def test_runs_on_other_seeds_are_not_paired(pair):
    run = pair[1][1]
    moved = tuple(one.model_copy(update={"seed": one.seed + 99}) for one in run.episodes)
    difference, pairs = score_difference(run, run.model_copy(update={"episodes": moved}))
    assert pairs == 0
    reaches = np.subtract([run.score.ci_low, run.score.ci_high], run.score.mean)
    assert difference.ci_high == -difference.ci_low == pytest.approx(np.hypot(*reaches))


def test_unlike_protocols_are_refused_by_name(pair):
    words = (pair[0].first.run_id, GOOD, "--max-steps", 9, "--workers", 1)
    result = run_cli("compare", *words, "--db", pair[2].db)
    assert result.exit_code == 2
    assert "max_steps is 500 in the first and 9 in the second" in result.stderr


def test_the_winner_is_scored_again_on_fresh_seeds(db, tmp_path):
    files = [random_checkpoint(tmp_path / f"{seed}.pt", seed=seed) for seed in range(3)]
    flags = ("--episodes", 6, "--epsilon", 0.5, "--workers", 1, "--db", db)
    ranking = json.loads(run_cli("compare", tmp_path, *flags, "--json").stdout)
    means = [entry["score"]["value"] for entry in ranking["entries"]]
    assert means == sorted(means, reverse=True) and len(means) == len(files)
    fresh = evaluate(ranking["entries"][0]["name"], seed=6, epsilon=0.5, db=db, **QUICK)
    assert ranking["fresh_score"]["value"] == fresh.score.mean != means[0]
    by_run = run_cli("compare", *(entry["run_id"] for entry in ranking["entries"]), *flags)
    assert f"6 fresh seeds from 6 it scores {fresh.score.mean:.4g}" in by_run.stdout


def test_groups_take_patterns_and_print_their_aggregates(db, tmp_path):
    for name in ("a0", "a1", "b2", "b3"):
        random_checkpoint(tmp_path / f"{name}.pt", seed=int(name[1]))
    groups = [word for name in "ab" for word in ("--group", f"{name}={tmp_path}/{name}*.pt")]
    result = run_cli("compare", *groups, "--episodes", 2, "--workers", 1, "--db", db)
    assert "Chance that b beats a" in result.stdout and "one training seed" in result.stdout
    assert "95%" not in result.stdout


def variant(run, env, score, name):
    parts = {
        "protocol": run.protocol.model_copy(update={"env_id": env}),
        "score": run.score.model_copy(update={"mean": score}),
        "model": run.model.model_copy(update={"sha256": name}),
    }
    return run.model_copy(update=parts)


def test_groups_become_tables_of_runs_by_games(pair):
    scores = {"Y": (5.0, 7.0, 90.0), "X": (1.0, 2.0, 3.0)}
    runs = [variant(pair[1][0], env, s, str(s)) for env, own in scores.items() for s in own]
    result = compare_groups({"only": runs}, scales=dict.fromkeys("XY", (0, 10)))
    assert (result.games, result.units) == (("X", "Y"), "normalised")
    np.testing.assert_allclose(result.groups[0].scores, [[0.1, 0.5], [0.2, 0.7], [0.3, 9]])
    assert result.groups[0].iqm.value == pytest.approx(0.425)
    with pytest.raises(BadInput, match="2 of X, 3 of Y"):
        compare_groups({"only": runs[:-1]})
    with pytest.raises(BadInput, match="one model twice"):
        compare_groups({"only": runs * 2})


def test_a_groups_interval_stays_inside_the_games_range(pair):
    unseeded = pair[1][0].checkpoint.model_copy(update={"train_seed": None})
    run = pair[1][0].model_copy(update={"checkpoint": unseeded})
    runs = [variant(run, "FrozenLake-v1", score, str(score)) for score in (0.1, 0.9, 1)]
    mean = compare_groups({"only": runs}, scales={"FrozenLake-v1": (0, 0.5)}).groups[0].mean
    assert (mean.ci_low, mean.ci_high) == (0, 2)


@pytest.mark.parametrize("words", [[], [GOOD], ["--group", "dqn"], [GOOD, "--group", f"a={GOOD}"]])
def test_too_little_to_compare_is_bad_input(words, db):
    assert run_cli("compare", *words, "--db", db).exit_code == 2
