"""Check a run's chain from checkpoint to model to results, and name the first mismatch.

An evidence file is data: no module that it names is ever imported.
"""

import json
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from evalsvc.api.evaluator import Evaluator
from evalsvc.api.reading import read_agent
from evalsvc.api.saved_run import SavedRun
from evalsvc.api.sides import as_run, is_evidence
from evalsvc.api.subject import Playable
from evalsvc.api.verify_episode import Mismatch
from evalsvc.api.verify_results import (
    Skipped,
    check_actions,
    check_replay,
    check_summary,
    check_tables,
    follows_from_q,
)
from evalsvc.spec.comparison import Check, Verification
from evalsvc.spec.errors import BadInput, NotFound
from evalsvc.spec.files import file_sha256
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import PlaySettings
from evalsvc.spec.run import Run
from evalsvc.spec.verdict import Verdict
from evalsvc.store.errors import EditedEvidence
from evalsvc.store.evidence import read_evidence
from evalsvc.store.store import Store


def verify(
    source: str | Path, *, checkpoint: str | Path | None = None, **options: Any
) -> Verification:
    """Verify a stored run or an evidence file; for a verdict's file, its candidate's run.

    `checkpoint` is where that file now is. The options are `db`, `workers` and those that read
    a checkpoint.
    """
    settings = EvaluateOptions.checked(options, "Options")
    if checkpoint is not None and not Path(checkpoint).is_file():
        raise BadInput(f"{checkpoint} is not a file. Check --checkpoint.")
    store, path = Store(settings.db), Path(checkpoint) if checkpoint else None
    try:
        saved = _open(source, store)
    except EditedEvidence as error:
        run_id, where = _locate_edit(Path(source), store, path, settings)
        edited = Check(name="evidence", status="mismatch", detail=f"{error}{where}")
        return Verification(run_id=run_id, checks=(edited,))
    whole = Check(name="evidence", status="ok", detail="The record matches its digest.")
    checks = (whole, *_checks(saved, path, settings))
    return Verification(run_id=saved.run.run_id, checks=checks)


def _open(source: str | Path, store: Store) -> SavedRun:
    file = Path(source)
    if not (is_evidence(file) or file.is_file()):
        return SavedRun(store.run(str(source)), store)
    record = read_evidence(file)
    if isinstance(record, Verdict):
        beside = file.with_name(f"{Path(record.run_id).name}.json")
        if not beside.is_file():
            return SavedRun(store.run(record.run_id), store)
        file, record = beside, read_evidence(beside)
    return SavedRun(as_run(record, file), store, file)


def _locate_edit(
    file: Path, store: Store, checkpoint: Path | None, options: EvaluateOptions
) -> tuple[str | None, str]:
    """A digest says only that something changed. The other checks can often say what."""
    with suppress(OSError, ValueError, BadInput):
        content = json.loads(file.read_text(encoding="utf-8-sig"))
        if content.pop("digest", None) is None:
            return None, ""
        run = Run.model_validate(content)
        last = list(_checks(SavedRun(run, store, file), checkpoint, options))[-1]
        return run.run_id, f" First difference: {last.detail}" * (last.status == "mismatch")
    return None, ""


def _checks(saved: SavedRun, checkpoint: Path | None, options: EvaluateOptions) -> Iterator[Check]:
    # A store of its own, so that verifying neither trusts nor changes any cache.
    with tempfile.TemporaryDirectory() as folder:
        scratch = {
            "db": Path(folder, "scratch.duckdb"),
            "cluster": None,
            "episodes": max(1, len(saved.run.episodes)),  # no more workers than that
        }
        with Evaluator(options.model_copy(update=scratch)) as evaluator:
            chain = _Chain(saved, evaluator, checkpoint)
            steps: dict[str, Callable[[], str]] = {
                "checkpoint": chain.checkpoint,
                "model": chain.kept_model,
                "export": chain.export,
                "summary": lambda: check_summary(saved.run),
                "states": chain.states,
                "replay": lambda: check_replay(saved, evaluator, chain.player),
            }
            if not follows_from_q(saved.run.protocol) or saved.run.states_sha256 is None:
                steps["actions"] = lambda: check_actions(saved.run, evaluator, chain.player)
            for name, step in steps.items():
                try:
                    yield Check(name=name, status="ok", detail=step())
                except Skipped as reason:
                    yield Check(name=name, status="skipped", detail=str(reason))
                except (Mismatch, EditedEvidence) as mismatch:
                    yield Check(name=name, status="mismatch", detail=str(mismatch))
                    return


