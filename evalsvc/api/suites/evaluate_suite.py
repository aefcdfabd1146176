"""Evaluate a folder of training runs, going on from what the store holds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
from pydantic import Field

from evalsvc.analysis.scores.summary import reference_scores
from evalsvc.api.suites.evaluated_suite import EvaluatedSuite
from evalsvc.comparison.groups import game_of
from evalsvc.comparison.suite import summarise_suite
from evalsvc.comparison.suite_layout import Training, find_trainings
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.evaluation.random_play import MOST_EPISODES, mean_random_score
from evalsvc.evaluation.record import record
from evalsvc.evaluation.sources import reading_for, share_a_spec
from evalsvc.gating.history import history, is_run_of
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Progress
from evalsvc.spec.options import EvaluateOptions, Points
from evalsvc.spec.results.run import Run
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

Checkpoints = Mapping[Training, Mapping[int | None, Path]]


class SuiteOptions(EvaluateOptions):
    layout: Annotated[str, Field(max_length=200)] | None = None
    scales: dict[str, tuple[Points, Points]] = Field(default={})
    final: bool = False


def suite(
    folder: str | Path,
    *,
    output: str | Path | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> EvaluatedSuite:
    """The options are those of `evalsvc suite`; `scales` maps a game to its scores for 0 and 1."""
    given = SuiteOptions.checked(options, "Options")
    settings = EvaluateOptions(
        **{name: getattr(given, name) for name in EvaluateOptions.model_fields}
    )
    if output and any(path.is_file() for path in (Path(output), *Path(output).parents)):
        raise BadInput(f"{output} is a file, or lies in one. Give -o a folder.")
    store, scales, about = Store(given.db, given.evidence), {}, dict[str, None]()
    final: dict[str, list[Run]] = defaultdict(list)
    by_step: dict[str, dict[int, list[Run]]] = defaultdict(lambda: defaultdict(list))
    with open_pool(settings, progress) as pool:
        trainings = find_trainings(Path(folder), given.layout, given.env)
        games = {training.env for training in trainings}
        _check_whole(trainings, games, given)
        shared = share_a_spec(given, ([*files.values()][-1] for files in trainings.values()))

        def prepared(training: Training, path: Path) -> PreparedAgent:
            tags = given.tags | {"algorithm": training.algorithm, "seed": training.seed}
            own = settings.model_copy(update={"env": training.env, "tags": tags, "step": None})
            own = own if own.model else reading_for(path, own, None, shared)
            return prepare(path, own, store, pool)

        # Before anything is played, since a game may turn out to have no scale.
        for env, training in {training.env: training for training in trainings}.items():
            agent = prepared(training, [*trainings[training].values()][-1])
            if found := _scale(agent, given.scales.get(env), needed=len(games) > 1):
                scales[game_of(agent)], about[found[1]] = found[0], None
        for training, files in trainings.items():
            steps = [] if given.final else _common_steps(trainings, training.algorithm)
            last = [*files][-1]
            runs = {
                at: _run(prepared(training, files[at]), store)
                for at in dict.fromkeys([*steps, last])
            }
            final[training.algorithm].append(runs[last])
            for step in steps:
                by_step[training.algorithm][step].append(runs[step])
    found_suite = summarise_suite(final, by_step, scales, " ".join(about))
    notes = (*found_suite.notes, *_notes(trainings, curves=not given.final))
    result = EvaluatedSuite(**dict(found_suite) | {"notes": notes})
    if output:
        result.save(output)
    return result


def _check_whole(trainings: Checkpoints, games: set[str], options: SuiteOptions) -> None:
    counts = Counter((training.algorithm, training.env) for training in trainings)
    for algorithm in {training.algorithm for training in trainings}:
        if len({counts[algorithm, game] for game in games}) > 1:
            found = ", ".join(f"{counts[algorithm, game]} of {game}" for game in sorted(games))
            raise BadInput(
                f"The training runs of {algorithm} are {found}. Give it as many of each game, or "
                "if these names are misread, give --layout."
            )
    for game, (low, high) in options.scales.items():
        if game not in games or low >= high:
            raise BadInput(
                f"--scale takes one of {', '.join(sorted(games))}, then a lower and a higher score."
            )


def _common_steps(trainings: Checkpoints, algorithm: str) -> list[int]:
    own = [set(files) for training, files in trainings.items() if training.algorithm == algorithm]
    return sorted(step for step in set.intersection(*own) if step is not None)


def _run(prepared: PreparedAgent, store: Store) -> Run:
    for earlier in history(store, prepared.agent.checkpoint.checkpoint_id):
        if isinstance(earlier, Run) and is_run_of(earlier, prepared):
            return earlier
    return record(prepared, prepared.options.seeds, store)


def _scale(
    agent: PreparedAgent, stated: tuple[float, float] | None, *, needed: bool
) -> tuple[tuple[float, float], str] | None:
    """The scores that count as 0 and 1, and what they are."""
    protocol = agent.protocol
    if stated:
        return (
            stated,
            f"On {protocol.env_id}, 0 is a score of {stated[0]:g} and 1 is {stated[1]:g}.",
        )
    if protocol.atari and (published := reference_scores(protocol.atari.game)):
        return published, "On Atari, 0 is random play and 1 is a human's score."
    spec = (
        None if protocol.env_factory or protocol.env_kwargs else gym.registry.get(protocol.env_id)
    )
    solved = spec.reward_threshold if spec else None
    if solved is not None and (random := mean_random_score(agent)) < solved:
        return (random, solved), (
            f"A score of 0 is the mean of {MOST_EPISODES} random episodes, and 1 is the game's "
            "reward threshold in Gymnasium."
        )
    if needed:
        raise BadInput(
            f"The scores of {protocol.env_id} have no known scale, so they cannot be averaged with "
            f"other games'. Say what counts as 0 and 1: --scale {protocol.env_id} LOW HIGH"
        )
    return None


def _notes(trainings: Checkpoints, *, curves: bool) -> list[str]:
    ends, notes = defaultdict(set), []
    for training, files in trainings.items():
        ends[training.env].add([*files][-1])
        if curves and len(files) > 2 > len(_common_steps(trainings, training.algorithm)):
            notes.append(f"The runs of {training.algorithm} share too few steps for a curve.")
    for game, steps in ends.items():
        known = sorted(step for step in steps if step)
        if known and known[-1] > 1.05 * known[0]:  # an update's last batch may overshoot a little
            notes.append(f"Training on {game} took from {known[0]:,} to {known[-1]:,} steps.")
    return list(dict.fromkeys(notes))
