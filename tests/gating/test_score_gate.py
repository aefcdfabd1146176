"""Score rules, end to end."""

import json
import shlex
from unittest.mock import Mock

import numpy as np
import pytest

from benchmarks.gate_simulation import games
from evalsvc import BadInput, evaluate, gate
from evalsvc.analysis.scores.ranges import estimated_range, known_range
from evalsvc.envs.make import make_stock_game
from evalsvc.envs.protocols import resolve_protocol
from evalsvc.gating.baseline import GatedAgent
from evalsvc.gating.score_gate import PILOT_SEED, ScoreGate, gate_seeds, pilot_seeds
from evalsvc.gating.score_rule import agreeing
from evalsvc.spec.atari import Pixels
from evalsvc.spec.gate import gate_options
from evalsvc.spec.protocol import PlaySettings
from evalsvc.store.store import Store
from tests.gating.agents import GOOD, always, changed, divide_again, shift_values, swap_actions
from tests.store import samples
from tests.support import ROOT, random_checkpoint, run_cli

PAYOUT = "tests.gating.agents:Payout"


def test_undecided_says_how_many_more_and_a_later_call_goes_on(db):
    first = gate(GOOD, min_score=440, episodes=10, db=db, workers=1)
    assert (first.outcome, first.exit_code) == ("undecided", 3)
    budget = 10 + first.rules[0].test.more_episodes
    assert f"--episodes {budget}" in first.rules[0].reason

    later = gate(GOOD, min_score=440, episodes=budget, db=db, workers=1)
    runtime = Store(db).run(later.run_id).runtime
    assert later.passed
    assert (runtime.episodes_reused, runtime.steps_played) == (10, 500 * (budget - 10))

    again = Store(db).run(gate(GOOD, min_score=440, db=db, episodes=budget, workers=1).run_id)
    assert (again.runtime.steps_played, again.runtime.steps_per_second) == (0, None)
    stored = Store(db).query("SELECT outcome FROM verdicts ORDER BY created_at").rows
    assert stored == [("undecided",), ("pass",), ("pass",)]


@pytest.mark.parametrize("fault", [swap_actions, divide_again])
def test_a_planted_fault_fails_within_a_few_pairs(fault, db, tmp_path):
    broken = changed(tmp_path / "broken.pt", fault)
    verdict = gate(broken, baseline=GOOD, max_drop="10%", db=db, workers=1)
    assert (verdict.outcome, verdict.exit_code) == ("fail", 1)
    assert verdict.rules[0].test.episodes <= 8
    assert Store(db).run("latest").run_id == verdict.run_id


def test_a_second_try_against_latest_is_not_set_against_itself(db, tmp_path):
    evaluate(GOOD, episodes=8, db=db, workers=1)
    rules = {"baseline": "latest", "max_drop": "10%", "db": db, "workers": 1}
    assert gate(GOOD, **rules).passed
    broken = changed(tmp_path / "broken.pt", swap_actions)
    assert gate(broken, **rules).outcome == "fail"
    with pytest.raises(BadInput, match="from a gate that did not pass"):
        gate(broken, **rules)


def test_unchanged_weights_pass_at_once_even_with_no_margin(db, tmp_path):
    copy = changed(tmp_path / "saved again.pt", lambda arrays: None)
    verdict = gate(copy, baseline=GOOD, max_drop=0, db=db, workers=1)
    assert verdict.passed
    assert (verdict.rules[0].test.method, verdict.candidate.episodes) == ("identical", 1)


def test_a_stored_run_or_a_lone_evidence_file_is_a_baseline(db, tmp_path):
    run = evaluate(GOOD, seed=40, episodes=4, db=db, workers=1)
    equal = changed(tmp_path / "equal.pt", shift_values)
    verdict = gate(equal, baseline="latest", max_drop="30%", db=db, workers=1)
    assert verdict.passed and verdict.rules[0].test.episodes > 4
    assert (verdict.seed, verdict.baseline.run_id) == (40, run.run_id)
    assert verdict.baseline.latency_p50_ms is None

    committed = (db.parent / f"{run.run_id}.json").rename(tmp_path / "baseline.json")
    elsewhere = {"baseline": committed, "max_drop": "30%", "db": tmp_path / "ci.db", "workers": 1}
    [rule] = gate(equal, **elsewhere).rules
    assert (rule.outcome, rule.test.episodes) == ("undecided", 4)
    assert "the baseline has no more episodes" in rule.reason
    with pytest.raises(BadInput, match="no episode to pair with seed 0"):
        gate(equal, seed=0, **elsewhere)
    with pytest.raises(BadInput, match=r"epsilon is 0\.05 in the first and 0\.0 in the second"):
        gate(equal, epsilon=0.05, **elsewhere)

    document = json.loads(committed.read_text())
    document["episodes"][0]["score"] = 9
    committed.write_text(json.dumps(document))
    with pytest.raises(BadInput, match="changed after it was written"):
        gate(equal, **elsewhere)


