"""The table of targets says what was measured, and the simulation follows the product's rules."""

import json

import pytest

from benchmarks.contest import Result
from benchmarks.many_workers import Simulation, TaskTimes
from benchmarks.targets.__main__ import measure
from benchmarks.targets.cases import Case, Peer
from benchmarks.targets.profile import shares
from benchmarks.targets.table import ROUNDS_FILE, tables
from benchmarks.timing import PAGE, write_block


def test_the_page_holds_the_table_of_the_committed_rounds(tmp_path):
    (copy := tmp_path / "page.md").write_text(PAGE.read_text())
    write_block("targets", tables(json.loads(ROUNDS_FILE.read_text())), copy)
    assert copy.read_text() == PAGE.read_text()


@pytest.mark.parametrize(("target", "verdict"), [(2.9, "met"), (3.1, "missed")])
def test_the_best_peer_alternates_with_evalsvc_and_a_miss_is_profiled(monkeypatch, target, verdict):
    seconds, order = {"ours": [9, 1, 2], "steady": [6, 5, 70]}, []
    # The first trial ends sooner, but only because it starts sooner.
    trials = {
        "quick?": Result(10, 2, 2, steady_rate=10),
        "steady?": Result(10, 3, 3, steady_rate=99),
    }

    def run(command):
        order.append(name := command[0])
        return trials.get(name) or Result(100, seconds[name].pop(0), 1)

    monkeypatch.setattr("benchmarks.targets.__main__.run", run)
    monkeypatch.setattr("benchmarks.targets.__main__.profile", lambda _: {"pixels": 0.5})
    peers = tuple(Peer(name, (name,), (f"{name}?",)) for name in ("quick", "steady"))
    cases = measure([Case("Pong", "small", ("ours",), peers, target)], rounds=3)
    assert [name for name in order if name not in trials] == ["ours", "steady"] * 3
    text = tables({"pong": {"commit": "abc", "host": "here", "cases": cases}})
    assert f"| 3.00x | {verdict} |" in text
    assert ("pixels 50%" in text) == (verdict == "missed")


def test_a_sample_belongs_to_one_part():
    stacks = (
        "serve (evalsvc/rollout/worker.py:1);frame (evalsvc/envs/atari/emulator.py:2) 3\n"
        "serve (evalsvc/rollout/worker.py:1) 1"
    )
    assert shares(stacks) == {"the emulator": 0.75, "the rollout loop": 0.25}


def test_one_queue_keeps_64_workers_busy_where_one_checkpoint_at_a_time_cannot():
    lengths = [(0.0, steps) for steps in range(1500, 3000, 50)]
    times = TaskTimes(
        **{"start": 1, "load_game": 0.1, "prepare": 0.05, "open_model": 0.02},
        **{"calls": [0.1, 0.1], "reference": 0.5, "analysis": 0.3, "commit": 0.3},
        batch_step={size: 0.0002 + 0.0007 * size for size in range(1, 5)},
        episodes=lengths,
    )
    (queued := Simulation(times)).folder(50, 30)
    (serial := Simulation(times)).folder(3, 30, overlap=False)
    assert 0.9 < queued.busy_share(times.start, queued.last_played) <= 1
    assert serial.busy_share(times.start, serial.last_played) < 30 / 64
