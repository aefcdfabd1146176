"""Plays one agent with and without random starts, sticky actions and a little epsilon."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from evalsvc.analysis.diagnostics.robustness import RANDOM_STARTS, robustness_findings
from evalsvc.checkpoints.hub import fetched
from evalsvc.evaluation.command import evaluate_command
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import PreparedAgent, Source
from evalsvc.evaluation.reading import play_settings, protocol_and_env, read_agent
from evalsvc.evaluation.record import record
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Progress
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import PlaySettings, Protocol
from evalsvc.spec.results.diagnostics import Finding
from evalsvc.spec.results.robustness import Condition, Robustness
from evalsvc.spec.results.run import Run
from evalsvc.store.store import Store

NOOPS, STICKY, EPSILON = 30, 0.25, 0.01
PLAIN = "no randomness"
REPEATS_TO_TRUST = 3


def robustness(
    path: Source, *, progress: Callable[[Progress], None] | None = None, **options: Any
) -> Robustness:
    """Takes `evaluate`'s options. Each condition is stored as a run of its own."""
    settings = EvaluateOptions.checked(options, "Options")
    agent = read_agent(fetched(path), settings)
    protocol, _ = protocol_and_env(agent, settings)
    play, seeds = play_settings(agent.play, settings), settings.seeds
    unruled = settings.model_copy(update={"protocol": None, "epsilon": None})
    command = f"{evaluate_command(agent.checkpoint.path, settings, seeds)} --robustness"
    (plain_name, plain_rules), *others = _conditions(protocol).items()
    found: tuple[Finding, ...] = ()

    def with_findings(plain: Run) -> Run:
        nonlocal found
        found = robustness_findings(plain, {name: run.score for name, run in runs.items()})
        return plain.model_copy(update={"findings": (*found, *plain.findings)})

    store = Store(settings.db, settings.evidence)
    with open_pool(settings, progress) as pool:

        def under(rules: PlaySettings) -> PreparedAgent:
            return prepare(replace(agent, play=play.overridden_by(rules)), unruled, store, pool)

        runs = {name: record(under(rules), seeds, store, command) for name, rules in others}
        prepared = under(plain_rules)
        if protocol.atari and prepared.deterministic:
            # Most games have only one such episode, and playing it again says nothing new.
            tried = episodes(prepared, seeds[:REPEATS_TO_TRUST])
            seeds = seeds[:1] if len({episode.trace_sha256 for episode in tried}) == 1 else seeds
        plain = record(prepared, seeds, store, command, with_findings)
    conditions = tuple(
        Condition(
            name=name,
            run_id=run.run_id,
            protocol=run.protocol,
            episodes=len(run.episodes),
            score=run.score,
        )
        for name, run in {plain_name: plain, **runs}.items()
    )
    return Robustness(
        run_id=plain.run_id, checkpoint=agent.checkpoint, conditions=conditions, findings=found
    )


def _conditions(protocol: Protocol) -> dict[str, PlaySettings]:
    """Amounts that the protocol already sets are kept."""
    epsilon = protocol.epsilon or EPSILON
    if protocol.atari is None:
        amounts = sorted({0, epsilon, 0.05})
        return {f"epsilon {amount:g}": PlaySettings(epsilon=amount) for amount in amounts}
    still = PlaySettings(noop_max=0, sticky_prob=0, epsilon=0)
    sources: dict[str, dict[str, float]] = {
        RANDOM_STARTS: {"noop_max": protocol.atari.noop_max or NOOPS},
        "sticky actions": {"sticky_prob": protocol.atari.sticky_prob or STICKY},
        f"epsilon {epsilon:g}": {"epsilon": epsilon},
    }
    together = {key: value for source in sources.values() for key, value in source.items()}
    changes = {PLAIN: {}, **sources, "all three": together}
    return {name: still.model_copy(update=change) for name, change in changes.items()}
