"""An export that is not the network ends the command, and no score is stored."""

import pytest
import torch
from torch import nn

import evalsvc
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.reading import read_agent
from evalsvc.evaluation.record import record
from evalsvc.gating.run import run_gate
from evalsvc.spec.gate import gate_options
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import NotFound
from tests.gating.agents import GOOD


class ShapeArithmetic(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.advantage = nn.Linear(4, 1), nn.Linear(4, 2)

    def forward(self, x):
        return self.value(x).expand(x.size(0), 2) + self.advantage(x.view(x.size(0), -1))


class Branches(nn.Module):
    """Tracing keeps only the branch that its example took."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))

    def forward(self, x):
        return self.layers(x) * (1.2 if torch.jit.is_tracing() else 1)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_branch_that_tracing_missed_is_refused(warm, precision):
    options = EvaluateOptions(env="CartPole-v1", precision=precision, device="cpu")
    with pytest.raises(evalsvc.BadInput, match="differs from the network itself"):
        record(prepare(Branches(), options, *warm), range(5), warm[0])
    with pytest.raises(NotFound):
        warm[0].run("latest")


def test_a_baseline_checkpoint_with_a_wrong_export_gives_no_verdict(warm, tmp_path):
    torch.save(Branches().state_dict(), baseline := tmp_path / "old.pt")
    candidate = read_agent(GOOD, EvaluateOptions())
    given = {"env": "CartPole-v1", "model": f"{__name__}:Branches", "baseline": baseline}
    with pytest.raises(evalsvc.BadInput, match=r"export of .*old\.pt differs"):
        run_gate(candidate, gate_options(None, given | {"max_drop": 1, "episodes": 8}), *warm)
