"""One round of MuZero: play by search, search stored states again, and learn."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from evalsvc_trainer.dqn import hardware
from evalsvc_trainer.episodes import TrainingEpisode, draw_seed
from evalsvc_trainer.games import Games, open_games
from evalsvc_trainer.method import Round, next_multiple, round_generators
from evalsvc_trainer.muzero.loss import Targets, unrolled_loss
from evalsvc_trainer.muzero.replay import PLAYED, TERMINAL, GameReplay, Slots
from evalsvc_trainer.muzero.settings import MuZeroSettings
from evalsvc_trainer.optimiser import FusedAdam
from numpy.typing import NDArray
from torch import Tensor

from evalsvc.export.muzero import MuZeroWriter
from evalsvc.networks.muzero import MuZeroModule
from evalsvc.runtime.calls import finish
from evalsvc.runtime.session import cpu_session
from evalsvc.search.run import SearchResult, search
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.muzero import MuZeroWeights
from evalsvc.spec.network import Observation
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import Arrays, Port

HOST = torch.device("cpu")
REANALYSED_AT_ONCE = 512
SMALLEST_SPREAD = 0.1
"""Random play hardly moves some entries that good play moves far."""


@contextmanager
def muzero_method(
    settings: MuZeroSettings, protocol: Protocol, info: EnvInfo, device: str
) -> Iterator["MuZero"]:
    with (
        open_games(protocol, settings.games, 0, settings.step_timeout) as games,
        hardware.tuned_torch(settings.threads),
    ):
        yield MuZero(settings, info, torch.device(device), games)


class MuZero:
    def __init__(
        self, settings: MuZeroSettings, info: EnvInfo, device: torch.device, games: Games
    ) -> None:
        self.settings, self._device, self._games = settings, device, games
        spec = settings.network(info.observation, len(info.action_names))
        [rng] = round_generators(settings.seed, -1, 1)
        # A step can take two slots, since an episode's last state has one too.
        slots = min(settings.replay_size, 2 * (settings.steps + 2 * settings.games))
        hardware.replay_device(
            slots * Port(spec.observation.shape, spec.observation.dtype).size_bytes, HOST
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(draw_seed(rng))
            self.module = MuZeroModule(spec)
        for part in ("reward", "policy", "value"):  # so that the first searches see no false gain
            for weights in getattr(self.module, part)[-1].parameters():
                torch.nn.init.zeros_(weights)
        self._target = deepcopy(self.module.to(device)).requires_grad_(False)
        self._optimiser = FusedAdam(self.module.parameters(), 1e-8, settings.weight_decay)
        self.replay = GameReplay(slots, settings.games, spec.observation, spec.actions)
        self._restart(range(settings.games), rng)
        self._read_masks(range(settings.games))

    def play_round(self, start: int, limit: int) -> Round:
        settings = self.settings
        end = min(next_multiple(start, settings.round_steps), limit)
        end = min(end, settings.warmup) if start < settings.warmup else end
        playing, learning = round_generators(settings.seed, start, 2)
        if end > settings.warmup:
            self._freeze()
        scores = []
        for step in range(start, end, settings.games):
            turns = np.arange(step, min(step + settings.games, end)) % settings.games
            scores += self._play(turns, step, playing)
        if end == settings.warmup:
            self._standardise_observations()
        updates, sums = settings.updates_by(end) - settings.updates_by(start), np.zeros(2)
        if end > settings.warmup:
            played = self.replay.played()
            self._reanalyse(played, round(settings.reanalyse * (end - start)), learning)
            for _ in range(updates):
                sums += self._gradients(learning.choice(played, settings.batch_size), learning)
                self._optimiser.step(settings.learning_rate_at(start))
        loss, value = sums.tolist()
        return Round(
            end=end, scores=scores, updates=updates, loss_sum=loss, q_sum=value, epsilon=None
        )

    def weights(self) -> MuZeroWeights:
        return self.module.to_weights()

    def state(self) -> dict[str, Any]:
        episodes = self._games(TrainingEpisode.state, dict.fromkeys(range(self.settings.games), ()))
        return {
            "module": self.module.state_dict(),
            "observation": self.module.spec.observation.model_dump(mode="json"),
            "optimiser": self._optimiser.state_dict(),
            "replay": self.replay.state(),
            "games": [state for state, _ in episodes.values()],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["module"])
        self._scale_by(Observation.model_validate(state["observation"]))
        self._optimiser.load_state_dict(state["optimiser"])
        self.replay.restore(state["replay"])
        self._games(TrainingEpisode.restore, {n: (one,) for n, one in enumerate(state["games"])})

    def _play(self, turns: NDArray[np.int64], step: int, rng: np.random.Generator) -> list[float]:
        """One step of each of these games. Gives the scores of the episodes that ended."""
        replay, scores, over = self.replay, [], []
        choices, policies, values = self._choose(replay.newest[turns], step, rng)
        arguments = dict(zip(turns.tolist(), zip(choices.tolist()), strict=True))
        replies = self._games(TrainingEpisode.step, arguments)
        for game, policy, value in zip(arguments, policies, values, strict=True):
            (action, reward, terminated, truncated, _, score), observation = replies[game]
            reward = np.clip(reward, -1, 1) if self.settings.reward_clip else reward
            replay.describe(
                game, outcome=PLAYED, action=action, reward=reward, policy=policy, value=value
            )
            replay.move_on(game)
            replay.describe(game, observation=observation)
            if terminated:
                replay.describe(game, outcome=TERMINAL)
            if terminated or truncated:
                scores.append(score)
                over.append(game)
                replay.move_on(game)
        self._restart(over, rng)
        self._read_masks(arguments)
        return scores

    def _restart(self, games: Iterable[int], rng: np.random.Generator) -> None:
        replies = self._games(TrainingEpisode.reset, {n: (draw_seed(rng),) for n in games})
        for game, (_, observation) in replies.items():
            self.replay.describe(game, observation=observation)

    def _read_masks(self, games: Iterable[int]) -> None:
        if self.settings.action_mask:
            for game, (mask, _) in self._games(
                TrainingEpisode.mask, dict.fromkeys(games, ())
            ).items():
                self.replay.describe(game, mask=mask)

    def _choose(self, slots: Slots, step: int, rng: np.random.Generator) -> tuple[Any, Any, Any]:
        """The actions, and the policies and values to store."""
        if step < self.settings.warmup:
            allowed = self.replay.columns["mask"][slots]
            policy, value = allowed / allowed.sum(axis=1)[:, None], np.full(len(slots), np.nan)
            return (allowed + rng.random(allowed.shape)).argmax(axis=1), policy, value
        found = self._search(slots, rng)
        if self.settings.search == "gumbel":  # its noise has already drawn the action
            return found.action, found.policy, found.value
        weights = found.visits ** (1 / self.settings.temperature_at(step))
        drawn = (weights / rng.exponential(size=weights.shape)).argmax(axis=1)
        return drawn, found.policy, found.value

    @torch.no_grad()
    def _search(self, slots: Slots, rng: np.random.Generator) -> SearchResult:
        module, settings = self.module, self.settings
        policy, value = module.heads(latent := module.represent(self._observations(slots)))
        root = {"latent": latent, "policy": policy.softmax(1), "value": module.decoded(value)}

        async def dynamics(step: Arrays) -> Arrays:
            return self._dynamics.run(step)

        return finish(
            search(
                dynamics,
                {name: tensor.cpu().numpy() for name, tensor in root.items()},
                rule=settings.search,
                simulations=settings.simulations,
                gamma=settings.gamma,
                mask=self.replay.columns["mask"][slots],
                noise=rng,
            )
        )

    def _freeze(self) -> None:
        """A round plays and sets its targets by the network that it began with.

        A simulation is many small operations, which cost ONNX Runtime a tenth of torch's time.
        """
        self._target.load_state_dict(self.module.state_dict())
        graph = MuZeroWriter(self.weights()).dynamics().serialize()
        self._dynamics = cpu_session(graph, REANALYSED_AT_ONCE)
        torch.set_flush_denormal(True)  # which a process's first session undoes

    def _reanalyse(self, played: Slots, count: int, rng: np.random.Generator) -> None:
        chosen = rng.choice(played, min(count, len(played)), replace=False)
        for first in range(0, len(chosen), REANALYSED_AT_ONCE):
            slots = chosen[first : first + REANALYSED_AT_ONCE]
            self.replay.columns["policy"][slots] = self._search(slots, rng).policy

    def _gradients(self, starts: Slots, rng: np.random.Generator) -> tuple[float, float]:
        """Sets them, clipped. Gives the loss and the mean value target."""
        settings, tensor = self.settings, self._tensor
        batch = self.replay.stretches(starts, settings.unroll, settings.n_step, settings.gamma, rng)
        policies = self.replay.columns["policy"][batch.states] * batch.played[..., None]
        later = self._values(batch.bootstraps)
        targets = Targets(
            rewards=tensor(batch.rewards),
            values=tensor(batch.returns) + tensor(batch.discounts) * later,
            known=tensor(batch.known),
            policies=tensor(policies),
            latents=self._latents(batch.states[:, 1:]) if settings.consistency_weight else None,
            real=tensor(batch.real[:, 1:]),
        )
        loss = unrolled_loss(
            self.module,
            self._observations(starts),
            tensor(batch.actions),
            targets,
            settings.value_weight,
            settings.consistency_weight,
        )
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(
            self.module.parameters(), settings.max_grad_norm, foreach=True
        )
        return loss.item(), targets.values[:, 0].mean().item()

    def _values(self, slots: Slots) -> Tensor:
        """To bootstrap from: the target network's under reanalysis, else those of the search that
        played. A state at which no search has played takes the network's too."""
        columns, target = self.replay.columns, self._target
        fresh = target.decoded(target.heads(self._latents(slots).flatten(0, 1))[1]).view(
            slots.shape
        )
        if self.settings.reanalyse:
            return fresh
        stored = self._tensor(columns["value"][slots])
        searched = self._tensor(columns["outcome"][slots] == PLAYED) & ~stored.isnan()
        return torch.where(searched, stored, fresh)

    def _latents(self, slots: Slots) -> Tensor:
        return self._target.represent(self._observations(slots.ravel())).view(*slots.shape, -1)

    def _standardise_observations(self) -> None:
        """A vector's entries are scaled by what the warm-up saw, for the rest of the run."""
        spec = self.module.spec.observation
        if len(spec.shape) == 1 and not spec.parts:
            seen = self.replay.columns["observation"][self.replay.played()].astype(float)
            offset, divisor = seen.mean(axis=0), np.maximum(seen.std(axis=0), SMALLEST_SPREAD)
            scales = {"offset": tuple(offset.tolist()), "divisor": tuple(divisor.tolist())}
            self._scale_by(spec.model_copy(update=scales))

    def _scale_by(self, observation: Observation) -> None:
        spec = self.module.spec.model_copy(update={"observation": observation})
        self.module.spec = self._target.spec = spec

    def _observations(self, slots: Slots) -> Tensor:
        return self._tensor(self.replay.columns["observation"][slots])

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device)
