"""Prepares checkpoints and plays them, keeping its workers warm from one to the next.

What only reading or recording needs is imported there, so that the workers start first.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Self

from numpy.typing import NDArray

from evalsvc.api.subject import Costs, Playable, Source, Subject
from evalsvc.export.model import Model, export_model, noise_size_of
from evalsvc.export.precision import lower_precision
from evalsvc.rollout.local import LocalPlayers
from evalsvc.rollout.players import Job, Players
from evalsvc.rollout.shards import copy_shard, is_whole, read_episode, sample_probes
from evalsvc.runtime.hardware import usable_cores
from evalsvc.runtime.meters import MemoryMeter
from evalsvc.spec.agent import Weights
from evalsvc.spec.episode import Episode, Probes
from evalsvc.spec.errors import BadInput
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.run import Precision, Run
from evalsvc.store.store import Store

PROBE_STATES = 256
CALIBRATION_SEEDS = range(2**62, 2**62 + 16)
"""Beyond every seed that a user can ask for, and the same for every run."""
CALIBRATION_MAX_STEPS = 2000


@dataclass(frozen=True, slots=True)
class Progress:
    """How far one request for episodes has come. Reused episodes count as done."""

    name: str
    episodes_done: int
    episodes: int
    steps: int


class Evaluator:
    """A context manager. `options` fix the store and workers, and are the default otherwise."""

    def __init__(
        self, options: EvaluateOptions, progress: Callable[[Progress], None] | None = None
    ) -> None:
        self.options, self._progress = options, progress
        self.store = Store(options.db, options.evidence)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # For what can go on meanwhile: slow imports during play, the reference during analysis.
            self.aside = stack.enter_context(ThreadPoolExecutor(1))
            self.memory = stack.enter_context(MemoryMeter())
            self.players = _players(self.options)
            stack.callback(self.players.close)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def prepare(self, source: Source, options: EvaluateOptions | None = None) -> Subject:
        """Read, check and export a checkpoint. Bad input is refused before anything is written."""
        from evalsvc.api.reading import protocol_and_actions, read_agent

        options, costs = options or self.options, Costs()
        with costs.clock.phase("read"):
            agent = read_agent(source, options)
            protocol, action_names = protocol_and_actions(agent, options)
        with costs.clock.phase("export"):
            name, model = agent.checkpoint.path, export_model(agent, protocol)
            playable = exact = self._playable(name, model, "fp32", protocol, options, costs)
            if options.precision != "fp32":

                def calibration() -> NDArray[Any]:
                    cap = min(protocol.max_steps, CALIBRATION_MAX_STEPS)
                    short = protocol.model_copy(update={"max_steps": cap})
                    player = self._playable(name, model, "fp32", short, options, Costs())
                    return self.probes(player, CALIBRATION_SEEDS).observations

                lowered = lower_precision(model.serialized, options.precision, calibration)
                model = replace(model, serialized=lowered)
                playable = self._playable(name, model, options.precision, protocol, options, costs)
        return Subject(
            **vars(playable), agent=agent, action_names=action_names, fp32_sha256=exact.model.sha256
        )

    def resume(self, run: Run, options: EvaluateOptions | None = None) -> Playable:
        """A stored run's kept model under the run's own protocol; no checkpoint is needed."""
        path, serialized = self.store.model_path(run.model.sha256), b""
        with suppress(OSError):
            serialized = path.read_bytes()
        if hashlib.sha256(serialized).hexdigest() != run.model.sha256:
            raise BadInput(
                f"The model of run {run.run_id} is missing or damaged at {path}. "
                f"Evaluate {run.checkpoint.path} again with this store."
            )
        model = Model(
            serialized, run.model.head, run.model.value_derived, noise_size_of(serialized)
        )
        name, precision = run.checkpoint.path, run.model.precision
        return self._playable(
            name, model, precision, run.protocol, options or self.options, Costs()
        )

    def play(self, playable: Playable, seeds: Sequence[int]) -> None:
        """See to it that the episode of each seed is on disk, playing only what is not."""
        from evalsvc.envs.starts import start_of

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
            self._roll_out(playable, new, done=len(seeds) - len(missing))
        for seed, start in missing.items():
            if on_disk[start] != seed:
                copy_shard(playable.folder, on_disk[start], seed)
        costs.seeds_played.update(missing)

    def episodes(self, playable: Playable, seeds: Sequence[int]) -> Iterator[Episode]:
        """Plays them all now; then reads them back one at a time, in the order of `seeds`."""
        self.play(playable, seeds)
        return (read_episode(playable.folder, seed) for seed in seeds)

    def probes(self, playable: Playable, seeds: Sequence[int], limit: int = PROBE_STATES) -> Probes:
        self.play(playable, seeds)
        return sample_probes(playable.folder, seeds, limit)

    def infer(self, playable: Playable, observations: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return self.players.infer(playable.job, observations).outputs

    def record(
        self,
        subject: Subject,
        seeds: Sequence[int],
        command: str | None = None,
        amend: Callable[[Run], Run] | None = None,
    ) -> Run:
        """Play what is missing, analyse it, and commit the run, as amended, to the store."""
        self.play(subject, seeds)
        from evalsvc.api.recording import record_run

        run = record_run(self, subject, seeds, command, amend)
        self.memory.restart()
        return run

    def _roll_out(self, playable: Playable, seeds: Sequence[int], done: int) -> None:
        progress = Progress(playable.name, done, done + len(seeds), 0)

        def on_progress(episodes: int, steps: int) -> None:
            nonlocal progress
            done, played = progress.episodes_done + episodes, progress.steps + steps
            progress = replace(progress, episodes_done=done, steps=played)
            if self._progress:
                self._progress(progress)

        if isinstance(playable, Subject):
            described = isinstance(playable.agent.body, Weights)
            self.aside.submit(import_module, "evalsvc.networks.q_network" if described else "onnx")
            self.aside.submit(import_module, "evalsvc.api.recording")
        with playable.costs.clock.phase("rollout"):
            on_progress(0, 0)
            self.players.play(playable.job, seeds, playable.folder, on_progress)
        playable.costs.steps_played += progress.steps

    def _playable(
        self,
        name: str,
        model: Model,
        precision: Precision,
        protocol: Protocol,
        options: EvaluateOptions,
        costs: Costs,
    ) -> Playable:
        info, path = model.info(precision), self.store.keep_model(model.serialized)
        engine = self.players.engine(path.resolve(), options.device)
        job = Job(
            model=path.resolve(),
            provider=engine.provider,
            protocol=protocol,
            head=model.head,
            noise_size=model.noise_size,
            keep_distributions=options.distributions and model.head.kind != "scalar",
            env_factory=options.env_factory,
        )
        # A factory's code can change under the same name, so its episodes are never reused.
        unrepeatable = os.urandom(8).hex() if protocol.env_factory else ""
        key = f"{info.sha256} {protocol.digest()} {engine.digest()} {job.keep_distributions}"
        folder = self.store.cache_folder(hashlib.sha256((key + unrepeatable).encode()).hexdigest())
        return Playable(
            name=name,
            options=options,
            model=info,
            engine=engine,
            job=job,
            folder=folder.resolve(),
            costs=costs,
        )


def _players(options: EvaluateOptions) -> Players:
    if options.cluster:
        from evalsvc.rollout.cluster import ClusterPlayers

        return ClusterPlayers(options.cluster)
    return LocalPlayers(options.workers or min(usable_cores(), options.episodes))
