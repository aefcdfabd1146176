"""Checks one stored episode against stock Gymnasium and the model, in a worker process."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from evalsvc.analysis.states import analyse
from evalsvc.envs.make import make_stock_game
from evalsvc.rollout.pool import Rollout
from evalsvc.rollout.replay import Replay
from evalsvc.runtime.calls import finish
from evalsvc.spec.episode import AnalysedEpisode, Episode, Flags
from evalsvc.spec.results.run import EpisodeSummary, Run
from evalsvc.spec.signature import Arrays, only_allowed, preferences, stack
from evalsvc.system.user_code import Code

if TYPE_CHECKING:
    from evalsvc.rollout.worker import Worker

OUTPUTS = ("q", "policy", "value", "intrinsic_q")
COLUMNS = (
    *("action", "reward", *OUTPUTS, "intrinsic_reward"),
    *("life_lost", "mc_return", "stalled", "in_gap", "mask"),
)
STATES_AN_EPISODE = 32
PLAY_THEIR_BEST = ("q", "actor_critic", "function", "ngu", "search")
"""Any other kind of agent is checked by playing it again."""
OTHER_ENGINE_TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "int8": 1e-1}
"""As a share of the largest Q."""


class Mismatch(Exception):
    """The evidence says one thing and the check found another."""


def expect(what: str, recorded: object, found: object, source: str) -> None:
    numbers = isinstance(recorded, float) and isinstance(found, float)
    if not (math.isclose(recorded, found, abs_tol=1e-9) if numbers else recorded == found):  # type: ignore[arg-type]
        raise Mismatch(f"{what} is {recorded}, but {source} {found}.")


def place(episode: EpisodeSummary) -> str:
    return f"Episode {episode.episode} (seed {episode.seed})"


def follows_from_outputs(run: Run) -> bool:
    """Whether a replay alone shows that the actions were the model's."""
    protocol, search = run.protocol, run.model.search
    if run.model.kind not in PLAY_THEIR_BEST:
        return False
    if search and search.rule == "gumbel" and protocol.simulations:
        return False  # it plays the best of the most visited, which need not be the likeliest
    if run.training.beta:
        return False  # the intrinsic Q may have a say
    return not (protocol.epsilon or protocol.risk or protocol.sample)


_stock_game = lru_cache(1)(make_stock_game)


@dataclass(frozen=True, slots=True)
class EpisodeCheck:
    run: Run
    env_factory: Code | None
    rollout: Rollout | None
    """None where the outputs cannot be checked."""
    same_bits: bool

    def __call__(
        self, episode: EpisodeSummary, rows: Arrays, worker: "Worker"
    ) -> AnalysedEpisode | Mismatch:
        run = self.run
        try:
            if "q" not in rows and "policy" not in rows:
                raise Mismatch("its states have neither Q nor a policy.")
            replay = Replay(
                _stock_game(run.protocol, self.env_factory), episode.seed, rows["action"]
            )
            steps: Iterator[tuple[int, Arrays]] = ((step, {}) for step in replay)
            if self.rollout:
                steps = replay.inputs(self.rollout.policy, worker.model(self.rollout))
            seen, repeated = _replay(replay, steps, run, episode, rows)
            if self.rollout:
                policy, inputs = self.rollout.policy, stack(list(seen.values()))
                states = [policy.begin(episode.seed) for _ in seen]
                _, outputs = finish(policy.decide(worker.model(self.rollout), inputs, states))
                _check_outputs(run, self.same_bits, list(seen), rows, outputs)
            return _analysed(run, episode, rows, repeated)
        except Mismatch as mismatch:
            return Mismatch(f"{place(episode)}: {mismatch}")


