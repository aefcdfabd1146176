"""Whether the user's environment repeats its episodes, and so whether they may be used again.

They are kept in one folder for each *edition* of the environment. A new edition begins whenever
the last one's episodes cannot be shown to hold, so that episodes of two never mix.
"""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from evalsvc.analysis.scores.info import SUCCESS
from evalsvc.envs.data_files import are_unchanged
from evalsvc.evaluation.prepared import Playable
from evalsvc.rollout.shards import is_whole, read_episode
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import read_cached, write_cached

MOST_REPLAYS, CANDIDATES = 32, 256
REPLAYED_SHARE, FEWEST_STEPS = 0.05, 100
"""Episodes are replayed up to this share of the steps, or to this many steps if that is more."""
NO_EDITION = b""


class _Played(NamedTuple):
    seed: int
    score: float
    steps: int
    trace_sha256: str
    figures: list[float | None]


def in_current_edition(playable: Playable, store: Store) -> Playable:
    """`playable` has the folder of its model, protocol and engine, which then names the edition."""
    pointer = playable.folder / "edition"

    def within(edition: bytes) -> Playable:
        key = hashlib.sha256(playable.folder.name.encode() + edition).hexdigest()
        return replace(playable, folder=store.cache_folder(key).resolve(), edition=pointer)

    edition = None if playable.options.no_cache else read_cached(pointer)
    if edition and _still_holds(last := within(edition)):
        last.costs.repeats = True
        return last
    write_cached(pointer, edition := os.urandom(8))
    return within(edition)


def is_reproducible(playable: Playable, played: Sequence[int]) -> bool | None:
    """Found once, by playing some of these episodes again. None for a stock game."""
    if playable.edition and playable.costs.repeats is None:
        with playable.costs.clock.phase("replay"):
            playable.costs.repeats = _repeat(playable, played, fewest=1)
        if not playable.costs.repeats:
            write_cached(playable.edition, NO_EDITION)
    return playable.costs.repeats


def _still_holds(playable: Playable) -> bool:
    folder = playable.folder
    shards = [(shard.parent, int(shard.stem)) for shard in folder.rglob("*.shard")]
    shards = [shard for shard in shards if is_whole(*shard)]
    kept = sorted(seed for place, seed in shards if place == folder)
    played = (read_episode(*shard) for shard in shards)
    if not (kept and all(are_unchanged(one.data_files | one.agent_files) for one in played)):
        return False
    wanted = [seed for seed in kept if seed in playable.options.seeds]
    with suppress(BadInput):  # If the environment now fails, playing will say so.
        return _repeat(playable, wanted or kept, 4, (*playable.options.info, SUCCESS))
    return False


def _repeat(
    playable: Playable, seeds: Sequence[int], fewest: int, keys: Sequence[str] = ()
) -> bool:
    """Of `info`, only `keys` count: it often holds a time as well."""
    spread = {*seeds[:: -(-len(seeds) // CANDIDATES)], seeds[-1]}
    before = [_read(playable.folder, seed, keys) for seed in sorted(spread)]
    score = attrgetter("score")
    ordered = [max(before, key=score), min(before, key=score), before[0], before[-1], *before]
    budget = max(FEWEST_STEPS, REPLAYED_SHARE * sum(one.steps for one in before))
    sample: list[_Played] = []
    for one in list({one.seed: one for one in ordered}.values())[:MOST_REPLAYS]:
        if len(sample) < fewest or budget > 0:
            sample.append(one)
            budget -= one.steps
    with tempfile.TemporaryDirectory() as scratch:
        again = [one.seed for one in sample]
        playable.pool.play(playable.rollout, again, Path(scratch), lambda *_: None)
        return sample == [_read(Path(scratch), seed, keys) for seed in again]


def _read(folder: Path, seed: int, keys: Sequence[str]) -> _Played:
    episode = read_episode(folder, seed)
    figures = [episode.info.get(key) for key in keys]
    return _Played(seed, episode.score, episode.steps, episode.trace_sha256, figures)
