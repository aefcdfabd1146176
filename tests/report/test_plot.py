import itertools
import json
import shutil
from xml.etree import ElementTree

import duckdb
import gymnasium as gym
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from PIL import Image

from evalsvc.analysis.saliency import image_saliency, vector_saliency
from evalsvc.api.plot import plot
from evalsvc.playback import rerun
from evalsvc.playback.run import Playback
from evalsvc.report import theme
from evalsvc.spec.network import Head, midpoints
from tests.report.agents import balancer
from tests.support import random_weights, run_cli, small_network


def test_the_numbers_are_the_stores(lab, breakout, tmp_path):
    words = ("plot", breakout.run_id[:8], "--episode", 1, "--step", 40, "--db", lab.db)
    shown = json.loads(run_cli(*words, "--json", "-o", tmp_path / "state.json").stdout)
    row = lab.state(breakout, 1, 40)
    for column in ("q", "value", "advantage", "raw_advantage", "action", "reward", "mc_return"):
        assert shown[column] == row[column]
    assert shown["action_names"] == ["NOOP", "FIRE", "RIGHT", "LEFT"]
    assert shown["greedy_action"] == np.argmax(row["q"])
    assert shown["rebuild_error"] < 1e-6
    assert json.loads((tmp_path / "state.json").read_text()) == shown


@pytest.mark.parametrize("steps_worth_a_process", [1, 10**6])
def test_the_frame_is_stock_gymnasiums(lab, breakout, monkeypatch, steps_worth_a_process):
    monkeypatch.setattr(rerun, "STEPS_WORTH_A_PROCESS", steps_worth_a_process)
    stored = Playback(lab.store, breakout)
    timeline = stored.timeline(1)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=1))
    env.reset(seed=1)
    for action in timeline.action[:40]:
        env.step(action)
    with stored.rerun(timeline).scene(40) as scenes:
        [scene] = scenes
    np.testing.assert_array_equal(scene.frame, env.unwrapped.ale.getScreenRGB())


@pytest.mark.parametrize(
    ("at", "order"),
    [
        ("action-gap", "list_sort(q)[-1] - list_sort(q)[-2]"),
        ("overestimate", "q[action + 1] - mc_return"),
        ("surprise", "abs(td_error)"),
    ],
)
def test_it_finds_the_most_notable_state_of_the_run(lab, breakout, at, order):
    [expected] = lab.store.query(
        f"SELECT episode, step FROM states WHERE run_id = $id ORDER BY {order} DESC, 1, 2 LIMIT 1",
        {"id": breakout.run_id},
    ).rows
    belief = plot(breakout.run_id, db=lab.db, at=at)
    assert (belief.episode, belief.step) == expected


def test_it_finds_the_state_before_a_lost_life(lab, breakout):
    belief = plot(breakout.run_id, db=lab.db, at="life-lost", episode=2)
    assert lab.state(breakout, 2, belief.step + 5)["life_lost"]


def test_each_distribution_has_its_actions_q_as_mean(lab, healthy_c51):
    belief = plot(healthy_c51.run_id, db=lab.db, step=7)
    returns = belief.distributions
    np.testing.assert_allclose(np.dot(returns.values, returns.levels), belief.q, rtol=1e-5)
    assert all(cvar < q for cvar, q in zip(returns.cvar, belief.q, strict=True))


