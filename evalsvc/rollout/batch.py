"""The rollout loop: several episodes at once, so that their states share one inference."""

import numpy as np

from evalsvc.envs.game import Game
from evalsvc.envs.make import make_game
from evalsvc.rollout.episode import LiveEpisode
from evalsvc.rollout.policy import Policy
from evalsvc.rollout.pool import Rollout
from evalsvc.rollout.shards import encode_shard
from evalsvc.runtime.session import Session

MAX_REMEMBERED_RUN = 64
"""Steps that one episode may take from memory before the others get their turn."""


class Batch:
    """Plays the episodes that it is dealt. `idle_games` are reused, and outlive the table."""

    def __init__(self, rollout: Rollout, session: Session, idle_games: list[Game]) -> None:
        self._rollout, self._idle_games = rollout, idle_games
        self._policy = Policy(rollout, session)
        self.live: list[LiveEpisode] = []
        self.steps = 0

    def deal(self, seed: int) -> None:
        rollout, idle = self._rollout, self._idle_games
        game = idle.pop() if idle else make_game(rollout.protocol, rollout.env_factory)
        self.live.append(LiveEpisode(rollout, game, seed))

    def play_round(self) -> list[tuple[int, bytes]]:
        """Advance every live episode; gives the seed and shard of those that ended."""
        policy, live = self._policy, self.live
        decisions = policy.decide(
            np.array([episode.game.observation for episode in live]),
            [episode.fingerprint for episode in live],
            np.array([episode.draw_noise() for episode in live])
            if self._rollout.noise_size
            else None,
        )
        recall, actions = policy.remembered.get, policy.actions
        ended = []
        for episode, decision in zip(live, decisions, strict=True):
            episode.advance(decision, actions)
            run = 1
            while not episode.over and run < MAX_REMEMBERED_RUN:
                if (known := recall(episode.fingerprint)) is None:
                    break
                episode.advance(known, actions)
                run += 1
            self.steps += run
            if episode.over:
                ended.append(episode)
        for episode in ended:
            live.remove(episode)
            self._idle_games.append(episode.game)
        return [(episode.seed, encode_shard(*episode.finish(actions))) for episode in ended]
