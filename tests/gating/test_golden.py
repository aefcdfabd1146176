import json
import pickle

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from evalsvc.evaluation.prepare import prepare
from evalsvc.gating.golden import check_golden
from evalsvc.gating.run import run_gate
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput

# The agent pushes the cart the way that the pole leans, so the last rule is broken.
SEEN = np.array([[0, 0, 0.1, 0], [0, 0, -0.1, 0], [0, 1e-6, 0.2, 0]], np.float32)
ROWS = [
    {"observation": SEEN[0].tolist(), "expected": "right"},
    {"observation": SEEN[1].tolist(), "forbidden": [1]},
    {"observation": SEEN[2].tolist(), "forbidden": 1},
]
COLUMNS = {
    "observations": SEEN,
    "expected": np.array([1, -1, -1]),
    "forbidden": np.array([-1, 1, 1]),
}
RULES = {"expected": [1, None, None], "forbidden": [None, "RIGHT", 1]}
TOML = "".join(
    "[[state]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in row.items()) for row in ROWS
)
TITLED = {
    "expected": [{"state": SEEN[0].tolist(), "action": 1}],
    "forbidden": [{"state": seen.tolist(), "action": 1} for seen in SEEN[1:]],
}
SHEET = (
    "Règles de sécurité\r\n\r\nx;v;angle;spin;Expected Action;Forbidden;Why\r\n"
    "0;0;0,1;0;Right;;penché\r\n;;;;;;\r\n0;0;-0,1;0;;1;\r\n0;1,00E-06;0,2;0;;1\r\n"
)
WRITERS = {
    "rows.json": lambda path: path.write_text(json.dumps({"version": 1, "cases": ROWS})),
    "rows.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "named.yaml": lambda path: path.write_text(yaml.dump(dict(zip("abc", ROWS, strict=True)))),
    "tables.toml": lambda path: path.write_text(TOML),
    "cells.csv": lambda path: pd.DataFrame({"obs": list(SEEN)} | RULES).to_csv(path),
    "wide.csv": lambda path: pd.DataFrame(SEEN, columns=[*"wxyz"]).assign(**RULES).to_csv(path),
    "columns.json": lambda path: pd.DataFrame(ROWS).to_json(path),
    "titled.json": lambda path: path.write_text(json.dumps(TITLED), "utf-16"),
    "sheet.csv": lambda path: path.write_bytes(SHEET.encode("cp1252")),
    "small.yml": lambda path: path.write_text(
        json.dumps(ROWS).replace("9.999999974752427e-07", "1e-6")
    ),
    "frame.csv": lambda path: pd.DataFrame(ROWS).assign(action=1, step=4).to_csv(path),
    "numbered.csv": lambda path: pd.DataFrame(SEEN).iloc[:, ::-1].assign(**RULES).to_csv(path),
    "arrays.npz": lambda path: np.savez(path, **COLUMNS),
    "tensors.pt": lambda path: torch.save({k: torch.tensor(v) for k, v in COLUMNS.items()}, path),
    "rows.pkl": lambda path: path.write_bytes(pickle.dumps(ROWS)),
}


@pytest.fixture(scope="module")
def candidate(warm):
    network = torch.nn.Linear(4, 2, bias=False)
    network.weight.data = torch.tensor([[0.0, 0, -1, 0], [0, 0, 1, 0]])
    return prepare(network, EvaluateOptions(env="CartPole-v1"), *warm)


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_finds_the_one_broken_rule(candidate, tmp_path, name):
    WRITERS[name](tmp_path / name)
    result = check_golden(tmp_path / name, candidate).result
    assert (result.outcome, result.value) == ("fail", 1)
    assert "state 3" in result.reason and "gets RIGHT, which is forbidden" in result.reason


