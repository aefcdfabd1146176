"""Golden states: observations in which some actions are expected, or forbidden."""

import difflib
import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from evalsvc.checkpoints.formats.detect import blaming
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.export.model import ExportedModel
from evalsvc.gating.golden_file import (
    ACTION,
    EXPECTED,
    FORBIDDEN,
    OBSERVATION,
    RULES,
    Row,
    plain_key,
    read_bytes,
    read_rows,
)
from evalsvc.live.predictor import Predictor
from evalsvc.spec.network import Observation
from evalsvc.spec.results.verdict import RuleResult
from evalsvc.system.errors import BadInput

NAMES = ("name", "names", "description", "note", "comment", "id")
MASKS = ("mask", "action_mask")
PREVIOUS = ("previous_action", "previous_reward")
KEYS = (*OBSERVATION, *RULES, *NAMES, *MASKS, *PREVIOUS, "history")
_LIKE_A_RULE = re.compile(r"forbid|expect|allow|avoid|never|prohibit|banned|must|should|illegal")
MOST_NAMED = 5


@dataclass(frozen=True, slots=True)
class GoldenCheck:
    sha256: str
    """Of the file."""
    result: RuleResult


def check_golden(path: Path, candidate: PreparedAgent) -> GoldenCheck:
    """On the model that the gate plays, at its precision."""
    model = ExportedModel(candidate.rollout.model.read_bytes())
    env = replace(candidate.env, largest_entries=None)  # that holds the pool, which cannot be sent
    load = partial(Predictor, candidate.agent, candidate.protocol, env, model)
    with blaming(path):
        rows = read_rows(data := read_bytes(path), path)
        if not rows:
            raise BadInput("it holds no states. Add one, or leave out --golden.")
        check = partial(_faults, rows, load, env.observation, env.first_action)
        if candidate.model.kind == "function":  # which may hang or crash
            check = partial(candidate.pool.run, check, candidate.options.step_timeout)
        faults = check()
    reason = f"The agent's best action is right in all {len(rows):,} states of {path}."
    if faults:
        more = f"; and {len(faults) - MOST_NAMED:,} more" * (len(faults) > MOST_NAMED)
        reason = f"The agent is wrong in {len(faults):,} of the {len(rows):,} states of {path}: "
        reason += f"{'; '.join(faults[:MOST_NAMED])}{more}."
    elif candidate.model.kind == "function":
        reason += " Each was tried once, so a function that draws may do otherwise."
    elif not candidate.deterministic:
        reason += " Under this protocol it also plays other actions, at random."
    outcome: Any = "fail" if faults else "pass"
    result = RuleResult(rule="golden", outcome=outcome, reason=reason, value=len(faults), limit=0)
    return GoldenCheck(hashlib.sha256(data).hexdigest(), result)


def _faults(
    rows: Sequence[Row], load: Callable[[], Predictor], space: Observation, first: int
) -> list[str]:
    predictor, faults = load(), []
    for number, row in enumerate(rows, 1):
        name = _first(row, NAMES)
        label = f"state {number}" + (f" ({name!s:.60})" if name is not None else "")
        try:
            if fault := _fault(row, predictor, space, first):
                faults.append(f"{label} {fault}")
        except BadInput as error:
            raise BadInput(f"in {label}: {error}") from None
    return faults


def _fault(row: Row, predictor: Predictor, space: Observation, first: int) -> str | None:
    """`first` is the number of the first action, which the file counts as the environment does."""
    names = tuple(
        str(first + index) if name == str(index) else name
        for index, name in enumerate(predictor.action_names)
    )
    observation, others = _observation(row, space)
    expected, forbidden = _rules(row, others, names, first)
    if not expected and not forbidden:
        raise BadInput("it has no rule. Give it an expected or a forbidden action.")
    if not (expected or set(range(len(names)))) - forbidden:
        raise BadInput("every action is ruled out. Check expected and forbidden.")
    history = _first(row, ("history",))
    if not isinstance(history, list | tuple | np.ndarray | None):
        raise BadInput("its history is no list. Give the earlier observations, oldest first.")
    steps = [*(() if history is None else history), observation]
    given = {key: _first(row, (key,)) for key in PREVIOUS}
    given["mask"] = _first(row, MASKS) if predictor.plays_masked else None
    action = int(predictor.predict(steps, sequence=True, **given)["action"][-1])
    if given["mask"] is None and predictor.needs_mask and action not in expected - forbidden:
        raise BadInput(
            f"the agent plays under a mask, which may rule out its choice, {names[action]}. Give "
            "the state a mask, with 1 or 0 for each action."
        )
    if action in forbidden:
        return f"gets {names[action]}, which is forbidden"
    if expected and action not in expected:
        return f"gets {names[action]}, not {' or '.join(names[n] for n in sorted(expected))}"
    return None


