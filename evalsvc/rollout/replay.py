"""Makes an episode's frames again from its seed and its actions."""

from collections.abc import Iterable, Iterator

from evalsvc.envs.game import Game
from evalsvc.rollout.trace import end_reason, trace_sha256
from evalsvc.spec.episode import EndReason


class Replay:
    """Iterating yields each step's number while `game` shows the state acted on at that step.

    It stops early if the game ends first. Afterwards the rewards, ending and hash can be checked.
    """

    def __init__(self, game: Game, seed: int, actions: Iterable[int]) -> None:
        self._game, self._seed = game, seed
        self._actions = [int(action) for action in actions]
        self._fingerprints: list[bytes] = []
        self.rewards: list[float] = []
        self.end_reason: EndReason | None = None
        """None while the game goes on."""

    def __iter__(self) -> Iterator[int]:
        self._game.reset(self._seed)
        for step, action in enumerate(self._actions):
            yield step
            self._fingerprints.append(self._game.fingerprint())
            reward, terminated, truncated, _ = self._game.step(action)
            self.rewards.append(reward)
            if terminated or truncated:
                self.end_reason = end_reason(terminated)
                return

    @property
    def trace_sha256(self) -> str | None:
        """None unless the game ended."""
        if self.end_reason is None:
            return None
        played = self._actions[: len(self.rewards)]
        return trace_sha256(self._fingerprints, played, self.rewards, self.end_reason)
