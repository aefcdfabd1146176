"""The store as pandas frames, and its runs as curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pandas import DataFrame

from evalsvc.api.runs import RunRow, list_runs
from evalsvc.spec.tags import GivenTags
from evalsvc.store.query import fetch_frame
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import DEFAULT_DB

if TYPE_CHECKING:
    from evalsvc.report.picture import Picture


def sql(
    query: str, parameters: Mapping[str, Any] | None = None, *, db: Path | str = DEFAULT_DB
) -> DataFrame:
    """One SELECT. `parameters` gives the value of each `$name` in it."""
    with Store(Path(db)).reading() as connection:
        return fetch_frame(connection, query, parameters)


def runs(*, db: Path | str = DEFAULT_DB, **filters: Any) -> DataFrame:
    """What `evalsvc runs list` shows, with a column `tag.KEY` for each tag."""
    frame = DataFrame(list_runs(Path(db), **filters), columns=RunRow._fields)
    return frame.join(DataFrame(frame.pop("tags").tolist()).add_prefix("tag."))


def curves(
    *,
    tags: GivenTags | None = None,
    by: Sequence[str] | str = (),
    env: str | None = None,
    db: Path | str = DEFAULT_DB,
) -> "Picture":
    """Score and gap against training step, with a curve for each value of the tags in `by`."""
    from evalsvc.api.report import every_run, tagged_runs
    from evalsvc.report.picture import column_picture
    from evalsvc.report.series import comparable_groups, curves_chart

    keys = [by] if isinstance(by, str) else by
    found = tagged_runs(Store(Path(db)), every_run(db, tags), tags, keys)
    groups = comparable_groups(
        [
            run
            for run in found
            if run.checkpoint.train_steps is not None
            and (env or "").lower() in run.protocol.env_id.lower()
        ]
    )
    if not groups:
        raise BadInput(f"No such run in {db} has a training step. Evaluate with step=.")
    if len(groups) > 1:
        tasks = ", ".join(f"{one[0].protocol.env_id} ({one[0].protocol_id})" for one in groups[:5])
        raise BadInput(f"These runs played different tasks: {tasks}. Choose with env= or tags=.")
    return column_picture(lambda: curves_chart(groups[0], keys))
