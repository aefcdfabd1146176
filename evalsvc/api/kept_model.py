"""Asks a model that the store keeps about states of our choosing, on the CPU."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.units import LayerActivity, srank
from evalsvc.export.builder import Builder
from evalsvc.export.taps import tap_hidden_layers
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.runtime.session import Arrays, Session, open_session
from evalsvc.spec.errors import BadInput
from evalsvc.store.store import Store

BATCH = 32
MAX_RANKED_UNITS = 1024


class KeptModel:
    """Noisy layers use their mean weights."""

    def __init__(self, store: Store, sha256: str) -> None:
        self._path = store.model_path(sha256)

    @property
    def exists(self) -> bool:
        return self._path.is_file()

    def infer(self, observations: NDArray[Any]) -> Arrays:
        inputs = self._inputs(observations)  # first, since it explains a missing model
        return self._session.run(inputs)

    def unit_figures(self, observations: NDArray[Any]) -> dict[str, Any]:
        """The fields of `Diagnostics` that describe hidden units; none if there are no such."""
        tapped, hidden, last = tap_hidden_layers(self._serialized)
        if not hidden:
            return {}
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "tapped.onnx")).write_bytes(tapped)
            session = open_session(path, CPU_PROVIDER)
        layers = {name: LayerActivity() for name in hidden}
        features = []
        for start in range(0, len(observations), BATCH):
            outputs = session.run(self._inputs(observations[start : start + BATCH]))
            for name, layer in layers.items():
                layer.add(outputs[name])
            rows = np.hstack([outputs[name].reshape(len(outputs[name]), -1) for name in last])
            # An implicit head has a row for each of a state's quantiles.
            rows = rows.reshape(len(outputs["q"]), -1, rows.shape[1]).mean(axis=1)
            if rows.shape[1] <= MAX_RANKED_UNITS:
                features.append(rows)
        return {
            "dormant_share": np.hstack([layer.dormant for layer in layers.values()]).mean(),
            "dead_share": np.hstack([layer.dead for layer in layers.values()]).mean(),
            "feature_rank": srank(np.vstack(features)) if features else None,
            "feature_units": rows.shape[1],
        }

    @cached_property
    def _serialized(self) -> bytes:
        if not self.exists:
            raise BadInput(
                f"This needs the run's model, and the store does not have {self._path}. "
                "Evaluate the checkpoint again with this --db."
            )
        return self._path.read_bytes()

    @cached_property
    def _session(self) -> Session:
        return open_session(self._path, CPU_PROVIDER)

    @cached_property
    def _noise_size(self) -> int:
        ports = Builder(self._serialized).model.graph.input
        sizes = (
            port.type.tensor_type.shape.dim[1].dim_value for port in ports if port.name == "noise"
        )
        return next(sizes, 0)

    def _inputs(self, observations: NDArray[Any]) -> Arrays:
        inputs = {"observation": np.ascontiguousarray(observations)}
        if self._noise_size:
            inputs["noise"] = np.zeros((len(observations), self._noise_size), np.float32)
        return inputs
