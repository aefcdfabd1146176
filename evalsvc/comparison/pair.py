"""Two runs side by side."""

from typing import Literal

import numpy as np

from evalsvc.agents.policy import best_allowed
from evalsvc.analysis.scores.aggregate import episode_improvement
from evalsvc.analysis.scores.contrast import (
    info_differences,
    parting_step,
    regrets,
    score_difference,
    score_estimate,
)
from evalsvc.evaluation.play import infer, sample_states
from evalsvc.evaluation.prepare import resume
from evalsvc.rollout.pool import Pool
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.comparison import ChangedState, Entry, PairComparison, Parting
from evalsvc.spec.results.run import Run
from evalsvc.spec.signature import preferences
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, NotFound

STATES_OF_EACH = 1024
EPISODES_OF_EACH = 32
MOST_CHANGED = 10
PLAYED_BY: tuple[Literal["first", "second"], ...] = ("first", "second")


def entry(run: Run, options: EvaluateOptions) -> Entry:
    score = score_estimate(run, options.score_range)
    return Entry(
        name=run.checkpoint.path,
        run_id=run.run_id,
        episodes=len(run.episodes),
        score=score,
        info=run.info,
    )


def compare_pair(
    first: SavedRun, second: SavedRun, options: EvaluateOptions, pool: Pool
) -> PairComparison:
    runs, notes = (first.run, second.run), []
    difference, pairs = score_difference(*runs, options.score_range)
    repeats = False not in (first.run.reproducible, second.run.reproducible)
    if not repeats:
        notes.append("The environment does not repeat, so the difference is not paired.")
    elif not pairs:
        notes.append("The runs share few or no seeds, so the difference is not paired.")
    states, partings = 0, []
    changed: list[ChangedState] = []
    try:
        states, changed = _changed_states(runs, options, first.store, pool)
    except BadInput as error:
        notes.append(f"Greedy actions were not compared. {error}")
    try:
        partings = _partings(first, second) if repeats else []
    except NotFound as error:
        notes.append(f"Episodes were not compared step by step. {error}")
    scores = [np.array([episode.score for episode in run.episodes]) for run in runs]
    return PairComparison(
        first=entry(first.run, options),
        second=entry(second.run, options),
        pairs=pairs,
        score_difference=difference,
        info_differences=info_differences(*runs),
        probability_of_improvement=episode_improvement(scores[1], scores[0]),
        common_states=states,
        action_disagreement=len(changed) / states if states else None,
        changed_states=tuple(sorted(changed, key=lambda state: -state.regret)[:MOST_CHANGED]),
        partings=tuple(partings),
        notes=tuple(notes),
    )


def _changed_states(
    runs: tuple[Run, Run], options: EvaluateOptions, store: Store, pool: Pool
) -> tuple[int, list[ChangedState]]:
    """Both models are asked about states from the play of each."""
    if runs[0].protocol.pixels != runs[1].protocol.pixels:
        raise BadInput("The agents see the screen through different pixel pipelines.")
    if any(run.model.kind == "function" for run in runs):
        raise BadInput("A function may keep state, so it has no one action for a state.")
    if any(run.model.recurrent for run in runs):
        raise BadInput("An agent with a memory has no one action for a state of the other's play.")
    playables = [resume(run, options, store, pool) for run in runs]
    names, states, changed = runs[0].action_names, 0, []
    for played_by, playable, run in zip(PLAYED_BY, playables, runs, strict=True):
        seeds = [episode.seed for episode in run.episodes if episode.duplicate_of is None]
        sampled = sample_states(playable, seeds[:EPISODES_OF_EACH], STATES_OF_EACH)
        first_q, second_q = (preferences(infer(one, sampled.inputs)) for one in playables)
        first, second = (best_allowed(worth, sampled.inputs) for worth in (first_q, second_q))
        allowed = sampled.inputs.get("mask", True)
        regret = regrets(*(np.where(allowed, worth, -np.inf) for worth in (first_q, second_q)))
        states += len(regret)
        changed += [
            ChangedState(
                played_by=played_by,
                seed=sampled.seeds[row],
                step=sampled.steps[row],
                actions=(names[first[row]], names[second[row]]),
                q=(first_q[row].tolist(), second_q[row].tolist()),
                regret=regret[row],
            )
            for row in np.flatnonzero(first != second)
        ]
    return states, changed


def _partings(first: SavedRun, second: SavedRun) -> list[Parting]:
    earlier = {
        first.run.episodes[number].seed: (first.run.episodes[number].score, rows["action"])
        for number, rows in first.states()
    }
    partings = []
    for number, rows in second.states():
        episode = second.run.episodes[number]
        if episode.seed in earlier:
            score, actions = earlier[episode.seed]
            step = parting_step(actions, rows["action"])
            partings.append(Parting(seed=episode.seed, step=step, scores=(score, episode.score)))
    return partings
