"""Whether an agent's score survives a little randomness."""

from collections.abc import Mapping

from evalsvc.spec.numbers import number
from evalsvc.spec.results.diagnostics import Finding
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.score import Score

RANDOM_STARTS = "random starts"
MEMORISED_LOSS, FRAGILE_LOSS = 0.5, 0.25
"""Shares of the agent's lead over random play."""


def robustness_findings(plain: Run, shaken: Mapping[str, Score]) -> tuple[Finding, ...]:
    """`plain` had no added randomness; `shaken` has the score under each kind, by its name."""
    best, random = plain.score.mean, plain.diagnostics.random_score
    lead = abs(best) if random is None else best - random
    surely_above = best if plain.score.ci_low is None else plain.score.ci_low
    losses = {
        name: (best - score.mean) / lead
        for name, score in shaken.items()
        if lead > 0 and (score.mean if score.ci_high is None else score.ci_high) < surely_above
    }
    if plain.score.distinct_episodes == 1 and losses.get(RANDOM_STARTS, 0) >= MEMORISED_LOSS:
        memorised = Finding(
            code="memorised",
            message=f"The agent has memorised one game: it scores {number(best)} from the one "
            f"fixed start, and {number(shaken[RANDOM_STARTS].mean)} with random starts.",
            next_step="Report the score with random starts or sticky actions, and train with them.",
        )
        return (memorised,)
    drops = [
        f"{number(shaken[name].mean)} with {name}"
        for name in losses
        if losses[name] >= FRAGILE_LOSS
    ]
    if not drops:
        return ()
    fragile = Finding(
        code="fragile",
        message="A little randomness costs the agent much of its score: it falls from "
        f"{number(best)} to {', '.join(drops)}.",
        next_step="Evaluate under the randomness that it will meet, and train with it.",
    )
    return (fragile,)
