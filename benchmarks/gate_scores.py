"""Measure the score samples that `benchmarks.gate_simulation` draws from.

    python -m benchmarks.gate_scores CHECKPOINTS_FOLDER

The agents are other people's, under the MIT licence: DLR-RM/rl-trained-agents,
udacity/deep-reinforcement-learning, and XinJingHao's NoisyNet-DQN-Pytorch and
Noisy-Duel-DDQN-Atari-Pytorch.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.gate_simulation import SAMPLES
from evalsvc.api.evaluate import evaluate

AGENTS = {
    "LunarLander, SB3 DQN": ("sb3/dqn/LunarLander-v2_1/LunarLander-v2.zip", "LunarLander-v3", 500),
    "LunarLander, Udacity DQN": ("torch/udacity_dqn_lunarlander.pth", "LunarLander-v3", 500),
    "LunarLander, NoisyNet": ("torch/xjh_noisy_lunarlander.pth", "LunarLander-v3", 500),
    "Pong, DQN": ("atari/xjh_dqn_pong.pth", "ALE/Pong-v5", 100),
}


def main(folder: Path) -> None:
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, (file, env, episodes) in AGENTS.items():
            assume = None if file.endswith(".zip") else "standard"
            db = Path(scratch, "scores.duckdb")
            run = evaluate(folder / file, env=env, assume=assume, episodes=episodes, db=db)
            sample = {
                "checkpoint_id": run.checkpoint.checkpoint_id,
                "protocol": run.protocol.model_dump(),
                "scores": [round(episode.score, 1) for episode in run.episodes],
            }
            lines.append(f"{json.dumps(name)}: {json.dumps(sample)}")
    SAMPLES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
