"""Two small tasks: one that needs memory, and one that needs exploration."""

import gymnasium as gym

SMALL_TASKS = {"CartPoleNoVelocity": ("cartpole", 500), "DeepSea": ("deep_sea", None)}
"""Each class, with its module and its limit of steps. Its id is `evalsvc/CLASS-v0`."""


def register() -> None:
    for name, (module, limit) in SMALL_TASKS.items():
        if (env_id := f"evalsvc/{name}-v0") not in gym.registry:
            gym.register(env_id, entry_point=f"{__name__}.{module}:{name}", max_episode_steps=limit)