def _replay(
    replay: Replay,
    steps: Iterator[tuple[int, Arrays]],
    run: Run,
    episode: EpisodeSummary,
    rows: Arrays,
) -> tuple[dict[int, Arrays], Flags]:
    """What the agent saw at some evenly spaced steps, and which steps repeated an earlier sight."""
    actions, rewards, q = rows["action"], rows["reward"], preferences(rows)
    expect("steps", episode.steps, len(actions), "the stored states number")
    if (
        episode.seed < 0
        or actions.min() < 0
        or actions.max() >= min(q.shape[1], len(run.action_names))
    ):
        raise Mismatch("its seed or one of its actions is not one that the game takes.")
    every, seen = math.ceil(len(actions) / STATES_AN_EPISODE), {}
    first_seen: dict[bytes, int] = {}
    repeated = np.zeros(len(actions), np.bool_)
    chooser = "its Q-values choose" if "q" in rows else "its policy chooses"
    masks = rows.get("mask")
    expect("whether it has masks", masks is not None, run.protocol.action_mask, "its protocol says")
    greedy = only_allowed(q, masks).argmax(axis=1).tolist() if follows_from_outputs(run) else None
    for step, inputs in steps:
        if step:
            expect(
                f"the reward at step {step - 1}",
                rewards[step - 1],
                replay.rewards[-1],
                "the game gives",
            )
        if masks is not None and not np.array_equal(masks[step], allowed := replay.game.mask()):  # type: ignore[arg-type]
            raise Mismatch(f"the mask at step {step} is {masks[step]}, but play gives {allowed}.")
        if greedy:
            wanted = replay.game.executed(greedy[step])
            expect(f"the action at step {step}", actions[step], wanted, chooser)
        if step % every == 0:
            seen[step] = {name: array.copy() for name, array in inputs.items()}
        repeated[step] = first_seen.setdefault(replay.key, step) != step
    expect("steps", episode.steps, len(replay.rewards), "the game ends after")
    expect("the last reward", rewards[-1], replay.rewards[-1], "the game gives")
    expect("end_reason", episode.end_reason, replay.end_reason, "the game gives")
    figures = replay.game.figures()
    for key, value in episode.info.items():
        expect(f"info[{key!r}]", value, figures.get(key), "the game gives")
    expect("score", episode.score, np.sum(replay.rewards), "the game gives")
    expect("trace_sha256", episode.trace_sha256, replay.trace_sha256, "the frames hash to")
    return seen, repeated


def _check_outputs(run: Run, same: bool, steps: list[int], rows: Arrays, outputs: Arrays) -> None:
    for name in OUTPUTS:
        is_stored = name in rows and not np.isnan(rows[name]).all()
        expect(f"whether it has {name}", is_stored, name in outputs, "the model says")
        if not is_stored:
            continue
        stored, found = rows[name][steps].reshape(len(steps), -1), outputs[name]
        allowed = 0 if same else OTHER_ENGINE_TOLERANCE[run.model.precision] * np.abs(found).max()
        for step, ours, theirs in zip(steps, stored, found, strict=True):
            if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= allowed:
                raise Mismatch(f"{name} at step {step} is {ours}, but the model gives {theirs}.")


def _analysed(run: Run, summary: EpisodeSummary, rows: Arrays, repeated: Flags) -> AnalysedEpisode:
    """The columns that make the gap, once the stored ones are seen to follow from the rest."""
    episode = Episode(
        seed=summary.seed,
        end_reason=summary.end_reason,
        trace_sha256=summary.trace_sha256,
        actions=rows["action"],
        rewards=rows["reward"],
        life_lost=rows["life_lost"],
        repeated=repeated,
        q=rows.get("q"),
        policy=rows.get("policy"),
        value=rows["value"],
        mask=rows.get("mask"),
        intrinsic_q=rows.get("intrinsic_q"),
        intrinsic_reward=rows.get("intrinsic_reward"),
    )
    analysed = analyse(summary.episode, episode, run.training, run.model.head, summary.tail_return)
    for name in ("mc_return", "stalled", "in_gap"):
        stored, found = rows[name], getattr(analysed, name)
        for step in np.flatnonzero(~np.isclose(stored, found, equal_nan=True))[:1]:
            raise Mismatch(
                f"{name} at step {step} is {stored[step]}, but play gives {found[step]}."
            )
    return analysed
