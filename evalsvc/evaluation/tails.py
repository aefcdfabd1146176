"""Plays on past the time limit, unscored, where it would hide the return of every state."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from evalsvc.agents.kinds import make_policy
from evalsvc.analysis.returns import hidden_tail_steps, needs_tail, tail_return
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepared import Costs, Playable
from evalsvc.spec.agent import TrainingFacts
from evalsvc.system.errors import BadInput

LONGEST_TAIL = 10_000


def tail_returns(
    playable: Playable, facts: TrainingFacts, seeds: Sequence[int]
) -> dict[int, float]:
    """By seed: the discounted return that followed the limit, where the environment goes on."""
    protocol, horizon = playable.protocol, hidden_tail_steps(facts.gamma or 0)
    # Atari's own limit lies beyond the horizon, so a nearer one is there to keep the run short.
    if (
        protocol.atari
        or playable.model.kind == "function"
        or not protocol.max_steps <= horizon <= LONGEST_TAIL
    ):
        return {}
    hidden = [
        episode.seed
        for episode in episodes(playable, seeds)
        if episode.steps == protocol.max_steps and needs_tail(episode, facts)
    ]
    longer = protocol.model_copy(update={"max_steps": protocol.max_steps + int(horizon)})
    policy = make_policy(playable.rollout.signature, longer)
    past_limit = replace(
        playable.without_checkpoint(),
        name=f"{playable.name}, past the limit",
        rollout=replace(playable.rollout, policy=policy, past_limit=True),
        folder=playable.folder / f"to-{longer.max_steps}-{playable.folder.name}",
        costs=Costs(),
    )
    playable.costs.unscored.append(past_limit.costs)
    with suppress(BadInput):  # the environment cannot go on, as when its data end at the limit
        pairs = zip(episodes(playable, hidden), episodes(past_limit, hidden), strict=True)
        found = {own.seed: tail_return(own, played_on, facts) for own, played_on in pairs}
        return {seed: tail for seed, tail in found.items() if tail is not None}
    return {}
