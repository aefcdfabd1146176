"""One gradient update, for every combination of parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from evalsvc_trainer.dqn import losses
from evalsvc_trainer.dqn.background import BackgroundThread
from evalsvc_trainer.dqn.backward import Backward
from evalsvc_trainer.dqn.flat_network import FlatNetwork, initial_weights, named_views
from evalsvc_trainer.dqn.replay import Transitions
from evalsvc_trainer.settings import DeepSettings
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from evalsvc.spec.agent import Weights
from evalsvc.spec.network import Network


class Batch(NamedTuple):
    """All that an update reads besides the online net. None where a part is off."""

    inputs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_outputs: Tensor  # the target net's, [B, A, N]
    next_inputs: Tensor | None  # for Double's choice
    share: Tensor  # each transition's share of the loss
    noise: Tensor | None
    next_noise: Tensor | None
    taus: Tensor | None
    next_taus: Tensor | None


class Outcome(NamedTuple):
    loss: Tensor
    error: Tensor  # [B], which sets priorities
    taken: Tensor  # [B, N], the outputs for the replayed actions


class Learner:
    def __init__(
        self,
        settings: DeepSettings,
        spec: Network,
        device: torch.device,
        dtype: torch.dtype,
        lane: BackgroundThread | None = None,
    ) -> None:
        self.settings = settings
        self.online = FlatNetwork(spec, initial_weights(spec, settings.seed).to(device), dtype)
        self.target = self.online.copy()
        self.learning_rate = torch.zeros((), device=device)
        self._updates = torch.zeros((), device=device)
        self._mean, self._variance = (torch.zeros_like(self.online.weights) for _ in range(2))
        self._backward = Backward(self.online, lane)

    def batches(
        self, transitions: Transitions, weights: NDArray[np.float64], rng: np.random.Generator
    ) -> list[Batch]:
        """Transitions as batches, by importance weights [batches, B].

        The target net stands still between copies, so one pass serves them all. Nothing here
        reads the online net, so it can run beside an update.
        """
        count, size = weights.shape
        target, device = self.target, self.target.weights.device
        noise, next_noise, target_noise = (target.draw_noise(rng, count) for _ in range(3))
        taus, next_taus = (
            target.draw_taus(rng, count * size, self.settings.tau_samples) for _ in range(2)
        )
        if target_noise is not None and count > 1:
            target_noise = target_noise.repeat_interleave(size, dim=0)
        next_inputs = target.inputs(transitions.next_observation)
        with torch.no_grad():
            next_outputs = target.outputs(next_inputs, target_noise, next_taus)
        share = (weights.ravel() / size).astype(np.float32)
        whole = Batch(
            inputs=target.inputs(transitions.observation),
            action=torch.from_numpy(transitions.action).to(device),
            reward=torch.from_numpy(transitions.reward).to(device),
            discount=torch.from_numpy(transitions.discount).to(device),
            next_outputs=next_outputs,
            next_inputs=next_inputs if self.settings.double else None,
            share=torch.from_numpy(share).to(device),
            noise=noise,
            next_noise=next_noise,
            taus=taus,
            next_taus=next_taus,
        )
        columns: list[Any] = [
            [None] * count if part is None else part.chunk(count) for part in whole
        ]
        return [Batch(*row) for row in zip(*columns, strict=True)]

    def update(self, batch: Batch) -> Outcome:
        online = self.online
        with torch.no_grad():
            chooser = batch.next_outputs
            if batch.next_inputs is not None:
                chooser = online.outputs(batch.next_inputs, batch.next_noise, batch.next_taus)
            best = losses.of_best_action(batch.next_outputs, online.expectation(chooser))
        outputs = online.outputs(batch.inputs, batch.noise, batch.taus)
        taken = losses.of_action(outputs, batch.action)
        loss, error = self._loss(batch, taken, best)
        total = loss.dot(batch.share)
        self._descend(self._backward(total))
        return Outcome(total.detach(), error.detach(), taken.detach())

    def weights(self) -> Weights:
        views = named_views(self.online.weights.cpu(), self.online.spec)
        return Weights(
            self.online.spec, {name: view.numpy().copy() for name, view in views.items()}
        )

    def state(self) -> dict[str, Tensor]:
        return {
            "online": self.online.weights,
            "target": self.target.weights,
            "mean": self._mean,
            "variance": self._variance,
            "updates": self._updates,
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.online.refresh()
        self.target.refresh()

    def _loss(self, batch: Batch, taken: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        settings, levels = self.settings, self.online.levels
        if settings.head == "categorical":
            returns = losses.bellman_returns(batch.reward, batch.discount, levels[None])
            masses = losses.project(returns, best.softmax(dim=1), levels)
            loss = losses.categorical_loss(taken, masses)
            return loss, loss
        returns = losses.bellman_returns(batch.reward, batch.discount, best)
        if settings.head == "scalar":
            q, target = taken.squeeze(1), returns.squeeze(1)
            error = (q.detach() - target).abs_()
            return losses.td_loss(q, target, huber=settings.loss == "huber"), error
        taus = levels[None] if batch.taus is None else batch.taus
        loss = losses.quantile_loss(taken, taus, returns, settings.kappa)
        return loss, loss

    def _descend(self, gradient: Tensor) -> None:
        """Clip and apply Adam, on one vector and in one pass."""
        excess = gradient.dot(gradient).sqrt_().div_(self.settings.max_grad_norm).clamp_min_(1)
        adam(
            [self.online.weights],
            [gradient],
            [self._mean],
            [self._variance],
            [],
            [self._updates],
            fused=True,
            capturable=gradient.is_cuda,
            # Scaling rewrites the gradient, so skip it where asking costs no wait for a GPU.
            grad_scale=excess if gradient.is_cuda or excess.item() != 1 else None,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.learning_rate,
            weight_decay=0.0,
            eps=self.settings.adam_epsilon,
            maximize=False,
        )
        self.online.refresh()


def captured_update(learner: Learner, example: Batch) -> Callable[[Batch], Outcome]:
    """`learner.update` as one CUDA graph, which saves launching its many small kernels."""
    inputs: list[Any] = [None if part is None else part.clone() for part in example]
    before = {name: tensor.clone() for name, tensor in learner.state().items()}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # cuDNN and cuBLAS must have made their plans before a capture
            learner.update(Batch(*inputs))
    with torch.cuda.graph(graph, stream=stream):
        outcome = learner.update(Batch(*inputs))
    learner.restore(before)

    def update(batch: Batch) -> Outcome:
        for fixed, part in zip(inputs, batch, strict=True):
            if fixed is not None:
                fixed.copy_(part)
        graph.replay()
        return Outcome(*(part.clone() for part in outcome))

    return update
