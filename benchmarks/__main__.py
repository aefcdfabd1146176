"""The benchmarks behind docs/performance.md, beside its table of targets. Name some, or run all."""

import subprocess
import sys

import click

from benchmarks.timing import ROOT, SHARED
from evalsvc.runtime.hardware import host_facts

OWN_INPUTS = (
    "own_env",
    "sb3_policies",
    "interfaces",
    "train_breakout",
    "service_latency",
    "store_scale",
    "callback",
    "gpu_server",
    "select_regret",
    "many_workers",
)
TRAINED_AGENTS = ("overheads", "planning", "gate_pong", "report_speed", "cluster_overhead")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*TRAINED_AGENTS, *OWN_INPUTS]))
def main(names: tuple[str, ...]) -> None:
    print(", ".join(f"{key} {value}" for key, value in host_facts().items()))
    for name in names or (*TRAINED_AGENTS, *OWN_INPUTS):
        print(f"\n## {name}", flush=True)
        if name in TRAINED_AGENTS and not SHARED.exists():
            print(f"Skipped: it plays other people's checkpoints, from {SHARED}.")
        else:
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=ROOT, check=True)


main()