def test_saliency_lies_where_the_network_looks():
    def infer(images):
        corner, middle = images[:, :, 4, 70].sum(1), images[:, :, 42, 10].sum(1)
        advantage = np.stack([middle, -1.0 * middle], 1)
        return {"q": advantage, "advantage": advantage, "value": corner[:, None]}

    image = np.zeros((4, 84, 84), np.uint8)
    image[:, 4, 70] = image[:, 42, 10] = 255
    saliency = image_saliency(infer, image)
    assert np.unravel_index(saliency.value.argmax(), (21, 21)) == (4 // 4, 70 // 4)
    assert np.unravel_index(saliency.advantage.argmax(), (21, 21)) == (42 // 4, 10 // 4)


def test_vector_saliency_of_a_linear_value_is_weight_times_distance():
    def infer(vectors):
        return {"q": vectors, "advantage": vectors, "value": vectors @ [[1.0], [-2.0], [0.0]]}

    saliency = vector_saliency(infer, np.array([1, 5, 3], np.float32), np.ones(3))
    assert saliency.value.tolist() == [0, 8, 0]
    assert saliency.advantage.tolist() == [0, 4, 0]


def crowded_texts(figure):
    """Texts that leave the figure or touch another."""
    drawn, draw = {}, Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            drawn[text] = text.get_window_extent(renderer).padded(-1)

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    figure.set_layout_engine("none")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", record)
        canvas.draw()
    assert len(drawn) > 20
    inside = figure.bbox.contains
    cut = [text for text, box in drawn.items() if not (inside(*box.p0) and inside(*box.p1))]
    pairs = itertools.combinations(drawn, 2)
    return cut + [pair for pair in pairs if drawn[pair[0]].overlaps(drawn[pair[1]])]


@pytest.mark.parametrize(
    ("env", "network", "saliency"),
    [
        ("ALE/Enduro-v5", {"dueling": True}, False),
        ("ALE/Seaquest-v5", {"dueling": True}, True),
        ("ALE/Seaquest-v5", {"head": Head(kind="quantile", taus=midpoints(20))}, False),
        ("LunarLander-v3", {"head": Head(kind="categorical", support=(-5, 0, 5))}, True),
        ("FrozenLake-v1", {}, False),
        ("evalsvc/Roulette-v0", {}, False),
    ],
)
def test_no_text_overlaps_or_is_cut_off(lab, tmp_path, monkeypatch, env, network, saliency):
    weights = random_weights(small_network(env, **network))
    path = lab.save(weights, env, name=f"{'long-' * 30}$x^$.pt")
    run = lab.evaluate(path, episodes=1, max_steps=60)
    monkeypatch.setattr(theme, "encode", lambda figure, _: repr(crowded_texts(figure)).encode())
    plot(run.run_id, tmp_path / "state.png", db=lab.db, saliency=saliency)
    assert (tmp_path / "state.png").read_text() == "[]"


def test_it_writes_png_and_svg(lab, healthy, tmp_path):
    for name in ("state.PNG", "state.svg"):
        assert run_cli("plot", healthy.run_id, "-o", tmp_path / name, "--db", lab.db).exit_code == 0
    assert Image.open(tmp_path / "state.PNG").format == "PNG"
    assert ElementTree.parse(tmp_path / "state.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--episode", 5], "from 0 to 4"),
        (["--episode", -1, "--step", 0], "from 0 to 4"),
        (["--step", 500], "from 0 to 499"),
        (["--step", -1], "from 0 to 499"),
        (["--step", 1, "--at", "surprise"], "one of them"),
        (["--at", "life-lost"], "no life is lost"),
        (["-o", "state.jpg"], ".png or .svg"),
        (["-o", f"{__file__}/state.png"], "is a file, not a folder"),
    ],
)
def test_bad_input_names_the_cause_and_writes_nothing(lab, healthy, tmp_path, words, cause):
    result = run_cli("plot", healthy.run_id, "--db", lab.db, "-o", tmp_path / "state.png", *words)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("command", "name", "steps_worth_a_process"),
    [("plot", "a.json", 1), ("plot", "a.json", 10**6), ("replay", "a.mp4", 10**6)],
)
def test_a_replay_that_misses_the_hash_keeps_the_old_file(
    lab, breakout, tmp_path, monkeypatch, command, name, steps_worth_a_process
):
    monkeypatch.setattr(rerun, "STEPS_WORTH_A_PROCESS", steps_worth_a_process)
    db = shutil.copy(lab.db, tmp_path / "edited.duckdb")
    with duckdb.connect(db) as connection:
        connection.execute("UPDATE state_rows SET action = (action + 1) % 4 WHERE step = 50")
    (output := tmp_path / name).write_text("old")
    early = ("--step", 3) if command == "plot" else ("--stop", 3)
    result = run_cli(command, breakout.run_id, *early, "-o", output, "--db", db)
    assert (result.exit_code, output.read_text()) == (2, "old")
    assert "stored hash" in result.stderr


def test_an_environment_that_fails_to_draw_is_named(lab, tmp_path, monkeypatch):
    (tmp_path / "own_undrawn.py").write_text(
        "import gymnasium\n"
        "class Undrawn(gymnasium.Wrapper):\n"
        "    render_mode = 'rgb_array'\n"
        "    def render(self): raise RuntimeError('no display')\n"
        "def make(): return Undrawn(gymnasium.make('CartPole-v1'))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run = lab.evaluate(lab.save(balancer(sign=-1)), episodes=1, env_factory="own_undrawn:make")
    words = (run.run_id, "--db", lab.db, "--env-factory", "own_undrawn:make", "-o")
    for command, name, status in (("plot", "png", 2), ("replay", "gif", 2), ("report", "html", 0)):
        result = run_cli(command, *words, output := tmp_path / f"out.{name}")
        assert (result.exit_code, output.exists()) == (status, status == 0)
        assert "RuntimeError: no display" in result.stderr


def test_a_stored_factory_runs_only_when_named_again(lab, tmp_path, monkeypatch):
    (tmp_path / "own_cartpole.py").write_text(
        "import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run = lab.evaluate(lab.save(balancer()), episodes=1, env_factory="own_cartpole:make")
    words = ("plot", run.run_id, "-o", tmp_path / "state.png", "--db", lab.db)
    assert "--env-factory own_cartpole:make" in run_cli(*words).stderr
    assert not (tmp_path / "state.png").exists()
    assert run_cli(*words, "--env-factory", "own_cartpole:make").exit_code == 0
