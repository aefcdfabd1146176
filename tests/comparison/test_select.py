"""`select` finds the best checkpoint cheaply, and reports a score that owes nothing to the race."""

import json
import shutil

import numpy as np
import pytest

import evalsvc
from benchmarks.select_regret import simulated, trials
from evalsvc.api.watch import watch
from evalsvc.comparison.halving import Outcomes, Race, race
from evalsvc.spec.results.score import CUT_SHORT
from evalsvc.store.store import Store
from tests.support import ROOT, random_checkpoint, run_cli


@pytest.mark.parametrize("shape", ["rising", "collapsing", "in no order", "rare failures"])
def test_it_chooses_about_as_well_as_the_full_grid_for_a_third_of_the_steps(shape):
    found = trials(simulated(shape, 40), 150)
    ours, grid, _ = found.mean(axis=0)
    assert ours < grid + 0.015
    assert found[:, 2].max() < 1 / 3


def test_ties_are_named_and_a_leader_that_fails_gives_way():
    means = [0, 100, 100.01, 500]

    def play_to(left, count):
        noise = np.random.default_rng(0).normal(size=(4, 200))[:, :count]
        able = [one for one in left if one != 3 or len(left) == 4]
        return {one: Outcomes(means[one] + noise[one], np.ones(count)) for one in able}

    result = race(play_to, 4, 30)
    assert {*result.ranking[:2]} == {1, 2} and 3 not in result.ranking
    assert [result.is_tied(one) for one in result.ranking[1:]] == [True, False]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for step in range(6):
        random_checkpoint(folder / f"step-{step}.pt", seed=step)
    shutil.copy(ROOT / "examples/cartpole.pt", folder / "step-3.pt")
    return folder


def test_the_command_its_winners_run_and_what_a_later_one_plays(folder, db):
    shutil.copy(folder / "step-3.pt", folder / "step-9.pt")
    result = run_cli("select", folder, "--db", db, "--json", "--episodes", 10, "--workers", 1)
    found = json.loads(result.stdout)
    assert (result.exit_code, found["winner"]) == (0, str(folder / "step-3.pt"))
    assert found["tied"] == [str(folder / "step-9.pt")]
    assert found["episodes_played"] == 10 + sum(one["episodes"] for one in found["race"])
    [(run_id, seeds)] = Store(db).query("SELECT run_id, list(seed) FROM episodes GROUP BY 1").rows
    assert (run_id, sorted(seeds)) == (found["run_id"], list(range(10)))

    elsewhere = evalsvc.select(folder, db=db.with_name("other.duckdb"), episodes=10, workers=3)
    assert elsewhere.model_dump(mode="json", exclude={"run_id"}) == {
        key: value for key, value in found.items() if key != "run_id"
    }
    random_checkpoint(folder / "step-7.pt", seed=7)
    later = evalsvc.select(folder, db=db, episodes=10)
    assert later.winner == found["winner"]
    assert 0 < later.steps_played < found["steps_played"] / 5


def test_a_bad_file_is_named_and_unlike_games_are_refused(folder, db):
    (folder / "step-0.pt").write_bytes(b"cut off")
    result = run_cli("select", folder, "--db", db, "--episodes", 2, "--max-steps", 5)
    assert result.exit_code == 2
    assert result.stdout.count(CUT_SHORT) == 6  # the winner's run, and five in the race
    assert "The best is" in result.stdout and "step-0.pt took no part" in result.stderr
    random_checkpoint(folder / "step-0.pt", "Acrobot-v1")
    with pytest.raises(evalsvc.BadInput, match="different tasks"):
        evalsvc.select(folder, db=db)


@pytest.mark.parametrize(("wins", "tied"), [(3, True), (6, False)])
def test_a_few_wins_in_a_row_tell_nothing_apart(wins, tied):
    outcomes = {one: Outcomes(np.full(wins, 1.0 - one), np.ones(wins)) for one in (0, 1)}
    assert Race(outcomes, [0, 1]).is_tied(1) == tied


@pytest.mark.parametrize(
    "call",
    [
        evalsvc.select,
        lambda folder, **options: evalsvc.sweep(folder, {"a": [1]}, **options),
        lambda folder, **options: next(watch(folder, once=True, **options)),
    ],
)
def test_many_checkpoints_are_never_stored_under_one_step(call, folder, db):
    with pytest.raises(evalsvc.BadInput, match="one checkpoint's"):
        call(folder, step=5, db=db, workers=1)
