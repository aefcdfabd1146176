"""An episode in play: its game, its policy's state, and all that has happened so far."""

import math

import numpy as np

from evalsvc.envs.data_files import BY_AGENTS, BY_ENVS
from evalsvc.envs.game import Game, episode_fault
from evalsvc.rollout.pool import Rollout
from evalsvc.rollout.trace import Trace, end_reason
from evalsvc.spec.episode import Episode, Flags, Floats, SampledStates
from evalsvc.spec.signature import Arrays, rows_within, stack
from evalsvc.system.errors import BadInput

MAX_SAMPLES, SAMPLE_BYTES = 24, 2 << 20
Decision = tuple[int, bytes, bytes]
"""The best action; the recorded outputs as float32 bytes; the distributions likewise, or empty."""
Layout = dict[str, tuple[int, ...]]
"""The shape of each recorded output, in their order in a decision."""


class LiveEpisode:
    def __init__(self, rollout: Rollout, game: Game, seed: int) -> None:
        self.game, self.seed, self._rollout, self._policy = game, seed, rollout, rollout.policy
        self._actions = rollout.signature.actions
        self._masked = rollout.protocol.action_mask
        self._reads_mask = self._masked or rollout.checks_mask
        self.state = self._policy.begin(seed)
        self.state.as_given = game.as_given
        self.over = self._terminated = False
        self.steps: list[tuple[bytes, int, float, bool, bytes, bytes]] = []
        self._trace = Trace()
        self._samples: list[Arrays] = []
        self._sample_every = 1
        pair_bytes = 2 * rollout.signature.state_bytes
        self._most_samples = 2 * rows_within(SAMPLE_BYTES, pair_bytes, MAX_SAMPLES // 2)
        self._mask: Flags | None = None
        self._masks: list[Flags] = []
        game.reset(seed)
        self.key = self._trace.add(game)
        if self._reads_mask:
            self._read_mask()

    def advance(self, decision: Decision) -> None:
        """Play one step on the policy's decision for the current state."""
        action, values, distribution = decision
        game, policy = self.game, self._policy
        if len(self.steps) % self._sample_every == 0:
            self._keep_sample()
        if self._mask is not None and not self._mask[action]:
            raise self._forbidden(action)
        if not policy.deterministic:
            action = policy.draw(self.state, action, self._mask if self._masked else None)
        action = game.executed(action)
        if distribution and not self._rollout.keep_distributions:
            size = len(distribution) // self._actions
            distribution = distribution[action * size : (action + 1) * size]
        reward, self._terminated, truncated, life_lost = game.step(action)
        self.steps.append((self.key, action, reward, life_lost, values, distribution))
        self.over = self._terminated or truncated
        if not self.over:
            self.key = self._trace.add(game)
            if not policy.stateless:
                policy.observe(self.state, action, reward)
            if self._reads_mask:
                self._read_mask()
        else:  # now, since the game may begin another episode before this one is written
            self._figures = game.figures()

    def finish(self, layout: Layout) -> tuple[Episode, SampledStates]:
        keys, taken, rewards, lives, values, distributions = zip(*self.steps, strict=True)
        steps, ending = len(taken), end_reason(self._terminated)
        repeated = np.zeros(steps, np.bool_)
        if len(set(keys)) < steps:
            first_seen = dict(zip(reversed(keys), reversed(range(steps)), strict=True))
            repeated[:] = True
            repeated[list(first_seen.values())] = False
        table = np.frombuffer(b"".join(values), np.float32).reshape(steps, -1)
        outputs, start = dict[str, Floats](), 0
        for name, shape in layout.items():
            outputs[name] = table[:, start : (start := start + math.prod(shape))]
        value = outputs.get("value")
        outputs["value"] = np.full(steps, np.nan, np.float32) if value is None else value[:, 0]
        if "intrinsic_reward" in outputs:
            outputs["intrinsic_reward"] = outputs["intrinsic_reward"][:, 0]
        if distributions[0]:
            kept = np.frombuffer(b"".join(distributions), np.float32)
            if self._rollout.keep_distributions:
                outputs["distribution"] = whole = kept.reshape(steps, self._actions, -1)
                kept = whole[np.arange(steps), taken]
            outputs["taken_distribution"] = kept.reshape(steps, -1)
        actions, paid = np.array(taken, np.int32), np.array(rewards, np.float64)
        episode = Episode(
            seed=self.seed,
            end_reason=ending,
            trace_sha256=self._trace.sha256(actions, paid, ending),
            actions=actions,
            rewards=paid,
            life_lost=np.array(lives, np.bool_),
            repeated=repeated,
            mask=np.array(self._masks) if self._masked else None,
            info=self._figures,
            data_files=BY_ENVS.hashes() if self._rollout.protocol.own_env else {},
            agent_files=BY_AGENTS.hashes() if self._policy.one_at_a_time else {},
            **outputs,
        )
        count = len(self._samples)
        return episode, SampledStates(
            inputs=stack(self._samples),
            seeds=np.full(count, self.seed),
            steps=np.arange(count) * self._sample_every,
        )

    def _keep_sample(self) -> None:
        # Halving as the episode grows keeps them evenly spaced without knowing its length.
        if len(self._samples) == self._most_samples:
            del self._samples[1::2]
            self._sample_every *= 2
        sample = self.game.inputs | self.state.inputs
        sample.pop("noise", None)  # sampled states are judged at the mean weights
        for name, array in sample.items():
            sample[name] = array.copy()
        self._samples.append(sample)

    def _read_mask(self) -> None:
        self._mask = mask = self.game.mask()
        if not self._masked:  # Some give a mask from `step`, but not from `reset`.
            self._reads_mask = mask is not None or not self.steps
            return
        if mask is None or not mask.any():
            what = "gave no action mask" if mask is None else "allowed no action"
            raise episode_fault(what, self.seed, len(self.steps) - 1)
        self.state.inputs["mask"] = mask
        self._masks.append(mask)

    def _forbidden(self, action: int) -> BadInput:
        return BadInput(
            f"At step {len(self.steps)} of the episode with seed {self.seed}, the agent chose "
            f"action {action}, which the environment's mask forbids. Add --action-mask if it was "
            "trained with the mask, or --no-action-mask to let it choose freely."
        )
