"""`evalsvc train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from evalsvc.cli.options import db_option, env_kwarg_option

if TYPE_CHECKING:
    from evalsvc.spec.results.training_run import TrainingRun


@click.command()
@click.option("--env", metavar="[MODULE:]ID", help="A Gymnasium id, such as CartPole-v1.")
@env_kwarg_option
@click.option(
    "--action-mask/--no-action-mask", default=None, help="Use only the actions that are allowed."
)
@click.option("--step-timeout", type=float, metavar="SECONDS", help="[default: 60]")
@click.option(
    "--algo",
    metavar="NAME",
    help="dqn, double, dueling, dueling-double, c51, qr-dqn, iqn, rainbow, r2d2, ngu, "
    "agent57 or muzero; or for a table, q-learning or double-q-learning.",
)
@click.option("--steps", type=int, help="Agent steps in all.")
@click.option("--seed", type=int, help="[default: 0]")
@click.option(
    "--out", type=click.Path(path_type=Path), required=True, help="A folder for this run alone."
)
@click.option("--config", type=click.Path(path_type=Path), help="A TOML file of settings.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change one setting, over the preset and the file. May be repeated.",
)
@click.option("--resume", is_flag=True, help="Go on from the last save in --out, if there is one.")
@click.option(
    "--device",
    type=click.Choice(["auto", "cuda", "cpu"], case_sensitive=False),
    default="auto",
    help="auto takes the faster one for the network, or the one that a resumed run was on.",
)
@db_option
@click.option(
    "--evidence", type=click.Path(path_type=Path), help="[default: the folder of the store]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the run's record as one JSON line.")
def train(
    out: Path,
    config: Path | None,
    assignments: tuple[str, ...],
    resume: bool,
    device: Any,
    db: Path,
    evidence: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Train an agent and write its checkpoints. Ctrl-C saves, and --resume goes on."""
    from evalsvc_trainer.cli.progress import training_progress
    from evalsvc_trainer.cli.stopping import noting_signals
    from evalsvc_trainer.plan import parse_assignment, respelled
    from evalsvc_trainer.run_folder import RunFolder

    from evalsvc.spec.options import refuse_module
    from evalsvc.store.store import Store
    from evalsvc.system.files import read_settings

    stated = respelled(read_settings(config)) if config else {}
    refuse_module(stated, config)
    stated |= dict(map(parse_assignment, assignments))
    if flags["env_kwargs"] and isinstance(stated.get("env_kwargs"), dict):
        flags["env_kwargs"] = stated["env_kwargs"] | flags["env_kwargs"]
    stated |= {name: value for name, value in flags.items() if value is not None}

    with noting_signals() as signals, training_progress() as show:
        from evalsvc_trainer.dqn.hardware import keep_freed_memory
        from evalsvc_trainer.history import History
        from evalsvc_trainer.training import run_training

        def watch(history: History, total: int) -> bool:
            show(history, total)
            return bool(signals)

        keep_freed_memory()
        record = run_training(
            RunFolder(out), stated, Store(db, evidence), resume=resume, device=device, watch=watch
        )
    click.echo(record.model_dump_json() if as_json else _summary(record))
    if record.status == "interrupted":
        click.echo(
            f"Saved at step {record.steps:,}. Go on with: {record.command} --resume", err=True
        )
        raise click.exceptions.Exit(128 + signals[0])


def _summary(run: "TrainingRun") -> str:
    import shlex

    returns = [point.mean_return for point in run.curve if point.mean_return is not None]
    memory = f"{run.peak_ram_bytes / 1e6:,.0f} MB RAM"
    if run.peak_vram_bytes:
        memory += f", {run.peak_vram_bytes / 1e6:,.0f} MB VRAM"
    lines = [
        f"{run.algorithm} on {run.env_id}, seed {run.seed}: {run.status} (run {run.run_id})",
        f"  {run.steps:,} steps and {run.updates:,} updates in {run.wall_seconds:,.1f} s: "
        f"{run.steps_per_second:,.0f} steps/s on {run.device} in {run.precision}, {memory}",
    ]
    if reason := run.host.get("device_reason"):
        lines.append(f"  On {run.device}, because {reason}")
    if returns and run.final_loss is not None:
        lines.append(f"  Last training return {returns[-1]:,.4g}, loss {run.final_loss:.4g}")
    if run.checkpoints:
        words = shlex.split(run.command)
        env = words[words.index("--env") :][:2]  # A checkpoint cannot name its module.
        more = env if ":" in env[1] else []
        lines.append(f"  Next: evalsvc evaluate {shlex.join([run.checkpoints[-1].path, *more])}")
    return "\n".join(lines)
