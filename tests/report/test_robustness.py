import json

import pytest

from evalsvc.analysis.diagnostics.robustness import robustness_findings
from evalsvc.api.robustness import robustness
from tests.report.agents import balancer, holding
from tests.support import run_cli, shared


def scoring(run, mean, reach):
    low, high = (None, None) if reach is None else (mean - reach, mean + reach)
    figures = {"mean": mean, "ci_low": low, "ci_high": high, "distinct_episodes": 9 if reach else 1}
    return run.score.model_copy(update=figures)


@pytest.mark.parametrize(
    ("starts", "sticky", "codes"),
    [
        ((100, 50), (90, 50), ["memorised"]),
        ((490, 5), (200, 50), ["fragile"]),
        ((490, 5), (450, 20), []),
        ((100, 450), (90, 450), []),  # too few episodes to tell
    ],
)
def test_only_a_sure_and_large_loss_is_a_finding(healthy, starts, sticky, codes):
    plain = healthy.model_copy(update={"score": scoring(healthy, 500, None)})
    shaken = {"random starts": scoring(healthy, *starts), "sticky": scoring(healthy, *sticky)}
    assert [finding.code for finding in robustness_findings(plain, shaken)] == codes


def test_atari_is_played_under_each_source_of_randomness(lab):
    path = lab.save(holding(1, "ALE/Pong-v5"), "ALE/Pong-v5", serve="fire")
    result = robustness(path, db=lab.db, episodes=2, max_steps=15, workers=1, protocol="nature")
    played = {
        condition.name: (
            run.protocol.atari.noop_max,
            run.protocol.atari.sticky_prob,
            run.protocol.epsilon,
        )
        for condition in result.conditions
        for run in [lab.store.run(condition.run_id)]
    }
    assert played == {
        "no randomness": (0, 0, 0),
        "random starts": (30, 0, 0),
        "sticky actions": (0, 0.25, 0),
        "epsilon 0.05": (0, 0, 0.05),
        "all three": (30, 0.25, 0.05),
    }
    assert [condition.episodes for condition in result.conditions] == [1, 2, 2, 2, 2]


def test_a_sound_agent_is_shown_side_by_side_with_no_finding(lab):
    words = ("evaluate", lab.save(balancer()), "--robustness", "--episodes", 2, "--db", lab.db)
    result = json.loads(run_cli(*words, "--json").stdout)
    assert [condition["protocol"]["epsilon"] for condition in result["conditions"]] == [
        0,
        0.01,
        0.05,
    ]
    assert (result["findings"], result["run_id"]) == ([], lab.store.run("latest").run_id)
    assert run_cli(*words).stdout.count(" 500 ") >= 3


@pytest.mark.long
def test_the_shared_pong_agent_has_memorised_one_game(lab):
    path = shared("atari/xjh_dqn_pong.pth")
    result = robustness(path, db=lab.db, env="PongNoFrameskip-v4", assume="standard", episodes=10)
    plain, starts, *_ = result.conditions
    assert plain.score.mean == 21
    assert starts.score.mean < 0
    assert [finding.code for finding in result.findings] == ["memorised"]
    assert lab.store.run(result.run_id).findings[0] == result.findings[0]
