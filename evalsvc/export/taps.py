"""Makes a model's hidden activations its outputs."""

import re
from collections import defaultdict

from evalsvc.export.builder import Builder

ACTIVATION_OPS = {"Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Tanh", "Sigmoid"}
OUR_LAYER = re.compile(r"(torso|q_stream|value_stream|representation|prediction|policy|value)\.\d+")


def tap_hidden_layers(serialized: bytes) -> tuple[bytes, list[str], list[str]]:
    """The tapped model, its hidden layers' names, and those of them that feed an output layer."""
    builder = Builder(serialized)
    graph = builder.model.graph
    parts = defaultdict(list)
    for node in graph.node:
        if layer := OUR_LAYER.fullmatch(node.output[0]):
            parts[layer[1]].append(layer[0])
    if parts:
        torso = parts.pop("torso", [])
        streams = [layers[:-1] for layers in parts.values()]
        hidden = torso + [name for stream in streams for name in stream]
        last = list(dict.fromkeys(name for stream in streams for name in (torso + stream)[-1:]))
    else:
        hidden, fed = [], {"observation"}
        for node in graph.node:
            if fed.intersection(node.input):  # a squashed weight is no unit
                fed.update(node.output)
                hidden += node.output[:1] if node.op_type in ACTIVATION_OPS else []
        last = hidden[-1:]
    outputs = {output.name for output in graph.output}
    for name in hidden:
        if name not in outputs:
            graph.output.add(name=name)
    return builder.serialize(), hidden, last
