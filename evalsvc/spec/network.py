"""A network's structure, from which both the torch module and the ONNX graph are built.

Weights are named `{torso|q_stream|value_stream}.{index}.{weight|bias}`. A noisy layer adds
`weight_sigma` and `bias_sigma`; a normalised one `norm.weight`, `norm.bias` and, for batch
norm, `norm.running_mean` and `norm.running_var`. An implicit head adds `embedding.{weight|bias}`.
A recurrent cell adds `weight_hh` and `bias_hh`, and all four hold its gates in torch's order.
A PReLU adds `slope`, one for each unit.
"""

import math
from collections.abc import Iterator
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from evalsvc.spec.base import Frozen, Probability, added

Activation = Literal[
    "none", "relu", "leaky_relu", "prelu", "elu", "selu", "gelu", "silu", "tanh", "sigmoid"
]
Centring = Literal["mean", "max", "none"]
HeadKind = Literal["scalar", "categorical", "quantile", "implicit"]
RewardInput = Literal["raw", "clip", "sign", "tanh"]
Shape = tuple[int, ...]
Keys = tuple[str | int, ...]
NORM_EPSILON = 1e-5
GATES = {None: 1, "gru": 3, "lstm": 4}


class Observation(Frozen):
    """What the environment gives. The network sees `(x - offset) / divisor`."""

    shape: tuple[PositiveInt, ...]
    """Without the batch: (4, 84, 84) for Atari, () for a discrete state."""
    dtype: Literal["uint8", "float32", "int64"]
    one_hot: PositiveInt | None = None
    """The number of discrete states, where the observation is an index."""
    channels_last: bool = False
    """The environment gives [H, W, C] images, which are transposed for the convolutions."""
    offset: tuple[float, ...] = (0.0,)
    divisor: tuple[float, ...] = (1.0,)
    """Like `offset`, one number or one for each entry of the last axis."""
    clip: float | None = None
    """Scaled inputs are held to [-clip, clip]."""
    first: int = added(0)
    """The lowest index, with `one_hot`."""
    parts: tuple["Part", ...] = added(())
    """Of a Dict, Tuple or MultiDiscrete, packed into one vector. The network sees each flattened,
    side by side; `offset`, `divisor` and `clip` then apply to that."""

    @property
    def network_shape(self) -> Shape:
        if self.parts:
            return (sum(part.width for part in self.parts),)
        if self.one_hot:
            return (self.one_hot,)
        return (self.shape[-1], *self.shape[:-1]) if self.channels_last else self.shape

    def with_pixels_scaled(self) -> Self:
        """Each part that is an image is divided by 255."""
        parts = tuple(
            part.scaled(divisor=(255.0,)) if part.is_image else part for part in self.parts
        )
        return self.model_copy(update={"parts": parts})


