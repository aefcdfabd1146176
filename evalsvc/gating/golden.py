"""Golden states: observations in which some actions are expected, or forbidden."""

import difflib
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evalsvc.checkpoints.formats.detect import blaming
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.export.model import ExportedModel
from evalsvc.gating.golden_file import OBSERVATION_KEYS, Row, read_bytes, read_rows
from evalsvc.live.predictor import Predictor
from evalsvc.spec.results.verdict import RuleResult
from evalsvc.system.errors import BadInput

EXPECTED = (
    *("expected", "expect", "expected_action", "expected_actions"),
    *("allowed", "allowed_actions", "action", "actions"),
)
FORBIDDEN = ("forbidden", "forbid", "forbidden_action", "forbidden_actions", "never")
NAMES = ("name", "names", "description", "note", "comment", "id")
MASKS = ("mask", "action_mask")
KEYS = (*OBSERVATION_KEYS, *EXPECTED, *FORBIDDEN, *NAMES, *MASKS, "history")
MOST_NAMED = 5


@dataclass(frozen=True, slots=True)
class GoldenCheck:
    sha256: str
    """Of the file."""
    result: RuleResult


def check_golden(path: Path, candidate: PreparedAgent) -> GoldenCheck:
    """On the model that the gate plays, at its precision."""
    model = ExportedModel(candidate.rollout.model.read_bytes())
    names, one_hot = candidate.env.action_names, candidate.agent.observation.one_hot
    predictor, faults = Predictor(model, candidate.protocol, names, one_hot), []
    with blaming(path):
        rows = read_rows(data := read_bytes(path), path)
        if not rows:
            raise BadInput("it holds no states. Add one, or leave out --golden.")
        for number, row in enumerate(rows, 1):
            name = _first(row, NAMES)
            label = f"state {number}" + (f" ({name!s:.60})" if name not in (None, "") else "")
            try:
                if fault := _fault(row, predictor):
                    faults.append(f"{label} {fault}")
            except BadInput as error:
                raise BadInput(f"in {label}: {error}") from None
    reason = f"The agent's best action is right in all {len(rows):,} states of {path}."
    if faults:
        more = f"; and {len(faults) - MOST_NAMED:,} more" * (len(faults) > MOST_NAMED)
        reason = f"The agent is wrong in {len(faults):,} of the {len(rows):,} states of {path}: "
        reason += f"{'; '.join(faults[:MOST_NAMED])}{more}."
    elif not candidate.deterministic:
        reason += " Under this protocol it also plays other actions, at random."
    outcome: Any = "fail" if faults else "pass"
    result = RuleResult(rule="golden", outcome=outcome, reason=reason, value=len(faults), limit=0)
    return GoldenCheck(hashlib.sha256(data).hexdigest(), result)


def _fault(row: Row, predictor: Predictor) -> str | None:
    names, others = predictor.action_names, [key for key in row if key not in KEYS]
    for key in others:  # a slip must not drop a rule
        if near := difflib.get_close_matches(key, ("expected", "forbidden", "history"), 1, 0.8):
            raise BadInput(f"{key!r} is no key. Did you mean {near[0]!r}?")
    expected, forbidden = (_actions(_first(row, keys), names) for keys in (EXPECTED, FORBIDDEN))
    if not expected and not forbidden:
        raise BadInput("it has no rule. Give it an expected or a forbidden action.")
    if not (expected or set(range(len(names)))) - forbidden:
        raise BadInput("every action is ruled out. Check expected and forbidden.")
    observation = _first(row, OBSERVATION_KEYS)
    if observation is None:  # each of its numbers has a column
        observation = [row[key] for key in others]
    history = row.get("history")
    steps = [*(history if isinstance(history, list | np.ndarray) else ()), observation]
    mask = _first(row, MASKS)
    mask = None if isinstance(mask, str) and not mask else mask
    action = int(predictor.predict(steps, mask=mask, sequence=True)["action"][-1])
    if action in forbidden:
        return f"gets {names[action]}, which is forbidden"
    if expected and action not in expected:
        return f"gets {names[action]}, not {' or '.join(names[n] for n in sorted(expected))}"
    return None


def _first(row: Row, keys: tuple[str, ...]) -> Any:
    return next((row[key] for key in keys if key in row), None)


def _actions(given: Any, names: tuple[str, ...]) -> set[int]:
    """By number or name, or a flag for each action. Blank, NaN and -1 stand for none."""
    by_name = {name.lower(): number for number, name in enumerate(names)}
    given = given.tolist() if isinstance(given, np.ndarray | np.generic) else given
    if isinstance(given, str):
        given = re.split(r"[,;|]", given)
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if len(listed) == len(names) and all(isinstance(one, bool) for one in listed):
        return set(np.flatnonzero(listed).tolist())
    actions = set()
    for one in listed:
        word = str(one).strip().lower().removesuffix(".0")
        if word in by_name:
            actions.add(by_name[word])
        elif re.fullmatch(r"[0-9]{1,9}", word) and int(word) < len(names):
            actions.add(int(word))
        elif word not in ("", "none", "nan", "-1"):
            raise BadInput(
                f"{one!r:.40} is no action. Use 0 to {len(names) - 1}, or {', '.join(names):.200}."
            )
    if len(listed) == len(names) > 2 and actions == {0, 1} and set(map(str, listed)) == {"0", "1"}:
        raise BadInput(f"{listed} may be actions or flags. Write flags as true and false.")
    return actions
