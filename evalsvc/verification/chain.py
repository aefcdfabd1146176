"""Check a run's chain from checkpoint to model to results, and name the first mismatch.

An evidence file is data: no module that it names is ever imported.
"""

import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from evalsvc.checkpoints.formats.detect import checkpoint_sha256
from evalsvc.evaluation.prepare import prepare, resume
from evalsvc.evaluation.prepared import Playable
from evalsvc.evaluation.reading import admit_env_of, find_changed_values, read_agent
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Pool
from evalsvc.runtime.gpu import first_gpu
from evalsvc.runtime.hardware import PLAY_LIBRARIES, library_versions
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import PlaySettings
from evalsvc.spec.results.comparison import Check
from evalsvc.spec.results.run import Run
from evalsvc.store.errors import EditedEvidence
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, NotFound
from evalsvc.system.files import file_sha256
from evalsvc.verification.episode import Mismatch
from evalsvc.verification.results import (
    Skipped,
    check_actions,
    check_replay,
    check_tables,
    needs_playing,
)
from evalsvc.verification.summary import check_summary


def run_checks(
    saved: SavedRun, checkpoint: Path | None, options: EvaluateOptions
) -> Iterator[Check]:
    run = saved.run
    admit_env_of(run, options)
    # No more workers than episodes, and a store of its own: no cache is trusted or changed.
    gpu = first_gpu()
    device = run.engine.device if gpu and not gpu.obstacle() else "cpu"
    here = {"cluster": None, "device": device, "episodes": max(1, len(run.episodes))}
    options = options.model_copy(update=here)
    with tempfile.TemporaryDirectory() as folder, open_pool(options) as pool:
        find_changed_values(run, options, pool)
        chain = _Chain(saved, checkpoint, options, Store(Path(folder, "scratch.duckdb")), pool)
        steps: dict[str, Callable[[], str]] = {
            "checkpoint": chain.checkpoint,
            "model": chain.kept_model,
            "export": chain.export,
            "summary": lambda: check_summary(run),
            "states": chain.states,
            "replay": lambda: check_replay(saved, chain.playable, options, pool),
        }
        if needs_playing(run):
            steps["actions"] = lambda: check_actions(run, chain.playable)
        if run.reproducible is False:
            steps = {name: step for name, step in steps.items() if name != "actions"}
            steps["replay"] = _cannot_replay
        for name, step in steps.items():
            try:
                yield Check(name=name, status="ok", detail=step())
            except Skipped as reason:
                yield Check(name=name, status="skipped", detail=str(reason))
            except (Mismatch, EditedEvidence) as mismatch:
                cause = _other_versions(run) if name == "replay" else ""
                yield Check(name=name, status="mismatch", detail=f"{mismatch}{cause}")
                return


def _other_versions(run: Run) -> str:
    ours = library_versions()
    others = [
        f"{name} {version}"
        for name, version in run.engine.versions.items()
        if name in PLAY_LIBRARIES and ours.get(name) != version
    ]
    cause = f" The run used {', '.join(others)}, and this machine does not, which may be why."
    return cause if others else ""


def _cannot_replay() -> str:
    raise Skipped("Its environment does not repeat an episode from its seed.")


class _Chain:
    """The links between files. Each method gives what it showed, or raises why not."""

    def __init__(
        self,
        saved: SavedRun,
        checkpoint: Path | None,
        options: EvaluateOptions,
        scratch: Store,
        pool: Pool,
    ) -> None:
        self._saved, self._run, self._options = saved, saved.run, options
        self._scratch, self._pool = scratch, pool
        self._path = checkpoint or Path(saved.run.checkpoint.path)
        self.playable: Playable | None = None

    def checkpoint(self) -> str:
        if not self._path.is_file():
            raise Skipped(f"{self._path} is not here. Give --checkpoint FILE.")
        found = checkpoint_sha256(self._path)
        return _same_hash(self._path, found, self._run.checkpoint.checkpoint_id)

    def kept_model(self) -> str:
        file = self._saved.store.model_path(self._run.model.sha256)
        if not file.is_file():
            raise Skipped(f"{self._saved.store.db} does not keep the ONNX model.")
        shown = _same_hash(file, file_sha256(file), self._run.model.sha256)
        if self._run.model.kind == "function":  # its model only names code, which is never run
            return shown
        self._scratch.keep_model(file.read_bytes())
        self.playable = resume(self._run, self._options, self._scratch, self._pool)
        return shown

    def export(self) -> str:
        run = self._run
        if not self._path.is_file():
            raise Skipped("That needs the checkpoint.")
        options = self._reading()
        try:
            agent = read_agent(self._path, options)
            pixels = run.protocol.pixels or agent.pixels
            agent = replace(agent, play=_play_settings(run), pixels=pixels)
            prepared = prepare(agent, options, self._scratch, self._pool)
        except BadInput as error:
            raise Skipped(f"The checkpoint could not be read as the run read it. {error}") from None
        if prepared.model.sha256 == run.model.sha256:
            self.playable = prepared
            return "Exporting the checkpoint again gives the same ONNX model."
        if prepared.engine == run.engine:
            raise Mismatch(
                f"{self._path} exports to the model {prepared.model.sha256}, but the run played "
                f"{run.model.sha256}. Has its spec changed?"
            )
        # Its Q-values are checked instead.
        self.playable = prepared
        raise Skipped("The export differs in its bytes, as it may on other hardware or versions.")

    def _reading(self) -> EvaluateOptions:
        """The user's options, over those of the run's command that name data and not code."""
        options, run = self._options, self._run
        recorded: dict[str, str] = {}
        with suppress(ValueError):
            recorded = dict(pairwise(shlex.split(run.command)))
        for flag, given in (("--model", options.model), ("--env-factory", options.env_factory)):
            if flag in recorded and given is None:
                raise Skipped(f"That needs code. If you trust it, add {flag} {recorded[flag]}.")
        spec = options.spec or (Path(recorded["--spec"]) if "--spec" in recorded else None)
        reading: dict[str, object] = {
            # The first release assumed it unasked. The model's hash checks the reading.
            "assume": options.assume or recorded.get("--assume", "standard"),
            "spec": spec,
        }
        played = {"env": run.protocol.env_id, "env_kwargs": run.protocol.env_kwargs}
        reading |= {"precision": run.model.precision, "arm": run.training.arm}
        if run.model.search:  # the discount is part of its model
            reading["gamma"] = run.model.search.gamma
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


def _same_hash(file: Path, found: str, recorded: str) -> str:
    if found != recorded:
        raise Mismatch(f"{file} has the hash {found}, but the run recorded {recorded}.")
    return f"{file} has the recorded hash."


def _play_settings(run: Run) -> PlaySettings:
    protocol = run.protocol
    stated = protocol.model_dump() | (protocol.atari.model_dump() if protocol.atari else {})
    known = {name: stated[name] for name in PlaySettings.model_fields if name in stated}
    known |= {"action_mask": protocol.action_mask, "sample": protocol.sample}
    return PlaySettings(env=protocol.env_id, **known)
