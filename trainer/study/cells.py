"""A finished cell's folder: small enough to commit, and all that a study needs of the cell.

No two cells share a file, so results from several machines merge without conflict.
"""

import csv
import json
from pathlib import Path
from typing import Any, TypeVar

from evalsvc_trainer.plan import changed_settings
from evalsvc_trainer.study.file import Cell
from evalsvc_trainer.study.pages import results_csv, write_text
from evalsvc_trainer.study.results import Finished, Row

from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.training_run import TrainingRun
from evalsvc.store.evidence import Evidence, Record
from evalsvc.system.errors import BadInput

ROWS, TRAINING = "steps.csv", "training.json"
Kind = TypeVar("Kind", Run, TrainingRun)


def write_cell(study: Path, cell: Cell, finished: Finished) -> Finished:
    """The rows go last: a folder without them is not a result."""
    folder = study / "cells" / cell.name
    records: dict[str, Record] = {TRAINING: finished.training}
    records |= {f"step-{run.checkpoint.train_steps:08d}.json": run for run in finished.runs}
    for stale in folder.glob("step-*.json"):  # of a write that was cut short
        stale.unlink()
    for name, record in records.items():
        document = Evidence.of(record).document
        write_text(folder / name, json.dumps(document, separators=(",", ":")) + "\n")
    write_text(folder / ROWS, results_csv(finished.rows))
    return finished


def read_cell(study: Path, cell: Cell) -> Finished | None:
    """None if the cell is not finished. A result of other settings is refused, never replaced."""
    folder = study / "cells" / cell.name
    if not (folder / ROWS).exists():
        return None
    training = _record(folder / TRAINING, TrainingRun)
    runs = [_record(file, Run) for file in sorted(folder.glob("step-*.json"))]
    rows = _rows(folder / ROWS)
    recorded = [
        Row.of(cell.variant, training, run, run.checkpoint.train_steps or 0) for run in runs
    ]
    steps = [saved.step for saved in training.checkpoints]
    if [row.step for row in rows] != steps or not runs or rows[-len(runs) :] != recorded:
        raise BadInput(
            f"{folder / ROWS} does not match the records beside it. Restore the folder, or "
            "delete it to run that cell again."
        )
    last = runs[-1]
    seeds = range(last.seed, last.seed + len(last.episodes))
    was = _settings(training.settings, last.protocol, seeds)
    asked = _settings(cell.plan.manifest().settings, cell.protocol, cell.seeds)
    if changes := changed_settings(was, asked):
        raise BadInput(
            f"{folder} holds a result of other settings: {changes}. "
            "Delete that folder, or use another --out."
        )
    return Finished(training, runs, rows)


def _settings(training: dict[str, Any], protocol: Protocol, seeds: range) -> dict[str, Any]:
    """All that decides a cell's result. The name does not: cells can share a training run."""
    play: dict[str, Any] = protocol.model_dump() | {"seed": seeds[0], "episodes": len(seeds)}
    play |= play.pop("atari") or {}
    return training | {"name": None} | {f"evaluate.{key}": value for key, value in play.items()}


def _record(file: Path, kind: type[Kind]) -> Kind:
    record = Evidence.load(file).record
    if not isinstance(record, kind):
        raise BadInput(f"{file} is not the record that the study wrote there. Restore it.")
    return record


def _rows(file: Path) -> list[Row]:
    lines = file.read_text("utf-8-sig", errors="replace").splitlines()
    return [
        Row.checked({key: value or None for key, value in line.items()}, str(file))
        for line in csv.DictReader(lines)
    ]
