"""Makes an episode's states again from its seed and its actions."""

from collections.abc import Iterable, Iterator

from evalsvc.agents.policy import Model, Policy
from evalsvc.envs.game import Game
from evalsvc.rollout.trace import Trace, end_reason
from evalsvc.runtime.calls import finish
from evalsvc.spec.episode import EndReason
from evalsvc.spec.signature import Arrays, stack
from evalsvc.system.global_random import keeping_global_generators
from evalsvc.system.user_code import prints_to_stderr


class Replay:
    """Iterating yields each step's number while `game` shows the state acted on at that step.

    It stops early if the game ends first. Afterwards the rewards, ending and hash can be checked.
    """

    def __init__(self, game: Game, seed: int, actions: Iterable[int]) -> None:
        self.game, self._seed, self._trace = game, seed, Trace()
        self._actions = [int(action) for action in actions]
        self.key = b""
        """Short, and equal exactly when observations are."""
        self.rewards: list[float] = []
        self.end_reason: EndReason | None = None
        """None while the game goes on."""

    def __iter__(self) -> Iterator[int]:
        with keeping_global_generators():
            with prints_to_stderr():
                self.game.reset(self._seed)
            for step, action in enumerate(self._actions):
                self.key = self._trace.add(self.game)
                yield step
                with prints_to_stderr():
                    reward, terminated, truncated, _ = self.game.step(action)
                self.rewards.append(reward)
                if terminated or truncated:
                    self.end_reason = end_reason(terminated)
                    return

    def inputs(self, policy: Policy, model: Model) -> Iterator[tuple[int, Arrays]]:
        """Each step with its complete inputs, valid until the next.

        A policy with a memory is shown every state, and told the recorded action.
        """
        state = policy.begin(self._seed)
        for step in self:
            if step and not policy.stateless:
                policy.observe(state, self._actions[step - 1], self.rewards[-1])
            inputs = self.game.inputs | state.inputs
            if policy.protocol.action_mask and (mask := self.game.mask()) is not None:
                inputs["mask"] = mask
            yield step, inputs
            if "memory" in inputs:
                finish(policy.decide(model, stack([inputs]), [state]))

    @property
    def trace_sha256(self) -> str | None:
        """None unless the game ended."""
        if self.end_reason is None:
            return None
        return self._trace.sha256(self._actions[: len(self.rewards)], self.rewards, self.end_reason)
