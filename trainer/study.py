"""Runs a study: trains each cell, evaluates each saved step, compares, and writes the results."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from evalsvc_trainer.plan import changed_settings
from evalsvc_trainer.run_folder import RunFolder
from evalsvc_trainer.study_file import Cell, read_study
from evalsvc_trainer.study_pages import results_csv, summary_page
from evalsvc_trainer.study_results import Row, StudyResult, compare_last, summarise
from evalsvc_trainer.study_workers import train_locally, train_on_cluster

from evalsvc.api.evaluator import Evaluator
from evalsvc.api.report import MAX_RUNS, report
from evalsvc.api.subject import Subject
from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.errors import BadInput, NotFound
from evalsvc.spec.files import DEFAULT_DB, atomic_path
from evalsvc.spec.options import Device, EvaluateOptions
from evalsvc.spec.run import Run
from evalsvc.spec.training_run import TrainingRun
from evalsvc.store.errors import writing_to
from evalsvc.store.store import Store

log = logging.getLogger("evalsvc")


def study(
    file: Path | str,
    *,
    out: Path | str | None = None,
    db: Path | str = DEFAULT_DB,
    device: Device = "auto",
    workers: int | None = None,
    cluster: str | None = None,
) -> StudyResult:
    """Do what is not done yet. Results go in `out`, by default the file's name less its suffix.

    It spawns processes, so a script must call it under `if __name__ == "__main__"`.
    """
    file = Path(file).expanduser()
    folder = Path(out).expanduser() if out else file.with_suffix("")
    title, cells = read_study(file, folder / "runs")
    place = {"db": db, "evidence": folder / "records", "workers": workers, "cluster": cluster}
    options = EvaluateOptions.checked(place | {"device": device}, "Options")
    store = Store(options.db, options.evidence)
    store.check()
    finished = dict(_finished(cells))
    _write(folder / "runs" / ".gitignore", "*\n")

    waiting: dict[Path, list[Cell]] = defaultdict(list)
    for cell in cells:
        waiting[cell.folder].append(cell)
    plans = {path: sharing[0].plan for path, sharing in waiting.items() if path not in finished}
    training = (
        train_on_cluster(plans, store, options.device, cluster)
        if cluster
        else train_locally(plans, store, options.device, workers or usable_cores())
    )
    rows: dict[tuple[Path, str], list[Row]] = {}
    runs: dict[str, Run] = {}
    failures = []
    with Evaluator(options) as evaluator, closing(training):
        for done, (path, record) in enumerate(chain(finished.items(), training), start=1):
            settings = waiting[path][0].plan.settings
            name = f"{settings.name} on {settings.env}, seed {settings.seed}"
            try:
                if isinstance(record, BadInput):
                    raise record
                for cell in waiting[path]:
                    evaluated = list(_evaluate(evaluator, cell, record))
                    runs |= {run.run_id: run for _, run in evaluated}
                    rows[path, cell.variant] = [row for row, _ in evaluated]
                outcome = f"score {evaluated[-1][0].score:.4g}"
            except BadInput as error:
                outcome = str(error)
                failures.append(f"{name}: {error}")
            log.warning("[%d/%d] %s: %s", done, len(waiting), name, outcome)

    ordered = [row for cell in cells for row in rows.get((cell.folder, cell.variant), ())]
    result = StudyResult(
        title=title,
        summaries=summarise(ordered),
        comparisons=compare_last(ordered, runs),
        rows=tuple(ordered),
        failures=tuple(sorted(failures)),
    )
    _write(folder / "summary.md", summary_page(result))
    _write(folder / "results.csv", results_csv(ordered))
    if len(ordered) > MAX_RUNS:
        log.warning("There is no report.html, since a report takes up to %d runs.", MAX_RUNS)
    elif ordered:
        report([row.run_id for row in ordered], folder / "report.html", db=options.db)
    return result


def _finished(cells: Sequence[Cell]) -> Iterator[tuple[Path, TrainingRun]]:
    """What an earlier call trained. Nothing is taken that the file no longer describes."""
    for cell in cells:
        if manifest := RunFolder(cell.folder).read_manifest():
            if changes := changed_settings(manifest.settings, cell.plan.manifest().settings):
                raise BadInput(
                    f"{cell.folder} holds a run with other settings: {changes}. "
                    "Delete that folder, or use another --out."
                )
            if manifest.finished:
                yield cell.folder, manifest.finished


def _evaluate(evaluator: Evaluator, cell: Cell, training: TrainingRun) -> Iterator[tuple[Row, Run]]:
    options = EvaluateOptions.checked(evaluator.options.model_dump() | cell.play, "[evaluate]")
    for saved in training.checkpoints:
        subject = evaluator.prepare(RunFolder(cell.folder).checkpoint(saved.step), options)
        run = _stored(evaluator.store, subject) or evaluator.record(subject, options.seeds)
        yield Row.of(cell.variant, training, run, saved.step), run


def _stored(store: Store, subject: Subject) -> Run | None:
    """The same evaluation, if an earlier call of this study made it."""
    with suppress(NotFound):
        found = store.query(
            "SELECT run_id FROM runs WHERE checkpoint_id = $checkpoint ORDER BY created_at",
            {"checkpoint": subject.agent.checkpoint.checkpoint_id},
        )
        for (run_id,) in found.rows:
            if (store.evidence / f"{run_id}.json").exists():
                run = store.run(run_id)
                seeds = range(run.seed, run.seed + len(run.episodes))
                if (run.protocol, seeds) == (subject.job.protocol, subject.options.seeds):
                    return run
    return None


def _write(path: Path, text: str) -> None:
    with writing_to(path), atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")
