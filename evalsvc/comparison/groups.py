"""Groups of runs, aggregated over training seeds and games."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from evalsvc.analysis.scores import aggregate
from evalsvc.analysis.scores.aggregate import RESAMPLES, stratified_estimate
from evalsvc.evaluation.sources import refuse_unlike
from evalsvc.spec.episode import Doubles
from evalsvc.spec.protocol import ENV_IDENTITY
from evalsvc.spec.results.comparison import Estimate, Group, GroupComparison, Improvement
from evalsvc.spec.results.run import Run
from evalsvc.system.errors import BadInput

IMPROVEMENT_RESAMPLES = 10_000
OF_THE_GAME = ("env_id", "env_factory", "env_kwargs", "game", "max_steps", *ENV_IDENTITY)


def compare_groups(groups: Mapping[str, Sequence[Run]]) -> GroupComparison:
    runs = [run for members in groups.values() for run in members]
    first_of_game = {_game(run): run for run in reversed(runs)}
    for run in runs:
        for other, ignore in ((first_of_game[_game(run)], ()), (runs[0], OF_THE_GAME)):
            if bool(other.protocol.atari) == bool(run.protocol.atari):
                names = (other.checkpoint.path, run.checkpoint.path)
                refuse_unlike(names, other.protocol, run.protocol, ignore=ignore)
    games = sorted(first_of_game)
    normalised = all(run.score.human_normalised is not None for run in runs)
    grids = {name: _grid(name, members, games) for name, members in groups.items()}
    tables = {
        name: np.array([[_score(run, normalised) for run in row] for row in grid])
        for name, grid in grids.items()
    }

    def estimate(
        statistic: Callable[..., Doubles], *names: str, resamples: int = RESAMPLES
    ) -> Estimate:
        found = stratified_estimate(
            statistic, *(tables[name] for name in names), resamples=resamples
        )
        cut_short = any(run.score.cut_short for name in names for run in groups[name])
        related = any(_shares_a_seed(groups[name]) for name in names)
        no_interval = {"ci_low": None, "ci_high": None} if related else {}
        return found.model_copy(update={"cut_short": cut_short, **no_interval})

    return GroupComparison(
        games=tuple(games),
        units="human-normalised" if normalised else "raw",
        groups=tuple(
            Group(
                name=name,
                run_ids=tuple(run.run_id for row in grids[name] for run in row),
                scores=table.tolist(),
                iqm=estimate(aggregate.iqm, name),
                median=estimate(aggregate.median, name),
                mean=estimate(aggregate.mean, name),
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
        notes=tuple(_notes(groups, normalised or len(games) == 1)),
    )


def _game(run: Run) -> str:
    return run.protocol.atari.game if run.protocol.atari else run.protocol.env_id


def _score(run: Run, normalised: bool) -> float | None:
    return run.score.human_normalised if normalised else run.score.mean


def _grid(name: str, runs: Sequence[Run], games: Sequence[str]) -> list[tuple[Run, ...]]:
    """One row for each training run and one column for each game."""
    if len({(_game(run), run.model.sha256) for run in runs}) < len(runs):
        raise BadInput(
            f"Group {name} holds one model twice, which would narrow its intervals. "
            "Give one checkpoint for each training run."
        )
    columns = [[run for run in runs if _game(run) == game] for game in games]
    if len({len(column) for column in columns}) > 1:
        counts = ", ".join(f"{len(c)} of {game}" for game, c in zip(games, columns, strict=True))
        raise BadInput(f"Group {name} has {counts}. Give it as many runs of each game.")
    return list(zip(*columns, strict=True))


def _notes(groups: Mapping[str, Sequence[Run]], one_scale: bool) -> Iterator[str]:
    if not one_scale:
        yield "Not every score can be human-normalised, so raw scores on unlike scales are mixed."
    for name, runs in groups.items():
        if _shares_a_seed(runs):
            yield (
                f"Group {name} has several checkpoints of one training seed. They are not "
                "independent, so it has no intervals. Give one checkpoint for each training run."
            )


def _shares_a_seed(runs: Sequence[Run]) -> bool:
    seeds = Counter((_game(run), run.checkpoint.train_seed) for run in runs)
    return any(seed is not None and count > 1 for (_, seed), count in seeds.items())
