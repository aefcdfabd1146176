"""One gradient update, for every combination of parts."""

from typing import Any, NamedTuple

import numpy as np
import torch
from evalsvc_trainer.cuda import graphed, upload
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


class Minibatches(NamedTuple):
    """All that updates read besides the online net, one after another. None where a part is off."""

    inputs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_outputs: Tensor  # the target net's, [B, A, N]
    next_inputs: Tensor | None  # for Double's choice
    share: Tensor  # [updates, B], each transition's share of the loss
    noise: Tensor | None
    next_noise: Tensor | None
    taus: Tensor | None
    next_taus: Tensor | None
    next_mask: Tensor | None = None  # [B, A]


class Outcome(NamedTuple):
    loss: Tensor  # [updates]
    error: Tensor  # [updates, B], which sets priorities
    taken: Tensor  # [updates, B, N], the outputs for the replayed actions


class Learner:
    def __init__(
        self,
        settings: DeepSettings,
        spec: Network,
        device: torch.device,
        dtype: torch.dtype,
        background: BackgroundThread | None = None,
    ) -> None:
        self.settings = settings
        self.online = FlatNetwork(spec, initial_weights(spec, settings.seed).to(device), dtype)
        self.target = self.online.copy()
        self.average = self.online.weights
        """The weights that checkpoints hold."""
        if settings.averaging_steps:
            self.average = self.average.clone()
        self.learning_rate = torch.zeros((), device=device)
        self._updates = torch.zeros((), device=device)
        self._mean, self._variance = (torch.zeros_like(self.online.weights) for _ in range(2))
        self._backward = Backward(self.online, background)
        self._graphed_updates = graphed(self._run_updates, device)

    def batch(
        self, transitions: Transitions, weights: NDArray[np.float64], rng: np.random.Generator
    ) -> Minibatches:
        """Transitions ready for several updates, by their importance weights [updates, B].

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
        share, mask = (weights / size).astype(np.float32), transitions.next_mask
        return Minibatches(
            inputs=target.inputs(transitions.observation),
            action=upload(transitions.action, device),
            reward=upload(transitions.reward, device),
            discount=upload(transitions.discount, device),
            next_outputs=next_outputs,
            next_inputs=next_inputs if self.settings.double else None,
            share=upload(share, device),
            noise=noise,
            next_noise=next_noise,
            taus=taus,
            next_taus=next_taus,
            next_mask=None if mask is None else upload(mask, device),
        )

    def update(self, batch: Minibatches) -> Outcome:
        """Make the batch's updates in turn. On CUDA they are one launch, which returns at once."""
        return Outcome(*self._graphed_updates(*batch))

    def weights(self) -> Weights:
        views = named_views(self.average.cpu(), self.online.spec)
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
        } | ({"average": self.average} if self.settings.averaging_steps else {})

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.online.refresh()
        self.target.refresh()

    def _run_updates(self, *parts: Any) -> tuple[Tensor, ...]:
        count = len(Minibatches(*parts).share)
        columns = [[None] * count if part is None else part.chunk(count) for part in parts]
        outcomes = [self._update_once(Minibatches(*row)) for row in zip(*columns, strict=True)]
        return tuple(map(torch.stack, zip(*outcomes, strict=True)))

    def _update_once(self, batch: Minibatches) -> tuple[Tensor, Tensor, Tensor]:
        online = self.online
        with torch.no_grad():
            chooser = batch.next_outputs
            if batch.next_inputs is not None:
                chooser = online.outputs(batch.next_inputs, batch.next_noise, batch.next_taus)
            worth = losses.only_allowed(online.expectation(chooser), batch.next_mask)
            best = losses.of_best_action(batch.next_outputs, worth)
        outputs = online.outputs(batch.inputs, batch.noise, batch.taus)
        taken = losses.of_action(outputs, batch.action)
        loss, error = self._loss(batch, taken, best)
        total = loss.dot(batch.share[0])
        self._descend(self._backward(total))
        return total.detach(), error.detach(), taken.detach()

    def _loss(self, batch: Minibatches, taken: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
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
