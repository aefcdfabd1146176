"""Turns checkpoints and stored runs into runs of one task, or refuses them."""

from collections.abc import Sequence
from pathlib import Path

from evalsvc.envs.data_files import were_edited
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.reading import admit_env_of, find_changed_values
from evalsvc.evaluation.record import record
from evalsvc.evaluation.repeat import actions_still_hold
from evalsvc.evaluation.sources import (
    reading_for,
    refuse_other_data,
    refuse_unlike,
    refuse_wrong_export,
    share_a_spec,
)
from evalsvc.rollout.pool import Pool
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import ENV_IDENTITY, Protocol
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import code_name

Opened = SavedRun | Path


def alike_runs(
    compared: Sequence[Opened], options: EvaluateOptions, store: Store, pool: Pool
) -> list[SavedRun]:
    """Each as a run. One under another protocol is refused before it plays."""
    seen: list[tuple[str, Protocol]] = []
    stored = [one for one in compared if isinstance(one, SavedRun)]

    def admit(name: str, protocol: Protocol) -> None:
        seen.append((name, protocol))
        refuse_unlike(
            (seen[0][0], name), seen[0][1], protocol, ignore=() if stored else ENV_IDENTITY
        )

    for one in stored:
        refuse_wrong_export(one.run)
        admit(f"run {one.run.run_id}", one.run.protocol)
    saved, shared = [], share_a_spec(options, compared)
    for source in compared:
        if isinstance(source, Path):
            env = seen[0][1].env_id if seen else None
            prepared = prepare(source, reading_for(source, options, env, shared), store, pool)
            admit(prepared.name, prepared.protocol)
            source = SavedRun(record(prepared, options.seeds, store), store)
        saved.append(source)
    has_env = options.env_factory or options.env_module or len(stored) < len(compared)
    for one in stored:
        if has_env:
            _refuse_outdated(one, options, pool)
        else:
            refuse_other_data(stored[0].run, one.run)
    return saved


def _refuse_outdated(saved: SavedRun, options: EvaluateOptions, pool: Pool) -> None:
    """The user's environment can change where no hash looks, so a run of it is replayed."""
    run, factory = saved.run, options.env_factory
    named_alike = run.protocol.env_factory == (code_name(factory) if factory else None)
    if not (run.protocol.own_env and named_alike) or run.reproducible is False:
        return
    admit_env_of(run, options)
    find_changed_values(run, options, pool)
    if not actions_still_hold(saved, factory, every=were_edited(run.data_files)):
        raise BadInput(
            f"The environment no longer plays the episodes of run {run.run_id}, so its score is "
            f"of another task. Name its checkpoint instead: {run.checkpoint.path}"
        )
