"""Works out what each input and output of someone's ONNX graph is."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.names import listed, words
from evalsvc.export.proto import TensorProto
from evalsvc.system.errors import BadInput

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
KEEP_VALUES = {"Cast", "Transpose", "Reshape", "Identity", "Flatten", "Squeeze", "Unsqueeze"}
_SOFTMAXES, _CHOICES = ("Softmax", "LogSoftmax"), ("ArgMax", "Multinomial")
_INPUT_WORDS = {
    "mask": {"mask", "masks"},
    "start": {"start", "starts", "done", "dones", "reset"},
    "previous_action": {"action", "actions"},
    "previous_reward": {"reward", "rewards"},
}
_POLICY_WORDS = {"logit", "logits", "policy", "pi", "prob", "probs", "probabilities", "actor"}
_VALUE_WORDS = {"v", "vf", "value", "values", "critic", "baseline"}


@dataclass(frozen=True, slots=True)
class Outputs:
    preference: str
    """The tensor that holds Q or the logits. It need not be one of the file's outputs."""
    is_policy: bool
    value: str | None = None


def dimensions(port: Any) -> list[int | None]:
    """Null for a size that the file leaves free."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in port.type.tensor_type.shape.dim]


def input_roles(ports: list[Any]) -> list[tuple[Any, str]]:
    """The observation first. An input whose name says nothing else is a `memory`."""
    named = (port for port in ports if words(port.name) & {"obs", "observation", "observations"})
    first = next(named, ports[0])
    return [(first, "observation")] + [
        (port, next((r for r, own in _INPUT_WORDS.items() if words(port.name) & own), "memory"))
        for port in ports
        if port is not first
    ]


def next_memories(memories: list[Any], outputs: Iterable[Any]) -> list[str]:
    """For each, the output that renews it: the first of its size that its name allows."""

    def marks(port: Any) -> list[bool]:
        kinds = ({"c", "cx", "cn", "cell"}, {"vf", "critic"})
        return [bool(words(port.name) & kind) for kind in kinds]

    def fits(port: Any, memory: Any) -> bool:
        sizes = dimensions(port), dimensions(memory)
        return (
            _is_float(port)
            and len(sizes[0]) == len(sizes[1])
            and all(None in pair or pair[0] == pair[1] for pair in zip(*sizes, strict=True))
        )

    left, found = list(outputs)[1:], []  # an agent's first output is never a memory
    for memory in memories:
        fitting = [port for port in left if fits(port, memory)]
        if not (fitting and _is_float(memory) and dimensions(memory)[-1:] not in ([], [None])):
            raise BadInput(
                f"its input {memory.name:.80} is not the observation, and no output renews it as "
                "a memory. Export it with one observation, and return each memory that it takes."
            )
        # An output of a known size first: a critic's V may have been left without one.
        port = min(fitting, key=lambda x: (marks(x) != marks(memory), not dimensions(x)[-1]))
        found.append(left.pop(left.index(port)).name)
    return found


def find_outputs(graph: Any, memories: list[str], actions: int, reading: Reading) -> Outputs:
    """`graph` has had its shapes inferred."""
    makers = {name: node for node in graph.node for name in node.output}

    def maker(name: str, passing: Iterable[str] = ()) -> Any:
        while (node := makers.get(name)) and node.op_type in {*KEEP_VALUES, *passing}:
            name = node.input[0]
        return node

    def logits_of(name: str) -> str | None:
        node = maker(name, ["Log"])
        return node.input[0] if node and node.op_type in _SOFTMAXES else None

    ports = [port for port in graph.output if port.name not in memories and _is_float(port)]
    after_choice = _downstream(graph, _CHOICES)
    fitting = [
        port.name
        for port in ports
        if reading.output in (None, port.name)
        and set(dimensions(port)[1:-1]) <= {1}
        and dimensions(port)[-1:] in ([actions], [None], [])
        and port.name not in after_choice
    ]
    # Stable-Baselines3's export gives the chosen action, and not what it was chosen from.
    choices = [node for node in graph.node if node.op_type in _CHOICES]
    inner = [] if fitting or reading.output else [node.input[0] for node in choices]
    plain = [name for name in fitting if not logits_of(name)]
    as_q = [name for name in plain if re.fullmatch(r"(?i)q(_?val(ue)?s?)?", name)]
    as_policy = [name for name in fitting + inner if logits_of(name)]
    as_policy = as_policy[:1] or [name for name in plain if words(name) & _POLICY_WORDS]
    as_policy = as_policy or [node.input[0] for node in choices if node.op_type == "Multinomial"]
    by_head = {"policy": as_policy, "scalar": as_q, None: as_q or as_policy}
    found = by_head.get(reading.head) or plain or inner
    if not found or (reading.head == "scalar" and logits_of(found[0])):
        shown = [f"{port.name} {dimensions(port)}" for port in graph.output]
        raise BadInput(
            f"no output ({listed(shown)}) holds one Q-value or probability for each of "
            f"{reading.env}'s {actions} actions. Check --env, or export those."
        )
    if len(found) > 1:
        raise Undecided(
            f'any of {listed(found)} could be Q or the policy. In a spec, set output = "NAME".',
            either("output", *found),
        )
    [name] = found
    is_policy = reading.head == "policy" if reading.head else name in as_policy
    values = _values(graph, [port for port in ports if port.name != name], reading)
    if not (reading.head or is_policy or name in as_q) and (values or inner):
        raise Undecided(
            f'{name:.80} may hold Q, or a policy\'s logits. In a spec, set head = "scalar" for Q '
            'or head = "policy".',
            either("head", "scalar", "policy"),
        )
    if is_policy and len(values) > 1:
        raise Undecided(
            f'any of {listed(values)} could be V. In a spec, set value_output = "NAME".',
            either("value_output", *values),
        )
    return Outputs(logits_of(name) or name, is_policy, values[0] if values and is_policy else None)


def _values(graph: Any, ports: list[Any], reading: Reading) -> list[str]:
    """The outputs that could be a critic's V, and not a log-probability or an entropy."""
    if reading.value_output:
        if reading.value_output not in (names := [port.name for port in ports]):
            raise BadInput(f"value_output must be one of {listed(names)}.")
        return [reading.value_output]
    learned = _downstream(graph, ("Gemm", "MatMul", "Conv"))
    of_policy = _downstream(graph, (*_CHOICES, *_SOFTMAXES, "ReduceLogSumExp", "ReduceMax"))
    single = [
        port.name
        for port in ports
        if math.prod(size or 1 for size in dimensions(port)[1:]) == 1 and port.name in learned
    ]
    named = [name for name in single if words(name) & _VALUE_WORDS]
    return named or [name for name in single if name not in of_policy]


def _downstream(graph: Any, operators: tuple[str, ...]) -> set[str]:
    """The tensors whose values pass through one of these operators."""
    reached: set[str] = set()
    for node in graph.node:
        if node.op_type in operators or (node.op_type != "Shape" and reached & {*node.input}):
            reached.update(node.output)
    return reached - {""}


def _is_float(port: Any) -> bool:
    return port.type.tensor_type.elem_type in FLOATS
