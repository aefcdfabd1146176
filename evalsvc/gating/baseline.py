"""A gate's baseline: episodes that it can play, that were stored, or both."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare, resume
from evalsvc.evaluation.prepared import Playable, PreparedAgent, Source
from evalsvc.evaluation.reading import Describer, read_agent
from evalsvc.evaluation.repeat import actions_still_hold, env_was_edited, needs_replay, still_holds
from evalsvc.evaluation.sources import (
    has_own_spec,
    reading_for,
    refuse_unlike,
    refuse_wrong_export,
    share_a_spec,
)
from evalsvc.gating.score_rule import Played
from evalsvc.spec.base import MAX_STEPS
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import ENV_IDENTITY
from evalsvc.spec.results.run import Run
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, NotFound
from evalsvc.system.files import file_sha256


@dataclass(kw_only=True)
class GatedAgent:
    """An agent's scores by seed."""

    playable: Playable | None
    """None for a run whose model this store does not keep."""
    run: Run | None = None
    stored: dict[int, Played] = field(default_factory=dict)
    outdated: bool = False
    """The run's episodes may no longer hold, so its model plays them again."""
    shift: int = 0
    """Added to each seed, where the environment does not repeat and a pair would mean nothing."""

    def scores(self, seeds: Sequence[int]) -> list[Played]:
        """In the order of `seeds`, up to the first that is neither stored nor playable."""
        seeds = self.own_seeds(seeds)
        if self.playable:
            missing = [seed for seed in seeds if seed not in self.stored]
            for episode in episodes(self.playable, missing):
                self.stored[episode.seed] = Played(episode.score, episode.trace_sha256)
        known = next((n for n, seed in enumerate(seeds) if seed not in self.stored), len(seeds))
        return [self.stored[seed] for seed in seeds[:known]]

    def own_seeds(self, seeds: Sequence[int]) -> Sequence[int]:
        return [seed + self.shift for seed in seeds]

    def departs_from_run(self, seeds: Sequence[int]) -> bool:
        """Whether it was played again on these seeds, and not seen to repeat the run."""
        if not (self.run and self.outdated):
            return False
        if self.shift:
            return True
        before = {one.seed: Played(one.score, one.trace_sha256) for one in self.run.episodes}
        shared = [seed for seed in seeds if seed in before]
        return not shared or self.scores(shared) != [before[seed] for seed in shared]

    @property
    def is_function(self) -> bool:
        return any(one.model.kind == "function" for one in (self.run, self.playable) if one)

    def is_same_model(self, candidate: PreparedAgent) -> bool:
        other = self.run or self.playable
        assert other is not None
        same_eyes = other.protocol.pixels == candidate.protocol.pixels
        return same_eyes and other.model.plays_as(candidate.model)


def open_baseline(
    named: SavedRun | Path | None,
    candidate: PreparedAgent,
    options: GateOptions,
    store: Store,
) -> GatedAgent:
    """A checkpoint plays in fp32; with none named, that checkpoint is the candidate's own."""
    exact = options.evaluation(precision="fp32", diagnostics=False, distributions=False)
    exact = exact.model_copy(update={"step": None, "tags": {}})  # they describe the candidate
    if isinstance(named, SavedRun):
        return _stored_baseline(named, candidate, exact, store)
    return _checkpoint_baseline(named, candidate, exact, store)


def _checkpoint_baseline(
    named: Path | None, candidate: PreparedAgent, exact: EvaluateOptions, store: Store
) -> GatedAgent:
    source: Source = named or candidate.agent
    if named:
        shared = share_a_spec(exact, (Path(candidate.name), named))
        exact = reading_for(named, exact, candidate.protocol.env_id, shared)
    playable = prepare(source, exact, store, candidate.pool)
    if named and exact.assume and not exact.model and has_own_spec(named):
        _refuse_two_readings(named, playable)
    names = (candidate.name, playable.name)
    refuse_unlike(
        names, candidate.protocol, playable.protocol, ignore=ENV_IDENTITY
    )  # Both play now.
    return GatedAgent(playable=playable)


def _refuse_two_readings(path: Path, assumed: PreparedAgent) -> None:
    """Its spec may be all of its reading, and `--assume` meant for the candidate alone."""
    options = assumed.options.model_copy(update={"assume": None})
    try:
        alone = read_agent(path, options, Describer(options, assumed.pool))
    except BadInput:
        return
    if (alone.pixels, alone.observation) != (assumed.agent.pixels, assumed.agent.observation):
        raise BadInput(
            f"The baseline {path} has its own spec, which --assume {assumed.options.assume} would "
            "add to. Set pixels and scaling in that spec."
        )


def _stored_baseline(
    saved: SavedRun, candidate: PreparedAgent, options: EvaluateOptions, store: Store
) -> GatedAgent:
    run, ours = saved.run, candidate.protocol
    refuse_wrong_export(run)
    # A cap beyond the environment's own limit changed nothing.
    cap = min(run.protocol.max_steps, candidate.env.step_limit or MAX_STEPS)
    now = run.protocol.model_copy(update={"max_steps": cap})
    # Other arguments are another task, but other code may be the same task mended.
    ignore = ("env_code",) if run.protocol.env_identity else ENV_IDENTITY
    refuse_unlike((candidate.name, f"run {run.run_id}"), ours, now, ignore=ignore)
    stored = {one.seed: Played(one.score, one.trace_sha256) for one in run.episodes}
    now = now.model_copy(update={"env_identity": ours.env_identity})
    try:
        playable = resume(run.model_copy(update={"protocol": now}), options, store, candidate.pool)
    except BadInput:
        if not (doubt := needs_replay(run, candidate) and _doubt(saved, candidate)):
            return GatedAgent(playable=None, run=run, stored=stored)
        if agent := _own_checkpoint(run, candidate, options, store):
            return agent
        raise BadInput(
            f"Run {run.run_id} cannot be the baseline: {doubt}. Since its model is not in this "
            f"store to play again, name its checkpoint: --baseline {run.checkpoint.path}"
        ) from None
    if still_holds(run, playable):
        return GatedAgent(playable=playable, run=run, stored=stored)
    return GatedAgent(playable=playable, run=run, outdated=True)


def _doubt(saved: SavedRun, candidate: PreparedAgent) -> str | None:
    """With no model to play again, only the stored actions can show that the run still holds."""
    run, device = saved.run, candidate.engine.device
    if run.engine.device != device:
        return f"it was played on {run.engine.device}, and the candidate plays on {device}"
    edited = env_was_edited(run, candidate.protocol)
    try:
        holds = actions_still_hold(saved, candidate.options.env_factory, every=edited)
    except NotFound as error:
        why = (
            "the environment may have changed"
            if edited
            else "it is from another machine or version"
        )
        return f"{why}, so it must be replayed, and {str(error).rstrip('.')}"
    return None if holds else "its actions no longer give its episodes"


def _own_checkpoint(
    run: Run, candidate: PreparedAgent, options: EvaluateOptions, store: Store
) -> GatedAgent | None:
    """The run's model from its checkpoint. Evidence may name a file only under this folder."""
    path = Path(run.checkpoint.path)
    with suppress(OSError, ValueError, BadInput):
        below = path.resolve().is_relative_to(Path.cwd()) and path.is_file()
        if below and file_sha256(path) == run.checkpoint.checkpoint_id:
            agent = _checkpoint_baseline(path, candidate, options, store)
            return agent if agent.playable and agent.playable.model == run.model else None
    return None
