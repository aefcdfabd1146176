"""Does every algorithm learn CartPole-v1 with its defaults?

A seed passes if one of the last four checkpoints of 60,000 steps has a mean of 400 over 30
episodes. An algorithm passes with four seeds of five. The presets were chosen on seeds from 100 up,
but IQN's kappa was changed after it missed on seeds 1 to 5, so it is checked on 6 to 10.

    python -m benchmarks.train_cartpole [--algo dqn ...] [--out DIR]

With --out, an interrupted check goes on where it stopped.
"""

import sys
import tempfile
from pathlib import Path

import click
from evalsvc_trainer.presets import DEEP_ALGORITHMS
from evalsvc_trainer.training import train

from evalsvc import evaluate

STEPS, SEEDS, GOAL, SEEDS_NEEDED = 60_000, (1, 2, 3, 4, 5), 400, 4
OWN_SEEDS = {"iqn": (6, 7, 8, 9, 10)}


def best_late_score(algo: str, seed: int, out: Path) -> float:
    db = out / "evalsvc.duckdb"
    run = train(
        out / f"{algo}-{seed}",
        env="CartPole-v1",
        algo=algo,
        steps=STEPS,
        seed=seed,
        resume=True,
        db=db,
    )
    scores = [evaluate(saved.path, db=db, workers=1).score.mean for saved in run.checkpoints[-4:]]
    print(f"  {algo} seed {seed}: {', '.join(f'{score:.0f}' for score in scores)}", flush=True)
    return max(scores)


@click.command(help=__doc__)
@click.option("--algo", "algos", multiple=True, type=click.Choice(list(DEEP_ALGORITHMS)))
@click.option("--out", type=click.Path(path_type=Path))
def main(algos: tuple[str, ...], out: Path | None) -> None:
    passed = {}
    with tempfile.TemporaryDirectory() as scratch:
        out = out or Path(scratch)
        for algo in algos or DEEP_ALGORITHMS:
            seeds = OWN_SEEDS.get(algo, SEEDS)
            best = [best_late_score(algo, seed, out) for seed in seeds]
            passed[algo] = sum(score >= GOAL for score in best)
            print(f"{algo}: {passed[algo]} of {len(SEEDS)} seeds reach {GOAL}", flush=True)
    sys.exit(min(passed.values()) < SEEDS_NEEDED)


if __name__ == "__main__":
    main()
