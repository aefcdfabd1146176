"""Importing this package registers its environment."""

import gymnasium as gym

gym.register("Warehouse-v0", entry_point="warehouse.env:Warehouse", max_episode_steps=40)
