"""A study's file, and the grid of cells that it describes."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from evalsvc_trainer.architecture import describe_network
from evalsvc_trainer.plan import Plan, make_plan, respelled
from evalsvc_trainer.presets import known_algorithm
from evalsvc_trainer.settings import DeepSettings
from pydantic import Field

from evalsvc.envs.protocols import NAMED, named_protocol, resolve_protocol
from evalsvc.spec.base import Frozen
from evalsvc.spec.errors import BadInput
from evalsvc.spec.files import read_settings
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import Pixels

MAX_CELLS = 10_000
PLAY_KEYS = ("episodes", "seed", "protocol", "epsilon", "max_steps", "serve", "risk", "noisy")
Table = dict[str, Any]


class StudyFile(Frozen):
    title: str | None = None
    envs: Annotated[tuple[str | Table, ...], Field(min_length=1)]
    """Ids, or tables of `env` and the settings that only it gets."""
    seeds: Annotated[tuple[int, ...], Field(min_length=1)]
    steps: int | None = None
    algos: tuple[str, ...] = ()
    variants: dict[str, Table] = Field(default_factory=dict)
    """By name: `algo` and its settings; optionally the `risk` to evaluate with, and its `envs`."""
    train: Table = Field(default_factory=dict)
    evaluate: Table = Field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Cell:
    variant: str
    plan: Plan
    folder: Path
    """Variants that differ only in how they are evaluated share one."""
    play: Table
    """Options of its evaluations."""


def read_study(path: Path, runs: Path) -> tuple[str, list[Cell]]:
    """The title and every cell, checked in full before any is trained. `runs` holds the folders."""
    study = StudyFile.checked(read_settings(path), str(path))
    variants = _variants(study, path)
    if (count := len(study.envs) * len(variants) * len(study.seeds)) > MAX_CELLS:
        raise BadInput(f"{path} has {count:,} cells; the limit is {MAX_CELLS:,}. Split it.")
    play = _play_options(study.evaluate, path)
    common = {"steps": study.steps} if study.steps is not None else {}
    cells, trainings = [], dict[str, tuple[Plan, Path]]()
    for seed in study.seeds:
        for entry in study.envs:
            env = {"env": entry} if isinstance(entry, str) else respelled(entry)
            for name, variant in variants.items():
                stated = common | respelled(study.train) | env | variant
                if not _plays(stated.pop("envs", None), env.get("env"), study, path):
                    continue
                own_play = play | ({"risk": stated.pop("risk")} if "risk" in stated else {})
                try:
                    plan = _checked_plan(stated | {"name": name}, seed, own_play)
                except BadInput as error:
                    raise BadInput(f"{path}, variant {name!r:.80}: {error}") from None
                folder = runs / re.sub(r"[^\w.-]", "-", plan.settings.env) / name / f"seed-{seed}"
                unnamed = plan.settings.model_dump_json(exclude={"name"})
                cells.append(Cell(name, *trainings.setdefault(unnamed, (plan, folder)), own_play))
    keys = Counter((c.variant, c.plan.settings.env, c.plan.settings.seed) for c in cells)
    if len(keys) < len(cells):
        _, env_id, seed = keys.most_common(1)[0][0]
        raise BadInput(f"{path} has seed {seed} of {env_id} twice. List each env and seed once.")
    return study.title or path.stem, cells


def _variants(study: StudyFile, path: Path) -> dict[str, Table]:
    variants = {algo: {"algo": algo} for algo in map(known_algorithm, study.algos)}
    for key, settings in study.variants.items():
        name = key.replace("_", "-")
        if name in variants:
            raise BadInput(f"{path} has {name} in both algos and variants. Keep one.")
        variants[name] = respelled(settings)
    if not variants:
        raise BadInput(
            f'{path} has nothing to train. Add a line such as algos = ["dqn", "double"].'
        )
    return variants


def _plays(only: Any, env_id: Any, study: StudyFile, path: Path) -> bool:
    if only is None:
        return True
    ids = [entry if isinstance(entry, str) else entry.get("env") for entry in study.envs]
    if not (isinstance(only, list) and only and all(one in ids for one in only)):
        raise BadInput(f"{path}: a variant's envs must list some of {ids}, not {only!r:.80}.")
    return env_id in only


def _play_options(table: Table, path: Path) -> Table:
    """Only how to play: a study file may not name code, or places to write."""
    if unknown := sorted(table.keys() - set(PLAY_KEYS)):
        raise BadInput(f"{path}: [evaluate] has no key {unknown[0]!r}; use {', '.join(PLAY_KEYS)}.")
    protocol = table.get("protocol")
    if isinstance(protocol, str) and protocol.lower() not in NAMED:
        return table | {"protocol": path.parent / protocol}
    return table


def _checked_plan(stated: Table, seed: int, play: Table) -> Plan:
    if "seed" in stated:
        raise BadInput("training seeds go in the list `seeds`, not in `seed`.")
    plan = make_plan(stated | {"seed": seed})
    options = EvaluateOptions.checked(play, "[evaluate]")
    if options.protocol:
        resolve_protocol(plan.play.overridden_by(named_protocol(options.protocol)), Pixels())
    deep = plan.settings if isinstance(plan.settings, DeepSettings) else None
    if options.risk and (deep is None or deep.head == "scalar"):
        raise BadInput("a risk needs a distribution of returns. Use c51, qr-dqn, iqn or rainbow.")
    if deep is None:
        return plan
    describe_network(deep, plan.info.observation, len(plan.info.action_names))
    # A thread count changes rounding, so it may not depend on how many cells run at once.
    return make_plan({"threads": 1} | stated | {"seed": seed})
