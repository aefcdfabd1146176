"""`evalsvc compare`."""

from statistics import median
from typing import TYPE_CHECKING, Any

import click

from evalsvc.cli.columns import echo_columns
from evalsvc.cli.options import evaluate_options, given, json_option
from evalsvc.cli.progress import progress_bar
from evalsvc.system.errors import BadInput

if TYPE_CHECKING:
    from evalsvc.spec.results.comparison import (
        Entry,
        Estimate,
        GroupComparison,
        PairComparison,
        Ranking,
    )

ROWS_SHOWN = 5


@click.command()
@click.argument("sources", metavar="[CKPT|RUN|FILE.json]...", nargs=-1)
@click.option(
    "--group",
    "members",
    metavar="NAME=SOURCE",
    multiple=True,
    help="Add a source, or a quoted glob pattern, to a group of training runs.",
)
@click.option("--by", metavar="algorithm|KEY", help="Group by each run's algorithm, or by a tag.")
@evaluate_options
@json_option
def compare(
    sources: tuple[str, ...],
    members: tuple[str, ...],
    by: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Compare two agents, pick the best of many, or aggregate groups.

    Two sources are compared in detail. Of three or more, the best plays again on fresh seeds.
    """
    from evalsvc.api.compare import compare as compare_sources

    groups: dict[str, list[str]] = {}
    for member in members:
        name, _, source = member.partition("=")
        if not (name and source):
            raise BadInput(
                f"--group {member} is not NAME=SOURCE, such as dqn='runs/dqn-*/last.pt'."
            )
        groups.setdefault(name, []).append(source)
    with progress_bar() as progress:
        result = compare_sources(sources, groups=groups, by=by, progress=progress, **given(options))
    if as_json:
        return click.echo(result.model_dump_json())
    if result.kind == "pair":
        _show_pair(result)
    elif result.kind == "ranking":
        _show_ranking(result)
    else:
        _show_groups(result)
    for note in result.notes:
        click.secho(f"  ! {note}", fg="yellow")


def _estimate(estimate: "Estimate") -> str:
    from evalsvc.cli.summary import with_interval

    label = ", cut short" * estimate.cut_short
    return with_interval(estimate.value, estimate.ci_low, estimate.ci_high) + label


def _entry(entry: "Entry") -> list[str]:
    from evalsvc.cli.summary import info_text

    info = [f"{key} {info_text(figure, entry.episodes)}" for key, figure in entry.info.items()]
    return [entry.name, _estimate(entry.score), f"{entry.episodes} episodes", entry.run_id, *info]


def _show_pair(pair: "PairComparison") -> None:
    echo_columns([["First", *_entry(pair.first)], ["Second", *_entry(pair.second)]])
    paired = f" over {pair.pairs} pairs" if pair.pairs else ""
    rows = [
        ["Second less first", _estimate(pair.score_difference) + paired],
        *([f"  in {key}", _estimate(one)] for key, one in pair.info_differences.items()),
        ["Chance of a better episode", f"{pair.probability_of_improvement:.1%}"],
    ]
    if pair.action_disagreement is not None:
        share = f"{pair.action_disagreement:.1%} of {pair.common_states:,} states"
        rows.append(["Greedy actions differ in", share])
    steps = [parting.step for parting in pair.partings if parting.step is not None]
    if pair.partings:
        when = f", first at step {min(steps)}, median {median(steps):g}" if steps else ""
        rows.append(["Episodes part in", f"{len(steps)} of {len(pair.partings)} pairs{when}"])
    click.echo()
    echo_columns(rows)
    if pair.changed_states:
        click.secho("\nStates that changed most", bold=True)
        header = ["Played by", "Seed", "Step", "First", "Second", "Q at stake"]
        states = [
            [one.played_by, str(one.seed), str(one.step), *one.actions, f"{one.regret:.3g}"]
            for one in pair.changed_states[:ROWS_SHOWN]
        ]
        echo_columns([header, *states])
    if steps:
        click.secho("\nPairs whose scores differ most", bold=True)
        widest = sorted(pair.partings, key=lambda one: -abs(one.scores[1] - one.scores[0]))
        partings = [
            [str(one.seed), str(one.step), *(f"{score:.5g}" for score in one.scores)]
            for one in widest[:ROWS_SHOWN]
            if one.step is not None
        ]
        echo_columns([["Seed", "Parts at step", "First", "Second"], *partings])


def _show_ranking(ranking: "Ranking") -> None:
    echo_columns([[f"{rank}.", *_entry(one)] for rank, one in enumerate(ranking.entries, 1)])
    if ranking.fresh_score:
        click.secho(
            f"\nBest: {ranking.entries[0].name}. On {ranking.fresh_episodes} fresh seeds from "
            f"{ranking.fresh_seed} it scores {_estimate(ranking.fresh_score)}; report that.",
            bold=True,
        )


def _show_groups(comparison: "GroupComparison") -> None:
    click.secho(
        f"{comparison.units.capitalize()} scores on {', '.join(comparison.games)}", bold=True
    )
    rows = [
        [group.name, str(len(group.scores)), *map(_estimate, (group.iqm, group.median, group.mean))]
        for group in comparison.groups
    ]
    echo_columns([["Group", "Runs a game", "IQM", "Median", "Mean"], *rows])
    for one in comparison.improvements:
        click.echo(f"  Chance that {one.group} beats {one.over}: {_estimate(one.probability)}")
