"""The peer of `benchmarks.planning`: a jitted mctx search over all the episodes at once.

Usage: WEIGHTS.npz ENV EPISODES SIMULATIONS GAMMA. It imports neither evalsvc nor torch.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import mctx
import numpy as np

file, env, episodes, simulations, gamma = sys.argv[1:]
weights = dict(np.load(file))
# Later rounds then compile nothing, as ours do not.
jax.config.update("jax_compilation_cache_dir", str(Path(file).with_name("compiled")))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def through(part: str, x: Any) -> Any:
    for index in range(sum(name.startswith(part) for name in weights) // 2):
        x = jax.nn.elu(x) if index else x
        x = x @ weights[f"{part}.{index}.weight"].T + weights[f"{part}.{index}.bias"]
    return x


def scaled(latent: Any) -> Any:
    raised = latent - latent.min(axis=1, keepdims=True)
    span = raised.max(axis=1, keepdims=True)
    return raised / jnp.where(span < 1e-5, span + 1e-5, span)


def decoded(logits: Any) -> Any:
    x = jax.nn.softmax(logits) @ (jnp.arange(logits.shape[1]) - logits.shape[1] // 2)
    a = jnp.abs(x) + 1.001
    return jnp.sign(x) * ((2 * a / (jnp.sqrt(1 + 0.004 * a) + 1)) ** 2 - 1)


def advance(_: None, __: Any, action: Any, latent: Any) -> Any:
    code = jax.nn.one_hot(action, games[0].action_space.n)
    unscaled = through("dynamics", jnp.concatenate([latent, code], axis=1))
    latent = scaled(unscaled)
    return mctx.RecurrentFnOutput(
        reward=decoded(through("reward", unscaled)),
        discount=jnp.full(len(latent), float(gamma)),
        prior_logits=through("policy", latent),
        value=decoded(through("value", latent)),
    ), latent


@jax.jit
def choose(observations: Any) -> Any:
    latent = scaled(through("representation", observations))
    root = mctx.RootFnOutput(
        prior_logits=through("policy", latent),
        value=decoded(through("value", latent)),
        embedding=latent,
    )
    key, budget = jax.random.key(0), int(simulations)
    found = mctx.muzero_policy(None, key, root, advance, budget, dirichlet_fraction=0.0)
    return found.action_weights.argmax(axis=1)


games: list[Any] = [gym.make(env) for _ in range(int(episodes))]
states = np.array([game.reset(seed=seed)[0] for seed, game in enumerate(games)])
live, steps, total = set(range(len(games))), 0, 0.0
while live:  # the batch keeps its size, since each new one would be compiled again
    actions = np.asarray(choose(states))
    for index in list(live):
        states[index], reward, terminated, truncated, _ = games[index].step(int(actions[index]))
        steps, total = steps + 1, total + reward
        if terminated or truncated:
            live.remove(index)
print(json.dumps({"steps": steps, "score": total / len(games)}))
