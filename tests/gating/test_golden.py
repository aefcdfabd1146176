import json
import pickle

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
WRITERS = {
    "rows.json": lambda path: path.write_text(json.dumps({"version": 1, "cases": ROWS})),
    "rows.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "named.yaml": lambda path: path.write_text(yaml.dump(dict(zip("abc", ROWS, strict=True)))),
    "tables.toml": lambda path: path.write_text(TOML),
    "cells.csv": lambda path: pd.DataFrame({"obs": list(SEEN)} | RULES).to_csv(path),
    "wide.csv": lambda path: pd.DataFrame(SEEN, columns=[*"wxyz"]).assign(**RULES).to_csv(path),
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
        ([{"observation": [0, 0, 0, 0]}], "no rule"),
        ([ROWS[0] | {"forbiden": 1}], "Did you mean 'forbidden'"),
        ([ROWS[0] | {"expected": 2}], "no action"),
        ([ROWS[0] | {"observation": [0, 0]}], "state 1: observation has shape"),
    ],
)
def test_a_rule_that_cannot_be_checked_is_refused(candidate, tmp_path, rows, message):
    (tmp_path / "golden.json").write_text(json.dumps(rows))
    with pytest.raises(BadInput, match=message):
        check_golden(tmp_path / "golden.json", candidate)
