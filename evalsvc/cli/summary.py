"""A run in a few lines, for a person at a terminal."""

from collections.abc import Sequence
from pathlib import Path

import click

from evalsvc.report.wording import (
    cut_short,
    interval,
    number,
    percent,
    prediction_name,
    rules,
    size,
)
from evalsvc.spec.results.diagnostics import Finding
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.score import InfoFigure

UNREPEATABLE = (
    "An episode played twice from one seed differed, so none is reused or paired.\n"
    "    Call super().reset(seed=seed), and draw every random number from self.np_random."
)


def show_run(run: Run, evidence_folder: Path | None = None) -> None:
    click.secho(f"{run.checkpoint.path} on {run.protocol.env_id}", bold=True)
    info = [f"{key} {info_text(figure, len(run.episodes))}" for key, figure in run.info.items()]
    rows = {
        "Score": _score(run),
        **({"Info": ("\n" + " " * 12).join(info)} if info else {}),
        **({} if run.training.arm is None else {"Arm": _arm(run)}),
        "Gap": _gap(run),
        "Parity": _parity(run),
        "Protocol": rules(run.protocol),
        "Device": f"{run.engine.device_name} ({run.engine.device})"
        + (f": {reason}" if (reason := run.runtime.device_reason) else ""),
        "Cost": _cost(run),
        "Run": run.run_id,
    }
    if evidence_folder:
        rows["Evidence"] = f"{evidence_folder / run.run_id}.json and .parquet"
    for label, text in rows.items():
        click.echo(f"  {label:<9} {text}")
    if run.reproducible is False:
        click.secho(f"  ! {UNREPEATABLE}", fg="yellow")
    show_findings(run.findings)


def show_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        click.secho(f"  ! {finding.message}", fg="yellow")
        click.echo(f"    {finding.next_step}")


def with_interval(mean: float, low: float | None, high: float | None) -> str:
    return number(mean) + ("" if low is None else f" (95%: {interval(low, high)})")


def info_text(figure: InfoFigure, episodes: int) -> str:
    some = f" over the {figure.episodes} episodes that gave it" * (figure.episodes < episodes)
    return with_interval(figure.mean, figure.ci_low, figure.ci_high) + some


def _score(run: Run) -> str:
    score, count = run.score, len(run.episodes)
    text = with_interval(score.mean, score.ci_low, score.ci_high)
    text += f" over {count} episode{'s' * (count != 1)}"
    if score.distinct_episodes < count:
        text += f", {score.distinct_episodes} distinct"
    text += cut_short(score.cut_short)
    if score.human_normalised is not None:
        text += f"; {percent(score.human_normalised)} human-normalised"
    return text


def _arm(run: Run) -> str:
    facts = run.training
    return f"{facts.arm}, with beta {facts.beta:.3g} and gamma {facts.gamma:.6g}"


def _gap(run: Run) -> str:
    gap = run.gap
    if gap.mean is None:
        text = f"unknown. {gap.null_reason}"
    else:
        text = (
            f"{with_interval(gap.mean, gap.ci_low, gap.ci_high)}: {prediction_name(run)} "
            f"{number(gap.mean_q)} against a return of {number(gap.mean_return)}, "
            f"on {percent(gap.coverage)} of states"
        )
        if gap.episodes_left_out:
            text += f"; {gap.episodes_left_out} of {len(run.episodes)} episodes had none to count"
    return text if gap.exact is None else f"{text}; against Q*, {number(gap.exact)}"


def _parity(run: Run) -> str:
    parity = run.parity
    if not parity.states:
        return "none to check: the function is played as it is"
    text = (
        f"largest error {parity.max_abs_error:.1e}, "
        f"same action in {percent(parity.action_agreement)} of {parity.states} states"
    )
    if run.model.precision != "fp32":
        text += f"; {run.model.precision} model computed in {parity.compute_type}"
    return text


def _cost(run: Run) -> str:
    runtime = run.runtime
    parts = [f"{runtime.wall_seconds:.1f} s on {run.engine.device}"]
    if runtime.steps_per_second:
        parts.append(f"{runtime.steps_per_second:,.0f} steps/s")
    if runtime.episodes_reused:
        parts.append(f"{runtime.episodes_reused} of {len(run.episodes)} episodes reused")
    parts.append(f"{size(runtime.peak_ram_bytes)} RAM")
    if runtime.peak_vram_bytes:
        parts.append(f"{size(runtime.peak_vram_bytes)} VRAM")
    if runtime.vram_model_bytes:
        parts[-1] += f" ({size(runtime.vram_model_bytes)} the model's)"
    return ", ".join(parts)
