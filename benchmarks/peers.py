"""What people use instead of evalsvc. Each is one process, and prints one line of JSON.

The weights are a plain state dict: Nature convolutions, if any, then dense layers, with ReLU.
"""

import json
import time
from pathlib import Path
from typing import Any

import ale_py
import click
import gymnasium as gym
import numpy as np
import torch
from torch import nn

FIRE, SERVE_STEPS = 1, 4


def load_network(path: str | Path) -> Any:
    tensors = list(torch.load(path, weights_only=True, map_location="cpu").values())
    layers: list[nn.Module] = []
    strides = iter((4, 2, 1))
    for weight, bias in zip(tensors[::2], tensors[1::2], strict=True):
        layer: nn.Module
        if weight.ndim == 4:
            layer = nn.Conv2d(weight.shape[1], len(weight), weight.shape[2], next(strides))
        else:
            layer = nn.Linear(weight.shape[1], len(weight))
            layers.append(nn.Flatten())
        layer.load_state_dict({"weight": weight, "bias": bias})
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1]).requires_grad_(False)


def vector_loop(
    weights: str, env: str, episodes: int, envs: int, max_steps: int, device: str, serve: bool
) -> dict[str, Any]:
    """ALE's C++ vector environment and batched torch. Each file of a folder is played in turn."""
    rules, path = gym.spec(env).kwargs, Path(weights)
    games = ale_py.AtariVectorEnv(
        rules["game"],
        envs,
        repeat_action_probability=rules["repeat_action_probability"],
        max_num_frames_per_episode=4 * max_steps,
        reward_clipping=False,
        use_fire_reset=False,
    )
    games.reset(seed=0)  # once, since a seed loads every ROM again
    start = time.perf_counter()
    with torch.inference_mode():
        played = [
            _play_quota(games, load_network(file).to(device), episodes, device, serve)
            for file in (sorted(path.iterdir()) if path.is_dir() else [path])
        ]
    return _figures(sum(steps for _, steps in played), max(score for score, _ in played), start)


def _play_quota(
    games: Any, network: Any, episodes: int, device: str, serve: bool
) -> tuple[float, int]:
    """The mean score and the steps, with a fixed quota of episodes a slot."""
    envs = games.num_envs
    quota = (episodes + np.arange(envs)) // envs
    totals, actions, serving = np.zeros(envs), np.zeros(envs, np.int64), np.full(envs, SERVE_STEPS)
    scores: list[float] = []
    steps = 0
    observations, info = games.reset()
    while (wanted := quota > 0).any():
        pixels = torch.from_numpy(observations[wanted]).to(device).float().div_(255)
        actions[wanted] = network(pixels).argmax(dim=1).cpu().numpy()
        if serve:
            actions[serving > 0], lives = FIRE, info["lives"].copy()
        observations, rewards, terminated, truncated, info = games.step(actions)
        if serve:
            serving = np.where((info["lives"] != lives) | truncated, SERVE_STEPS, serving - 1)
        totals += rewards
        steps += int(wanted.sum())
        ended = (terminated | truncated) & wanted
        scores += totals[ended].tolist()
        totals[ended] = 0
        quota -= ended
    return float(np.mean(scores)), steps


def _figures(steps: int, score: float, start: float) -> dict[str, Any]:
    return {"steps": steps, "score": score, "steady_rate": steps / (time.perf_counter() - start)}


def sb3(
    weights: str, env: str, episodes: int, envs: int, max_steps: int, device: str
) -> dict[str, Any]:
    """`evaluate_policy` on SB3's own vector environment and wrappers."""
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

    network, atari = load_network(weights).to(device), "game" in gym.spec(env).kwargs
    if atari:
        rules = {"frameskip": 1, "max_num_frames_per_episode": 4 * max_steps}
        whole_games = {"terminal_on_life_loss": False, "clip_reward": False}
        games = make_atari_env(env, envs, seed=0, env_kwargs=rules, wrapper_kwargs=whole_games)
        games = VecTransposeImage(VecFrameStack(games, 4))
    else:
        # SB3's default render mode makes LunarLander simulate its exhaust, many times slower.
        games = make_vec_env(env, envs, seed=0, env_kwargs={"render_mode": None})

    class Model:
        @torch.inference_mode()
        def predict(self, observations: np.ndarray, **_: object) -> tuple[np.ndarray, None]:
            inputs = torch.from_numpy(observations).to(device).float()
            return network(inputs / 255 if atari else inputs).argmax(dim=1).cpu().numpy(), None

    start = time.perf_counter()
    scores, lengths = evaluate_policy(Model(), games, episodes, return_episode_rewards=True)
    # On Atari SB3's monitor counts frames.
    return _figures(int(sum(lengths)) // (4 if atari else 1), np.mean(scores), start)


@click.command()
@click.argument("peer", type=click.Choice(["vector", "sb3"]))
@click.option("--env", required=True)
@click.option("--weights")
@click.option("--episodes", default=30)
@click.option("--envs", default=10)
@click.option("--max-steps", default=27_000)
@click.option("--device", default="cpu")
@click.option("--serve", type=click.Choice(["fire"]), help="For the vector loop.")
@click.option("--threads", type=int, help="Torch's. By default, one a core.")
def main(peer: str, serve: str | None, threads: int | None, **settings: Any) -> None:
    if threads:
        torch.set_num_threads(threads)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    figures = vector_loop(**settings, serve=bool(serve)) if peer == "vector" else sb3(**settings)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
