"""Which options reach a baseline, or the files of `compare` and `suite`."""

import pytest
import torch
from torch import nn

from evalsvc.checkpoints.functions import admitted
from evalsvc.comparison.alike import alike_runs
from evalsvc.gating.inputs import read_inputs
from evalsvc.spec.gate import gate_options
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput
from tests.checkpoints.kit import CARTPOLE, PONG, mlp, saved, small_convs, write_spec
from tests.support import ROOT


def graphs(tmp_path):
    """Two files of one network, which saw scaled observations."""
    paths, net = [tmp_path / "a.onnx", tmp_path / "b.onnx"], mlp(4, 5, 2)
    for path in paths:
        torch.onnx.export(net, (torch.zeros(1, 4),), path, dynamo=False)
    return paths, write_spec(tmp_path / "scaled.toml", divisor=[1, 2, 3, 4], max_steps=3)


def is_same_model(warm, candidate, baseline, **options):
    rules = gate_options(None, {"baseline": baseline, "max_drop": 1} | options)
    inputs = read_inputs(candidate, rules, *warm)
    return inputs.baseline.is_same_model(inputs.candidate)


def test_a_spec_for_one_graph_holds_for_its_baseline(warm, tmp_path):
    paths, spec = graphs(tmp_path)
    write_spec(spec, divisor=[1, 2, 3, 4])
    assert is_same_model(warm, *paths, env=CARTPOLE, spec=spec)


def test_a_spec_holds_for_compared_graphs(warm, tmp_path):
    paths, spec = graphs(tmp_path)
    runs = alike_runs(paths, EvaluateOptions(env=CARTPOLE, spec=spec, episodes=1), *warm)
    assert [one.run.protocol.max_steps for one in runs] == [3, 3]


def test_a_spec_beside_a_baseline_does_not_replace_its_module(warm, tmp_path):
    net = mlp(4, 5, 2, activation=nn.Tanh)
    paths = [saved(tmp_path, net.state_dict(), name) for name in ("new.pt", "old.pt")]
    write_spec(tmp_path / "old.toml", gamma=0.9)
    assert is_same_model(warm, *paths, env=CARTPOLE, model=lambda: net)


def test_an_assumption_lies_under_a_spec_beside_the_file(warm, tmp_path):
    weights = nn.Sequential(*small_convs(), nn.Linear(294, 6)).state_dict()
    new, old = (saved(tmp_path, weights, name) for name in ("new.pt", "old.pt"))
    write_spec(tmp_path / "old.toml", gamma=0.9)
    options = {"env": PONG, "assume": "tianshou", "max_steps": 1, "serve": "none"}
    [compared] = alike_runs([old], EvaluateOptions(episodes=1, **options), *warm)
    assert compared.run.protocol.pixels.pipeline == "tianshou"
    # In a gate, the assumption may be meant for the candidate alone.
    with pytest.raises(BadInput, match="pixels and scaling"):
        is_same_model(warm, new, old, **options)
    write_spec(tmp_path / "old.toml", pixels="tianshou", scaling="none")
    assert is_same_model(warm, new, old, **options)


def test_a_module_does_not_replace_the_network_that_a_spec_describes(warm, tmp_path):
    net = mlp(4, 5, 2)
    paths = [saved(tmp_path, net.state_dict(), name) for name in ("new.pt", "old.pt")]
    write_spec(tmp_path / "old.toml", activation="tanh")
    assert not is_same_model(warm, *paths, env=CARTPOLE, model=lambda: net)


def test_a_spec_for_a_function_does_not_change_a_native_baseline(warm, tmp_path):
    native, spec = ROOT / "examples/cartpole.pt", write_spec(tmp_path / "f.toml", gamma=0.5)
    rules = gate_options(None, {"baseline": native, "max_drop": 1, "env": CARTPOLE, "spec": spec})
    baseline = read_inputs(admitted(lambda _: 0), rules, *warm).baseline
    assert baseline.playable.agent.training.gamma != 0.5
