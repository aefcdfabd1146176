import asyncio
import json
import pickle
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch

import evalsvc
from evalsvc.spec.results.run import Run
from evalsvc.store.store import Store
from tests.support import ROOT

AGENT = ROOT / "examples" / "cartpole.pt"


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    db = tmp_path_factory.mktemp("notebook") / "store.duckdb"
    factory = lambda: gym.make("CartPole-v1")  # noqa: E731
    tags = {"note": "<b>" + "x" * 900}
    options = {"episodes": 3, "epsilon": 0.8, "workers": 1, "step": 7, "tags": tags, "db": db}
    return evalsvc.evaluate(AGENT, env_factory=factory, **options), db


def test_it_is_still_the_stored_run(played):
    run, db = played
    stored = Store(db).run("latest")
    assert isinstance(run, Run) and run == stored == pickle.loads(pickle.dumps(run)) == run
    assert run.model_dump_json() == stored.model_dump_json()
    assert len(repr(run)) < 600 and "&lt;b&gt;" in run._repr_html_()
    metrics = run.metrics()
    assert {type(value) for value in metrics.values()} == {float}
    assert metrics["score_mean"] == pytest.approx(run.episodes_df().score.mean())
    json.dumps(metrics, allow_nan=False)


def test_frames_hold_what_gymnasium_shows_and_predict_gives_the_stored_q(played):
    run, _ = played
    states, env = run.states_df(observations=True), gym.make("CartPole-v1")
    for row in states.itertuples():
        seen = env.reset(seed=row.episode)[0] if row.step == 0 else seen  # noqa: F821
        np.testing.assert_array_equal(row.observation, seen)
        seen = env.step(row.action)[0]
    assert states.gap.mean() == pytest.approx(run.gap.mean, rel=1e-5)
    assert len(run.states_df(episodes=1)) == run.episodes[1].steps
    agent = evalsvc.load(AGENT)
    outputs = agent.predict(states.observation)
    np.testing.assert_array_equal(outputs["q"], np.stack(states.q))
    one = agent.predict(torch.tensor(states.observation[3], requires_grad=True))
    np.testing.assert_array_equal(one["q"], outputs["q"][3])
    assert agent.predict(seen, mask=[True, False])["action"] == 0
    assert agent.predict(seen, mask=[False, True])["action"] == 1
    for bad in ([0, 0, 0], [0, 0, 0, np.nan], [], "text", [[0] * 4, [0]]):
        with pytest.raises(evalsvc.BadInput):
            agent.predict(bad)


def test_queries_and_comparisons_are_frames_and_figures_are_vectors(played, tmp_path):
    run, db = played
    steps = evalsvc.sql("SELECT count(*) AS n FROM states WHERE step >= $s", {"s": 0}, db=db)
    assert steps.n[0] == run.steps
    assert evalsvc.runs(db=db)["tag.note"][0] == run.tags["note"]
    with pytest.raises(evalsvc.BadInput, match="only reads"):
        evalsvc.sql("DROP TABLE runs", db=db)
    pair = evalsvc.compare([AGENT, AGENT], episodes=2, max_steps=9, workers=1, db=tmp_path / "d")
    assert pair.df().score.tolist() == [9, 9, 0]
    for picture in (run.chart("returns"), evalsvc.curves(db=db), run.plot(column=True)):
        assert picture._repr_png_().startswith(b"\x89PNG")
        picture.save(tmp_path / "figure.pdf")
        assert b"/MediaBox [ 0 0 234 " in (tmp_path / "figure.pdf").read_bytes()  # 3.25 inches


def test_the_example_notebook_runs_inside_an_event_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(AGENT, tmp_path)
    cells = json.loads((ROOT / "examples" / "most_wrong_states.ipynb").read_text())["cells"]
    names = {"__name__": "__main__"}

    async def run_cells():
        for cell in cells:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)

    asyncio.run(run_cells())
    [[most]] = evalsvc.sql("SELECT max(q[action + 1] - mc_return) FROM states WHERE in_gap").values
    assert names["worst"].gap.iloc[0] == most
