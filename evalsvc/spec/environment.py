"""What an environment shows an agent and lets it do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evalsvc.spec.network import Keys, Observation
from evalsvc.spec.protocol import EnvIdentity


@dataclass(frozen=True, slots=True, kw_only=True)
class EnvInfo:
    observation: Observation
    """Unscaled, as the game gives it."""
    action_names: tuple[str, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    """The bounds of each entry of a vector observation; empty for any other kind."""
    atari: bool
    dtypes: dict[Keys, str] = field(default_factory=dict)
    """Of the parts of its own observation, which `observation` may round."""
    first_action: int = 0
    step_limit: int | None = None
    """Where the game's own rules end an episode, if they do."""
    identity: EnvIdentity | None = None
    maker: Callable[..., Any] | None = None
    """These two are None for a stock game."""
    largest_entries: Callable[[int], Any] | None = None
    """Of the user's own: plays so many random steps, and gives each entry's largest size."""
