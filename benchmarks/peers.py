"""What people use instead of evalsvc. Each is one process, and prints one line of JSON.

The weights are a plain state dict: Nature convolutions, if any, then dense layers, with ReLU.
"""

import json
import time
from typing import Any

import ale_py
import click
import gymnasium as gym
import numpy as np


def load_network(path: str) -> Any:
    import torch
    from torch import nn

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
    weights: str, env: str, episodes: int, envs: int, max_steps: int, device: str
) -> dict[str, Any]:
    """ALE's C++ vector environment and batched torch, with a fixed quota of episodes a slot."""
    import torch

    network, rules = load_network(weights).to(device), gym.spec(env).kwargs
    games = ale_py.AtariVectorEnv(
        rules["game"],
        envs,
        repeat_action_probability=rules["repeat_action_probability"],
        max_num_frames_per_episode=4 * max_steps,
        reward_clipping=False,
        use_fire_reset=False,
    )
    quota = (episodes + np.arange(envs)) // envs
    totals, actions = np.zeros(envs), np.zeros(envs, np.int64)
    scores: list[float] = []
    steps = 0
    observations, _ = games.reset(seed=0)
    with torch.inference_mode():
        while (wanted := quota > 0).any():
            pixels = torch.from_numpy(observations[wanted]).to(device).float().div_(255)
            actions[wanted] = network(pixels).argmax(dim=1).cpu().numpy()
            observations, rewards, terminated, truncated, _ = games.step(actions)
            totals += rewards
            steps += int(wanted.sum())
            ended = (terminated | truncated) & wanted
            scores += totals[ended].tolist()
            totals[ended] = 0
            quota -= ended
    return {"steps": steps, "score": np.mean(scores)}


def sb3(
    weights: str, env: str, episodes: int, envs: int, max_steps: int, device: str
) -> dict[str, Any]:
    """`evaluate_policy` on SB3's own vector environment and wrappers."""
    import torch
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

    scores, lengths = evaluate_policy(Model(), games, episodes, return_episode_rewards=True)
    # On Atari SB3's monitor counts frames.
    return {"steps": int(sum(lengths)) // (4 if atari else 1), "score": np.mean(scores)}


def emulator(env: str, steps: int = 10_000) -> dict[str, Any]:
    """Random actions on one core, with no screen, network or start-up: the limit for any driver."""
    ale = gym.make(env).unwrapped.ale
    actions = np.random.default_rng(0).choice(ale.getMinimalActionSet(), steps).tolist()
    start = time.perf_counter()
    for action in actions:
        for _ in range(4):
            ale.act(action)
        if ale.game_over():
            ale.reset_game()
    return {"steps_per_second": steps / (time.perf_counter() - start)}


@click.command()
@click.argument("peer", type=click.Choice(["vector", "sb3", "emulator"]))
@click.option("--env", required=True)
@click.option("--weights")
@click.option("--episodes", default=30)
@click.option("--envs", default=10)
@click.option("--max-steps", default=27_000)
@click.option("--device", default="cpu")
def main(peer: str, **settings: Any) -> None:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if peer == "emulator":
        print(json.dumps(emulator(settings["env"])))
    else:
        print(json.dumps({"vector": vector_loop, "sb3": sb3}[peer](**settings)))


if __name__ == "__main__":
    main()
