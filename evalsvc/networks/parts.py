"""The parts of a packed observation, as tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from evalsvc.spec.network import Part


def values_of(part: Part, packed: Tensor) -> Tensor:
    """[B, *shape]; for codes, [B, choices] with a 1 for each."""
    x = packed[:, part.columns]
    if not part.choices:
        return x.reshape(-1, *part.seen.shape or (1,))
    entries, codes = (torch.tensor(row, device=x.device) for row in part.one_hot_columns())
    return (x[:, entries] == codes).to(x.dtype)


class TakesParts(nn.Module):
    """Gives a module each observation as the environment nests it, with codes as integers."""

    def __init__(self, inner: nn.Module, parts: tuple[Part, ...]) -> None:
        super().__init__()
        self.inner, self.parts, self.training = inner, parts, False

    def forward(self, packed: Tensor) -> Any:
        tree: dict[Any, Any] = {}
        for part in self.parts:
            x = packed[:, part.columns]
            if part.choices:  # held to the space, since a module is tried on random numbers
                x = torch.minimum(x.clamp(min=0), x.new_tensor(part.choices) - 1)
                x = x.long() + torch.tensor(part.firsts)
            elif part.seen.divisor != (1,):
                x = x / part.seen.divisor[0]
            *outer, last = ("", *part.keys)
            node = tree
            for key in outer:
                node = node.setdefault(key, {})
            node[last] = x.reshape(-1, *part.seen.shape)
        return self.inner(_with_tuples(tree[""]))


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    nested = {key: _with_tuples(one) for key, one in node.items()}
    return tuple(nested.values()) if [*nested] == [*range(len(nested))] else nested
