"""Runs a study: trains each cell, evaluates each saved step, compares, and writes the results."""

import logging
import os
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

from evalsvc_trainer.plan import changed_settings
from evalsvc_trainer.run_folder import RunFolder
from evalsvc_trainer.study.cells import read_cell, write_cell
from evalsvc_trainer.study.file import Cell, Study, Table, read_study
from evalsvc_trainer.study.pages import write_figures, write_summary, write_text
from evalsvc_trainer.study.results import Finished, Row, StudyResult, study_result
from evalsvc_trainer.study.workers import train_locally, train_on_cluster

from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Pool
from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.episode import AnalysedEpisode
from evalsvc.spec.options import Device, EvaluateOptions
from evalsvc.spec.results.training_run import TrainingRun
from evalsvc.store.evidence import Evidence
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import DEFAULT_DB

log = logging.getLogger("evalsvc")


def study(
    file: Path | str,
    *,
    out: Path | str | None = None,
    db: Path | str = DEFAULT_DB,
    device: Device = "auto",
    workers: int | None = None,
    cluster: str | None = None,
    env: str | None = None,
    env_kwargs: Table | None = None,
) -> StudyResult:
    """Do what is not done yet. Results go in `out`, by default the file's name less its suffix."""
    file = _relative(file)
    folder = _relative(out) if out else file.with_suffix("")
    grid = read_study(file, folder / "runs", env, env_kwargs)
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise BadInput(f"The results cannot go in {folder}, for a file is in the way. Use --out.")
    place = {"db": db, "evidence": folder / "runs/records", "workers": workers, "cluster": cluster}
    options = EvaluateOptions.checked(place | {"device": device}, "Options")
    store = _Stateless(options.db, options.evidence)
    store.check()
    done = {cell.name: one for cell in grid.cells if (one := read_cell(folder, cell))}
    waiting = [cell for cell in grid.cells if cell.name not in done]
    trained = dict(_trained(waiting))
    write_text(folder / "runs/.gitignore", "*\n")
    if not (folder / ".gitignore").exists():  # it may be the user's own
        write_text(folder / ".gitignore", "/report.html\n")
    for cell in waiting:
        if found := _in_another_study(grid, folder, cell):
            done[cell.name] = write_cell(folder, cell, found)
    waiting = [cell for cell in waiting if cell.name not in done]

    failures: dict[str, str] = {}

    def summarised() -> StudyResult:
        return write_summary(folder, study_result(grid, done, failures))

    result = summarised()
    try:
        with closing(_work(waiting, trained, store, options, grid)) as work:
            for cell, outcome in work:
                if isinstance(outcome, BadInput):
                    failures[cell.name] = said = str(outcome)
                else:
                    done[cell.name] = write_cell(folder, cell, outcome)
                    said = f"score {outcome.rows[-1].score:.4g}"
                result = summarised()
                count = len(done) + len(failures)
                log.warning("[%d/%d] %s: %s", count, len(grid.cells), cell.name, said)
    finally:
        ordered = (done[cell.name] for cell in grid.cells if cell.name in done)
        write_figures(folder, result, [run for one in ordered for run in one.runs])
    return result


def _relative(path: Path | str) -> Path:
    """Records name their files, and should not say where on this machine the study lay."""
    return Path(os.path.relpath(Path(path).expanduser()))


class _Stateless(Store):
    """Keeps no per-state rows, so that each record is whole without a Parquet file."""

    def add_states(self, folder: Path, run_id: str, states: Iterable[AnalysedEpisode]) -> None:
        deque(states, maxlen=0)  # a run's figures are gathered as they pass


def _trained(cells: Sequence[Cell]) -> Iterator[tuple[Path, TrainingRun]]:
    """What an earlier call trained here. Nothing is taken that the file no longer describes."""
    for cell in cells:
        if manifest := RunFolder(cell.folder).read_manifest():
            if changes := changed_settings(manifest.settings, cell.plan.manifest().settings):
                raise BadInput(
                    f"{cell.folder} holds a run with other settings: {changes}. "
                    "Delete that folder, or use another --out."
                )
            if manifest.finished:
                yield cell.folder, manifest.finished


def _in_another_study(grid: Study, folder: Path, cell: Cell) -> Finished | None:
    for name in grid.reuse:
        try:
            if found := read_cell(folder.parent / name, cell):
                return found
        except BadInput as error:
            log.warning("%s is not reused. %s", cell.name, str(error).partition(". ")[0])
    return None


def _work(
    cells: Sequence[Cell],
    trained: Mapping[Path, TrainingRun],
    store: Store,
    options: EvaluateOptions,
    grid: Study,
) -> Generator[tuple[Cell, Finished | BadInput], None, None]:
    """Seed by seed, so that a study that stops early has all its variants to compare."""
    sharing: dict[Path, list[Cell]] = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: grid.seeds.index(cell.plan.settings.seed)):
        sharing[cell.folder].append(cell)
    if not sharing:
        return
    plans = {path: group[0].plan for path, group in sharing.items() if path not in trained}
    training = (
        train_on_cluster(plans, store, options.device, options.cluster)
        if options.cluster
        else train_locally(plans, store, options.device, options.workers or usable_cores())
    )
    with open_pool(options) as pool, closing(training):
        for path, finished in chain(trained.items(), training):
            for cell in sharing[path]:
                yield cell, _evaluated(cell, finished, grid, options, store, pool)


def _evaluated(
    cell: Cell,
    training: TrainingRun | BadInput,
    grid: Study,
    options: EvaluateOptions,
    store: Store,
    pool: Pool,
) -> Finished | BadInput:
    if isinstance(training, BadInput):
        return training
    options = EvaluateOptions.checked(options.model_dump() | cell.play, "[evaluate]")
    rows, runs = [], []
    try:
        for saved in training.checkpoints:
            prepared = prepare(RunFolder(cell.folder).checkpoint(saved.step), options, store, pool)
            runs.append(record(prepared, options.seeds, store))
            rows.append(Row.of(cell.variant, training, runs[-1], saved.step))
    except BadInput as error:
        return error
    kept = runs if grid.records == "all" else runs[-1:]
    return Finished([Evidence.of(training), *map(Evidence.of, kept)], rows)
