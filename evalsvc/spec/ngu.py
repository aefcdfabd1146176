"""The networks of NGU and Agent57: a family of policies, and what measures novelty for them.

The weights of each of `NguNetwork.parts` are named `{part}.{name}`, as a plain network names them.
"""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from evalsvc.spec.base import Frozen, Probability
from evalsvc.spec.network import Layer, Network, Shape

NOVELTY_GRAPH = "novelty"
EMBEDDING_SIZE, RND_SIZE = 32, 128
MAX_MODULATOR = 5.0


class Arm(Frozen):
    """One policy of the family. It seeks the reward plus `beta` times the intrinsic reward."""

    beta: NonNegativeFloat
    gamma: Probability


class NoveltyStatistics(Frozen):
    """As training left them. Evaluation never updates them, so episodes stay independent."""

    mean_distance: PositiveFloat = 1.0
    """Squared, from an embedding to its nearest neighbours."""
    error_mean: NonNegativeFloat = 0.0
    error_std: PositiveFloat = 1.0
    """These two are of RND's squared error."""


class NguNetwork(Network):
    """Its torso ends in an LSTM, which also takes the previous intrinsic reward and the arm.

    That input is the features, the intrinsic reward, the arm one-hot, and then the previous action
    and reward.
    """

    arms: tuple[Arm, ...]
    arm: NonNegativeInt = 0
    """The one that is played."""
    mix: Literal["raw"] | None = None
    """Where a second network learns the intrinsic reward: how the two choose an action. `raw` adds
    beta times its output to the first one's, before value rescaling is undone."""
    novelty_torso: tuple[Layer, ...]
    """The embedder and both RND networks each have one of this shape."""
    episodic: bool = True
    rnd: bool = True
    intrinsic_scale: PositiveFloat = 1.0
    statistics: NoveltyStatistics = NoveltyStatistics()

    def layers(self) -> Iterator[tuple[str, Layer, Shape]]:
        for prefix, layer, shape in super().layers():
            yield prefix, layer, (shape[0] + 1 + len(self.arms),) if layer.cell else shape

    def parts(self) -> dict[str, Network]:
        """The networks that measure novelty. Each one's "Q" is its output."""
        sizes = {"embedder": EMBEDDING_SIZE} if self.episodic else {}
        sizes |= {"rnd_target": RND_SIZE, "rnd_predictor": RND_SIZE} if self.rnd else {}
        return {
            name: Network(
                observation=self.observation,
                actions=size,
                torso=self.novelty_torso,
                q_stream=(Layer(units=size, activation="none"),),
            )
            for name, size in sizes.items()
        }

    def arm_facts(self) -> dict[str, float]:
        """What `TrainingFacts` says of the arm that is played."""
        return {"arm": self.arm, **self.arms[self.arm].model_dump()}

    def weight_shapes(self) -> dict[str, Shape]:
        own = super().weight_shapes()
        parts = {name: part.weight_shapes() for name, part in self.parts().items()}
        parts |= {"intrinsic": own} if self.mix else {}
        return own | {
            f"{part}.{name}": shape for part in parts for name, shape in parts[part].items()
        }

    @property
    def memory_size(self) -> int:
        """The first network's memory, and then any second one's."""
        return super().memory_size * (2 if self.mix else 1)

    @model_validator(mode="after")
    def _is_a_family(self) -> Self:
        if self.arm >= len(self.arms):
            raise ValueError(f"its arms are 0 to {len(self.arms) - 1}, so it has no arm {self.arm}")
        cells = [layer for _, layer, _ in self.layers() if layer.cell]
        if len(self.torso) < 2 or cells != [self.torso[-1]] or self.torso[-2].kernel:
            raise ValueError("the torso must end in a dense layer and then the only cell")
        if (cells[0].cell, cells[0].takes_previous, self.head.kind) != ("lstm", True, "scalar"):
            raise ValueError("it needs a scalar head, and an LSTM that takes the previous action")
        if cells[0].norm or any(layer.noisy for _, layer, _ in self.layers()):
            raise ValueError("it can have no noisy layer, and no norm on its cell")
        if not (self.episodic or self.rnd):
            raise ValueError("it needs episodic novelty or RND")
        if any(layer.cell for layer in self.novelty_torso):
            raise ValueError("the networks that measure novelty can have no cell")
        return self
