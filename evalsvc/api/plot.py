"""The figure of one stored state, and its numbers."""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.distributions import cvar
from evalsvc.analysis.notable import notable_steps
from evalsvc.analysis.saliency import Infer, image_saliency, vector_saliency
from evalsvc.playback.rerun import Rerun
from evalsvc.playback.run import PREDICTED_RETURN, Playback, output_kind
from evalsvc.spec.results.belief import (
    MOMENTS,
    Belief,
    Moment,
    ReturnDistributions,
    Saliency,
    Scene,
    Timeline,
)
from evalsvc.spec.signature import Arrays, take
from evalsvc.store.errors import writing_to
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import DEFAULT_DB, atomic_path
from evalsvc.system.user_code import Code

log = logging.getLogger("evalsvc")
DEFAULT_CVAR_ALPHA = 0.25
# For each moment: which states qualify, how they rank, and what to say if none does.
_SEARCHES: dict[Moment, tuple[str, str, str]] = {
    "action-gap": ("true", "action_gap", "it has no states"),
    "overestimate": ("in_gap", f"{PREDICTED_RETURN} - mc_return", "no realised return is known"),
    "surprise": ("td_error IS NOT NULL", "abs(td_error)", "no TD error is known"),
    "life-lost": ("life_lost", "-episode", "no life is lost"),
}


def plot(
    run: str,
    output: Path | str | None = None,
    *,
    db: Path | str = DEFAULT_DB,
    episode: int | None = None,
    step: int | None = None,
    at: Moment | None = None,
    saliency: bool = False,
    column: bool = False,
    env_factory: Code | None = None,
) -> Belief:
    """Write the figure as .png, .svg or .pdf, or its numbers as .json, and return the numbers.

    Without `step`, the state is the one that `at` describes: by default the largest action gap.
    """
    kind = output_kind(Path(output), "png", "svg", "pdf", "json") if output else None
    if at and step is not None:
        raise BadInput("--step and --at each choose the state. Give one of them.")
    if at and at not in MOMENTS:
        raise BadInput(f"There is no moment {at!r}. Use {', '.join(MOMENTS)}.")
    store = Store(Path(db))
    stored = Playback(store, store.run(run), env_factory)
    if step is None:
        at = at or "action-gap"
        timeline, step = _find(stored, at, episode)
    else:
        timeline = stored.timeline(episode or 0)
    if not 0 <= step < timeline.steps:
        raise BadInput(
            f"Episode {timeline.episode} has no step {step}. "
            f"Give --step from 0 to {timeline.steps - 1}."
        )
    rerun, model = stored.rerun(timeline), store.model_path(stored.run.model.sha256)
    with rerun.scene(step) as scenes:
        if kind in ("png", "svg", "pdf"):  # loaded while the episode replays
            from evalsvc.report.state_figure import state_figure
        scene = next(scenes)
        infer = cache(lambda: _at_state(model, rerun, step))
        distributions = _distributions(stored, model, timeline.episode, step, scene, infer)
        belief = _belief(stored, timeline, step, at, scene, distributions)
        if kind in ("png", "svg", "pdf"):
            heat = _saliency(infer(), scene, rerun) if saliency else None
            if _channels_last(scene.observation):
                scene = Scene(scene.frame, np.moveaxis(scene.observation, 2, 0))
            content = state_figure(stored.run, timeline, belief, scene, heat, kind, column)
        else:
            content = belief.model_dump_json(indent=2).encode()
        next(scenes, None)  # to the end, where the hash is checked
    if output:
        with writing_to(Path(output)), atomic_path(Path(output), durable=False) as partial:
            partial.write_bytes(content)
    return belief


def _find(stored: Playback, at: Moment, episode: int | None) -> tuple[Timeline, int]:
    qualifies, rank, otherwise = _SEARCHES[at]
    where = "this run" if episode is None else f"episode {episode}"
    if episode is None:
        best = stored.rows(
            f"SELECT episode FROM run_states WHERE {qualifies} ORDER BY {rank} DESC, 1 LIMIT 1"
        )
        episode = best[0][0] if best else 0
    timeline = stored.timeline(episode)
    if steps := notable_steps(timeline)[at]:
        return timeline, steps[0]
    reason = "" if at == "life-lost" else f"{stored.run.gap.null_reason or ''} "
    raise BadInput(
        f"--at {at} finds no state, because in {where} {otherwise}. "
        f"{reason}Or choose the state with --step."
    )


def _at_state(path: Path, rerun: Rerun, step: int) -> Infer:
    """The model as a function of the observation, with its other inputs as they were at `step`."""
    from evalsvc.playback.kept_model import KeptModel  # most figures need no ONNX Runtime

    model = KeptModel(path, rerun.run.protocol)
    has_others = rerun.run.model.recurrent or rerun.run.protocol.action_mask
    others = model.inputs_at(rerun.replay(), step) if has_others else {}

    def infer(observations: NDArray[Any]) -> Arrays:
        repeated = take(others, np.zeros(len(observations), np.intp))
        return model.infer(repeated | {"observation": observations})

    return infer


def _channels_last(observation: NDArray[Any]) -> bool:
    return observation.ndim == 3 and observation.shape[2] < observation.shape[0]


def _saliency(infer: Infer, scene: Scene, rerun: Rerun) -> Saliency:
    observation = scene.observation
    if observation.ndim == 0:
        raise BadInput(
            "This observation is one index, with no parts to hide. Leave out --saliency."
        )
    if observation.ndim != 3:
        return vector_saliency(infer, observation, rerun.mean_observation(), scene.features)
    if not _channels_last(observation):
        return image_saliency(infer, observation)
    return image_saliency(
        lambda images: infer(np.moveaxis(images, 1, 3)), np.moveaxis(observation, 2, 0)
    )


def _distributions(
    stored: Playback,
    model: Path,
    episode: int,
    step: int,
    scene: Scene,
    infer: Callable[[], Infer],
) -> ReturnDistributions | None:
    head, protocol = stored.run.model.head, stored.run.protocol
    if not (head.support or head.taus):
        return None
    [(kept,)] = stored.rows(
        "SELECT distribution FROM run_states WHERE episode = $episode AND step = $step",
        episode=episode,
        step=step,
    )
    if kept is None and (protocol.noisy or not model.is_file()):
        log.warning("This state's distributions were not kept. Evaluate with --distributions.")
        return None
    found = kept or infer()(scene.observation[None])["distribution"][0]
    values = np.array(found, np.float32)
    alpha = protocol.cvar_alpha or DEFAULT_CVAR_ALPHA
    return ReturnDistributions(
        kind="categorical" if head.support else "quantile",
        levels=head.support or head.taus,
        values=values.tolist(),
        cvar_alpha=alpha,
        cvar=cvar(values, head, alpha).tolist(),
    )


def _belief(
    stored: Playback,
    timeline: Timeline,
    step: int,
    at: Moment | None,
    scene: Scene,
    distributions: ReturnDistributions | None,
) -> Belief:
    q, advantage, raw, policy = (
        None if column is None else column[step].tolist()
        for column in (timeline.q, timeline.advantage, timeline.raw_advantage, timeline.policy)
    )
    value, realised, rebuild_error = float(timeline.value[step]), timeline.mc_return[step], None
    if q and advantage:
        # A run does not record its centring, so Q is rebuilt by the one that the raw stream fits.
        centres = (np.mean(raw), max(raw), 0) if raw else (0,)
        rebuilt = (value + np.subtract(raw or advantage, centre) for centre in centres)
        rebuild_error = min(np.abs(one - q).max() for one in rebuilt)
    return Belief(
        run_id=stored.run.run_id,
        episode=timeline.episode,
        step=step,
        chosen_as=at and MOMENTS[at],
        action_names=stored.run.action_names,
        action=int(timeline.action[step]),
        greedy_action=int(timeline.greedy_actions[step]),
        reward=timeline.reward[step],
        mc_return=None if np.isnan(realised) else realised,
        value=None if np.isnan(value) else value,
        value_derived=stored.run.model.value_derived,
        raw_advantage=raw,
        advantage=advantage,
        q=q,
        policy=policy,
        mask=None if timeline.mask is None else timeline.mask[step].tolist(),
        rebuild_error=rebuild_error,
        observation=None if scene.observation.ndim == 3 else scene.observation.ravel().tolist(),
        distributions=distributions,
    )
