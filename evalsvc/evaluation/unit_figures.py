"""Dormant units, dead units and feature rank, from a model's hidden layers on some states."""

import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evalsvc.analysis.diagnostics.units import LayerActivity, srank
from evalsvc.export.taps import tap_hidden_layers
from evalsvc.rollout.pool import Pool, Rollout
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.spec.signature import Arrays, preferences, rows_within, split
from evalsvc.system.errors import BadInput

BATCH_BYTES = 1 << 20
"""Of observations; an image's activations take a few times more."""
MAX_RANKED_UNITS = 1024


def unit_figures(pool: Pool, rollout: Rollout, states: Arrays) -> dict[str, Any]:
    """The fields of `Diagnostics` that describe hidden units; none if they cannot be told apart."""
    tapped, hidden, last = tap_hidden_layers(rollout.model.read_bytes())
    if hidden:
        with suppress(BadInput):  # someone's own graph may play well and still refuse the taps
            return _figures(_outputs(pool, rollout, tapped, states), hidden, last)
    return {}


def _outputs(pool: Pool, rollout: Rollout, tapped: bytes, states: Arrays) -> Iterator[Arrays]:
    """A worker runs the model, so that this process need not load ONNX Runtime."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{hashlib.sha256(tapped).hexdigest()}.onnx")
        path.write_bytes(tapped)
        on_cpu = replace(rollout, model=path, provider=CPU_PROVIDER)
        for batch in split(states, rows_within(BATCH_BYTES, rollout.signature.state_bytes, 2048)):
            yield pool.infer(on_cpu, batch)


def _figures(batches: Iterator[Arrays], hidden: list[str], last: list[str]) -> dict[str, Any]:
    layers: dict[str, LayerActivity] = defaultdict(LayerActivity)
    features = []
    for outputs in batches:
        states = len(preferences(outputs))
        if any(outputs[name].ndim < 2 or len(outputs[name]) % states for name in hidden):
            return {}  # a graph that drops its batch axis
        for name in hidden:
            layers[name].add(outputs[name])
        rows = np.hstack([outputs[name].reshape(len(outputs[name]), -1) for name in last])
        # An implicit head has a row for each of a state's quantiles.
        rows = rows.reshape(states, -1, rows.shape[1]).mean(axis=1)
        if rows.shape[1] <= MAX_RANKED_UNITS:
            features.append(rows)
    return {
        "dormant_share": np.hstack([layer.dormant for layer in layers.values()]).mean(),
        "dead_share": np.hstack([layer.dead for layer in layers.values()]).mean(),
        "feature_rank": srank(np.vstack(features)) if features else None,
        "feature_units": rows.shape[1],
    }
