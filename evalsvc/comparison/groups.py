"""Groups of runs, aggregated over training seeds and games."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from evalsvc.analysis.scores import aggregate
from evalsvc.analysis.scores.aggregate import RESAMPLES, stratified_estimate
from evalsvc.analysis.scores.ranges import known_range
from evalsvc.analysis.scores.summary import reference_scores
from evalsvc.evaluation.prepared import Playable
from evalsvc.evaluation.sources import refuse_other_data, refuse_unlike
from evalsvc.spec.episode import Doubles
from evalsvc.spec.protocol import ENV_IDENTITY
from evalsvc.spec.results.comparison import Estimate, Group, GroupComparison, Improvement
from evalsvc.spec.results.run import Run
from evalsvc.system.errors import BadInput

Statistic = Callable[..., Doubles]
Scales = Mapping[str, tuple[float, float]]
"""By game, the raw scores that count as 0 and as 1."""
IMPROVEMENT_RESAMPLES = 10_000
OF_THE_GAME = ("env_id", "env_factory", "env_kwargs", "game", "max_steps", *ENV_IDENTITY)


def compare_groups(
    groups: Mapping[str, Sequence[Run]], scales: Scales | None = None
) -> GroupComparison:
    """With no `scales`, scores are human-normalised if all can be, and else raw."""
    runs = [run for members in groups.values() for run in members]
    first_of_game = {game_of(run): run for run in reversed(runs)}
    for run in runs:
        refuse_other_data(first_of_game[game_of(run)], run)
        for other, ignore in ((first_of_game[game_of(run)], ()), (runs[0], OF_THE_GAME)):
            if bool(other.protocol.atari) == bool(run.protocol.atari):
                names = (other.checkpoint.path, run.checkpoint.path)
                refuse_unlike(names, other.protocol, run.protocol, ignore=ignore)
    games = sorted(first_of_game)
    human = {
        game: reference_scores(game) for game, run in first_of_game.items() if run.protocol.atari
    }
    if scales is None:
        whole = all(run.score.human_normalised is not None for run in runs)
        scales = {game: scale for game, scale in human.items() if scale and whole}
    tables = {name: score_table(name, members, games, scales) for name, members in groups.items()}

    def estimate(statistic: Statistic, *names: str, resamples: int = RESAMPLES) -> Estimate:
        return group_estimate(statistic, {name: groups[name] for name in names}, scales, resamples)

    return GroupComparison(
        games=tuple(games),
        units=("human-normalised" if scales == human else "normalised") if scales else "raw",
        groups=tuple(
            Group(
                name=name,
                run_ids=tuple(
                    run.run_id for row in _grid(name, groups[name], games) for run in row
                ),
                scores=table.tolist(),
                iqm=estimate(aggregate.iqm, name),
                median=estimate(aggregate.median, name),
                mean=estimate(aggregate.mean, name),
                optimality_gap=estimate(aggregate.optimality_gap, name) if scales else None,
            )
            for name, table in tables.items()
        ),
        improvements=tuple(
            Improvement(
                group=later,
                over=earlier,
                probability=estimate(
                    aggregate.improvement, later, earlier, resamples=IMPROVEMENT_RESAMPLES
                ),
            )
            for earlier, later in combinations(tables, 2)
        ),
        notes=tuple(_notes(groups, bool(scales) or len(games) == 1)),
    )


def group_estimate(
    statistic: Statistic, groups: Mapping[str, Sequence[Run]], scales: Scales, resamples: int
) -> Estimate:
    """Of a statistic that takes a table of scores for each of `groups`."""
    protocols = {game_of(run): run.protocol for runs in groups.values() for run in runs}
    games = sorted(protocols)
    tables = [score_table(name, runs, games, scales) for name, runs in groups.items()]
    ends = _scaled(np.transpose([known_range(protocols[game]) for game in games]), games, scales)
    found = stratified_estimate(statistic, *tables, resamples=resamples, ranges=ends.T.tolist())
    cut_short = any(run.score.cut_short for runs in groups.values() for run in runs)
    shared = any(map(_shares_a_seed, groups.values()))
    no_interval = {"ci_low": None, "ci_high": None} if shared else {}
    return found.model_copy(update={"cut_short": cut_short, **no_interval})


def game_of(run: Run | Playable) -> str:
    return run.protocol.atari.game if run.protocol.atari else run.protocol.env_id


def score_table(name: str, runs: Sequence[Run], games: Sequence[str], scales: Scales) -> Doubles:
    """[training runs, games]."""
    raw = np.array([[run.score.mean for run in row] for row in _grid(name, runs, games)])
    return _scaled(raw, games, scales)


def _scaled(raw: Doubles, games: Sequence[str], scales: Scales) -> Doubles:
    low, high = np.transpose([scales.get(game, (0.0, 1.0)) for game in games])
    return np.asarray((raw - low) / (high - low))


def _grid(name: str, runs: Sequence[Run], games: Sequence[str]) -> list[tuple[Run, ...]]:
    """One row for each training run and one column for each game."""
    if len({(game_of(run), run.model.sha256) for run in runs}) < len(runs):
        raise BadInput(
            f"Group {name} holds one model twice, which would narrow its intervals. "
            "Give one checkpoint for each training run."
        )
    columns = [[run for run in runs if game_of(run) == game] for game in games]
    if len({len(column) for column in columns}) > 1:
        counts = ", ".join(f"{len(c)} of {game}" for game, c in zip(games, columns, strict=True))
        raise BadInput(f"Group {name} has {counts}. Give it as many runs of each game.")
    return list(zip(*columns, strict=True))


def _notes(groups: Mapping[str, Sequence[Run]], one_scale: bool) -> Iterator[str]:
    if not one_scale:
        yield "Not every score can be human-normalised, so raw scores on unlike scales are mixed."
    for name, runs in groups.items():
        if len(runs) == len(set(map(game_of, runs))):
            yield f"Group {name} has one training seed, which gives no interval."
        if _shares_a_seed(runs):
            yield (
                f"Group {name} has several checkpoints of one training seed. They are not "
                "independent, so it has no intervals. Give one checkpoint for each training run."
            )


def _shares_a_seed(runs: Sequence[Run]) -> bool:
    seeds = Counter((game_of(run), run.checkpoint.train_seed) for run in runs)
    return any(seed is not None and count > 1 for (_, seed), count in seeds.items())
