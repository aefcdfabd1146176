"""Evidence from elsewhere becomes a waiting result like any other, once it has been checked."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from evalsvc.spec.results.run import Run
from evalsvc.store import database, lookup, pending
from evalsvc.store.bundle import SUFFIX, evidence_in_file
from evalsvc.store.errors import writing_to
from evalsvc.store.evidence import Evidence, NotEvidence, checked_states_file
from evalsvc.store.states import check_rows
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import STORE_FOLDER_SUFFIX, file_sha256


@dataclass(frozen=True, slots=True)
class Imported:
    added: list[str]
    already_held: list[str]
    taken_in: bool


def import_evidence(store: Store, paths: Iterable[Path]) -> Imported:
    """Every file is checked before the first is added, so a bad one changes nothing."""
    store.check()
    held = lookup.digests(store)
    digests = dict(held)
    sources: dict[str, tuple[Path, Path | None]] = {}
    already_held: dict[str, None] = {}
    with database.scratch() as connection:
        for path, evidence in _evidence_in(paths):
            if digests.setdefault(evidence.id, evidence.digest) != evidence.digest:
                raise BadInput(
                    f"{path} differs from another record with the id {evidence.id}, so nothing "
                    "was imported. Leave it out, or remove the other with `evalsvc runs delete`."
                )
            if evidence.id in held:
                already_held[evidence.id] = None
                continue
            states = checked_states_file(path, evidence.record)
            if states and isinstance(evidence.record, Run):
                check_rows(connection, states, evidence.record)
            sources[evidence.id] = (path, states)
    models = _models_near({path.parent for path, _ in sources.values()})
    for path in dict.fromkeys(path for path, _ in sources.values()):
        for evidence in {one.id: one for one in evidence_in_file(path)}.values():
            source, states = sources.get(evidence.id, (None, None))
            if source == path:
                _submit(store, evidence, states, models)
    taken_in = store.take_in(database.WRITE_PATIENCE_SECONDS)
    return Imported(list(sources), list(already_held), taken_in)


def _evidence_in(paths: Iterable[Path]) -> Iterator[tuple[Path, Evidence]]:
    for path in paths:
        if not path.is_dir():
            yield from ((path, evidence) for evidence in evidence_in_file(path))
            continue
        found = False
        for file in sorted([*path.rglob("*.json"), *path.rglob(f"*{SUFFIX}")]):
            *folders, name = file.relative_to(path).parts
            if name.startswith(".") or any(part.endswith(STORE_FOLDER_SUFFIX) for part in folders):
                continue
            try:
                held = evidence_in_file(file)
            except NotEvidence:
                continue
            found = True
            yield from ((file, evidence) for evidence in held)
        if not found:
            raise BadInput(f"{path} holds no evidence. Name a folder with RUN_ID.json files.")


def _models_near(folders: Iterable[Path]) -> dict[str, Path]:
    return {file.stem: file for folder in folders for file in folder.glob("*.files/models/*.onnx")}


def _submit(store: Store, evidence: Evidence, states: Path | None, models: dict[str, Path]) -> None:
    with writing_to(store.files), pending.staging(store.files) as folder:
        if isinstance(run := evidence.record, Run):
            model = models.pop(run.model.sha256, None)
            if model and file_sha256(model) == run.model.sha256:
                store.keep_model(model.read_bytes())
        if states:
            shutil.copyfile(states, folder / pending.STATES)
        store.submit(folder, evidence, durable=False)  # The source is still there.
