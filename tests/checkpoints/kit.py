"""Shortcuts for saving a torch network, reading it back and comparing Q."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch import nn

from evalsvc.checkpoints.reading import as_toml
from evalsvc.evaluation.reading import protocol_and_env, read_agent
from evalsvc.export.model import export_model
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.signature import concatenate, stack
from evalsvc.system.errors import BadInput

CPU = "CPUExecutionProvider"
CARTPOLE, PONG = "CartPole-v1", "ALE/Pong-v5"
STATES = np.random.default_rng(0).standard_normal((7, 4)).astype(np.float32)
SCREENS = np.random.default_rng(0).integers(0, 256, (3, 4, 84, 84), np.uint8)


def write_spec(path, **settings):
    path.write_text("\n".join(as_toml(settings)))
    return path


def read(source, spec=None, **options):
    if spec is not None:
        options["spec"] = write_spec(Path(f"{source}.spec.toml"), **spec)
    return read_agent(source, EvaluateOptions(**options))


def standard(path, env=CARTPOLE, **spec):
    return read(path, spec or None, env=env, assume="standard")


def refusal(call, *args, **kwargs):
    with pytest.raises(BadInput) as caught:
        call(*args, **kwargs)
    return str(caught.value)


def q_of(agent, observations, **options):
    """By the route that evaluation takes: exported, then run by ONNX Runtime."""
    protocol, _ = protocol_and_env(agent, EvaluateOptions(**options))
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    model = export_model(agent, protocol).serialized
    session = ort.InferenceSession(model, settings, [CPU])
    rows = [session.run(["q"], {"observation": row[None, ...]})[0] for row in observations]
    return np.concatenate(rows)


def outputs_along(agent, observations, **others):
    """Each output for one episode's observations, in order; `others` are further inputs by step."""
    model = export_model(agent, protocol_and_env(agent, EvaluateOptions())[0])
    session, rows, memory = ort.InferenceSession(model.serialized, None, [CPU]), [], {}
    for step, observation in enumerate(observations):
        given = {"observation": observation} | {name: one[step] for name, one in others.items()}
        outputs = session.run(None, model.signature.completed(stack([given]) | memory))
        rows.append(dict(zip(model.signature.outputs, outputs, strict=True)))
        memory = {"memory": rows[-1]["next_memory"]} if "next_memory" in rows[-1] else {}
    return concatenate(rows)


def assert_outputs(found, **expected):
    for name, wanted in expected.items():
        np.testing.assert_allclose(found[name], wanted.detach(), rtol=1e-4, atol=1e-5, err_msg=name)


def assert_q(agent, observations, expected, **options):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else expected
    np.testing.assert_allclose(q_of(agent, observations, **options), expected, rtol=1e-4, atol=2e-6)


def saved(tmp_path, thing, name="net.pt", **how):
    torch.save(thing, tmp_path / name, **how)
    return tmp_path / name


def mlp(*sizes, activation=nn.ReLU):
    layers = []
    for inputs, outputs in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def small_convs():
    """Standard strides: 84x84 screens become 6 planes of 7x7."""
    return nn.Sequential(
        *(nn.Conv2d(4, 3, 8, 4), nn.ReLU(), nn.Conv2d(3, 5, 4, 2), nn.ReLU()),
        *(nn.Conv2d(5, 6, 3, 1), nn.ReLU(), nn.Flatten()),
    )


def dueling(value, advantage):
    return value + advantage - advantage.mean(1, keepdim=True)
