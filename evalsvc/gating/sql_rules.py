"""Gate rules that the user writes as SQL."""

import re
from collections.abc import Iterator, Mapping

from evalsvc.spec.results.verdict import Contender, RuleResult
from evalsvc.store.query import Row, select
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, MachineError

LOCK_PATIENCE_SECONDS = 30


def check_sql(
    store: Store, queries: Mapping[str, str], run_id: str, baseline: Contender | None
) -> Iterator[RuleResult]:
    """A rule holds if it gives rows, and the first column is true in each."""
    if queries and not store.take_in(LOCK_PATIENCE_SECONDS, quiet=True):
        raise MachineError(
            f"{store.db} is locked, so SQL rules cannot see the run. Close the program that has "
            "it open and run the gate again; its episodes are kept."
        )
    run_ids = {"run_id": run_id, "baseline_run_id": baseline.run_id if baseline else None}
    for name, query in queries.items():
        used = {key: id_ for key, id_ in run_ids.items() if re.search(rf"\${key}\b", query)}
        try:
            if "baseline_run_id" in used:
                _require_baseline(store, baseline)
            holds, reason = _answer(store, query, used)
        except BadInput as error:
            raise BadInput(f"In the rule {name}: {error}") from None
        yield RuleResult(rule=name, outcome="pass" if holds else "fail", reason=reason)


def _require_baseline(store: Store, baseline: Contender | None) -> None:
    """Or a rule such as NOT EXISTS (...) would hold for lack of rows."""
    if baseline is None:
        raise BadInput("$baseline_run_id needs a baseline. Give --baseline and --max-drop.")
    run_id = baseline.run_id
    if baseline.played_again:
        raise BadInput(
            f"The baseline's run {run_id} no longer holds, so SQL would read old episodes. "
            f"Name its checkpoint instead: --baseline {baseline.checkpoint.path}"
        )
    if not store.query("SELECT 1 FROM runs WHERE run_id = $run", {"run": run_id}).rows:
        raise BadInput(
            f"The baseline's run {run_id} is not in {store.db}, so SQL cannot see it. "
            "Add it with `evalsvc runs import`, or name its checkpoint as the baseline."
        )


def _answer(store: Store, query: str, parameters: Mapping[str, str | None]) -> tuple[bool, str]:
    rows, shown = 0, ""
    with store.reading() as connection, select(connection, query, parameters) as stream:
        for row in (row for batch in stream.batches for row in batch):
            if row[0] is not None and not isinstance(row[0], bool):
                raise BadInput(
                    f"The first column is {row[0]!r:.40}, not true or false. Write a condition, "
                    "such as SELECT min(score) > 100 FROM episodes WHERE run_id = $run_id"
                )
            if not row[0]:
                word = "NULL" if row[0] is None else "false"
                return False, f"{stream.columns[0]} is {word}{_beside(stream.columns, row)}."
            rows, shown = rows + 1, _beside(stream.columns, row)
        if not rows:
            return False, "The query gave no row, so nothing shows that it holds."
        where = shown if rows == 1 else f" in all {rows:,} rows"
        return True, f"{stream.columns[0]} is true{where}."


def _beside(columns: list[str], row: Row) -> str:
    others = [f"{name} = {value!s:.80}" for name, value in zip(columns[1:], row[1:], strict=True)]
    return f", with {', '.join(others)}" if others else ""
