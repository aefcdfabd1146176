"""The CUDA graphs' logic, with no GPU: a stand-in keeps a graph's rules on the CPU."""

from types import SimpleNamespace

import pytest
import torch
from evalsvc_trainer import cuda
from evalsvc_trainer.dqn import deep
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.trainer.test_resume import ATARI, hashes


class RecordedGraph(TorchDispatchMode):
    """A capture changes nothing. A replay runs no Python of ours, and reuses the same memory."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        for declared, given in zip(operator._schema.arguments, arguments, strict=False):
            if declared.alias_info and declared.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(given)]
        result = operator(*arguments, **keywords or {})
        self.calls.append((operator, arguments, keywords or {}, result))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        RecordedGraph.replays += 1
        for operator, arguments, keywords, result in self.calls:
            again = operator(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.mark.parametrize("settings", [{"algo": "iqn"}, ATARI | {"algo": "rainbow", "steps": 120}])
def test_graphs_change_no_result(quick_train, monkeypatch, settings):
    # Only on the CPU does Python decide whether to clip, so every update clips here.
    settings = settings | {"device": "cpu", "overlap": False, "threads": 1, "max_grad_norm": 1e-3}
    monkeypatch.setitem(deep.CHUNK_BYTES, "cpu", deep.CHUNK_BYTES["cuda"])
    eager = quick_train(**settings)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph)
    for name in ("graph_pool_handle", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda **_: SimpleNamespace(priority=0))
    for user in ("actor", "learner"):
        monkeypatch.setattr(f"evalsvc_trainer.dqn.{user}.graphed", lambda f, _: cuda._Graphs(f))
    monkeypatch.setattr(RecordedGraph, "replays", 0)
    assert hashes(quick_train(**settings)) == hashes(eager)
    assert RecordedGraph.replays > 10