def test_a_gate_follows_the_content_of_the_file(candidate, warm, tmp_path):
    verdicts, path = [], tmp_path / "golden.json"
    for rows in (ROWS[:2], ROWS):
        path.write_text(json.dumps(rows))
        verdicts.append(run_gate(candidate.agent, GateOptions(golden=path, episodes=2), *warm))
    assert [verdict.outcome for verdict in verdicts] == ["pass", "fail"]
    assert verdicts[0].inputs_sha256 != verdicts[1].inputs_sha256


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no states"),
        ([{"observation": [0, 0, 0, 0], "expected": [1.0, 0.0]}], "actions or flags"),
        ([{"observation": [0, 0, 0, 0]}], "no rule"),
        ([ROWS[0] | {"forbiden": 1}], "Did you mean 'forbidden'"),
        ([ROWS[0] | {"must_not": 1}], "Did you mean 'expected' or 'forbidden'"),
        ([{"observation": [0] * 4, "action": 1, "kind": "forbidden"}], "what its action means"),
        ([{"observation": [0] * 4, "action": 0, "forbidden": 1}], "what its action means"),
        ([ROWS[1] | {"Forbidden": 0}], "'forbidden' twice"),
        ([{"w": 0, "x": "n/a", "y": 0, "z": 0, "expected": 1}], r"3 columns hold numbers \(w, y"),
        ([ROWS[0] | {"expected": 2}], "no action"),
        ([ROWS[0] | {"observation": [0, 0]}], "state 1: observation has shape"),
    ],
)
def test_a_rule_that_cannot_be_checked_is_refused(candidate, tmp_path, rows, message):
    (tmp_path / "golden.json").write_text(json.dumps(rows))
    with pytest.raises(BadInput, match=message):
        check_golden(tmp_path / "golden.json", candidate)


def test_a_function_on_a_dict_is_checked_under_its_mask(warm, tmp_path):
    def make():
        space = gym.spaces.Dict(light=gym.spaces.Discrete(2), mask=gym.spaces.MultiBinary(2))
        seen = {"light": 0, "mask": np.ones(2, np.int8)}
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: seen, space)

    def agent(seen, mask):
        return seen["light"] if mask.all() else mask.argmax()

    candidate = prepare(agent, EvaluateOptions(env_factory=make, action_mask=True), *warm)
    rules = {"light": [0, 1, 1], "mask": [[1, 1], [1, 0], [1, 1]]}
    np.savez(tmp_path / "flat.npz", forbidden=1, **rules)
    (tmp_path / "nested.json").write_text(json.dumps({"observations": rules, "forbidden": 1}))
    for name in ("flat.npz", "nested.json"):
        result = check_golden(tmp_path / name, candidate).result
        assert result.value == 1 and "state 3 gets" in result.reason


def test_a_masked_agent_does_not_pass_by_an_action_that_it_could_not_play(warm, tmp_path):
    np.save(table := tmp_path / "taxi.npy", np.tile([0.0, 0, 0, 0, 1, 2], (500, 1)))
    options = EvaluateOptions(env="Taxi-v4", action_mask=True, assume="standard")
    candidate, file = prepare(table, options, *warm), tmp_path / "golden.json"
    file.write_text(json.dumps([row := {"observation": 1, "forbidden": 4}]))
    with pytest.raises(BadInput, match="Give the state a mask"):
        check_golden(file, candidate)
    file.write_text(json.dumps([row | {"mask": [1, 0, 1, 0, 1, 0]}]))
    assert check_golden(file, candidate).result.outcome == "fail"


def outcome(candidate, tmp_path, **row):
    (file := tmp_path / "golden.json").write_text(json.dumps([row]))
    return check_golden(file, candidate).result.outcome


def test_a_mask_does_not_save_an_agent_that_plays_without_one(warm, tmp_path):
    np.save(table := tmp_path / "taxi.npy", np.tile([0.0, 0, 0, 0, 1, 2], (500, 1)))
    candidate = prepare(table, EvaluateOptions(env="Taxi-v4", action_mask=False), *warm)
    row = {"observation": 1, "forbidden": 5, "mask": [1, 0, 1, 0, 1, 0]}
    assert outcome(candidate, tmp_path, **row) == "fail"


def test_actions_have_the_numbers_of_their_space(warm, tmp_path):
    def make():
        space = gym.spaces.Discrete(3, start=-1)
        return gym.wrappers.TransformAction(gym.make("Acrobot-v1"), lambda one: one + 1, space)

    for action in (-1, 1):
        agent = prepare(lambda _, one=action: one, EvaluateOptions(env_factory=make), *warm)
        assert outcome(agent, tmp_path, observation=[0] * 6, forbidden=[action, 0]) == "fail"
        assert outcome(agent, tmp_path, observation=[0] * 6, expected=action) == "pass"