def _observation(row: Row, space: Observation) -> tuple[Any, list[str]]:
    """With the keys of the row that mean nothing here."""
    others, whole = [key for key in row if key not in KEYS], _first(row, OBSERVATION)
    parts = {part.keys[0]: plain_key(part.keys[0]) for part in space.parts if part.keys}
    if parts and not isinstance(whole, Mapping) and row.keys() >= {*parts.values()}:
        left = [key for key in others if key not in parts.values()]
        return {key: row[column] for key, column in parts.items()}, left
    if whole is not None:
        return whole, others
    left = [k for k in others if not isinstance(row[k], Real) or _LIKE_A_RULE.search(k)]
    return _from_columns({key: row[key] for key in others if key not in left}, space), left


def _from_columns(columns: Row, space: Observation) -> Any:
    """Each of its numbers has a column: in order, unless they are numbered, as `obs_0` is."""
    if len(columns) != (size := math.prod(space.shape)):
        raise BadInput(
            f"it has no key observation, and {len(columns)} columns hold numbers "
            f"({', '.join(columns):.200}) where an observation has {size}. Check those cells."
        )
    keys = [*columns]
    if len({re.sub(r"\d+", "0", key) for key in keys}) == 1:
        keys.sort(key=lambda key: [*map(int, re.findall(r"\d+", key))])
    return np.reshape([columns[key] for key in keys], space.shape).tolist()


def _rules(
    row: Row, others: list[str], names: tuple[str, ...], first: int
) -> tuple[set[int], set[int]]:
    """The expected and the forbidden actions. A slip must not drop a rule, or reverse it."""
    for key in others:
        near = difflib.get_close_matches(key, ("expected", "forbidden", "history"), 1, 0.8)
        if near or _LIKE_A_RULE.search(key):
            wanted = repr(near[0]) if near else "'expected' or 'forbidden'"
            raise BadInput(f"{key!r} is no key. Did you mean {wanted}?")
    expected: tuple[str, ...] = EXPECTED
    if not row.keys() & {*EXPECTED}:
        beside = [*others, *row.keys() & {*FORBIDDEN}]
        if beside and _first(row, ACTION) is not None:
            raise BadInput(
                f"its {beside[0]!r:.60} may change what its action means. Put the action under "
                "expected or forbidden."
            )
        expected = ACTION

    def under(keys: tuple[str, ...]) -> set[int]:
        return {action for key in keys for action in _actions(row.get(key), names, first)}

    return under(expected), under(FORBIDDEN)


def _first(row: Row, keys: tuple[str, ...]) -> Any:
    """None where it is absent or blank."""
    found = next((row[key] for key in keys if key in row), None)
    return None if isinstance(found, str) and not found else found


def _actions(given: Any, names: tuple[str, ...], first: int) -> set[int]:
    """By number or name, or a flag for each action. Blank, NaN and a spare -1 stand for none."""
    by_name = {str(first + index): index for index in range(len(names))}
    by_name |= {name.lower(): index for index, name in enumerate(names)}
    given = given.tolist() if isinstance(given, np.ndarray | np.generic) else given
    if isinstance(given, str):
        given = re.split(r"[,;|]|(?<=\d) +(?=-?\d)", given)
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if len(listed) == len(names) and all(isinstance(one, bool) for one in listed):
        return set(np.flatnonzero(listed).tolist())
    actions, words = set(), [str(one).strip().lower().removesuffix(".0") for one in listed]
    for one, word in zip(listed, words, strict=True):
        if word in by_name:
            actions.add(by_name[word])
        elif word not in ("", "none", "nan", "null", "na", "n/a", "-", "-1"):
            raise BadInput(
                f"{one!r:.40} is no action. Use {first} to {first + len(names) - 1}, or "
                f"{', '.join(names):.200}."
            )
    if len(words) == len(names) and set(words) == {"0", "1"} and words != ["0", "1"]:
        raise BadInput(f"{listed} may be actions or flags. Write flags as true and false.")
    return actions
