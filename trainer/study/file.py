"""A study's file, and the grid of cells that it describes."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

from evalsvc_trainer.dqn.architecture import describe_network
from evalsvc_trainer.own_env import describe, describing_once
from evalsvc_trainer.plan import Plan, make_plan, respelled
from evalsvc_trainer.presets import known_algorithm
from evalsvc_trainer.settings import DeepSettings
from pydantic import Field

from evalsvc.envs.protocols import NAMED, protocol_on
from evalsvc.evaluation.reading import play_settings
from evalsvc.spec.atari import Pixels
from evalsvc.spec.base import AnyCase, Frozen
from evalsvc.spec.env_kwargs import check_plain, kwargs_texts
from evalsvc.spec.options import EvaluateOptions, refuse_module, split_env
from evalsvc.spec.protocol import Protocol
from evalsvc.system.errors import BadInput
from evalsvc.system.files import read_settings

MAX_CELLS = 10_000
PLAY_KEYS: tuple[str, ...] = (
    "episodes",
    "seed",
    "protocol",
    "epsilon",
    "max_steps",
    "serve",
    "risk",
    "noisy",
)
PLAY_KEYS += ("env_kwargs", "action_mask", "info", "simulations", "step_timeout")
Table = dict[str, Any]
Records = Literal["all", "last"]


class StudyFile(Frozen):
    title: str | None = None
    envs: tuple[str | Table, ...] = ()
    """Ids, or tables of `env` and the settings that only it gets."""
    seeds: Annotated[tuple[int, ...], Field(min_length=1)]
    steps: int | None = None
    algos: tuple[str, ...] = ()
    variants: dict[str, Table] = Field(default_factory=dict)
    """By name: `algo` and its settings; optionally its `envs`, `seeds`, `risk` and `evaluate`."""
    train: Table = Field(default_factory=dict)
    evaluate: Table = Field(default_factory=dict)
    records: Annotated[Records, AnyCase] = "all"
    """Whose evidence files a cell keeps: every saved step's, or the last one's."""
    reuse: tuple[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], ...] = ()
    """Result folders beside this study's, from which equal cells are copied."""


@dataclass(frozen=True, slots=True)
class Cell:
    variant: str
    plan: Plan
    folder: Path
    """Variants that differ only in how they are evaluated share one."""
    play: Table
    """Options of its evaluations."""
    protocol: Protocol
    seeds: range
    """Of its episodes."""

    @property
    def name(self) -> str:
        return _cell_name(self.plan, self.variant)


@dataclass(frozen=True, slots=True)
class Study:
    title: str
    cells: list[Cell]
    """By env, then variant, then seed, each in the file's order."""
    seeds: tuple[int, ...]
    records: Records
    reuse: tuple[str, ...]


def file_name(env_id: str) -> str:
    """A label with arguments ends in its hash, since it may be long or differ only in signs."""
    name = re.sub(r"[^\w.-]", "-", env_id)
    return f"{name[:80]}-{sha256(env_id.encode()).hexdigest()[:8]}" if " " in env_id else name


def env_label(env_id: str, env_kwargs: Table) -> str:
    """One id under two sets of arguments is two envs."""
    return " ".join([env_id, *kwargs_texts(env_kwargs)])


