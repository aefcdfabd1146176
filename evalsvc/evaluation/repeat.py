"""Whether a stored run would be played the same way now."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.envs.data_files import were_edited
from evalsvc.envs.maker import env_maker
from evalsvc.envs.watched import run_watched
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepared import Playable
from evalsvc.rollout.replay import Replay
from evalsvc.spec.base import MAX_STEPS
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.run import EpisodeSummary, Run
from evalsvc.store.saved_run import SavedRun
from evalsvc.system.user_code import Code


def needs_replay(run: Run, now: Playable) -> bool:
    """Only a network in a stock game on an equal engine is known to repeat."""
    return now.edition is not None or run.engine != now.engine


def env_was_edited(run: Run, now: Protocol) -> bool:
    return run.protocol.env_identity != now.env_identity or were_edited(run.data_files)


def still_holds(run: Run, playable: Playable) -> bool:
    """`playable` has the run's model. A sample decides only where no change is known."""
    if not needs_replay(run, playable):
        return True
    if run.reproducible is False:
        return False
    if run.engine.device != playable.engine.device:
        return False  # Devices round a near tie differently, which a sample could miss.
    if env_was_edited(run, playable.protocol):
        return False
    sample = _sample(run.episodes)
    again = episodes(playable, [episode.seed for episode in sample])
    return all(
        now.trace_sha256 == then.trace_sha256 and then.info.items() <= now.info.items()
        for then, now in zip(sample, again, strict=True)
    )


def actions_still_hold(saved: SavedRun, env_factory: Code | None, *, every: bool = False) -> bool:
    """With no model: whether the stored actions give the stored frames, rewards and endings."""
    run = saved.run
    wanted = {one.episode: one for one in (run.episodes if every else _sample(run.episodes))}
    if wanted.keys() <= run.sample_actions.keys():
        played = [(one, _unpacked(run.sample_actions[n], one)) for n, one in wanted.items()]
    else:
        played = [(wanted[n], rows["action"]) for n, rows in saved.states() if n in wanted]
    # In a new process, which like a worker runs the environment's code as its files now have it.
    replays = partial(_replays, run.protocol, env_maker(run.protocol, env_factory), played)
    return len(played) == len(wanted) and bool(run_watched(replays))


def _replays(
    protocol: Protocol,
    env_factory: Code | None,
    played: Sequence[tuple[EpisodeSummary, Iterable[int]]],
) -> bool:
    from evalsvc.envs.make import make_game  # loads OpenCV

    with closing(make_game(protocol, env_factory)) as game:
        for episode, actions in played:
            list(replay := Replay(game, episode.seed, actions))
            if replay.trace_sha256 != episode.trace_sha256:
                return False
    return True


def sample_actions(playable: Playable, played: Sequence[EpisodeSummary]) -> dict[int, str]:
    """Kept in the evidence, so that this one file can show on another machine that it holds."""
    sample = _sample(played)
    return {
        summary.episode: b64encode(zlib.compress(episode.actions.astype("<i4").tobytes())).decode()
        for summary, episode in zip(
            sample, episodes(playable, [one.seed for one in sample]), strict=True
        )
    }


def _unpacked(actions: str, episode: EpisodeSummary) -> NDArray[Any]:
    """Empty if they are damaged, so that they replay no episode."""
    with suppress(ValueError, zlib.error):
        most_bytes = 4 * min(max(episode.steps, 1), MAX_STEPS)
        return np.frombuffer(zlib.decompressobj().decompress(b64decode(actions), most_bytes), "<i4")
    return np.empty(0)


def _sample(played: Sequence[EpisodeSummary]) -> Sequence[EpisodeSummary]:
    """The first and the last episode, the worst and the best."""
    score = attrgetter("score")
    chosen = (played[0], played[-1], min(played, key=score), max(played, key=score))
    return list({episode.seed: episode for episode in chosen}.values())
