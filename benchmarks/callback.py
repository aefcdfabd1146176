"""What evaluation adds to the wall time of training: evalsvc's callback, and SB3's own."""

import sys
import tempfile
from statistics import median

import click

from benchmarks.timing import print_table, timed

CALLBACKS = ("none", "sb3", "evalsvc")


def train(kind: str, steps: int, evaluations: int, episodes: int, folder: str) -> None:
    """Neither callback changes the training, so both evaluate the same weights."""
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # the fastest for so small a network
    settings = {"eval_freq": steps // evaluations, "n_eval_episodes": episodes, "verbose": 0}
    settings |= {"best_model_save_path": folder}
    callback = None
    if kind == "sb3":
        from stable_baselines3.common.callbacks import EvalCallback as TheirCallback

        # Its best setting: every episode in one batch.
        callback = TheirCallback(make_vec_env("Acrobot-v1", episodes), **settings)
    elif kind == "evalsvc":
        from evalsvc.integrations.sb3 import EvalCallback

        callback = EvalCallback(db=f"{folder}/store.duckdb", **settings)
    DQN("MlpPolicy", "Acrobot-v1", seed=0, device="cpu").learn(steps, callback=callback)


@click.command(help=__doc__)
@click.option("--steps", default=15_000)
@click.option("--evaluations", default=5)
@click.option("--episodes", default=30)
@click.option("--rounds", default=3)
@click.option("--only", type=click.Choice(CALLBACKS), hidden=True)
def main(steps: int, evaluations: int, episodes: int, rounds: int, only: str | None) -> None:
    if only:
        with tempfile.TemporaryDirectory() as folder:
            return train(only, steps, evaluations, episodes, folder)
    command = (sys.executable, "-m", "benchmarks.callback", "--steps", steps)
    command += ("--evaluations", evaluations, "--episodes", episodes, "--only")
    times = [[timed(*command, kind).seconds for kind in CALLBACKS] for _ in range(rounds)]
    seconds = [median(column) for column in zip(*times, strict=True)]
    print_table(
        ("Callback", "Training, s", "Added, s"),
        ((k, f"{s:.1f}", f"{s - seconds[0]:.1f}") for k, s in zip(CALLBACKS, seconds, strict=True)),
    )
    none, theirs, ours = seconds
    click.echo(f"evalsvc's callback costs {(ours - none) / (theirs - none):.2f} of SB3's.")


if __name__ == "__main__":
    main()
