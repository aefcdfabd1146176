"""Stable-Baselines3's DQN with evalsvc's Atari settings. One process; prints one line of JSON."""

import json
import tempfile
from pathlib import Path

import ale_py
import click
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack


@click.command()
@click.option("--env", required=True)
@click.option("--steps", type=int, required=True)
@click.option("--envs", type=click.Choice([1, 2, 4, 8, 16]), default=1)
def main(env: str, steps: int, envs: int) -> None:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    games = make_atari_env(
        env,
        envs,
        seed=0,
        env_kwargs={"frameskip": 1},
        wrapper_kwargs={"terminal_on_life_loss": False},
    )
    model = DQN(
        "CnnPolicy",
        VecFrameStack(games, 4),
        learning_rate=1e-4,
        buffer_size=steps,
        learning_starts=1000,
        batch_size=32,
        train_freq=max(1, 4 // envs),  # one update every four steps, whatever the env count
        gradient_steps=max(1, envs // 4),
        target_update_interval=1024,
        exploration_final_eps=0.01,
        device="cpu",
        seed=0,
    ).learn(steps)
    with tempfile.TemporaryDirectory() as folder:
        model.q_net.save(str(Path(folder, "q.pt")))
    parameters = sum(weight.numel() for weight in model.q_net.parameters())
    counts = {"steps": model.num_timesteps, "updates": model._n_updates, "parameters": parameters}
    print(json.dumps(counts | {"precision": "fp32"}))


if __name__ == "__main__":
    main()
