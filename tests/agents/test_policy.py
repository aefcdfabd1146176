"""A policy may call several graphs, many times a step, and its declarations are obeyed."""

from dataclasses import replace

import numpy as np
import pytest

from evalsvc.agents.kinds import make_policy
from evalsvc.agents.q import QPolicy
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import Costs
from evalsvc.export.builder import Builder
from evalsvc.rollout.local import LocalPool
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.spec.options import EvaluateOptions
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from tests.support import random_checkpoint

CALLS = 5


class Deliberating(QPolicy):
    """Passes Q through a second graph, which negates it and adds 1, an odd number of times."""

    async def decide(self, model, inputs, states):
        outputs = await self.outputs(model, inputs)
        for _ in range(CALLS):
            outputs["q"] = (await model.run({"x": outputs["q"]}, "negate"))["y"]
        return outputs["q"].argmax(axis=1), outputs


class Sampling(QPolicy):
    def __init__(self, signature, protocol):
        super().__init__(signature, protocol)
        self.deterministic = False

    def draw(self, state, best, mask):
        return int(state.generator(9).integers(self.signature.actions))


@pytest.mark.parametrize("served_provider", [None, CPU_PROVIDER])
def test_a_second_graph_is_called_several_times_a_step(tmp_path, db, served_provider):
    with LocalPool(1, None, served_provider) as pool:
        options = EvaluateOptions(device="cpu")
        plain = prepare(random_checkpoint(tmp_path / "agent.pt"), options, Store(db), pool)
        model, second = Builder(plain.exact.serialized), Builder()
        x = second.input("x", "float32", (2,))
        second.output("y", second.op("Sub", second.constant(1), x), (2,))
        model.attach("negate", second)
        rollout = replace(
            plain.rollout,
            model=Store(db).keep_model(model.serialize()),
            policy=Deliberating(plain.rollout.signature, plain.protocol),
        )
        both = replace(plain, rollout=rollout, folder=tmp_path / "other", costs=Costs())
        for ours, theirs in zip(episodes(both, range(9)), episodes(plain, range(9)), strict=True):
            np.testing.assert_allclose(ours.q[0], 1 - theirs.q[0], atol=1e-6)
            assert ours.actions[0] != theirs.actions[0]


def test_seeds_are_known_duplicates_only_under_a_deterministic_policy(tmp_path, warm):
    path = random_checkpoint(tmp_path / "agent.pt", "CliffWalking-v1")
    greedy = prepare(path, EvaluateOptions(max_steps=20), *warm)
    assert len({one.trace_sha256 for one in episodes(greedy, range(4))}) == 1
    assert greedy.costs.steps_played == 20
    rollout = replace(greedy.rollout, policy=Sampling(greedy.rollout.signature, greedy.protocol))
    sampling = replace(greedy, rollout=rollout, folder=tmp_path / "other", costs=Costs())
    assert len({one.trace_sha256 for one in episodes(sampling, range(4, 8))}) == 4


@pytest.mark.parametrize("kind", ["os", "policy", "..cli.main", ""])
def test_a_file_can_name_only_our_own_policies(tmp_path, warm, kind):
    prepared = prepare(random_checkpoint(tmp_path / "agent.pt"), EvaluateOptions(), *warm)
    with pytest.raises(BadInput, match="cannot play"):
        make_policy(replace(prepared.rollout.signature, kind=kind), prepared.protocol)
