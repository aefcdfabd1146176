"""A pure-Python environment whose step costs what it is told to, and SB3's evaluation of it."""

import json
import sys
from typing import Any

import gymnasium as gym
import numpy as np

FEATURES, ACTIONS = 16, 4


class Busy(gym.Env[Any, int]):
    """Each step does `loops` of arithmetic. Episodes are of uneven length, as real ones are."""

    def __init__(self, loops: int, steps: int = 40) -> None:
        self.loops, self.mean_steps = loops, steps
        self.observation_space = gym.spaces.Box(-1, 1, (FEATURES,), np.float32)
        self.action_space = gym.spaces.Discrete(ACTIONS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(self.mean_steps // 2, self.mean_steps * 3 // 2 + 1))
        self.state = self.np_random.uniform(-1, 1, FEATURES).astype(np.float32)
        return self.state.copy(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        x = float(self.state[action])
        for _ in range(self.loops):
            x = 1 - 1.9 * x * x
        self.state[action], self.left = x, self.left - 1
        return self.state.copy(), x, self.left == 0, False, {}


def by_sb3(model: str, loops: int, steps: int, episodes: int, kind: str, envs: int) -> None:
    """`kind` is dummy or subproc, with one thread of torch, or threads: dummy with all of them."""
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    if kind != "threads":
        torch.set_num_threads(1)
    makers: list[Any] = [lambda: Busy(loops, steps)] * envs
    # Forking spares each process the import of torch.
    games = SubprocVecEnv(makers, "fork") if kind == "subproc" else DummyVecEnv(makers)
    games.seed(0)
    agent = DQN.load(model, device="cpu")
    _, lengths = evaluate_policy(agent, games, episodes, return_episode_rewards=True, warn=False)
    games.close()
    print(json.dumps({"steps": int(np.sum(lengths))}))


if __name__ == "__main__":
    model, loops, steps, episodes, kind, envs = sys.argv[1:]
    by_sb3(model, int(loops), int(steps), int(episodes), kind, int(envs))
