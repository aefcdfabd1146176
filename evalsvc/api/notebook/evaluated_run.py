"""What `evalsvc.evaluate` returns: a run that knows its store."""

import pickle
from collections.abc import Iterable
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from evalsvc.spec.results.run import Run
from evalsvc.system.child_process import pickled
from evalsvc.system.files import DEFAULT_DB
from evalsvc.system.user_code import Code

if TYPE_CHECKING:
    from pandas import DataFrame

    from evalsvc.playback.run import Playback
    from evalsvc.report.picture import Picture


class EvaluatedRun(Run):
    """Its fields and its JSON are the run's, and it equals that run."""

    _db: Path
    _pickled_factory: bytes
    """So that the run can be pickled even if the factory is a lambda."""

    @classmethod
    def of(cls, run: Run, db: Path | str, env_factory: Code | None) -> "EvaluatedRun":
        evaluated = cls.model_construct(run.model_fields_set, **vars(run))
        evaluated._db = Path(db).expanduser().absolute()
        evaluated._pickled_factory = pickled(env_factory)
        return evaluated

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Run) else NotImplemented

    def episodes_df(self) -> "DataFrame":
        """One row an episode, with the columns of `episodes` and one for each key of `info`."""
        from evalsvc.playback.frames import episodes_frame

        return episodes_frame(self)

    def states_df(
        self, observations: bool = False, episodes: Iterable[int] | int | None = None
    ) -> "DataFrame":
        """One row a state. `observations` replays the episodes to add what the agent saw."""
        from evalsvc.playback.frames import states_frame

        return states_frame(self._stored(), episodes, observations=observations)

    def chart(self, name: str = "scores") -> "Picture":
        """One of the report's charts: scores, returns, gap, actions or calibration."""
        from evalsvc.playback.charts import chart_figure
        from evalsvc.report.picture import column_picture

        return column_picture(lambda: chart_figure(self._stored(), name))

    def plot(self, **options: Any) -> "Picture":
        """What the agent believed in one state. The options are those of `evalsvc plot`."""
        from evalsvc.api.plot import plot
        from evalsvc.report.picture import Picture

        def encode(kind: str) -> bytes:
            with TemporaryDirectory() as folder:
                plot(self.run_id, file := Path(folder, f"state.{kind}"), **self._where() | options)
                return file.read_bytes()

        return Picture(encode)

    def replay(self, output: Path | str, **options: Any) -> None:
        """Write an episode as .mp4 or .gif. The options are those of `evalsvc replay`."""
        from evalsvc.api.replay import replay

        replay(self.run_id, output, **self._where() | options)

    def report(self, output: Path | str = "report.html", **options: Any) -> None:
        """Write the HTML report. The options are those of `evalsvc report`."""
        from evalsvc.api.report import report

        report(self.run_id, output, **self._where() | options)

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{name}</th><td style="text-align: left">{escape(text)}</td></tr>'
            for name, text in self.summary().items()
        )
        return f"<table>{rows}</table>"

    def _where(self) -> dict[str, Any]:
        return {"db": self._db, "env_factory": pickle.loads(self._pickled_factory)}

    def _stored(self) -> "Playback":
        from evalsvc.playback.run import Playback
        from evalsvc.store.store import Store

        return Playback(Store(self._db), self, self._where()["env_factory"])


def open_run(
    run: str = "latest", *, db: Path | str = DEFAULT_DB, env_factory: Code | None = None
) -> EvaluatedRun:
    """A stored run, by its id or the start of one. A run of a factory needs it to replay."""
    from evalsvc.store.store import Store

    return EvaluatedRun.of(Store(Path(db)).run(run), db, env_factory)
