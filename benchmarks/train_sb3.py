"""SB3's DQN or QR-DQN with evalsvc's Atari settings. One process; prints one line of JSON."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import ale_py
import click
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

QUANTILES = 32
"""As evalsvc's `qr-dqn` has."""


@click.command()
@click.option("--env", required=True)
@click.option("--steps", type=int, required=True)
@click.option("--warmup", type=int, required=True)
@click.option("--device", required=True)
@click.option("--envs", type=click.Choice([1, 2, 4, 8, 16, 32, 64]), default=1)
@click.option("--processes", is_flag=True, help="One for each env.")
@click.option("--algo", type=click.Choice(["dqn", "qr-dqn"]), default="dqn")
def main(
    env: str, steps: int, warmup: int, device: str, envs: int, processes: bool, algo: str
) -> None:
    algorithm = DQN
    if algo == "qr-dqn":
        from sb3_contrib import QRDQN

        algorithm = partial(QRDQN, policy_kwargs={"n_quantiles": QUANTILES})
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    games = make_atari_env(
        env,
        envs,
        seed=0,
        env_kwargs={"frameskip": 1},
        wrapper_kwargs={"terminal_on_life_loss": False},
        vec_env_cls=SubprocVecEnv if processes else DummyVecEnv,
        vec_env_kwargs={"start_method": "fork"} if processes else None,
    )
    model = algorithm(
        "CnnPolicy",
        VecFrameStack(games, 4),
        learning_rate=1e-4,
        buffer_size=steps,
        learning_starts=warmup,
        batch_size=32,
        train_freq=max(1, 4 // envs),  # one update every four steps, whatever the env count
        gradient_steps=max(1, envs // 4),
        target_update_interval=1024,
        exploration_final_eps=0.01,
        device=device,
        seed=0,
    )
    curve = []

    def note(*_: object) -> bool:
        curve.append({"step": model.num_timesteps, "wall_seconds": time.perf_counter()})
        return True

    model.learn(steps, note)
    games.close()
    network = model.q_net if algo == "dqn" else model.quantile_net
    with tempfile.TemporaryDirectory() as folder:
        network.save(str(Path(folder, "q.pt")))
    parameters = sum(weight.numel() for weight in network.parameters())
    counts = {"steps": model.num_timesteps, "updates": model._n_updates, "parameters": parameters}
    print(
        json.dumps(counts | {"precision": "tf32" if device == "cuda" else "fp32", "curve": curve})
    )


if __name__ == "__main__":
    main()
