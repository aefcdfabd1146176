"""The third step: played episodes become a stored run."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from evalsvc.analysis.gap import GapTally
from evalsvc.analysis.scores.info import SUCCESS, check_reported, summarise_info
from evalsvc.analysis.scores.summary import is_cut_short, summarise_scores
from evalsvc.analysis.states import analyse
from evalsvc.envs.data_files import portable
from evalsvc.evaluation.command import evaluate_command
from evalsvc.evaluation.diagnose import Diagnosis
from evalsvc.evaluation.exact_gap import exact_gap
from evalsvc.evaluation.numerics import kept_reference, measure_latency_ms, measure_parity
from evalsvc.evaluation.play import episodes, play, sample_states
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.evaluation.repeat import sample_actions
from evalsvc.evaluation.reuse import is_reproducible
from evalsvc.evaluation.tails import tail_returns
from evalsvc.runtime.hardware import host_facts
from evalsvc.spec.episode import AnalysedEpisode
from evalsvc.spec.results.measurements import Runtime
from evalsvc.spec.results.run import EpisodeSummary, Run
from evalsvc.store.store import Store


def record(
    prepared: PreparedAgent,
    seeds: Sequence[int],
    store: Store,
    command: str | None = None,
    amend: Callable[[Run], Run] | None = None,
) -> Run:
    """Play what is missing, analyse it, and commit the run, as amended, to the store."""
    play(prepared, seeds)
    with store.draft() as draft:
        run = measured(prepared, seeds, store, draft, command)
        run = store.finish(draft, amend(run) if amend else run).record
    prepared.pool.memory.restart()
    return run


def measured(
    prepared: PreparedAgent,
    seeds: Sequence[int],
    store: Store,
    draft: Path,
    command: str | None = None,
) -> Run:
    """Each episode is counted on its way into the draft, so it is analysed once."""
    agent, protocol, clock = prepared.agent, prepared.protocol, prepared.costs.clock
    run_id, tally, diagnosis = os.urandom(8).hex(), GapTally(agent.training), Diagnosis(prepared)
    summaries: list[EpisodeSummary] = []
    reproducible, keys = is_reproducible(prepared, seeds), {*prepared.options.info, SUCCESS}
    reported: set[str] = set()
    data_files: dict[str, str | None] = {}

    def counted() -> Iterator[AnalysedEpisode]:
        first_with_trace: dict[str, int] = {}
        for index, episode in enumerate(episodes(prepared, seeds)):
            analysed = analyse(
                index, episode, agent.training, prepared.model.head, tails.get(episode.seed)
            )
            tally.add(analysed)
            diagnosis.add(analysed)
            first = first_with_trace.setdefault(episode.trace_sha256, index)
            cut_short = is_cut_short(episode, protocol, prepared.env.step_limit)
            reported.update(episode.info)
            data_files.update(episode.data_files)
            summaries.append(_summary(analysed, first, cut_short, tails.get(episode.seed), keys))
            yield analysed

    with clock.phase("analysis"):
        states = sample_states(prepared, seeds).inputs
        reference = prepared.pool.background.submit(kept_reference, prepared, states)
        # A search makes each step costly, and a tail is longer than its episode.
        spares_tails = bool(protocol.simulations) and not prepared.options.diagnostics
        plays_on = reproducible is not False and not spares_tails
        tails = tail_returns(prepared, agent.training, seeds) if plays_on else {}
        store.add_states(draft, run_id, counted())
        check_reported(prepared.options.info, reported)
        score = summarise_scores(summaries, protocol, prepared.options.score_range)
        gap = tally.result(np.array([summary.duplicate_of is None for summary in summaries]))
        gamma = None if agent.training.unknown_output else agent.training.gamma
        exact = exact_gap(protocol, gamma, episodes(prepared, seeds))
        gap = gap.model_copy(update={"exact": exact})
        if spares_tails and gap.coverage == 0:
            reason = "No state's return is known. Add --diagnostics to search on past a time limit."
            gap = gap.model_copy(update={"null_reason": reason})
        diagnostics, findings = diagnosis.finish(store, seeds, states, score, gap, summaries)
    with clock.phase("parity"):
        parity = measure_parity(prepared, states, reference.result(), seeds[0])
        latency = measure_latency_ms(prepared, states, seeds[0])
    return Run(
        run_id=run_id,
        created_at=datetime.now(UTC),
        checkpoint=agent.checkpoint,
        training=agent.training,
        model=prepared.model,
        engine=prepared.engine,
        protocol=protocol,
        protocol_id=protocol.protocol_id,
        action_names=prepared.env.action_names,
        seed=seeds[0],
        steps=sum(summary.steps for summary in summaries),
        score=score,
        gap=gap,
        parity=parity,
        diagnostics=diagnostics,
        findings=findings,
        runtime=_runtime(prepared, seeds, latency),
        episodes=tuple(summaries),
        info=summarise_info(summaries),
        reproducible=reproducible,
        sample_actions=sample_actions(prepared, summaries),
        data_files=portable(data_files),
        tags=prepared.options.tags,
        command=command or evaluate_command(agent.checkpoint.path, prepared.options, seeds),
    )


def _summary(
    analysed: AnalysedEpisode,
    first_with_trace: int,
    cut_short: bool,
    tail: float | None,
    keys: set[str],
) -> EpisodeSummary:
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
        cut_short=cut_short,
        tail_return=tail,
        info={key: episode.info[key] for key in sorted(keys & episode.info.keys())},
    )


def _runtime(
    prepared: PreparedAgent, seeds: Sequence[int], latency: tuple[float, float]
) -> Runtime:
    costs, peak_ram_bytes = prepared.costs, prepared.pool.memory.sample()
    on_gpu = prepared.engine.device == "cuda"
    vram = prepared.pool.call("vram", prepared.rollout) if on_gpu else {}
    steps = costs.steps_played
    return Runtime(
        wall_seconds=costs.clock.total,
        phase_seconds=dict(costs.clock.seconds),
        workers=prepared.pool.workers,
        episodes_reused=sum(seed not in costs.seeds_played for seed in seeds),
        steps_played=steps,
        steps_per_second=steps / costs.clock.seconds["rollout"] if steps else None,
        latency_p50_ms=latency[0],
        latency_p95_ms=latency[1],
        peak_ram_bytes=peak_ram_bytes,
        **{"peak_vram_bytes": None, "vram_method": None} | vram,
        device_reason=prepared.device_reason,
        host=host_facts(),
    )
