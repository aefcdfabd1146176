"""Protocol ids, model hashes and traces as the first release, c6b7239, gave them."""

import json
from pathlib import Path

import pytest

from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.spec.options import EvaluateOptions
from tests.support import ROOT

RELEASED = json.loads(Path(__file__).with_name("ids.json").read_text())


@pytest.mark.parametrize("released", RELEASED, ids=lambda one: f"{one['file']} {one['options']}")
def test_released_ids_and_traces_are_unchanged(warm, released):
    options = EvaluateOptions(device="cpu", episodes=2, **released["options"])
    prepared = prepare(ROOT / released["file"], options, *warm)
    assert prepared.protocol.protocol_id == released["protocol_id"]
    assert prepared.model.sha256 == released["model"]
    assert [one.trace_sha256 for one in episodes(prepared, options.seeds)] == released["traces"]