def test_an_unknown_game_takes_its_range_from_other_seeds_whatever_the_blocks(db, tmp_path):
    safe, risky = always(tmp_path / "safe.pt", 0), always(tmp_path / "risky.pt", 1)
    rules = {"baseline": safe, "max_drop": "5%", "env_factory": PAYOUT, "db": db}
    alone, shared = (gate(risky, workers=workers, **rules) for workers in (1, 2))
    assert alone.outcome == "fail"
    assert alone.rules == shared.rules
    test = alone.rules[0].test
    assert test.range_source == "10 pilot episodes of the baseline"
    assert test.score_low < 0 and test.score_high > 200
    rules["max_drop"] = "50%"
    [rule] = gate(always(tmp_path / "also safe.pt", 0, 2.0), workers=1, **rules).rules
    assert rule.outcome == "pass"
    assert f"assumes that no episode can score outside {test.score_low:.4g}" in rule.reason
    rate = 1 - 0.05 ** (1 / rule.test.episodes)
    assert f"collapse beyond that in more than {rate * 100:.3g}% of episodes" in rule.reason


@pytest.mark.parametrize("first", [0, PILOT_SEED - 999_999, PILOT_SEED, PILOT_SEED + 9, 2**61])
def test_pilot_seeds_fit_32_bits_and_are_never_tested(first):
    for seed in pilot_seeds(first):
        np.random.RandomState(seed)
        assert seed not in range(first, first + 1_000_000)


def scripted(monkeypatch, protocol, scores, workers=1):
    """A side for each list of scores, which it plays by seed; a pilot gets the first."""

    def episodes(playable, seeds):
        own = playable.scores
        return [Mock(seed=s, score=own[s * (s < len(own))], trace_sha256=str(s)) for s in seeds]

    monkeypatch.setattr("evalsvc.gating.baseline.episodes", episodes)
    pool = Mock(workers=workers)
    return [GatedAgent(playable=Mock(scores=own, protocol=protocol, pool=pool)) for own in scores]


def test_a_collapse_that_only_the_stored_run_holds_reopens_the_test(monkeypatch):
    unknown = next(game for game in games() if "Unknown" in game.name).protocol
    [side] = scripted(monkeypatch, unknown, [[100.0] * 25 + [-9000.0] + [100.0] * 24])
    outcomes = [
        ScoreGate(gate_options(None, rules), side, None, range(50)).run()[0].outcome
        for rules in ({"min_score": 10}, {"min_score": 10, "max_error": 1})
    ]
    assert outcomes == ["pass", "undecided"]


def test_a_collapse_of_the_baseline_widens_both_rules(monkeypatch):
    unknown = next(game for game in games() if "Unknown" in game.name).protocol
    new, old = scripted(
        monkeypatch, unknown, [[100.0] * 500, [100.0] * 25 + [-400.0] + [100.0] * 474]
    )
    options = gate_options(None, {"min_score": 10, "baseline": "old.pt", "max_drop": 10})
    results = ScoreGate(options, new, old, range(500)).run()
    assert [(one.outcome, one.test.score_low < -400) for one in results] == [("pass", True)] * 2


@pytest.mark.parametrize(("change", "outcome"), [(swap_actions, "fail"), (shift_values, "pass")])
def test_the_stored_interval_agrees_with_the_verdict(change, outcome, db, tmp_path):
    verdict = gate(changed(tmp_path / "new.pt", change), min_score=300, db=db, workers=1)
    score = Store(db).run(verdict.run_id).score
    assert verdict.outcome == outcome and 0 <= score.ci_low < score.ci_high <= 500
    assert score.ci_low >= 300 if verdict.passed else score.ci_high < 300
    assert run_cli("verify", verdict.run_id, "--db", db, "--workers", 1).exit_code == 0


