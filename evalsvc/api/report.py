"""One HTML file about stored runs."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from evalsvc.api.runs import TAGGED_RUNS, with_tags
from evalsvc.playback.charts import charts_of, draw_chart
from evalsvc.playback.run import Playback, output_kind
from evalsvc.report import document
from evalsvc.report.wording import number
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict
from evalsvc.spec.tags import GivenTags, parse_tags, tags_text
from evalsvc.store.errors import writing_to
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import DEFAULT_DB, atomic_path
from evalsvc.system.user_code import Code

log = logging.getLogger("evalsvc")
MAX_RUNS = 2000
MAX_DETAILED_RUNS = 3
MAX_EXPLORED = 10
EXPLORER_BYTES = 12_000_000
EXPLORER_STEPS = 14_000
"""Every step is replayed to check the hash, so this bounds the time after a first episode."""


def report(
    runs: Sequence[str] | str,
    output: Path | str,
    *,
    db: Path | str = DEFAULT_DB,
    tags: GivenTags | None = None,
    by: Sequence[str] | str = (),
    episodes: Sequence[int] = (),
    env_factory: Code | None = None,
    served: document.Served | None = None,
) -> None:
    """Only runs with all of `tags` are shown, and each value of the tags in `by` has a curve.

    `episodes` go in the explorer; by default the one with a run's largest overestimate does,
    and its median, worst and best.
    """
    output, store = Path(output), Store(Path(db))
    output_kind(output, "html", "htm")
    references, keys = ([given] if isinstance(given, str) else given for given in (runs, by))
    wanted = parse_tags(tags)
    if not (references or wanted) or len(references) > MAX_RUNS:
        raise BadInput(f"A report takes from 1 to {MAX_RUNS:,} runs. Name some, or `latest`.")
    if len(set(episodes)) > MAX_EXPLORED:
        raise BadInput(f"The explorer holds at most {MAX_EXPLORED} episodes. Give fewer.")
    records = tagged_runs(store, references, wanted, keys)
    # The store also knows this of a baseline's run in format 1, which does not say so itself.
    early = set(store.query("SELECT run_id FROM runs WHERE stopped_early").rows)
    records = [
        run.model_copy(update={"stopped_early": True}) if (run.run_id,) in early else run
        for run in records
    ]
    # A study keeps no states. One run alone has nothing else to show, so it is refused below.
    detailed = [run for run in records if run.states_sha256 or len(records) == 1]
    in_full = detailed
    if len(records) > MAX_DETAILED_RUNS:
        best = [group[0] for group in document.ranked_groups(detailed)]
        in_full = best[-MAX_DETAILED_RUNS:] or detailed[-1:]
    details = [
        _detail(Playback(store, run, env_factory), episodes, share=1 / len(in_full))
        for run in in_full
    ]
    verdicts = _verdicts(store, records)
    page = document.render(records, details, verdicts, keys, served or document.Served())
    with writing_to(output), atomic_path(output, durable=False) as partial:
        partial.write_text(page, encoding="utf-8")


def tagged_runs(
    store: Store, references: Sequence[str], tags: GivenTags | None, keys: Sequence[str]
) -> list[Run]:
    """Those with all of `tags`. Some run must have each of `keys`."""
    wanted = parse_tags(tags)
    records = list({run.run_id: run for run in map(store.run, references)}.values())
    records = [run for run in records if wanted.items() <= run.tags.items()]
    if not records:
        raise BadInput(f"No run here has {tags_text(wanted)}. `evalsvc runs list` shows the tags.")
    for key in keys:
        if key != "algorithm" and not any(key in run.tags for run in records):
            raise BadInput(f"No run here has a tag {key!r}. `evalsvc runs list` shows the tags.")
    return records


def every_run(db: Path | str = DEFAULT_DB, tags: GivenTags | None = None) -> list[str]:
    """The latest run of each checkpoint, protocol, precision, step and set of tags, oldest first.

    One that a gate stopped early stands in only where there is no other.
    """
    found = Store(Path(db)).query(
        f"""SELECT run_id FROM {TAGGED_RUNS} QUALIFY row_number() OVER (
            PARTITION BY checkpoint_id, protocol_id, precision, train_steps, tags
            ORDER BY stopped_early, created_at DESC) = 1 ORDER BY created_at""",
        with_tags(tags),
    )
    return [run_id for (run_id,) in found.rows]


def _verdicts(store: Store, runs: Sequence[Run]) -> dict[str, Verdict]:
    found = store.query(
        "SELECT arg_max(verdict_id, created_at) FROM verdicts WHERE run_id IN $ids GROUP BY run_id",
        {"ids": [run.run_id for run in runs]},
    )
    records = (store.find(verdict_id, "gate").evidence.record for (verdict_id,) in found.rows)
    return {record.run_id: record for record in records if isinstance(record, Verdict)}


def _detail(stored: Playback, episodes: Sequence[int], share: float) -> document.Detail:
    run = stored.run
    for episode in episodes:
        stored.check_episode(episode)
    most, step = stored.largest_overestimate() or (None, 0)
    budget = int(EXPLORER_STEPS * share)
    chosen = dict.fromkeys(episodes, "") or _telling_episodes(run, most, budget)
    steps = sum(run.episodes[episode].steps for episode in chosen)
    with ExitStack() as stack:
        replays = []
        for episode in chosen:
            # Half the room is shared equally, so that a long stall cannot starve the others.
            portion = (1 / len(chosen) + run.episodes[episode].steps / steps) / 2
            replay = stored.rerun(stored.timeline(episode)).explored(
                int(EXPLORER_BYTES * share * portion)
            )
            replays.append(stack.enter_context(replay))
        charts = {name: document.data_uri(draw_chart(stored, name)) for name in charts_of(run)}
        explored = [next(replay) for replay in replays]
    for data, (episode, role) in zip(explored, chosen.items(), strict=True):
        score = number(run.episodes[episode].score)
        data["label"] = f"Episode {episode}{role and f' ({role})'}: score {score}"
        data["info"] = run.episodes[episode].info
        if data["problem"]:
            log.warning("The explorer has no frames for episode %d. %s", episode, data["problem"])
    largest = (list(chosen).index(most), step) if most in chosen else None
    return document.Detail(run, charts, explored, largest)


def _telling_episodes(run: Run, overestimated: int | None, steps_left: int) -> dict[int, str]:
    """With their roles. The `overestimated` one is always there, and else the first."""
    ranked = sorted((e for e in run.episodes if e.duplicate_of is None), key=lambda e: e.score)
    roles = {"median": ranked[len(ranked) // 2]} if len(ranked) > 2 else {}
    roles |= {"worst": ranked[0], "best": ranked[-1]} if len(ranked) > 1 else {"": ranked[0]}
    always = next(iter(roles.values())).episode if overestimated is None else overestimated
    steps_left -= run.episodes[always].steps
    chosen: dict[int, str] = {}
    for role, episode in roles.items():
        if episode.episode == always:
            chosen[always] = role
        elif episode.steps <= steps_left:
            chosen[episode.episode] = role
            steps_left -= episode.steps
    return chosen | {always: chosen.get(always, "largest overestimate")}