class _Chain:
    """The links between files. Each method gives what it showed, or raises why not."""

    def __init__(self, saved: SavedRun, evaluator: Evaluator, checkpoint: Path | None) -> None:
        self._saved, self._run, self._evaluator = saved, saved.run, evaluator
        self._path = checkpoint or Path(saved.run.checkpoint.path)
        self.player: Playable | None = None

    def checkpoint(self) -> str:
        if not self._path.is_file():
            raise Skipped(f"{self._path} is not here. Give --checkpoint FILE.")
        return _same_hash(self._path, self._run.checkpoint.checkpoint_id)

    def kept_model(self) -> str:
        file = self._saved.store.model_path(self._run.model.sha256)
        if not file.is_file():
            raise Skipped(f"{self._saved.store.db} does not keep the ONNX model.")
        shown = _same_hash(file, self._run.model.sha256)
        self._evaluator.store.keep_model(file.read_bytes())
        self.player = self._evaluator.resume(self._run)
        return shown

    def export(self) -> str:
        run = self._run
        if not self._path.is_file():
            raise Skipped("That needs the checkpoint.")
        options = self._reading()
        try:
            agent = replace(read_agent(self._path, options), play=_play_settings(run))
            subject = self._evaluator.prepare(agent, options)
        except BadInput as error:
            raise Skipped(f"The checkpoint could not be read as the run read it. {error}") from None
        if subject.model.sha256 == run.model.sha256:
            self.player = subject
            return "Exporting the checkpoint again gives the same ONNX model."
        if subject.engine == run.engine:
            raise Mismatch(
                f"{self._path} exports to the model {subject.model.sha256}, but the run played "
                f"{run.model.sha256}. Has its spec changed?"
            )
        # Its Q-values are checked instead.
        self.player = subject
        raise Skipped("The export differs in its bytes, as it may on other hardware or versions.")

    def _reading(self) -> EvaluateOptions:
        """The user's options, over those of the run's command that name data and not code."""
        options, run = self._evaluator.options, self._run
        recorded: dict[str, str] = {}
        with suppress(ValueError):
            recorded = dict(pairwise(shlex.split(run.command)))
        for flag, given in (("--model", options.model), ("--env-factory", options.env_factory)):
            if flag in recorded and given is None:
                raise Skipped(f"That needs code. If you trust it, add {flag} {recorded[flag]}.")
        spec = options.spec or (Path(recorded["--spec"]) if "--spec" in recorded else None)
        reading = {"assume": options.assume or recorded.get("--assume"), "spec": spec}
        played = {"env": run.protocol.env_id, "precision": run.model.precision}
        return options.model_copy(update=reading | played)

    def states(self) -> str:
        saved = self._saved
        if saved.evidence_file is None:
            return check_tables(saved)
        if saved.run.states_sha256 is None:
            raise Skipped("The run kept no states.")
        try:
            return f"{saved.states_file} has the recorded hash."
        except NotFound:
            raise
        except BadInput as error:
            raise Mismatch(str(error)) from None


def _same_hash(file: Path, recorded: str) -> str:
    if (found := file_sha256(file)) != recorded:
        raise Mismatch(f"{file} has the hash {found}, but the run recorded {recorded}.")
    return f"{file} has the recorded hash."


def _play_settings(run: Run) -> PlaySettings:
    protocol = run.protocol
    stated = protocol.model_dump() | (protocol.atari.model_dump() if protocol.atari else {})
    known = {name: stated[name] for name in PlaySettings.model_fields if name in stated}
    return PlaySettings(env=protocol.env_id, **known)
