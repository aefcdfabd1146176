"""A stored episode played again from its seed and actions, and checked against its hash.

Games and OpenCV are imported where they are used, so that a child process starts replaying sooner.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from evalsvc.envs.game import Game
from evalsvc.envs.gym_game import GymGame
from evalsvc.rollout.replay import Replay
from evalsvc.spec.results.belief import Image, Scene, Timeline
from evalsvc.spec.results.run import EpisodeSummary, Run
from evalsvc.system.child_process import in_child_process
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code

STEPS_WORTH_A_PROCESS = 1000
WARM_UP_FRAMES = 12
"""Some tasks age their effects only when drawn: LunarLander's exhaust would never fade."""
DRAWN_FRAMES = 1000
"""The explorer's most for an episode outside Atari, where drawing a frame takes milliseconds."""


@contextmanager
def _explained(task: str, next_step: str) -> Iterator[None]:
    """An environment may be the user's own code."""
    try:
        yield
    except Exception as error:
        raise BadInput(
            f"The environment could not {task} ({type(error).__name__}: {error}). {next_step}"
        ) from error


def draw(game: Game) -> Image | None:
    with _explained("draw a frame", "Mend its render(), or build it with no render_mode."):
        return game.render()


def checked_steps(replay: Replay, run: Run, stored: EpisodeSummary) -> Iterator[tuple[int, Game]]:
    with _explained("replay the episode", f"Evaluate again: {run.command}"):
        yield from ((step, replay.game) for step in replay)
    if replay.trace_sha256 != stored.trace_sha256:
        raise BadInput(
            f"Episode {stored.episode} does not replay to its stored hash, so its frames would "
            "not be what the agent saw. The environment, its version or the stored actions "
            f"have changed, or it ignores its seed. Evaluate again: {run.command}"
        )


@dataclass(frozen=True, slots=True)
class Rerun:
    run: Run
    timeline: Timeline
    env_factory: Code | None

    def replay(self) -> Replay:
        from evalsvc.envs.make import make_game

        game = make_game(self.run.protocol, self.env_factory, render=True)
        return Replay(game, self.run.episodes[self.timeline.episode].seed, self.timeline.action)

    def steps(self) -> Iterator[tuple[int, Game]]:
        """Each step while the game shows it. Trust nothing drawn until this has run to its end."""
        return checked_steps(self.replay(), self.run, self.run.episodes[self.timeline.episode])

    def scene(self, step: int) -> AbstractContextManager[Iterator[Scene]]:
        """Gives the one scene as soon as it is reached, and ends once the hash is checked."""
        return self._start(partial(self._scene, step))

    def explored(self, max_bytes: int) -> AbstractContextManager[Iterator[dict[str, Any]]]:
        """Gives the explorer's data, with `problem` set where the frames could not be trusted."""
        return self._start(partial(self._explored, max_bytes))

    def mean_observation(self) -> Any:
        total = sum((game.observation for _, game in self.steps()), np.zeros(()))
        return total / self.timeline.steps

    def _start[Item](
        self, generate: Callable[[], Iterator[Item]]
    ) -> AbstractContextManager[Iterator[Item]]:
        slow = self.run.protocol.atari and self.timeline.steps >= STEPS_WORTH_A_PROCESS
        return in_child_process(generate) if slow else nullcontext(generate())

    def _scene(self, wanted: int) -> Iterator[Scene]:
        for step, game in self.steps():
            if wanted - WARM_UP_FRAMES <= step <= wanted:
                frame = draw(game)
            if step == wanted:
                named = game.features() if isinstance(game, GymGame) else None
                yield Scene(frame, game.observation.copy(), named)

    def _explored(self, max_bytes: int) -> Iterator[dict[str, Any]]:
        from evalsvc.report.explorer import explore

        timeline, protocol, problem = self.timeline, self.run.protocol, None
        max_frames = timeline.steps if protocol.atari else DRAWN_FRAMES
        explored = partial(explore, timeline, self.run.model.head, max_bytes, max_frames)
        try:
            data = explored(partial(draw, game) for _, game in self.steps())
        except BadInput as error:
            data, problem = explored(()), str(error)
        yield data | {"problem": problem}
