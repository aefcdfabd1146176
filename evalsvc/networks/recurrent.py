"""The networks of R2D2, NGU and Agent57, run over whole sequences."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evalsvc.networks.layers import Block
from evalsvc.networks.q_network import QNetwork, Recurrence
from evalsvc.spec.network import Network
from evalsvc.spec.ngu import NguNetwork

Inputs = dict[str, Tensor]
"""Each [T, B, ...]: `observation`, `previous_action` and `previous_reward`; for a family of
policies, also `previous_intrinsic_reward` and `arm`."""


class UnrolledLstm(nn.Module):
    """Stands in for a cell's `Block`, and runs all of a sequence's steps in one kernel."""

    def __init__(self, cell: Block) -> None:
        super().__init__()
        self.layer, self.activated = cell.layer, cell.activated
        self.lstm = lstm = nn.LSTM(cell.weight.shape[1], cell.layer.units)
        self.weight = lstm.weight_ih_l0 = cell.weight
        self.bias = lstm.bias_ih_l0 = cell.bias
        self.weight_hh = lstm.weight_hh_l0 = cell.weight_hh
        self.bias_hh = lstm.bias_hh_l0 = cell.bias_hh

    def recur(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """`x` is [T * B, F], and `memory` [B, M]."""
        before = tuple(half.contiguous() for half in memory[None].chunk(2, dim=2))
        y, after = self.lstm(x.view(-1, len(memory), x.shape[1]), before)
        return y.flatten(0, 1), torch.cat(after, dim=2)[0]


class SequenceNetwork(QNetwork):
    """Its only cell, if it has one, is an LSTM that ends the torso."""

    def __init__(self, spec: Network) -> None:
        super().__init__(spec)
        if isinstance(cell := self.torso[-1], Block) and cell.layer.cell:
            self.torso[-1] = UnrolledLstm(cell)

    def unroll(self, inputs: Inputs, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs [networks, T, B, A], still rescaled, and the memory [B, M] after them."""
        observation = inputs["observation"]
        recurrence = Recurrence(memory, self._context(inputs).flatten(0, 1))
        outputs = self.outputs(observation.flatten(0, 1), recurrence=recurrence)
        after = next(iter(recurrence.next_memories.values()), memory)
        return outputs.view(1, *observation.shape[:2], -1), after

    def mixed(self, outputs: Tensor, arm: Tensor) -> Tensor:
        """[networks, T, B, N] as the [T, B, N] by which `arm` [T, B] chooses."""
        return outputs[0]

    def _context(self, inputs: Inputs) -> Tensor:
        """[T, B, N]: what the LSTM takes beside the features."""
        spec, parts = self.spec, []
        if isinstance(spec, NguNetwork):
            parts = [inputs["previous_intrinsic_reward"], F.one_hot(inputs["arm"], len(spec.arms))]
        parts += [F.one_hot(inputs["previous_action"], spec.actions), inputs["previous_reward"]]
        return torch.cat([part.to(self.levels.dtype) for part in parts], dim=2)


class NguModule(SequenceNetwork):
    spec: NguNetwork
    betas: Tensor
    embedder: QNetwork
    rnd_target: QNetwork
    rnd_predictor: QNetwork

    def __init__(self, spec: NguNetwork) -> None:
        super().__init__(spec)
        self.intrinsic = SequenceNetwork(spec) if spec.mix else None
        for name, part in spec.parts().items():
            self.add_module(name, QNetwork(part))
        betas = torch.tensor([arm.beta for arm in spec.arms])
        self.register_buffer("betas", betas, persistent=False)

    def unroll(self, inputs: Inputs, memory: Tensor) -> tuple[Tensor, Tensor]:
        if self.intrinsic is None:
            return super().unroll(inputs, memory)
        first, second = memory.chunk(2, dim=1)
        extrinsic, first = super().unroll(inputs, first)
        intrinsic, second = self.intrinsic.unroll(inputs, second)
        return torch.cat([extrinsic, intrinsic]), torch.cat([first, second], dim=1)

    def mixed(self, outputs: Tensor, arm: Tensor) -> Tensor:
        if self.intrinsic is None:
            return outputs[0]
        return outputs[0] + self.betas[arm][..., None] * outputs[1]

    def rnd_error(self, observation: Tensor) -> Tensor:
        """[B]: how far the predictor is from the frozen random network."""
        error: Tensor = self.rnd_predictor(observation) - self.rnd_target(observation).detach()
        return error.square().sum(dim=1)

    def predict(  # type: ignore[override]
        self, memory: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        """One step of the arm that is played. The names are the model's."""
        inputs["arm"] = torch.full((len(memory),), self.spec.arm)
        step = {name: tensor[None] for name, tensor in inputs.items()}
        outputs, memory = self.unroll(step, memory.to(self.levels.dtype))
        values = (self.expectation(one[0, ..., None]) for one in outputs)
        return dict(zip(("q", "intrinsic_q"), values, strict=False)) | {"next_memory": memory}
