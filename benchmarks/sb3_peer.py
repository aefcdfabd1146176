"""`evaluate_policy` on a saved PPO or RecurrentPPO: ZIP ENV EPISODES ENVS. Prints the steps."""

import sys
from pathlib import Path

import ale_py
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack


def algorithm(path: Path) -> type[PPO | RecurrentPPO]:
    return RecurrentPPO if path.name.startswith("recurrent") else PPO


def games(env: str, count: int) -> VecEnv:
    if "NoFrameskip" not in env:
        return make_vec_env(env, count, seed=0, env_kwargs={"render_mode": None})
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return VecFrameStack(make_atari_env(env, count, seed=0), 4)


def steps_played(path: Path, env: str, episodes: int, envs: int) -> int:
    model = algorithm(path).load(path, device="cpu")
    how = {"deterministic": False, "return_episode_rewards": True}
    lengths = evaluate_policy(model, games(env, envs), episodes, **how)[1]
    return int(sum(lengths)) // (4 if "NoFrameskip" in env else 1)  # its monitor counts frames


if __name__ == "__main__":
    print(steps_played(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])))
