"""Traces a Stable-Baselines3 policy that holds the user's own code, such as a feature extractor."""

import io
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from onnxruntime import InferenceSession
from stable_baselines3.common.preprocessing import maybe_transpose
from torch import Tensor, nn

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.graphs.onnx_file import read_onnx
from evalsvc.checkpoints.reading import Reading
from evalsvc.export.foreign import TRACED_OPSET
from evalsvc.live.model import LIBRARIES
from evalsvc.networks.parts import TakesParts
from evalsvc.networks.user import example_inputs
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.spec.environment import EnvInfo
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import running

EXPORT_IT = "Export it to ONNX, and evaluate that file."


class _PolicyOutputs(nn.Module):
    """From a batch as the environment gives it to Q, or to logits and V."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy, self.training = policy, False
        self.names = ["logits", "value"] if hasattr(policy, "action_net") else ["q"]

    def forward(self, seen: Any) -> tuple[Tensor, ...]:
        policy, space = self.policy, self.policy.observation_space
        if isinstance(seen, dict):
            seen = {key: _as_trained(one, space[key]) for key, one in seen.items()}
        else:
            seen = _as_trained(seen, space)
        if "logits" in self.names:
            return policy.get_distribution(seen).distribution.logits, policy.predict_values(seen)
        if hasattr(policy, "quantile_net"):
            return (policy.quantile_net(seen).mean(dim=1),)
        return (policy.q_net(seen),)


def _as_trained(batch: Tensor, space: Any) -> Tensor:
    """As VecTransposeImage would give it."""
    shape = tuple(map(int, batch.shape))
    kept = maybe_transpose(np.empty(shape, np.uint8), space).shape == shape
    return batch if kept else batch.permute(0, 3, 1, 2)


def traced(policy: Any, contents: Contents, env: EnvInfo) -> tuple[Contents, bytes]:
    """`contents` with the policy's graph as its body, and that graph."""
    if hasattr(policy, "lstm_actor"):
        raise BadInput(f"it is recurrent, and holds code of your own. {EXPORT_IT}")
    choosers = [policy.predict, *(x._predict for x in policy.modules() if hasattr(x, "_predict"))]
    if not all(method.__module__.startswith(LIBRARIES) for method in choosers):
        raise BadInput(
            "its policy has a predict of your own, which a trace would leave out. Evaluate it as "
            "a function: lambda observation: model.predict(observation, deterministic=True)[0]"
        )
    outputs, parts = _PolicyOutputs(policy), env.observation.parts
    module = TakesParts(outputs, parts) if parts else outputs
    examples, file = example_inputs(env.observation), io.BytesIO()
    with (
        running("Tracing its policy", EXPORT_IT),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
    ):
        torch.onnx.export(
            module,
            (examples[0],),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=TRACED_OPSET,
            input_names=["observation"],
            output_names=outputs.names,
            dynamic_axes={name: {0: "batch"} for name in ("observation", *outputs.names)},
        )
        session = InferenceSession(graph := file.getvalue(), providers=[CPU_PROVIDER])
        for example in examples:
            found = session.run(None, {"observation": example.numpy()})
            for ours, theirs in zip(found, module(example), strict=True):
                if not np.allclose(ours, theirs.numpy(), rtol=1e-3, atol=1e-3):
                    raise BadInput(
                        "its policy draws random numbers, keeps state or branches on the "
                        "observation in Python. Write it with tensor operations alone."
                    )
    # The graph scales pixels, and its outputs are named here.
    reading: dict[str, Any] = {"scaling": "none", "output": outputs.names[0], "head": "scalar"}
    if "logits" in outputs.names:
        reading |= {"head": "policy", "value_output": "value"}
    if len(shape := env.observation.shape) == 3:
        reading["layout"] = "nchw" if shape[0] <= shape[2] else "nhwc"
    stated = contents.stated.under(Reading(**reading))
    return replace(contents, body=read_onnx(graph).body, stated=stated, parts=None), graph
