"""The second step: episodes on disk for the seeds that are asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from evalsvc.envs.starts import start_of
from evalsvc.evaluation.prepared import Playable, PreparedAgent
from evalsvc.rollout.pool import Progress
from evalsvc.rollout.shards import copy_shard, is_whole, read_episode, sample_probes
from evalsvc.spec.agent import Weights
from evalsvc.spec.episode import Episode, Probes

SAMPLED_STATES = 256


def play(playable: Playable, seeds: Sequence[int]) -> None:
    """See to it that the episode of each seed is on disk, playing only what is not."""
    costs, reuse = playable.costs, not playable.options.no_cache
    missing = {
        seed: start_of(playable.protocol, seed)
        for seed in seeds
        if seed not in costs.seeds_played and not (reuse and is_whole(playable.folder, seed))
    }
    if not missing:
        return
    on_disk = {start_of(playable.protocol, seed): seed for seed in seeds if seed not in missing}
    new = [seed for seed, start in missing.items() if on_disk.setdefault(start, seed) == seed]
    if new:
        _roll_out(playable, new, done=len(seeds) - len(missing))
    for seed, start in missing.items():
        if on_disk[start] != seed:
            copy_shard(playable.folder, on_disk[start], seed)
    costs.seeds_played.update(missing)


def episodes(playable: Playable, seeds: Sequence[int]) -> Iterator[Episode]:
    """Plays them all now; then reads them back one at a time, in the order of `seeds`."""
    play(playable, seeds)
    return (read_episode(playable.folder, seed) for seed in seeds)


def sample_states(playable: Playable, seeds: Sequence[int], limit: int = SAMPLED_STATES) -> Probes:
    play(playable, seeds)
    return sample_probes(playable.folder, seeds, limit)


def infer(playable: Playable, observations: NDArray[Any]) -> dict[str, NDArray[Any]]:
    return playable.pool.infer(playable.rollout, observations).outputs


def _roll_out(playable: Playable, seeds: Sequence[int], done: int) -> None:
    pool, progress = playable.pool, Progress(playable.name, done, done + len(seeds), 0)

    def on_progress(episodes: int, steps: int) -> None:
        nonlocal progress
        done, played = progress.episodes_done + episodes, progress.steps + steps
        progress = replace(progress, episodes_done=done, steps=played)
        if pool.progress:
            pool.progress(progress)

    if isinstance(playable, PreparedAgent):  # parity's reference loads while the workers play
        described = isinstance(playable.agent.body, Weights)
        pool.background.submit(import_module, "evalsvc.networks.q_network" if described else "onnx")
    with playable.costs.clock.phase("rollout"):
        on_progress(0, 0)
        pool.play(playable.rollout, seeds, playable.folder, on_progress)
    playable.costs.steps_played += progress.steps
