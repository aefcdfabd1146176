"""A run read back from the store."""

import dataclasses
from pathlib import Path
from typing import Any

from evalsvc.playback.rerun import Rerun
from evalsvc.spec.results.belief import Timeline
from evalsvc.spec.results.run import Run
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code

PREDICTED_RETURN = "coalesce(q[action + 1], value)"


class Playback:
    def __init__(self, store: Store, run: Run, env_factory: Code | None = None) -> None:
        self.store, self.run, self.env_factory = store, run, env_factory

    def rows(self, sql: str, **parameters: Any) -> list[tuple[Any, ...]]:
        """A SELECT over `run_states`, this run's rows of `states`."""
        return self.store.query_states(self.run.run_id, sql, parameters).rows

    def largest_overestimate(self) -> tuple[int, int] | None:
        """Its episode and step; None if the agent expects too much in no state."""
        found = self.rows(
            f"SELECT episode, step FROM run_states WHERE in_gap AND {PREDICTED_RETURN} > mc_return "
            f"ORDER BY {PREDICTED_RETURN} - mc_return DESC, episode, step LIMIT 1"
        )
        return found[0] if found else None

    def check_episode(self, episode: int) -> None:
        if not 0 <= episode < len(self.run.episodes):
            raise BadInput(
                f"Run {self.run.run_id} has no episode {episode}. "
                f"Give --episode from 0 to {len(self.run.episodes) - 1}."
            )

    def lacks_states(self) -> BadInput:
        if self.run.states_sha256 is None:
            return BadInput(
                f"Run {self.run.run_id} kept no states, as a study's runs do not. "
                f"Evaluate it again: {self.run.command}"
            )
        return BadInput(
            f"The store lacks the states of run {self.run.run_id}. Import its Parquet file "
            f"with its JSON file, or evaluate again: {self.run.command}"
        )

    def timeline(self, episode: int) -> Timeline:
        self.check_episode(episode)
        columns = self.store.states(self.run.run_id, episode)
        if len(columns["step"]) != self.run.episodes[episode].steps:
            raise self.lacks_states()
        arrays: dict[str, Any] = {
            field.name: columns.get(field.name) for field in dataclasses.fields(Timeline)
        }
        arrays["episode"] = episode
        return Timeline(**arrays)

    def rerun(self, timeline: Timeline) -> Rerun:
        return Rerun(
            self.run, timeline, self.env_factory if self.run.protocol.env_factory else None
        )


def output_kind(output: Path, *kinds: str) -> str:
    """The file's extension, checked before any work is done."""
    kind = output.suffix.lower().removeprefix(".")
    if kind not in kinds or output.is_dir():
        endings = " or ".join(f".{kind}" for kind in kinds)
        raise BadInput(f"Cannot write {output}. Give -o a file name that ends in {endings}.")
    for folder in output.parents:
        if folder.is_file():
            raise BadInput(f"Cannot write {output}: {folder} is a file, not a folder. Check -o.")
    return kind
