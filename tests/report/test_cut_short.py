"""A score that a cap cut short says so wherever it is shown, and is not normalised."""

import json
from unittest.mock import Mock

import pytest

from evalsvc import evaluate
from evalsvc.analysis.scores.summary import is_cut_short
from evalsvc.api.report import report
from evalsvc.envs.protocols import resolve_protocol
from evalsvc.report.charts import score_chart
from evalsvc.spec.atari import Pixels
from evalsvc.spec.protocol import PlaySettings
from tests.gating.agents import GOOD
from tests.support import random_checkpoint, run_cli

CAPPED = ("--max-steps", 20, "--workers", 1)


@pytest.mark.parametrize(
    ("env", "settings", "own_limit", "steps", "cut"),
    [
        ("CartPole-v1", {}, 500, 500, False),
        ("CartPole-v1", {"max_steps": 900}, 500, 500, False),
        ("CartPole-v1", {"max_steps": 499}, 500, 499, True),
        ("CliffWalking-v1", {}, None, 27_000, True),
        ("ALE/Pong-v5", {}, 27_000, 27_000, False),
        ("ALE/Pong-v5", {"max_steps": 100}, 27_000, 100, True),
        ("ALE/Pong-v5", {"max_frames": 18_000}, 4500, 4496, False),
        ("ALE/Pong-v5", {"max_frames": 18_000, "max_steps": 100}, 4500, 100, True),
        ("ALE/Pong-v5", {"max_frames": 400}, 100, 96, True),
    ],
)
def test_only_the_games_cap_and_published_ones_leave_a_game_whole(
    env, settings, own_limit, steps, cut
):
    protocol = resolve_protocol(PlaySettings(env=env, **settings), Pixels())
    assert is_cut_short(Mock(end_reason="truncated", steps=steps), protocol, own_limit) == cut
    assert not is_cut_short(Mock(end_reason="terminated", steps=steps), protocol, own_limit)


def test_a_cut_atari_score_is_not_normalised_and_verifies(db, tmp_path):
    agent = random_checkpoint(tmp_path / "pong.pt", "ALE/Pong-v5")
    run = evaluate(agent, episodes=2, max_steps=10, db=db, workers=1)
    assert (run.score.cut_short, run.score.human_normalised) == (2, None)
    assert "whole game" not in score_chart(run).axes[0].get_xlabel()
    assert run_cli("verify", run.run_id, "--db", db, "--workers", 1).exit_code == 0


def test_every_view_of_a_cut_score_says_so(db, tmp_path):
    def shown(*words):
        return run_cli(*words, "--db", db).stdout

    assert "2 cut short" in shown("evaluate", GOOD, "--episodes", 2, *CAPPED)
    assert "2 cut short" in shown("runs", "list")
    first = json.loads(shown("runs", "show"))["run_id"]
    junit, markdown = tmp_path / "gate.xml", tmp_path / "gate.md"
    files = ("--junit", junit, "--markdown", markdown)
    assert "cut short" in shown("gate", GOOD, "--min-score", 5, *files, *CAPPED)
    assert "cut short" in junit.read_text() and "cut short" in markdown.read_text()
    assert shown("compare", first, "latest", "--workers", 1).count("cut short") == 3
    assert "cut short" in shown("compare", "--group", f"only={first}")
    report([first], tmp_path / "report.html", db=db)
    assert "2 cut short" in (tmp_path / "report.html").read_text()