class Layer(Frozen):
    """A dense layer, a convolution or a cell; then the norm, pool, skip and activation."""

    units: PositiveInt
    activation: Activation
    kernel: tuple[PositiveInt, PositiveInt] | None = None
    stride: PositiveInt = 1
    padding: NonNegativeInt = 0
    norm: Literal["batch", "layer", "channel"] | None = None
    """A channel norm is a layer norm of each pixel's channels, as Flax and Keras have it."""
    noisy: bool = False
    cell: Literal["lstm", "gru"] | None = added(None)
    takes_previous: bool = added(False)
    """The cell's input ends in the previous action, one-hot, and the previous reward."""
    previous_reward: RewardInput = added("raw")
    """How that reward is squashed first."""
    pool: tuple[PositiveInt, PositiveInt, NonNegativeInt] | None = added(None)
    """A max pool's size, stride and padding."""
    skip: bool = added(False)
    """It ends a residual block: it adds what the layer two before had, before its activation."""

    @property
    def memory_size(self) -> int:
        """An LSTM's memory is its output, then its cell state."""
        return {None: 0, "gru": 1, "lstm": 2}[self.cell] * self.units

    def weight_shapes(self, shape: Shape, actions: int) -> dict[str, Shape]:
        """Of its linear maps, given its input's shape."""
        width, rows = (
            math.prod(shape) + self.takes_previous * (actions + 1),
            GATES[self.cell] * self.units,
        )
        inputs = (shape[0], *self.kernel) if self.kernel else (width,)
        shapes = {"weight": (rows, *inputs), "bias": (rows,)}
        if self.noisy:
            shapes |= {"weight_sigma": shapes["weight"], "bias_sigma": shapes["bias"]}
        if self.cell:
            shapes |= {"weight_hh": (rows, self.units), "bias_hh": (rows,)}
        if self.activation == "prelu":
            shapes["slope"] = (self.units,)
        return shapes

    def norm_shapes(self, shape: Shape) -> dict[str, Shape]:
        size = self.output_shape(shape, pooled=False)[: 3 if self.norm == "layer" else 1]
        running = ("running_mean", "running_var") if self.norm == "batch" else ()
        return {f"norm.{name}": size for name in ("weight", "bias", *running) if self.norm}

    def output_shape(self, shape: Shape, *, pooled: bool = True) -> Shape:
        if self.kernel is None:
            return (self.units,)
        if len(shape) != 3:
            raise ValueError(f"a convolution needs [C, H, W] input, not {list(shape)}")
        sides = [
            (side + 2 * self.padding - kernel) // self.stride + 1
            for side, kernel in zip(shape[1:], self.kernel, strict=True)
        ]
        if self.pool and pooled:
            size, stride, padding = self.pool
            sides = [(side + 2 * padding - size) // stride + 1 for side in sides]
        if min(sides) < 1:
            raise ValueError(f"a {self.kernel} kernel does not fit {list(shape)} input")
        return (self.units, *sides)


class Part(Frozen):
    """One array of a packed observation."""

    keys: Keys
    """The way to it through each Dict and Tuple."""
    column: NonNegativeInt
    seen: Observation
    """Its shape, and its own scaling."""
    choices: tuple[PositiveInt, ...] = ()
    """Each entry is a code, one of so many. It is packed from 0, and seen one-hot."""
    firsts: tuple[int, ...] = ()
    """The lowest of each code, as the environment gives it."""
    is_image: bool = False
    layers: tuple[Layer, ...] = ()
    """Its own encoder. The weights of part N's are named `encoder{N}_.{index}`."""

    @property
    def name(self) -> str:
        return ".".join(map(str, self.keys))

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + math.prod(self.seen.shape))

    @property
    def width(self) -> int:
        """Of what it adds to the network's input."""
        shape = self.seen.network_shape
        for layer in self.layers:
            shape = layer.output_shape(shape)
        return sum(self.choices) or math.prod(shape)

    def scaled(self, **scaling: object) -> Self:
        return self.model_copy(update={"seen": self.seen.model_copy(update=scaling)})

    def one_hot_columns(self) -> tuple[list[int], list[int]]:
        """For each, the entry that it reads and the code that sets it."""
        entries = [entry for entry, count in enumerate(self.choices) for _ in range(count)]
        return entries, [code for count in self.choices for code in range(count)]


def encoder_name(index: int) -> str:
    return f"encoder{index}_"


class Head(Frozen):
    """How the last layer's outputs become Q, or a policy. Distributions are always action-major."""

    kind: Literal[HeadKind, "policy"] = "scalar"
    support: tuple[float, ...] = ()
    """Categorical: the return at each atom."""
    taus: tuple[Probability, ...] = ()
    """Quantile: the level of each output. Implicit: the fixed levels used to evaluate."""
    cosines: PositiveInt = 64
    """Implicit: features cos(pi * i * tau), for i from 1."""
    reward_scale: PositiveFloat = added(1.0)
    """A critic learned V in rewards that were divided by this."""
    value_rescaling: PositiveFloat | None = added(None)
    """The eps of h(Q) = sign(Q) (sqrt(|Q| + 1) - 1) + eps Q, where a scalar head learned that."""

    @property
    def atoms(self) -> int:
        """The size of one action's distribution; 1 for a scalar head."""
        return len(self.support or self.taus) or 1

    @property
    def outputs_per_action(self) -> int:
        return 1 if self.kind == "implicit" else self.atoms

    @model_validator(mode="after")
    def _has_its_levels(self) -> Self:
        if bool(self.support) != (self.kind == "categorical"):
            raise ValueError("a support goes with a categorical head, and only with it")
        if bool(self.taus) != (self.kind in ("quantile", "implicit")):
            raise ValueError("taus go with a quantile or implicit head, and only with those")
        if self.reward_scale != 1 and self.kind != "policy":
            raise ValueError("a reward scale goes with a policy head")
        if self.value_rescaling and self.kind != "scalar":
            raise ValueError("value rescaling goes with a scalar head")
        return self


def skipped_from(prefix: str) -> str:
    part, _, index = prefix.partition(".")
    return f"{part}.{int(index) - 2}"


def midpoints(count: int) -> tuple[float, ...]:
    """The levels of `count` equally weighted quantiles."""
    return tuple((index + 0.5) / count for index in range(count))