@pytest.mark.parametrize(("limit", "interval"), [(1, (1, 4)), (3, (2, 4)), (5, (2, 5))])
def test_an_undecided_limit_lies_within_the_interval(limit, interval):
    run = samples.run(1)
    run = run.model_copy(update={"score": run.score.model_copy(update={"ci_low": 2, "ci_high": 4})})
    rule = Mock(rule="min-score", outcome="undecided", limit=limit, test=Mock(alpha=0.05))
    score = agreeing([rule], run).score
    assert (score.ci_low, score.ci_high) == interval


@pytest.mark.parametrize(("game", "lowest"), [("breakout", 0), ("skiing", -9), ("othello", -9)])
def test_only_games_known_to_take_no_points_away_have_a_floor_of_zero(game, lowest):
    pong = resolve_protocol(PlaySettings(env="ALE/Pong-v5"), Pixels())
    protocol = pong.model_copy(update={"atari": pong.atari.model_copy(update={"game": game})})
    assert estimated_range(known_range(protocol), [3, 9], None, 0) == (lowest, 18)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_clear_regression_on_pong_plays_few_pairs_beyond_those_it_uses(workers, monkeypatch):
    pong, spare = next(game for game in games() if game.protocol.atari), []
    options = gate_options(None, {"baseline": "old.pt", "max_drop": 3})
    for seed in range(20):
        scores = [[-21.0] * 500, np.random.default_rng(seed).choice(pong.scores, 500)]
        new, old = scripted(monkeypatch, pong.protocol, scores, workers)
        [rule] = ScoreGate(options, new, old, range(500)).run()
        assert rule.outcome == "fail"
        spare.append(len(old.stored) - rule.test.episodes)
    assert np.mean(spare) <= 1


def test_an_evidence_baseline_holds_its_pilot_episodes_out_of_the_test(db, tmp_path):
    play = {"env_factory": PAYOUT, "workers": 1}
    run = evaluate(always(tmp_path / "safe.pt", 0), episodes=20, db=db, **play)
    equal, evidence = always(tmp_path / "equal.pt", 0, 2.0), db.parent / f"{run.run_id}.json"
    verdict = gate(equal, baseline=evidence, max_drop=1, db=tmp_path / "ci.db", **play)
    test = verdict.rules[0].test
    assert (test.episodes, test.range_source) == (15, "5 pilot episodes of the baseline")


def test_play_stops_when_one_rule_fails(db, tmp_path):
    equal = changed(tmp_path / "equal.pt", shift_values)
    verdict = gate(equal, min_score=501, baseline=GOOD, max_drop=1, db=db, workers=1)
    assert [rule.outcome for rule in verdict.rules] == ["fail", "undecided"]
    assert verdict.candidate.episodes == 1


def test_few_possible_episodes_are_each_played_once_and_decide_exactly(db, tmp_path):
    agent = random_checkpoint(tmp_path / "pong.pt", "PongNoFrameskip-v4")
    (tmp_path / "few.toml").write_text("noop_max = 4\nmax_steps = 20\n")
    verdict = gate(agent, min_score=-0.5, protocol=tmp_path / "few.toml", db=db, workers=1)
    [rule] = verdict.rules
    assert (rule.outcome, rule.test.method, rule.test.episodes) == ("pass", "exact", 4)
    assert "at most 4 distinct episodes" in rule.reason

    protocol = Store(db).run(verdict.run_id).protocol
    game = make_stock_game(protocol)

    def start(seed):
        game.reset(seed)
        return game.fingerprint(), game.env.unwrapped.ale.getEpisodeFrameNumber()

    chosen = {start(seed) for seed in gate_seeds(protocol, True, 0, 500)}
    assert len(chosen) == 4 and chosen >= {start(seed) for seed in range(100, 104)}


def test_the_shipped_gate_passes_and_its_command_runs_again(db):
    config = ROOT / "examples" / "gate.toml"
    result = run_cli("gate", GOOD, "--config", config, "--db", db, "--workers", 1, "--json")
    verdict = json.loads(result.stdout)
    assert (result.exit_code, len(verdict["rules"])) == (0, 4)
    again = run_cli(*shlex.split(verdict["command"])[1:], "--db", db, "--workers", 1)
    assert again.exit_code == 0
    assert all(rule["reason"] in again.stdout for rule in verdict["rules"])
