"""Two algorithms, three games and five training seeds, as a paper's table and figure.

Usage: python paper_table.py [STEPS]
"""

import itertools
import sys
from pathlib import Path

from sb3_contrib import QRDQN
from stable_baselines3 import DQN

import evalsvc

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 5000
games = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
for algorithm, game, seed in itertools.product((DQN, QRDQN), games, range(5)):
    path = Path("runs", algorithm.__name__, game, f"seed-{seed}", "final.zip")
    if not path.exists():
        algorithm("MlpPolicy", game, seed=seed).learn(steps).save(path)

suite = evalsvc.suite("runs", episodes=5)
print(suite.tables()["aggregates"].latex())
suite.figure("aggregates").save("aggregates.pdf")
