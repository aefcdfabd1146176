"""Turns played episodes into a stored run."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from evalsvc.analysis.gap import GapTally
from evalsvc.analysis.score import summarise_scores
from evalsvc.analysis.states import analyse
from evalsvc.api.command import evaluate_command
from evalsvc.api.diagnose import Diagnosis
from evalsvc.api.exact_gap import exact_gap
from evalsvc.api.numerics import kept_reference, measure_latency_ms, measure_parity
from evalsvc.api.subject import Subject
from evalsvc.rollout.shards import read_episode
from evalsvc.runtime.hardware import host_facts
from evalsvc.spec.episode import AnalysedEpisode, Episode
from evalsvc.spec.run import EpisodeSummary, Run, Runtime

if TYPE_CHECKING:
    from evalsvc.api.evaluator import Evaluator


def record_run(
    evaluator: "Evaluator",
    subject: Subject,
    seeds: Sequence[int],
    command: str | None,
    amend: Callable[[Run], Run] | None,
) -> Run:
    with evaluator.store.draft() as draft:
        run = _measured(evaluator, subject, seeds, draft, command)
        return evaluator.store.finish(draft, amend(run) if amend else run).record


def _measured(
    evaluator: "Evaluator", subject: Subject, seeds: Sequence[int], draft: Path, command: str | None
) -> Run:
    """Each episode is counted on its way into the draft, so it is analysed once."""
    agent, protocol, clock = subject.agent, subject.protocol, subject.costs.clock
    run_id, tally, diagnosis = os.urandom(8).hex(), GapTally(agent.training), Diagnosis(subject)
    summaries: list[EpisodeSummary] = []

    def counted() -> Iterator[AnalysedEpisode]:
        first_with_trace: dict[str, int] = {}
        for index, episode in enumerate(_episodes(subject, seeds)):
            analysed = analyse(index, episode, agent.training, subject.model.head)
            tally.add(analysed)
            diagnosis.add(analysed)
            first = first_with_trace.setdefault(episode.trace_sha256, index)
            summaries.append(_summary(analysed, first))
            yield analysed

    with clock.phase("analysis"):
        observations = evaluator.probes(subject, seeds).observations
        reference = evaluator.aside.submit(kept_reference, subject, observations)
        evaluator.store.add_states(draft, run_id, counted())
        score = summarise_scores(summaries, protocol.atari.game if protocol.atari else None)
        gap = tally.result(np.array([summary.duplicate_of is None for summary in summaries]))
        exact = exact_gap(protocol, agent.training.gamma, _episodes(subject, seeds))
        gap = gap.model_copy(update={"exact": exact})
        diagnostics, findings = diagnosis.finish(
            evaluator, seeds, observations, score, gap, summaries
        )
    with clock.phase("parity"):
        parity = measure_parity(evaluator.players, subject, observations, reference)
        latency = measure_latency_ms(evaluator.players, subject, observations)
    return Run(
        run_id=run_id,
        created_at=datetime.now(UTC),
        checkpoint=agent.checkpoint,
        training=agent.training,
        model=subject.model,
        engine=subject.engine,
        protocol=protocol,
        protocol_id=protocol.protocol_id,
        action_names=subject.action_names,
        seed=seeds[0],
        steps=sum(summary.steps for summary in summaries),
        score=score,
        gap=gap,
        parity=parity,
        diagnostics=diagnostics,
        findings=findings,
        runtime=_runtime(evaluator, subject, seeds, latency),
        episodes=tuple(summaries),
        command=command or evaluate_command(agent.checkpoint.path, subject.options, seeds),
    )


def _episodes(subject: Subject, seeds: Sequence[int]) -> Iterator[Episode]:
    return (read_episode(subject.folder, seed) for seed in seeds)


def _summary(analysed: AnalysedEpisode, first_with_trace: int) -> EpisodeSummary:
    episode = analysed.episode
    return EpisodeSummary(
        episode=analysed.index,
        seed=episode.seed,
        score=episode.score,
        steps=episode.steps,
        end_reason=episode.end_reason,
        trace_sha256=episode.trace_sha256,
        stalled_steps=int(analysed.stalled.sum()),
        duplicate_of=None if first_with_trace == analysed.index else first_with_trace,
    )


def _runtime(
    evaluator: "Evaluator", subject: Subject, seeds: Sequence[int], latency: tuple[float, float]
) -> Runtime:
    costs, memory = subject.costs, evaluator.memory
    memory.sample()
    on_gpu = subject.engine.device == "cuda"
    steps = costs.steps_played
    return Runtime(
        wall_seconds=costs.clock.total,
        phase_seconds=dict(costs.clock.seconds),
        workers=evaluator.players.workers,
        episodes_reused=sum(seed not in costs.seeds_played for seed in seeds),
        steps_played=steps,
        steps_per_second=steps / costs.clock.seconds["rollout"] if steps else None,
        latency_p50_ms=latency[0],
        latency_p95_ms=latency[1],
        peak_ram_bytes=memory.peak_ram_bytes,
        peak_vram_bytes=memory.peak_vram_bytes if on_gpu else None,
        vram_method=memory.vram_method if on_gpu else None,
        host=host_facts(),
    )