@describing_once()
def read_study(
    path: Path, runs: Path, env: str | None = None, env_kwargs: Table | None = None
) -> Study:
    """Every cell is checked in full before any is trained. `runs` holds the training folders.

    `env` is `[MODULE:]ID`, which the file may leave out. `env_kwargs` go over the file's.
    """
    study = StudyFile.checked(read_settings(path), str(path))
    variants = _variants(study, path)
    if (count := len(study.envs) * len(variants) * len(study.seeds)) > MAX_CELLS:
        raise BadInput(f"{path} has {count:,} cells; the limit is {MAX_CELLS:,}. Split it.")
    play = _play_options(study.evaluate, path)
    common = {"steps": study.steps} if study.steps is not None else {}
    cells, trainings = [], dict[str, tuple[Plan, Path]]()
    envs = [{"env": entry} if isinstance(entry, str) else respelled(entry) for entry in study.envs]
    for table in (*envs, respelled(study.train), *variants.values()):
        refuse_module(table, path)
    env_ids, named = [one.get("env") for one in envs], split_env({"env": env})
    if env and named["env"] not in env_ids:
        envs, env_ids = [{"env": named["env"]}], [*env_ids, named["env"]]
    if not envs:
        raise BadInput(f'{path} names no env. Add envs = ["CartPole-v1"], or give --env.')
    module = {"env_module": named.get("env_module")}
    for one in envs:
        for name, variant in variants.items():
            tables = (common, respelled(study.train), one, variant, module)
            stated: Table = {key: value for table in tables for key, value in table.items()}
            stated["env_kwargs"] = _merged_kwargs([*tables, {"env_kwargs": env_kwargs or {}}], path)
            if one.get("env") not in _narrowed(stated, "envs", env_ids, path):
                continue
            own_play = play | ({"risk": stated.pop("risk")} if "risk" in stated else {})
            own_play |= _play_options(stated.pop("evaluate", {}), path)
            kwargs = _merged_kwargs([stated, own_play], path)
            for passed in (stated["env_kwargs"], kwargs):
                check_plain(passed, str(path), env_kwargs or {})
            own_play |= {"env_kwargs": kwargs} if kwargs else {}
            for seed in _narrowed(stated, "seeds", [*study.seeds], path):
                try:
                    options = EvaluateOptions.checked(own_play, "[evaluate]")
                    plan = _checked_plan(stated | {"name": name}, seed, options)
                    protocol = _protocol(plan, options)
                except BadInput as error:
                    raise BadInput(f"{path}, variant {name!r:.80}: {error}") from None
                unnamed = plan.settings.model_dump_json(exclude={"name"})
                plan, folder = trainings.setdefault(unnamed, (plan, runs / _cell_name(plan, name)))
                cells.append(Cell(name, plan, folder, own_play, protocol, options.seeds))
    if twice := [name for name, count in Counter(c.name for c in cells).items() if count > 1]:
        raise BadInput(f"{path} has {twice[0]} twice. List each env and seed once.")
    return Study(study.title or path.stem, cells, study.seeds, study.records, study.reuse)


def _cell_name(plan: Plan, variant: str) -> str:
    env = file_name(env_label(plan.settings.env, plan.settings.env_kwargs))
    return f"{env}/{variant}/seed-{plan.settings.seed}"


def _merged_kwargs(tables: Sequence[Table], path: Path) -> Table:
    each = [table.get("env_kwargs", {}) for table in tables]
    if not all(isinstance(kwargs, dict) for kwargs in each):
        raise BadInput(f"{path}: env_kwargs is a table, such as {{ size = 5 }}.")
    return {key: value for kwargs in each for key, value in kwargs.items()}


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


def _narrowed(stated: Table, key: str, known: list[Any], path: Path) -> list[Any]:
    """Takes a variant's own `envs` or `seeds` out of `stated`. Without one, it has them all."""
    if key not in stated:
        return known
    only = stated.pop(key)
    if not (isinstance(only, list) and only and all(one in known for one in only)):
        raise BadInput(f"{path}: a variant's {key} must list some of {known}, not {only!r:.80}.")
    return [one for one in known if one in only]


def _play_options(table: Table, path: Path) -> Table:
    """Only how to play: a study file may not name code, or places to write."""
    if not isinstance(table, dict):
        raise BadInput(f"{path}: a variant's evaluate is a table, such as {{ epsilon = 0.05 }}.")
    if unknown := sorted(table.keys() - set(PLAY_KEYS)):
        raise BadInput(f"{path}: [evaluate] has no key {unknown[0]!r}; use {', '.join(PLAY_KEYS)}.")
    protocol = table.get("protocol")
    if isinstance(protocol, str) and protocol.lower() not in NAMED:
        return table | {"protocol": path.parent / protocol}
    return table


def _protocol(plan: Plan, options: EvaluateOptions) -> Protocol:
    """The one under which the evaluator will play this plan's checkpoints."""
    play, info = play_settings(plan.play, options), plan.info
    if info.atari or play.env_kwargs != plan.play.env_kwargs:
        info = describe(play, options.step_timeout)
    if plan.play.simulations is None:
        if play.simulations:
            raise BadInput("simulations are for an agent that plans. Use muzero.")
        play = play.model_copy(update={"simulations": None})
    return protocol_on(info, play, Pixels())


def _checked_plan(stated: Table, seed: int, options: EvaluateOptions) -> Plan:
    if "seed" in stated:
        raise BadInput("training seeds go in the list `seeds`, not in `seed`.")
    plan = make_plan(stated | {"seed": seed})
    deep = plan.settings if isinstance(plan.settings, DeepSettings) else None
    if options.risk and (deep is None or deep.head == "scalar"):
        raise BadInput("a risk needs a distribution of returns. Use c51, qr-dqn, iqn or rainbow.")
    if deep is None:
        return plan
    describe_network(deep, plan.info.observation, len(plan.info.action_names))
    # A thread count changes rounding, so it may not depend on how many cells run at once.
    return make_plan({"threads": 1} | stated | {"seed": seed})
