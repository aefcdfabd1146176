"""The result of `select`."""

from pydantic import Field

from evalsvc.spec.base import Frozen
from evalsvc.spec.results.score import Score


class Contestant(Frozen):
    path: str
    episodes: int = Field(description="Those that it played before the race dropped it or ended")
    score_mean: float = Field(description="Over those. It chose the winner, so it is biased")
    cut_short: int = Field(default=0, description="How many of those a cap ended early")


class Selection(Frozen):
    winner: str = Field(description="The path of the best checkpoint")
    run_id: str = Field(description="The winner's run, on seeds that the race never played")
    score: Score = Field(description="Of that run, so unbiased")
    tied: tuple[str, ...] = Field(description="Those that the race could not tell from the winner")
    episodes_played: int = Field(description="By this command; reused episodes are not counted")
    steps_played: int
    race: tuple[Contestant, ...] = Field(description="The winner first, and the first dropped last")
    failures: dict[str, str] = Field(description="Why a checkpoint could not be read or played")
    notes: tuple[str, ...]