class Network(Frozen):
    """A torso that feeds one stream, or two. An empty torso shares nothing."""

    observation: Observation
    actions: PositiveInt
    torso: tuple[Layer, ...]
    q_stream: tuple[Layer, ...]
    """Ends in Q, in the advantage when dueling, or in a policy's logits."""
    value_stream: tuple[Layer, ...] = ()
    """A dueling network's V, or a policy's critic."""
    centring: Centring = "mean"
    head: Head = Head()

    @property
    def dueling(self) -> bool:
        return bool(self.value_stream) and self.head.kind != "policy"

    @property
    def feature_shape(self) -> Shape:
        shape = self.observation.network_shape
        for layer in self.torso:
            shape = layer.output_shape(shape)
        return shape

    def layers(self) -> Iterator[tuple[str, Layer, Shape]]:
        """Each layer with its weights' prefix and its input's shape."""
        for number, own in enumerate(self.observation.parts):
            shape = own.seen.network_shape
            for index, layer in enumerate(own.layers):
                yield f"{encoder_name(number)}.{index}", layer, shape
                shape = layer.output_shape(shape)
        for part in ("torso", "q_stream", "value_stream"):
            shape = self.observation.network_shape if part == "torso" else self.feature_shape
            for index, layer in enumerate(getattr(self, part)):
                yield f"{part}.{index}", layer, shape
                shape = layer.output_shape(shape)

    def weight_shapes(self) -> dict[str, Shape]:
        """Every array that this network needs, by name."""
        shapes: dict[str, Shape] = {}
        for prefix, layer, shape in self.layers():
            own = layer.weight_shapes(shape, self.actions) | layer.norm_shapes(shape)
            shapes |= {f"{prefix}.{name}": size for name, size in own.items()}
        if self.head.kind == "implicit":
            width = math.prod(self.feature_shape)
            shapes |= {"embedding.weight": (width, self.head.cosines), "embedding.bias": (width,)}
        return shapes

    @property
    def parameters(self) -> int:
        shapes = self.weight_shapes().items()
        return sum(math.prod(shape) for name, shape in shapes if "running_" not in name)

    def noise_slices(self) -> dict[str, tuple[slice, slice]]:
        """Where each noisy layer's input and output factors lie in one noise vector."""
        slices, start = {}, 0
        for prefix, layer, shape in self.layers():
            if layer.noisy:
                middle = start + math.prod(shape)
                slices[prefix] = (slice(start, middle), slice(middle, middle + layer.units))
                start = middle + layer.units
        return slices

    @property
    def noise_size(self) -> int:
        return max((outputs.stop for _, outputs in self.noise_slices().values()), default=0)

    def memory_slices(self) -> dict[str, slice]:
        """Where each cell's memory lies in one memory vector."""
        slices, start = {}, 0
        for prefix, layer, _ in self.layers():
            if layer.cell:
                slices[prefix] = slice(start, start := start + layer.memory_size)
        return slices

    @property
    def memory_size(self) -> int:
        return sum(layer.memory_size for _, layer, _ in self.layers())

    @property
    def takes_previous(self) -> bool:
        return any(layer.takes_previous for _, layer, _ in self.layers())

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        width = self.head.outputs_per_action
        if not self.q_stream or self.q_stream[-1].units != self.actions * width:
            raise ValueError(f"the Q stream must end in {self.actions * width} outputs")
        if self.value_stream and self.value_stream[-1].units != width:
            raise ValueError(f"the value stream must end in {width} outputs")
        shapes = {}
        for prefix, layer, shape in self.layers():
            shapes[prefix] = layer.output_shape(shape)
            if layer.skip and shapes.get(skipped_from(prefix)) != shapes[prefix]:
                raise ValueError("a skip needs a layer of the same shape two before")
            if layer.pool and not (layer.kernel and 2 * layer.pool[2] <= layer.pool[0]):
                raise ValueError("a pool follows a convolution, and pads by at most half its size")
            if bool(layer.kernel) + bool(layer.cell) + layer.noisy > 1:
                raise ValueError("a layer is at most one of a convolution, a cell and noisy")
            if layer.norm == "channel" and not layer.kernel:
                raise ValueError("a channel norm follows a convolution")
            if layer.takes_previous and not layer.cell:
                raise ValueError("only a cell can take the previous action and reward")
            if layer.cell and self.head.kind == "implicit" and not prefix.startswith("torso"):
                raise ValueError("under an implicit head, only the torso can have a cell")
        return self
