"""One gradient update on a batch of sequences, for every combination of parts."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from evalsvc_trainer.cuda import upload
from evalsvc_trainer.dqn.losses import only_allowed
from evalsvc_trainer.dqn.priorities import Doubles
from evalsvc_trainer.optimiser import FusedAdam
from evalsvc_trainer.r2d2 import returns
from evalsvc_trainer.r2d2.architecture import build_network
from evalsvc_trainer.r2d2.replay import Sequences
from evalsvc_trainer.r2d2.settings import RecurrentSettings
from torch import Tensor, nn
from torch.nn import functional as F

from evalsvc.networks.q_network import QNetwork, unrescaled
from evalsvc.networks.recurrent import Inputs, NguModule, SequenceNetwork
from evalsvc.spec.network import Network, Observation
from evalsvc.spec.ngu import EMBEDDING_SIZE, NguNetwork
from evalsvc.spec.signature import Arrays

TARGET_EPSILON = 0.01
"""Of the policy whose value Retrace estimates."""
CLASSIFIER_UNITS = 128


def network_inputs(rows: Arrays, device: torch.device) -> Inputs:
    inputs = {name: upload(array, device) for name, array in rows.items() if name != "memory"}
    rewards = ("previous_reward", "previous_intrinsic_reward")
    return inputs | {name: inputs[name][..., None] for name in rewards}


def best_actions(network: SequenceNetwork, outputs: Tensor, inputs: Inputs) -> Tensor:
    """[T, B], among those allowed."""
    return only_allowed(network.mixed(outputs, inputs["arm"]), inputs["mask"]).argmax(dim=2)


class SequenceLearner:
    def __init__(self, settings: RecurrentSettings, spec: Network, device: torch.device) -> None:
        self._settings, self._device = settings, device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.online, self.target = (build_network(spec).to(device) for _ in range(2))
            # It tells the action from two embeddings, so they keep what the agent can control.
            self._classifier = nn.Sequential(
                nn.Linear(2 * EMBEDDING_SIZE, CLASSIFIER_UNITS),
                nn.ReLU(),
                nn.Linear(CLASSIFIER_UNITS, spec.actions),
            ).to(device)
        self.copy_target()
        arms = spec.arms if isinstance(spec, NguNetwork) else (settings,)
        self._gammas = torch.tensor([arm.gamma for arm in arms], device=device)
        # Each Q network's gradient is clipped alone, and Adam keeps every weight's moments apart.
        self._q_weights = [
            [*one.torso.parameters(), *one.q_stream.parameters(), *one.value_stream.parameters()]
            for one in self.online.modules()
            if isinstance(one, SequenceNetwork)
        ]
        novelty = [
            weight
            for name, weight in self.online.named_parameters()
            if name.startswith(("embedder.", "rnd_predictor."))
        ]
        self._optimiser = FusedAdam(chain(*self._q_weights), settings.adam_epsilon)
        self._novelty_optimiser = FusedAdam(
            chain(novelty, self._classifier.parameters()), settings.adam_epsilon
        )

    def copy_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())

    def scale_inputs(self, observation: Observation) -> None:
        for module in (*self.online.modules(), *self.target.modules()):
            if isinstance(module, QNetwork):
                module.spec = module.spec.model_copy(update={"observation": observation})

    def update(
        self, batch: Sequences, weights: Doubles, learning_rate: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the mean Q, and each sequence's priority. `weights` are importance weights."""
        settings, online, length = self._settings, self.online, self._settings.sequence_length
        rows, valid = network_inputs(batch.rows, self._device), upload(batch.valid, self._device)
        early = {name: tensor[: batch.burn_in] for name, tensor in rows.items()}
        inputs = {name: tensor[batch.burn_in :] for name, tensor in rows.items()}
        memory = upload(batch.memory, self._device)

        def outputs_of(network: SequenceNetwork) -> Tensor:
            start = memory
            if batch.burn_in:  # a sequence that opens its episode has nothing to burn in
                with torch.no_grad():
                    start = network.unroll(early, memory)[1] * (inputs["age"][0, :, None] > 0)
            return network.unroll(inputs, start)[0]

        outputs = outputs_of(online)
        with torch.no_grad():
            targets = self.targets(inputs, valid, outputs, outputs_of(self.target))[:, :length]
        valid = valid[:length]
        taken = _of_action(outputs[:, : len(valid)], inputs["previous_action"][1 : length + 1])
        losses = (F.huber_loss if settings.loss == "huber" else F.mse_loss)(
            taken, targets, reduction="none"
        )
        share = valid * upload(weights.astype(np.float32), self._device) / valid.sum()
        loss = (losses * share).sum()

        (loss + self._novelty_loss(inputs, batch.valid[:length], weights)).backward()  # type: ignore[no-untyped-call]
        for own in self._q_weights:
            nn.utils.clip_grad_norm_(own, settings.max_grad_norm, foreach=True)
        self._optimiser.step(learning_rate)
        self._novelty_optimiser.step(settings.novelty_learning_rate)
        with torch.no_grad():
            error = online.mixed((targets - taken)[..., None], inputs["arm"][:1])[..., 0]
            mean_q = (self._in_reward(taken[0]) * valid).sum() / valid.sum()
        return loss.detach(), mean_q, returns.sequence_priority(error, valid, settings.priority_mix)

    def targets(self, inputs: Inputs, valid: Tensor, online: Tensor, target: Tensor) -> Tensor:
        """[networks, T, B], from both nets' outputs [networks, T + 1, B, A], and in their units."""
        settings, arm, action = self._settings, inputs["arm"], inputs["previous_action"][1:]
        best = best_actions(self.online, online if settings.double else target, inputs)
        q = self._in_reward(target)
        # The functions take time first, so the networks go second.
        value, valid = _of_action(q, best).transpose(0, 1), valid[:, None]
        discount = (self._gammas[arm[1:]] * ~inputs["terminal"][1:])[:, None]
        reward = self._rewards(inputs)
        if settings.retrace:
            allowed = inputs["mask"].sum(dim=2)
            at_random = (q * inputs["mask"]).sum(dim=3) / allowed
            value = value.lerp(at_random.transpose(0, 1), TARGET_EPSILON)
            chance = TARGET_EPSILON / allowed[:-1] + (1 - TARGET_EPSILON) * (action == best[:-1])
            ratio = (chance / inputs["probability"][1:]).clamp(max=1)
            taken = _of_action(q[:, :-1], action).transpose(0, 1)
            trace = settings.retrace_lambda * ratio[:, None]
            found = returns.retrace_returns(reward, discount, value, taken, trace, valid)
        else:
            found = returns.n_step_returns(reward, discount, value, valid, settings.n_step)
        return (returns.rescaled(found) if settings.value_rescaling else found).transpose(0, 1)

    def state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._saved().items()} | {
            "observation": self.online.spec.observation.model_dump(mode="json")
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self._saved().items():
            part.load_state_dict(state[name])
        self.scale_inputs(Observation.model_validate(state["observation"]))

    def _saved(self) -> dict[str, nn.Module]:
        return {
            "online": self.online,
            "target": self.target,
            "classifier": self._classifier,
            "optimiser": self._optimiser,
            "novelty_optimiser": self._novelty_optimiser,
        }

    def _in_reward(self, outputs: Tensor) -> Tensor:
        if self._settings.value_rescaling:
            return unrescaled(outputs, returns.RESCALING_EPS)
        return outputs

    def _rewards(self, inputs: Inputs) -> Tensor:
        """[T, networks, B]"""
        reward, intrinsic = (
            inputs[name][1:, :, 0] for name in ("previous_reward", "previous_intrinsic_reward")
        )
        if self._settings.reward_clip:
            reward = reward.clamp(-1, 1)
        if self._settings.separate_intrinsic:
            return torch.stack([reward, intrinsic], dim=1)
        if isinstance(self.online, NguModule):
            reward = reward + self.online.betas[inputs["arm"][1:]] * intrinsic
        return reward[:, None]

    def _novelty_loss(self, inputs: Inputs, valid: np.ndarray, weights: Doubles) -> Tensor | float:
        settings, network = self._settings, self.online
        if not isinstance(network, NguModule):
            return 0.0
        late = np.arange(len(valid))[:, None] >= valid.sum(axis=0) - settings.novelty_steps
        step, sequence = (upload(index.copy(), self._device) for index in np.nonzero(valid & late))
        before = inputs["observation"][step, sequence]
        # Unweighted, RND would soon learn the rare states that priorities favour.
        share = upload(weights.astype(np.float32), self._device)[sequence]
        loss = network.rnd_error(before) @ share / share.sum() if settings.rnd else 0.0
        if settings.episodic:
            after = inputs["observation"][step + 1, sequence]
            pairs = torch.cat(network.embedder(torch.cat([before, after])).chunk(2), dim=1)
            action = inputs["previous_action"][step + 1, sequence]
            loss = loss + F.cross_entropy(self._classifier(pairs), action)
        return loss


def _of_action(outputs: Tensor, action: Tensor) -> Tensor:
    """[networks, T, B], from `outputs` [networks, T, B, A] and `action` [T, B]."""
    return outputs.gather(3, action[None, ..., None].expand(len(outputs), -1, -1, 1))[..., 0]
