"""`make bench`: measures the table of targets, or the rows named, into docs/performance.md."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path

import click

from benchmarks.contest import Command, Result, run
from benchmarks.targets.cases import ROWS, Case, Peer, Sizes
from benchmarks.targets.profile import profile
from benchmarks.targets.table import ROUNDS_FILE, Measured, is_missed, tables
from benchmarks.timing import ROOT, SHARED, write_block
from evalsvc.runtime.hardware import host_facts, usable_cores

ROUNDS, SMOKE_SCALE, SMOKE_CHECKPOINTS = 3, 0.01, 3


def measure(cases: Sequence[Case], rounds: int) -> list[Measured]:
    """The sides take turns, since a shared machine's speed drifts. Cases may share a peer."""
    results: dict[Command, list[Result]] = {}
    best: dict[Case, Peer | None] = {}
    tried = cache(run)

    def expected_seconds(case: Case) -> dict[str, float]:
        """Each trial, carried on at its steady rate to as many steps as evalsvc played."""
        trials = {peer.name: tried(peer.trial) for peer in case.peers if len(case.peers) > 1}
        steps = results[case.ours][0].steps
        return {
            name: round(one.seconds + (steps - one.steps) / (one.steady_rate or one.rate), 1)
            for name, one in trials.items()
        }

    def take_turn(command: Command, number: int) -> None:
        if len(done := results.setdefault(command, [])) == number:
            done.append(run(command))

    for number in range(rounds):
        for case in cases:
            take_turn(case.ours, number)
            expected = expected_seconds(case)
            best[case] = min(case.peers, key=lambda one: expected.get(one.name, 0), default=None)
            if peer := best[case]:
                take_turn(peer.command, number)
    found = []
    for case, peer in best.items():
        figures = {key: getattr(case, key) for key in ("name", "size", "target", "by_time")} | {
            "cores": usable_cores(),
            "rounds": _plain(results[case.ours]),
            "peer": peer and peer.name,
            "peer_rounds": _plain(results[peer.command] if peer else []),
            "seconds_expected_from_trials": expected_seconds(case),
        }
        # Rollouts share the cores with recording, so only a profile shows what that costs.
        if is_missed(figures) or not peer:
            figures["profile"] = profile(case.ours)
        found.append(figures)
    return found


def _plain(results: list[Result]) -> list[Measured]:
    return [{key: value and round(value, 2) for key, value in asdict(r).items()} for r in results]


def _provenance() -> dict[str, str]:
    described = ("git", "rev-parse", "--short", "HEAD")
    commit = subprocess.run(described, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    host = "{cores} cores of {cpu}, Python {python}".format_map(host_facts())
    return {"commit": commit or "an unknown commit", "host": host}


def _save(measured: dict[str, Measured]) -> None:
    """With each innermost table on one line."""
    text = json.dumps(measured, indent=1)
    ROUNDS_FILE.write_text(re.sub(r"{[^{}]*}", lambda one: " ".join(one[0].split()), text) + "\n")
    write_block("targets", tables(measured))


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--scale", default=1.0, help="Of each step cap, or count of episodes or steps.")
@click.option("--smoke", is_flag=True, help="One tiny round, printed and not kept.")
def main(rows: tuple[str, ...], scale: float, smoke: bool) -> None:
    measured = {} if smoke else json.loads(ROUNDS_FILE.read_text())
    for name in rows or ROWS:
        if ROWS[name].others_agents and not SHARED.exists():
            print(f"{name}: skipped, since it plays other people's checkpoints, from {SHARED}.")
            continue
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            tiny = (SMOKE_SCALE, SMOKE_CHECKPOINTS)
            sizes = Sizes(Path(folder), *tiny) if smoke else Sizes(Path(folder), scale)
            cases = measure(list(ROWS[name].cases(sizes)), 1 if smoke else ROUNDS)
        measured[name] = _provenance() | {"cases": cases}
        if not smoke:
            _save(measured)
        print(f"{name}: {(time.perf_counter() - start) / 60:.1f} minutes", flush=True)
    if smoke:
        print(tables(measured))


if __name__ == "__main__":
    main()
