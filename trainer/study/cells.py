"""A finished cell's file: small enough to commit, and all that a study needs of the cell.

No two cells share a file, so results from several machines merge without conflict.
"""

import csv
import json
from pathlib import Path
from typing import Any, Literal

from evalsvc_trainer.plan import changed_settings
from evalsvc_trainer.study.file import Cell
from evalsvc_trainer.study.pages import write_bytes
from evalsvc_trainer.study.results import Finished, Row

from evalsvc.envs.data_files import edited_file
from evalsvc.spec.base import Frozen
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.training_run import TrainingRun
from evalsvc.store.bundle import SUFFIX, bundle_lines, bundled, evidence_in_file
from evalsvc.store.evidence import Evidence
from evalsvc.system.errors import BadInput


class CellHeader(Frozen):
    """The bundle's first line. The training record follows, then each kept evaluation's."""

    kind: Literal["study-cell"] = "study-cell"
    format_version: Literal[2] = 2
    rows: tuple[Row, ...]


def write_cell(study: Path, cell: Cell, finished: Finished) -> Finished:
    header = CellHeader(rows=tuple(finished.rows)).model_dump(mode="json")
    documents = [header, *(evidence.document for evidence in finished.evidence)]
    write_bytes(study / "cells" / f"{cell.name}{SUFFIX}", bundled(documents))
    return finished


def read_cell(study: Path, cell: Cell) -> Finished | None:
    """None if the cell is not finished. A result of other settings is refused, never replaced."""
    folder = study / "cells" / cell.name
    if (place := folder.with_name(folder.name + SUFFIX)).exists():
        evidence, rows = _read_bundle(place)
    elif ((place := folder) / "steps.csv").exists():
        evidence, rows = _read_version_1(place)
    else:
        return None
    finished = Finished(evidence, rows)
    if not _consistent(finished, cell.variant):
        raise BadInput(
            f"The figures in {place} do not match its records. Restore it, or delete it to run "
            "that cell again."
        )
    last = finished.runs[-1]
    seeds = range(last.seed, last.seed + len(last.episodes))
    was = _settings(finished.training.settings, last.protocol, seeds)
    asked = _settings(cell.plan.manifest().settings, cell.protocol, cell.seeds)
    # A protocol leaves out the later settings that are at their default.
    was = dict.fromkeys(key for key in asked if key.startswith("evaluate.")) | was
    if changes := changed_settings(was, asked):
        raise BadInput(
            f"{place} holds a result of other settings: {changes}. Delete it, or use another --out."
        )
    if file := edited_file(last.data_files):
        raise BadInput(
            f"{place} holds a result from before {file} changed, which its environment reads. "
            "Delete it, or use another --out."
        )
    return finished


def _consistent(finished: Finished, variant: str) -> bool:
    kinds = [type(evidence.record) for evidence in finished.evidence]
    if kinds != [TrainingRun, *[Run] * max(1, len(kinds) - 1)]:
        return False
    training, runs, rows = finished.training, finished.runs, finished.rows
    recorded = [Row.of(variant, training, run, run.checkpoint.train_steps or 0) for run in runs]
    steps = [saved.step for saved in training.checkpoints]
    return [row.step for row in rows] == steps and rows[-len(runs) :] == recorded


def _settings(training: dict[str, Any], protocol: Protocol, seeds: range) -> dict[str, Any]:
    """All that decides a cell's result. The name does not: cells can share a training run."""
    play: dict[str, Any] = protocol.model_dump() | {"seed": seeds[0], "episodes": len(seeds)}
    play |= play.pop("atari") or {}
    return training | {"name": None} | {f"evaluate.{key}": value for key, value in play.items()}


def _read_bundle(file: Path) -> tuple[list[Evidence], list[Row]]:
    evidence = evidence_in_file(file)
    try:
        header = json.loads(bundle_lines(file)[0])
    except (ValueError, RecursionError):
        raise BadInput(f"The first line of {file} is not JSON. Restore the file.") from None
    return evidence, list(CellHeader.checked(header, str(file)).rows)


def _read_version_1(folder: Path) -> tuple[list[Evidence], list[Row]]:
    files = [folder / "training.json", *sorted(folder.glob("step-*.json"))]
    lines = (folder / "steps.csv").read_text("utf-8-sig", errors="replace").splitlines()
    rows = [
        Row.checked({key: value or None for key, value in line.items()}, f"{folder}/steps.csv")
        for line in csv.DictReader(lines)
    ]
    return [Evidence.load(file) for file in files], rows
