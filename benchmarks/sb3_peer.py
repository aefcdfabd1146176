"""`evaluate_policy` on a saved PPO or RecurrentPPO: ZIP ENV EPISODES ENVS. Prints the steps."""

import sys

import ale_py
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack


def steps_played(path: str, env: str, episodes: int, envs: int) -> int:
    if atari := "NoFrameskip" in env:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        games = VecFrameStack(make_atari_env(env, envs, seed=0), 4)
    else:
        games = make_vec_env(env, envs, seed=0, env_kwargs={"render_mode": None})
    model = (PPO if atari else RecurrentPPO).load(path, device="cpu", n_steps=8)
    how = {"deterministic": False, "return_episode_rewards": True}
    # On Atari SB3's monitor counts frames.
    return int(sum(evaluate_policy(model, games, episodes, **how)[1])) // (4 if atari else 1)


if __name__ == "__main__":
    print(steps_played(*sys.argv[1:3], *map(int, sys.argv[3:])))
