"""A described network as a torch module: what the trainer trains and parity trusts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evalsvc.networks.layers import SQUASHES, Block, DescribedModule
from evalsvc.networks.parts import values_of
from evalsvc.spec.agent import Weights
from evalsvc.spec.network import Centring, Network, Observation, encoder_name


def scale_observations(
    observations: Tensor,
    spec: Observation,
    dtype: torch.dtype,
    encode: Callable[[str, Tensor], Tensor] = lambda _, x: x,
) -> Tensor:
    """Observations as the game gives them, turned into the first layer's input."""
    if spec.one_hot:
        return F.one_hot(observations - spec.first, spec.one_hot).to(dtype)
    if spec.parts:
        each = (scale_observations(values_of(p, observations), p.seen, dtype) for p in spec.parts)
        encoded = [encode(encoder_name(number), x).flatten(1) for number, x in enumerate(each)]
        observations = torch.cat(encoded, dim=1)
    x = observations.to(dtype)
    if spec.offset != (0.0,):
        x = x - (spec.offset[0] if len(spec.offset) == 1 else x.new_tensor(spec.offset))
    if spec.divisor != (1.0,):
        x = x / (spec.divisor[0] if len(spec.divisor) == 1 else x.new_tensor(spec.divisor))
    if spec.clip is not None:
        x = x.clamp(-spec.clip, spec.clip)
    return x.permute(0, 3, 1, 2) if spec.channels_last else x


def combine_dueling(value: Tensor, advantage: Tensor, centring: Centring) -> Tensor:
    """V [B, 1, ...] and raw A [B, A, ...] as one output [B, A, ...]."""
    if centring == "mean":
        advantage = advantage - advantage.mean(dim=1, keepdim=True)
    elif centring == "max":
        advantage = advantage - advantage.amax(dim=1, keepdim=True)
    return value + advantage


def unrescaled(x: Tensor, eps: float) -> Tensor:
    """The inverse of value rescaling (Pohlen et al. 2018)."""
    wide = x.double()  # the paper's form cancels badly in float32
    root = ((1 + 4 * eps * (wide.abs() + 1 + eps)).sqrt() - 1) / (2 * eps)
    return (wide.sign() * (root**2 - 1)).to(x.dtype)


@dataclass
class Recurrence:
    """What the cells take in one step, and the memories that they give."""

    memory: Tensor  # [B, memory_size]
    previous: Tensor | None = None  # [B, A + 1], the one-hot action and the reward
    next_memories: dict[str, Tensor] = field(default_factory=dict)


