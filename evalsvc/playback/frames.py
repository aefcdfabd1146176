"""A stored run's episodes and states as pandas frames."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from numbers import Integral
from typing import Any

import numpy as np
import psutil
from pandas import DataFrame, Series

from evalsvc.envs.make import make_game
from evalsvc.playback.rerun import checked_steps
from evalsvc.playback.run import PREDICTED_RETURN, Playback
from evalsvc.rollout.replay import Replay
from evalsvc.spec.results.run import EpisodeSummary, Run
from evalsvc.store.query import fetch_frame
from evalsvc.system.errors import BadInput

_STATES = f"""
    SELECT COLUMNS(lambda name: name <> 'run_id'), {PREDICTED_RETURN} AS predicted_return,
           CASE WHEN in_gap THEN {PREDICTED_RETURN} - mc_return END AS gap
    FROM {{source}} WHERE episode IN (SELECT unnest($episodes::INTEGER[])) ORDER BY episode, step"""


def episodes_frame(run: Run) -> DataFrame:
    columns = [name for name in EpisodeSummary.model_fields if name not in ("info", "tail_return")]
    frame = DataFrame([vars(episode) for episode in run.episodes], columns=columns)
    info = DataFrame([episode.info for episode in run.episodes]).add_prefix("info.")
    return frame.astype({"duplicate_of": "Int64"}).join(info)


def states_frame(
    stored: Playback, episodes: Iterable[int] | int | None, *, observations: bool
) -> DataFrame:
    run = stored.run
    wanted: Any = range(len(run.episodes)) if episodes is None else episodes
    numbers = sorted({int(n) for n in ([wanted] if isinstance(wanted, Integral) else wanted)})
    for number in numbers:
        stored.check_episode(number)
    with stored.store.states_of(run.run_id) as (connection, source, names):
        frame = fetch_frame(
            connection, _STATES.format(source=source), {**names, "episodes": numbers}
        )
    if len(frame) != sum(run.episodes[number].steps for number in numbers):
        raise stored.lacks_states()
    frame.insert(3, "action_name", np.array(run.action_names)[frame["action"]])
    if observations:
        seen = list(_observations(stored, frame))
        frame["observation"] = Series(seen, dtype=object).infer_objects()
    return frame


def _observations(stored: Playback, frame: DataFrame) -> Iterator[Any]:
    run, room = stored.run, psutil.virtual_memory().available
    factory = stored.env_factory if run.protocol.env_factory else None
    with closing(make_game(run.protocol, factory)) as game:
        for number, actions in frame.groupby("episode")["action"]:
            episode = run.episodes[number]
            for step, _ in checked_steps(Replay(game, episode.seed, actions), run, episode):
                if not step and (size := len(frame) * game.observation.nbytes) > room:
                    raise BadInput(
                        f"These observations take {size / 1e9:.1f} GB, and {room / 1e9:.1f} GB "
                        "of memory is free. Choose some episodes, as with episodes=[0, 1]."
                    )
                yield game.as_given()
