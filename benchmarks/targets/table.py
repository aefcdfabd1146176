"""From the raw rounds to the tables."""

from statistics import median
from typing import Any

from benchmarks.targets.cases import ROWS
from benchmarks.timing import ROOT, markdown_table

ROUNDS_FILE = ROOT / "benchmarks/targets/rounds.json"
SMALLEST_SHOWN = 0.04
type Measured = dict[str, Any]


def ratio(case: Measured) -> float:
    """How many times as fast as its peer; or with no peer, its seconds over its rollouts'."""
    ours, theirs = case["rounds"], case["peer_rounds"]
    if not theirs:
        return float(median(one["seconds"] / one["rollout_seconds"] for one in ours))
    own, peer = (
        median((1 if case["by_time"] else one["steps"]) / one["seconds"] for one in side)
        for side in (ours, theirs)
    )
    return float(own / peer)


def is_missed(case: Measured) -> bool:
    return bool(ratio(case) < case["target"] if case["peer"] else ratio(case) > case["target"])


def tables(measured: dict[str, Measured]) -> str:
    summary = markdown_table(
        ("Row", "Work", "Target", "Measured", "Verdict"),
        (
            (f"`{name}`", row.work, row.target, *_summary(measured.get(name)))
            for name, row in ROWS.items()
        ),
    )
    rows = {name: measured[name] for name in ROWS if name in measured}
    if not rows:
        return summary
    cases = [(f"`{name}`: {one['name']}", one) for name in rows for one in rows[name]["cases"]]
    rounds = markdown_table(
        ("Case", "Size", "Steps", "Seconds", "Against", "Its steps", "Its seconds", "Ratio"),
        ((name, *_details(case)) for name, case in cases),
    )
    profiles = markdown_table(
        ("Case", "Cores idle", "Shares of the running time"),
        ((name, *_profile(case)) for name, case in cases if "profile" in case),
    )
    where = "; ".join(dict.fromkeys(f"{one['commit']} ({one['host']})" for one in rows.values()))
    return f"{summary}\nMeasured at {where}.\n\n{rounds}\n{profiles}"


def _summary(row: Measured | None) -> tuple[str, str]:
    if row is None:
        return "", "not measured"
    cases = row["cases"]
    missed, several = sum(map(is_missed, cases)), len(cases) > 1
    verdict = f"missed in {missed} of {len(cases)}" if several else "missed"
    figures = "; ".join(f"{case['name']} " * several + _figure(case) for case in cases)
    return figures, verdict if missed else "met"


def _figure(case: Measured) -> str:
    return f"{ratio(case):.2f}x" if case["peer"] else f"{ratio(case) - 1:+.1%}"


def _details(case: Measured) -> tuple[str, ...]:
    ours, theirs, figure = case["rounds"], case["peer_rounds"], _figure(case)

    def middle(side: list[Measured], key: str) -> float:
        return float(median(one[key] for one in side))

    own = (case["size"], f"{middle(ours, 'steps'):,.0f}", f"{middle(ours, 'seconds'):.1f}")
    if not theirs:
        return (*own, "its rollouts", "", f"{middle(ours, 'rollout_seconds'):.1f}", figure)
    if ours[0]["steady_rate"]:
        steady = middle(ours, "steady_rate") / middle(theirs, "steady_rate")
        figure += f" ({steady:.2f}x in the second half)"
    peer = (f"{middle(theirs, 'steps'):,.0f}", f"{middle(theirs, 'seconds'):.1f}")
    return (*own, case["peer"], *peer, figure)


def _profile(case: Measured) -> tuple[str, str]:
    used = median(one["cpu_seconds"] / one["seconds"] for one in case["rounds"])
    parts = (f"{part} {s:.0%}" for part, s in case["profile"].items() if s >= SMALLEST_SHOWN)
    return f"{max(1 - used / case['cores'], 0):.0%}", ", ".join(parts) or "py-spy could not sample"
