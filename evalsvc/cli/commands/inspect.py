"""`evalsvc inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from evalsvc.cli.options import PATH, checkpoint_path, given, json_option, reading_options
from evalsvc.cli.progress import progress_bar

if TYPE_CHECKING:
    from evalsvc.spec.results.inspection import Inspection

SHOWN_READINGS = 10


@click.command()
@click.argument("checkpoint", metavar="FILE", type=checkpoint_path)
@reading_options
@click.option("--probe", is_flag=True, help="Play each plausible reading, and rank them.")
@click.option("--episodes", type=int, metavar="N", help="For each reading. [default: 8; Atari, 3]")
@click.option("--seed", type=int, metavar="S", help="Of the first episode. [default: 0]")
@click.option("--max-steps", type=int, metavar="N", help="Of each episode. [default: 1000]")
@click.option("--workers", type=int, metavar="N", help="[default: all usable cores]")
@click.option("--device", metavar="auto|cuda|cpu", help="[default: auto]")
@click.option("--db", type=PATH, hidden=True)  # scripts pass it everywhere; nothing is stored
@json_option
def inspect(checkpoint: Path, probe: bool, as_json: bool, **options: Any) -> None:
    """Show what a checkpoint holds, and draft its spec.

    If the training code is lost, --env ID --probe finds the reading that plays best.
    """
    from evalsvc.api.inspect import inspect

    with progress_bar() as progress:
        found = inspect(checkpoint, probe=probe, progress=progress, **given(options))
    if as_json:
        click.echo(found.model_dump_json())
        return
    for line in "\n".join(_lines(found)).split("\n"):
        # Names come from the file, and must not drive the terminal.
        click.echo("".join(letter if letter.isprintable() else "?" for letter in line))


def _lines(found: "Inspection") -> list[str]:
    kind = "describes itself" if found.describes_itself else "bare weights"
    facts = {
        "Format": f"{found.format}, {kind}",
        "Algorithm": found.algorithm,
        "Step": found.train_steps and f"{found.train_steps:,}",
        "Seed": found.train_seed,
        "Parameters": f"{found.parameters:,}",
        "States": _inline(found.stated) or "nothing",
        "Leaves open": ", ".join(found.open) or "nothing",
        "Problem": found.problem,
    }
    lines = [found.path, *(f"  {k:<12} {v}" for k, v in facts.items() if v is not None)]
    width = max((len(layer.name) for layer in found.layers), default=0)
    lines += ["", "Layers"] + [
        f"  {x.name:<{width}}  {x.kind:<10} {list(x.shape)!s:<18} {x.parameters:>11,}"
        for x in found.layers
    ]
    if found.probed:
        shown = found.probed[:SHOWN_READINGS]
        lines += ["", f"The best {len(shown)} of {len(found.probed)} readings"]
        lines += ["  rank      score  Bellman error  reading"] + [
            f"  {rank:>4} {x.score:>10.1f} {x.bellman_error:>14.3g}  "
            + (_inline(x.settings) or "standard")
            for rank, x in enumerate(shown, 1)
        ]
        if "v_min" in shown[0].settings:
            lines.append("  The support is an estimate. It changes Q and the gap, never an action.")
    if found.draft_spec:
        lines += ["", f"Draft spec; check it, and save it as {found.path}.toml"]
        lines += [f"  {line}" for line in found.draft_spec.splitlines()]
    return lines


def _inline(settings: dict[str, Any]) -> str:
    from evalsvc.checkpoints.reading import as_toml

    return ", ".join(f"{line:.100}" for line in as_toml(settings))
