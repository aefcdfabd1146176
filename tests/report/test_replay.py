import av
import numpy as np
import pytest

from evalsvc.playback.run import Playback
from evalsvc.report.video import Stage
from tests.support import run_cli

ORANGE = (222, 143, 5)


@pytest.mark.parametrize("name", ["a:b.mp4", "clip.gif"])
def test_each_video_frame_shows_its_own_step(lab, breakout, tmp_path, name):
    words = ("--episode", 1, "--start", 10, "--stop", 50, "--every", 8, "--db", lab.db)
    assert run_cli("replay", breakout.run_id, "-o", tmp_path / name, *words).exit_code == 0
    with (tmp_path / name).open("rb") as file, av.open(file) as video:
        decoded = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode()], float)
    stored = Playback(lab.store, breakout)
    timeline = stored.timeline(1)
    stage, steps = Stage(breakout, timeline), stored.rerun(timeline).steps()
    wanted = [stage.compose(at, game.render()) for at, game in steps if at in range(10, 50, 8)]
    errors = np.array([[np.mean((a - np.asarray(b)) ** 2) for b in wanted] for a in decoded])
    assert errors.argmin(axis=1).tolist() == [0, 1, 2, 3, 4]
    assert errors.diagonal().max() < 100


def test_the_orange_bar_is_in_the_greedy_actions_row(lab, healthy):
    timeline = Playback(lab.store, healthy).timeline(0)
    stage, heights = Stage(healthy, timeline), {0: set(), 1: set()}
    for step in range(20):
        below_legend = np.asarray(stage.compose(step, None))[40:]
        rows = (below_legend == ORANGE).all(axis=2).nonzero()[0]
        heights[timeline.q[step].argmax()].add(rows.mean())
    assert len(heights[0]) == len(heights[1]) == 1
    assert max(heights[0]) < min(heights[1])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--start", 500], "0 to 499"),
        (["--start", 9, "--stop", 9], "0 to 499"),
        (["--every", 0], "1 or more"),
        (["--fps", "nan"], "from 1 to 50"),
        (["-o", "clip.avi"], ".mp4 or .gif"),
    ],
)
def test_bad_input_names_the_cause(lab, healthy, tmp_path, words, cause):
    result = run_cli("replay", healthy.run_id, "--db", lab.db, "-o", tmp_path / "a.mp4", *words)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr
