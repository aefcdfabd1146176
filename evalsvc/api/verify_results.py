"""Checks that a run's figures follow from its episodes, and its episodes from the game."""

import math

import numpy as np

from evalsvc.analysis.gap import GapTally
from evalsvc.analysis.score import summarise_scores
from evalsvc.analysis.states import analyse
from evalsvc.api.evaluator import Evaluator
from evalsvc.api.sides import SavedRun
from evalsvc.api.subject import Playable
from evalsvc.envs.game import Game
from evalsvc.envs.make import make_stock_game
from evalsvc.rollout.replay import Replay
from evalsvc.spec.episode import AnalysedEpisode, Episode, Flags
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.run import EpisodeSummary, Run
from evalsvc.store.evidence import checked_states_file, read_evidence
from evalsvc.store.states import Arrays

STATES_AN_EPISODE = 32
OTHER_ENGINE_TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "int8": 1e-1}
"""As a share of the largest Q."""


class Mismatch(Exception):
    """The evidence says one thing and the check found another."""


class Skipped(Exception):
    """What the check needs is not at hand."""


def _expect(what: str, recorded: object, found: object, source: str) -> None:
    numbers = isinstance(recorded, float) and isinstance(found, float)
    if not (math.isclose(recorded, found, abs_tol=1e-9) if numbers else recorded == found):  # type: ignore[arg-type]
        raise Mismatch(f"{what} is {recorded}, but {source} {found}.")


def check_summary(run: Run) -> str:
    _expect("protocol_id", run.protocol_id, run.protocol.protocol_id, "the protocol hashes to")
    if not run.episodes:
        raise Mismatch("The run lists no episode.")
    firsts: dict[str, int] = {}
    for number, episode in enumerate(run.episodes):
        first = firsts.setdefault(episode.trace_sha256, number)
        recorded = (episode.episode, episode.duplicate_of)
        found = (number, None if first == number else first)
        _expect("(episode, duplicate_of)", recorded, found, "the list gives")
    _expect("steps", run.steps, sum(one.steps for one in run.episodes), "the episodes give")
    game = run.protocol.atari.game if run.protocol.atari else None
    for name, figure in summarise_scores(run.episodes, game):
        _expect(f"score.{name}", getattr(run.score, name), figure, "the episodes give")
    return "The protocol's hash and the score follow from the settings and the episodes."


def check_tables(saved: SavedRun) -> str:
    """What SQL shows of a stored run, and the evidence files that were written with it."""
    run, found = saved.run, saved.store.find(saved.run.run_id, "evaluation")
    if found.evidence_file.is_file():
        if read_evidence(found.evidence_file) != run:
            raise Mismatch(f"{found.evidence_file} differs from the stored run.")
        if found.evidence_file.with_suffix(".parquet").is_file():
            checked_states_file(found.evidence_file, run)
    if found.waiting_states:
        raise Skipped("The store is locked, and has yet to take this run in.")
    figures = {"score_mean": run.score.mean, "overestimation_gap": run.gap.mean}
    figures |= {"score_ci_low": run.score.ci_low, "score_ci_high": run.score.ci_high}
    figures |= {"max_abs_error": run.parity.max_abs_error, "steps": run.steps}
    names = ("episode", "seed", "score", "steps", "end_reason", "trace_sha256")
    episodes = [episode.model_dump(include=set(names)) for episode in run.episodes]
    for table, expected in (("runs", [figures]), ("episodes", episodes)):
        query = f"SELECT {', '.join(expected[0])} FROM {table} WHERE run_id = $run ORDER BY ALL"
        rows = saved.store.query(query, {"run": run.run_id}).rows
        _expect(f"The number of rows in {table}", len(rows), len(expected), "the record has")
        for number, (row, recorded) in enumerate(zip(rows, expected, strict=True)):
            for value, (name, wanted) in zip(row, recorded.items(), strict=True):
                _expect(f"{table}.{name} in row {number}", value, wanted, "the record has")
    return "The store's rows and evidence files agree with the record."


def check_replay(saved: SavedRun, evaluator: Evaluator, player: Playable | None) -> str:
    run, replayed, tally = saved.run, 0, GapTally(saved.run.training)
    game = make_stock_game(run.protocol, evaluator.options.env_factory)
    if run.protocol.noisy:
        player = None  # its Q-values held noise that `infer` does not draw
    for number, rows in saved.states():
        episode = run.episodes[number]
        try:
            seen, repeated = _replay(game, run, episode, rows)
            if player:
                outputs = evaluator.infer(player, np.stack(list(seen.values())))
                _check_q(run, player, list(seen), rows, outputs)
            tally.add(_analysed(run, episode, rows, repeated))
        except Mismatch as mismatch:
            raise Mismatch(f"{_place(episode)}: {mismatch}") from None
        replayed += 1
    _expect("The number of episodes", len(run.episodes), replayed, "there are states for")
    gap = tally.result(np.array([episode.duplicate_of is None for episode in run.episodes]))
    for name in ("mean", "ci_low", "ci_high", "coverage", "mean_q", "mean_return"):
        _expect(f"gap.{name}", getattr(run.gap, name), getattr(gap, name), "the states give")
    q = "the model gives the stored Q" if player else "Q was not checked against the model"
    return (
        f"Stock Gymnasium gives the same frames, rewards and endings in {replayed:,} episodes of "
        f"{run.steps:,} steps in all; {q}."
    )


def follows_from_q(protocol: Protocol) -> bool:
    """Whether a replay alone shows that the actions were the model's."""
    return not (protocol.epsilon or protocol.risk or protocol.noisy)


def check_actions(run: Run, evaluator: Evaluator, player: Playable | None) -> str:
    """Any actions at all replay faithfully, so the model has to choose them again."""
    if player is None or not _played_it(player, run):
        raise Skipped("That needs the model, on the hardware and versions that played the run.")
    again = evaluator.episodes(player, [episode.seed for episode in run.episodes])
    for episode, played in zip(run.episodes, again, strict=True):
        what = f"{_place(episode)}: trace_sha256"
        _expect(what, episode.trace_sha256, played.trace_sha256, "the model plays")
    return "The model plays the same episodes again."


def _place(episode: EpisodeSummary) -> str:
    return f"Episode {episode.episode} (seed {episode.seed})"


def _played_it(player: Playable, run: Run) -> bool:
    return player.engine == run.engine and player.model.sha256 == run.model.sha256


def _replay(
    game: Game, run: Run, episode: EpisodeSummary, rows: Arrays
) -> tuple[dict[int, np.ndarray], Flags]:
    """What the agent saw at some evenly spaced steps, and which steps repeated an earlier sight."""
    actions, rewards, q = rows["action"], rows["reward"], rows["q"]
    _expect("steps", episode.steps, len(actions), "the stored states number")
    if (
        episode.seed < 0
        or actions.min() < 0
        or actions.max() >= min(q.shape[1], len(run.action_names))
    ):
        raise Mismatch("its seed or one of its actions is not one that the game takes.")
    every, seen = math.ceil(len(actions) / STATES_AN_EPISODE), {}
    first_seen: dict[bytes, int] = {}
    repeated = np.zeros(len(actions), np.bool_)
    greedy = None if run.protocol.epsilon or run.protocol.risk else q.argmax(axis=1).tolist()
    replay = Replay(game, episode.seed, actions)
    for step in replay:
        if step:
            _expect(
                f"the reward at step {step - 1}",
                rewards[step - 1],
                replay.rewards[-1],
                "the game gives",
            )
        if greedy:
            wanted = game.executed(greedy[step])
            _expect(f"the action at step {step}", actions[step], wanted, "its Q-values choose")
        if step % every == 0:
            seen[step] = game.observation.copy()
        repeated[step] = first_seen.setdefault(game.fingerprint(), step) != step
    _expect("steps", episode.steps, len(replay.rewards), "the game ends after")
    _expect("the last reward", rewards[-1], replay.rewards[-1], "the game gives")
    _expect("end_reason", episode.end_reason, replay.end_reason, "the game gives")
    _expect("score", episode.score, np.sum(replay.rewards), "the game gives")
    _expect("trace_sha256", episode.trace_sha256, replay.trace_sha256, "the frames hash to")
    return seen, repeated


def _check_q(run: Run, player: Playable, steps: list[int], rows: Arrays, outputs: Arrays) -> None:
    same = _played_it(player, run)
    for name in ("q", "value"):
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
        q=rows["q"],
        value=rows["value"],
    )
    analysed = analyse(summary.episode, episode, run.training, run.model.head)
    for name in ("mc_return", "stalled", "in_gap"):
        stored, found = rows[name], getattr(analysed, name)
        for step in np.flatnonzero(~np.isclose(stored, found, equal_nan=True))[:1]:
            raise Mismatch(
                f"{name} at step {step} is {stored[step]}, but play gives {found[step]}."
            )
    return analysed
