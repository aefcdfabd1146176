"""Train DQN on CartPole, and evaluate it in the background.

Usage: python train_with_callback.py [STEPS]
"""

import sys

from stable_baselines3 import DQN

import evalsvc
from evalsvc.integrations.sb3 import EvalCallback

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
model = DQN("MlpPolicy", "CartPole-v1", learning_rate=1e-3, target_update_interval=250, seed=0)
callback = EvalCallback(
    eval_freq=steps // 4, n_eval_episodes=20, best_model_save_path="best", tags={"lr": 1e-3}
)
model.learn(steps, callback=callback)

print(callback.best_run)
evalsvc.curves(by="lr").save("curves.pdf")
