"""The second step: episodes on disk for the seeds that are asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module

from evalsvc.envs.starts import start_of
from evalsvc.evaluation.prepared import Playable, PreparedAgent
from evalsvc.rollout.pool import Pool, Progress
from evalsvc.rollout.shards import is_whole, read_episode, read_samples, read_shard, write_shard
from evalsvc.spec.agent import Agent, Described
from evalsvc.spec.episode import Episode, SampledStates
from evalsvc.spec.signature import Arrays, rows_within

SAMPLED_STATES, SAMPLED_BYTES = 256, 32 << 20


def play(playable: Playable, seeds: Sequence[int]) -> None:
    """See to it that the episode of each seed is on disk, playing only what is not."""
    costs, reuse = playable.costs, not playable.options.no_cache
    start = partial(start_of, playable.protocol, playable.deterministic)
    unseen = [
        seed for seed in seeds if not (seed in costs.seeds_played or seed in costs.seeds_found)
    ]
    costs.seeds_found.update(seed for seed in unseen if reuse and is_whole(playable.folder, seed))
    missing = {seed: start(seed) for seed in unseen if seed not in costs.seeds_found}
    if not missing:
        return
    on_disk = {start(seed): seed for seed in seeds if seed not in missing}
    new = [seed for seed, own in missing.items() if on_disk.setdefault(own, seed) == seed]
    if new:
        _roll_out(playable, new, done=len(seeds) - len(missing))
    for seed, own in missing.items():
        if on_disk[own] != seed:
            write_shard(playable.folder, seed, read_shard(playable.folder, on_disk[own]))
    costs.seeds_played.update(missing)


def episodes(playable: Playable, seeds: Sequence[int]) -> Iterator[Episode]:
    """Plays them all now; then reads them back one at a time, in the order of `seeds`."""
    play(playable, seeds)
    return (read_episode(playable.folder, seed) for seed in seeds)


def sample_states(
    playable: Playable, seeds: Sequence[int], limit: int = SAMPLED_STATES
) -> SampledStates:
    play(playable, seeds)
    limit = rows_within(SAMPLED_BYTES, playable.rollout.signature.state_bytes, limit)
    return read_samples(playable.folder, seeds, limit)


def infer(playable: Playable, inputs: Arrays) -> Arrays:
    return playable.pool.infer(playable.rollout, inputs)


def preload_reference(agent: Agent, pool: Pool) -> None:
    """What parity and the statistics will need is imported while the workers play."""
    reference = "evalsvc.networks.q_network" if isinstance(agent.body, Described) else "onnx"
    for module in (reference, "scipy.special"):
        pool.background.submit(import_module, module)


def _roll_out(playable: Playable, seeds: Sequence[int], done: int) -> None:
    pool, progress = playable.pool, Progress(playable.name, done, done + len(seeds), 0)

    def on_progress(ended: Sequence[int], steps: int) -> None:
        nonlocal progress
        done, played = progress.episodes_done + len(ended), progress.steps + steps
        progress = replace(progress, episodes_done=done, steps=played)
        if pool.progress:
            pool.progress(progress)

    if isinstance(playable, PreparedAgent):
        preload_reference(playable.agent, pool)
    with playable.costs.clock.phase("rollout"):
        on_progress((), 0)
        playable.costs.worker_seconds += pool.play(
            playable.rollout, seeds, playable.folder, on_progress
        )
    playable.costs.episodes_played += len(seeds)
    playable.costs.steps_played += progress.steps