class QNetwork(DescribedModule):
    """Maps B observations to Q [B, A], or to a policy's logits.

    `noise` is [B or 1, noise_size] factors, sign(e) * sqrt(|e|) of normal draws; without it noisy
    layers use their means. `taus` is [B, N] for an implicit head; without it, the fixed ones.
    """

    spec: Network
    levels: Tensor

    def __init__(self, spec: Network) -> None:
        super().__init__()
        self.spec = spec
        self.torso = nn.ModuleList()
        self.q_stream = nn.ModuleList()
        self.value_stream = nn.ModuleList()
        for number in range(len(spec.observation.parts)):
            self.add_module(encoder_name(number), nn.ModuleList())
        for prefix, layer, shape in spec.layers():
            getattr(self, prefix.partition(".")[0]).append(Block(layer, shape, spec.actions))
        if spec.head.kind == "implicit":
            self.embedding = nn.Linear(spec.head.cosines, math.prod(spec.feature_shape))
        levels = torch.tensor(spec.head.support or spec.head.taus)
        self.register_buffer("levels", levels, persistent=False)
        self._noise_slices, self._memory_slices = spec.noise_slices(), spec.memory_slices()

    def to_weights(self) -> Weights:
        return Weights(self.spec, self._arrays())

    def forward(
        self, observations: Tensor, noise: Tensor | None = None, taus: Tensor | None = None
    ) -> Tensor:
        return self.expectation(self.outputs(observations, noise, taus))

    def step(
        self,
        observation: Tensor,
        memory: Tensor,
        previous_action: Tensor | None = None,
        previous_reward: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Q [B, A] and the next memory, for a network with cells. The names are the model's."""
        outputs = self.predict(observation, memory, previous_action, previous_reward)
        return outputs["q"], outputs["next_memory"]

    def predict(
        self,
        observation: Tensor,
        memory: Tensor | None = None,
        previous_action: Tensor | None = None,
        previous_reward: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """`q`, or `logits` and any `value`; and any `next_memory`. The names are the model's."""
        recurrence = None if memory is None else Recurrence(memory.to(self.levels.dtype))
        if recurrence and previous_action is not None and previous_reward is not None:
            action = F.one_hot(previous_action, self.spec.actions)
            recurrence.previous = torch.cat([action, previous_reward], 1).to(self.levels.dtype)
        if self.spec.head.kind == "policy":
            value, logits = self.streams(observation, recurrence=recurrence)
            outputs = {"logits": logits.squeeze(2)}
            if value is not None:
                outputs["value"] = value.squeeze(2) * self.spec.head.reward_scale
        else:
            outputs = {"q": self.expectation(self.outputs(observation, recurrence=recurrence))}
        if recurrence:
            memories = [recurrence.next_memories[cell] for cell in self._memory_slices]
            outputs["next_memory"] = torch.cat(memories, 1)
        return outputs

    def outputs(
        self,
        observations: Tensor,
        noise: Tensor | None = None,
        taus: Tensor | None = None,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        """[B, A, N]: Q (N is 1), logits or quantiles, by the kind of head."""
        value, advantage = self.streams(observations, noise, taus, recurrence)
        if value is None or not self.spec.dueling:
            return advantage
        return combine_dueling(value, advantage, self.spec.centring)

    def expectation(self, outputs: Tensor) -> Tensor:
        """Q [B, A] from `outputs`, in reward units."""
        if eps := self.spec.head.value_rescaling:
            return unrescaled(outputs.squeeze(2), eps)
        if self.spec.head.kind == "categorical":
            return (outputs.softmax(dim=2) * self.levels).sum(dim=2)
        return outputs.squeeze(2) if outputs.shape[2] == 1 else outputs.mean(dim=2)

    def streams(
        self,
        observations: Tensor,
        noise: Tensor | None = None,
        taus: Tensor | None = None,
        recurrence: Recurrence | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        """The value stream's [B, 1, N], if there is one, and the Q stream's [B, A, N]."""
        batch = len(observations)
        encode = partial(self._through, noise=noise, recurrence=recurrence)
        x = scale_observations(observations, self.spec.observation, self.levels.dtype, encode)
        x = self._through("torso", x, noise, recurrence)
        implicit = self.spec.head.kind == "implicit"
        if implicit:
            taus = self.levels[None] if taus is None else taus
            x = (x.flatten(1)[:, None] * self._embed(taus)).flatten(0, 1)
            if noise is not None and len(noise) > 1:
                noise = noise.repeat_interleave(taus.shape[1], dim=0)

        def stream(part: str, width: int) -> Tensor:
            y = self._through(part, x, noise, recurrence)
            return (
                y.view(batch, -1, width).transpose(1, 2) if implicit else y.view(batch, width, -1)
            )

        value = stream("value_stream", 1) if self.spec.value_stream else None
        return value, stream("q_stream", self.spec.actions)

    def _embed(self, taus: Tensor) -> Tensor:
        harmonics = torch.arange(1, self.spec.head.cosines + 1, device=taus.device)
        return F.relu(self.embedding(torch.cos(math.pi * taus[..., None] * harmonics)))

    def _through(
        self, part: str, x: Tensor, noise: Tensor | None, recurrence: Recurrence | None
    ) -> Tensor:
        unactivated: list[Tensor] = []
        for index, block in enumerate(getattr(self, part)):
            where = self._noise_slices.get(prefix := f"{part}.{index}")
            if block.layer.cell:
                assert recurrence, "a network with cells is run by `step`"
                x, memory = x.flatten(1), recurrence.memory[:, self._memory_slices[prefix]]
                if block.layer.takes_previous and recurrence.previous is not None:
                    action, reward = recurrence.previous[:, :-1], recurrence.previous[:, -1:]
                    x = torch.cat([x, action, SQUASHES[block.layer.previous_reward](reward)], 1)
                x, recurrence.next_memories[prefix] = block.recur(x, memory)
            elif noise is None or where is None:
                x = block(x)
            else:
                x = block(x, (noise[:, where[0]], noise[:, where[1]]))
            unactivated = [*unactivated[-1:], x + unactivated[-2] if block.layer.skip else x]
            x = block.activated(unactivated[-1])
        return x
