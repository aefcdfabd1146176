import pytest

from evalsvc.analysis.diagnostics.findings import TITLES, Symptoms, findings, unchecked
from evalsvc.analysis.diagnostics.totals import StateTotals
from tests.report.agents import balancer, categorical_balancer, holding
from tests.support import run_cli

BREAKOUT, CLIFF = "ALE/Breakout-v5", "CliffWalking-v1"
# For each finding: an agent that has the fault, its game, options, and the evidence to expect.
FAULTY = {
    "stalled": (lambda: holding(0, BREAKOUT), BREAKOUT, {"max_steps": 300}, "5 of 5 episodes"),
    "duplicate_episodes": (lambda: holding(1, CLIFF), CLIFF, {"max_steps": 20}, "1 distinct game"),
    "one_action": (lambda: holding(1, "CartPole-v1"), "CartPole-v1", {}, "100.0%"),
    "no_better_than_random": (lambda: balancer(5, sign=-1), "CartPole-v1", {}, "random play"),
    "impossible_values": (lambda: balancer(120), "CartPole-v1", {}, "at most 100"),
    "overestimation": (lambda: balancer(99, sign=-1), "CartPole-v1", {}, "return of 99"),
    "edge_mass": (lambda: categorical_balancer(v_max=50), "CartPole-v1", {}, "0 and 50"),
    "dead_units": (lambda: balancer(dead_units=18), "CartPole-v1", {}, "90% of the hidden"),
}


def codes(run):
    return [finding.code for finding in run.findings]


@pytest.mark.parametrize("code", FAULTY)
def test_a_faulty_agent_gets_the_finding_with_its_evidence(lab, code):
    build, env, options, evidence = FAULTY[code]
    run = lab.evaluate(lab.save(build(), env), **options)
    [finding] = [finding for finding in run.findings if finding.code == code]
    assert evidence in finding.message
    assert finding.next_step
    if code in ("impossible_values", "dead_units", "edge_mass"):  # these agents play well
        assert codes(run) == [code]


@pytest.mark.parametrize("code", FAULTY)
def test_a_healthy_agent_does_not_get_the_finding(healthy, healthy_c51, code):
    assert code in TITLES
    for run in (healthy, healthy_c51):
        assert run.score.mean == 500
        assert code not in codes(run)


def test_the_healthy_agents_had_every_figure_that_a_finding_needs(healthy, healthy_c51):
    assert abs(healthy.gap.mean) < 1
    assert 12 < healthy.diagnostics.random_score < 40
    assert healthy.diagnostics.dead_share == 0
    assert healthy.diagnostics.probe_states >= 50
    assert healthy_c51.diagnostics.edge_mass < 1e-6
    assert unchecked(healthy) == unchecked(healthy_c51) == []


@pytest.mark.parametrize(
    ("mean", "claim"),
    [(12_000, "no better than random: it scores 12,000"), (20_000, "not surely better")],
)
def test_the_claim_about_random_play_is_no_stronger_than_its_evidence(healthy, mean, claim):
    score = {"mean": mean, "ci_low": mean - 9000, "ci_high": mean + 9000, "distinct_episodes": 30}
    symptoms = Symptoms(
        protocol=healthy.protocol,
        training=healthy.training,
        head=healthy.model.head,
        action_names=healthy.action_names,
        episodes=healthy.episodes,
        score=healthy.score.model_copy(update=score),
        gap=healthy.gap,
        totals=StateTotals(2),
        diagnostics=healthy.diagnostics.model_copy(update={"random_score": 12_850.0}),
    )
    [finding] = [found for found in findings(symptoms) if found.code == "no_better_than_random"]
    assert claim in finding.message
    assert "about 12,850" in finding.message


def test_the_advice_for_a_stall_cures_it(lab):
    path = lab.save(holding(0, BREAKOUT), BREAKOUT)
    stalled = lab.evaluate(path, episodes=1, max_steps=300)
    assert "--serve fire" in stalled.findings[0].next_step
    assert "stalled" not in codes(lab.evaluate(path, episodes=1, max_steps=300, serve="fire"))


def test_atari_is_held_to_the_published_random_score_only_over_whole_games(lab):
    path = lab.save(holding(0, BREAKOUT), BREAKOUT, serve="fire")
    whole, cut = lab.evaluate(path, episodes=1), lab.evaluate(path, episodes=1, max_steps=20)
    assert whole.diagnostics.random_score == 1.7
    assert "no_better_than_random" in codes(whole)
    assert "no_better_than_random" not in codes(cut)


def test_findings_reach_the_terminal_and_sql(lab):
    shown = run_cli("evaluate", lab.save(balancer(120)), "--episodes", 1, "--db", lab.db)
    run = lab.store.run("latest")
    assert run.findings[0].message in shown.output
    assert run.findings[0].next_step in shown.output
    stored = lab.store.query("SELECT code FROM findings WHERE run_id = $id", {"id": run.run_id})
    assert stored.rows == [("impossible_values",)]
