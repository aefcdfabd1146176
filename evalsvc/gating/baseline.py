"""A gate's baseline: episodes that it can play, that were stored, or both."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare, resume
from evalsvc.evaluation.prepared import Playable, PreparedAgent, Source
from evalsvc.evaluation.sources import reading_for, refuse_unlike
from evalsvc.gating.score_rule import Played
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.results.run import Run
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput


@dataclass(kw_only=True)
class Side:
    """An agent's scores by seed."""

    player: Playable | None
    """None for a run whose model this store does not keep."""
    run: Run | None = None
    stored: dict[int, Played] = field(default_factory=dict)

    def scores(self, seeds: Sequence[int]) -> list[Played]:
        """In the order of `seeds`, up to the first that is neither stored nor playable."""
        if self.player:
            missing = [seed for seed in seeds if seed not in self.stored]
            for episode in episodes(self.player, missing):
                self.stored[episode.seed] = Played(episode.score, episode.trace_sha256)
        known = next((n for n, seed in enumerate(seeds) if seed not in self.stored), len(seeds))
        return [self.stored[seed] for seed in seeds[:known]]

    def is_same_model(self, candidate: PreparedAgent) -> bool:
        other = self.run or self.player
        assert other is not None
        same_eyes = other.protocol.pixels == candidate.protocol.pixels
        return same_eyes and other.model.sha256 == candidate.model.sha256


def open_baseline(
    named: SavedRun | Path | None,
    candidate: PreparedAgent,
    options: GateOptions,
    store: Store,
) -> Side:
    """A checkpoint plays in fp32; with none named, that checkpoint is the candidate's own."""
    exact = options.evaluation(precision="fp32", diagnostics=False, distributions=False)
    if isinstance(named, SavedRun):
        run = named.run
        refuse_unlike((candidate.name, f"run {run.run_id}"), candidate.protocol, run.protocol)
        stored = {one.seed: Played(one.score, one.trace_sha256) for one in run.episodes}
        side = Side(player=None, run=run, stored=stored)
        with suppress(BadInput):
            side.player = resume(run, exact, store, candidate.pool)
        return side
    source: Source = named or candidate.agent
    if named:
        exact = reading_for(named, exact, candidate.protocol.env_id)
    player = prepare(source, exact, store, candidate.pool)
    refuse_unlike((candidate.name, player.name), candidate.protocol, player.protocol)
    return Side(player=player)
