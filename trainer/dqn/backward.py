"""The backward pass, into one gradient vector.

Nothing in the pass waits for a hidden layer's weight gradient. Those are offered to a background
thread while the caller goes on down the chain. Whatever it has not begun, the caller takes back.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch
from evalsvc_trainer.dqn.background import BackgroundThread
from evalsvc_trainer.dqn.flat_network import FlatNetwork, named_views
from torch import Tensor


class Backward:
    def __init__(self, network: FlatNetwork, background: BackgroundThread | None) -> None:
        self.gradient = torch.zeros_like(network.weights)
        self._parameters = network.parameters
        self._views = named_views(self.gradient, network.spec)
        self._own = list(self._views)
        self._outputs: dict[str, Tensor] = {}
        self._offered: list[tuple[Future[None], Callable[[], None]]] = []
        for prefix, layer, shape in network.spec.layers():
            first = shape == network.spec.observation.network_shape  # where the chain ends
            if background and not first and layer.activation != "none":
                names = [name for name in self._own if name.startswith(f"{prefix}.")]
                self._own = [name for name in self._own if name not in names]
                offer = partial(self._offer, background, prefix, names)
                hook = partial(self._watch, prefix, offer)
                network.module.get_submodule(prefix).register_forward_hook(hook)

    def __call__(self, loss: Tensor) -> Tensor:
        self._fill(self._own, loss, None)
        offered, self._offered = self._offered, []
        for future, job in offered:
            if future.cancel():
                job()
        for future, _ in offered:
            if not future.cancelled():
                future.result()
        return self.gradient

    def _fill(self, names: list[str], output: Tensor, gradient: Tensor | None) -> None:
        parameters = [self._parameters[name] for name in names]
        found = torch.autograd.grad(output, parameters, gradient, retain_graph=True)
        torch._foreach_copy_([self._views[name] for name in names], found)

    def _watch(
        self, prefix: str, offer: Callable[[Tensor], None], _: object, __: object, output: Tensor
    ) -> None:
        if output.requires_grad:
            self._outputs[prefix] = output
            output.register_hook(offer)  # type: ignore[no-untyped-call]

    def _offer(
        self, background: BackgroundThread, prefix: str, names: list[str], gradient: Tensor
    ) -> None:
        # The job's own pass through this layer calls the hook again, and finds nothing.
        if (output := self._outputs.pop(prefix, None)) is not None:
            job = partial(self._fill, names, output, gradient)
            self._offered.append((background.submit(job, urgent=True), job))
