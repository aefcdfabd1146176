"""From an environment object, as a training script holds it, to what can make it again."""

import copy
import io
import pickle
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from evalsvc.envs.gym_game import GymGame
from evalsvc.envs.open_env import step_limit
from evalsvc.envs.protocols import refuse_atari_variant
from evalsvc.envs.registry import is_atari
from evalsvc.envs.whole_game import Env
from evalsvc.system.content_hash import content_hash
from evalsvc.system.errors import BadInput
from evalsvc.system.global_random import keeping_global_generators, seed_global_generators
from evalsvc.system.user_code import running

ONLY_WATCH = {"Monitor", "RecordEpisodeStatistics", "RecordVideo"}
VEC_ONLY_WATCH = {"VecMonitor", "VecCheckNan", "VecVideoRecorder"}
VEC_IN_THE_MODEL = {"VecNormalize", "VecTransposeImage"}
"""The exported model does their work."""
SB3_ATARI = {"AtariWrapper", "NoopResetEnv", "MaxAndSkipEnv", "EpisodicLifeEnv", "FireResetEnv"}
SB3_ATARI |= {"WarpFrame", "ClipRewardEnv", "StickyActionEnv"}
OF_RENDERING = ("render_mode", "metadata", "_ezpickle_args", "_ezpickle_kwargs")
LIMIT = "_max_episode_steps"
DEEPEST_SETTING, TRIAL_STEPS = 8, 1000
ENGINES = ("gymnasium", "ale_py", "Box2D", "pygame", "random")
"""Whose objects hold handles or the spec, and so differ between equal environments."""
USE_A_FACTORY = "Give env_factory=, a function that returns one environment as the agent sees it."


@dataclass(frozen=True, slots=True)
class LiveEnv:
    env_id: str | None
    factory: Callable[[], Env] | None = None
    """Set where the id alone would make another environment."""
    rules: dict[str, Any] = field(default_factory=dict)
    """Atari's, as the keys of a spec."""


class EnvCopy:
    """A factory that gives copies of one environment."""

    def __init__(self, env: Env) -> None:
        self.env = env

    def __call__(self) -> Env:
        return copy.deepcopy(self.env)


def is_live_env(env: object) -> bool:
    return isinstance(env, gym.Env) or hasattr(env, "env_is_wrapped")


@keeping_global_generators()
def read_live_env(env: Any) -> LiveEnv:
    """`env` is a Gymnasium environment or an SB3 `VecEnv`. It is neither reset nor stepped."""
    local, attribute, around = _first_env(env)
    spec: EnvSpec | None = attribute("spec")
    on_atari = spec is not None and _has_sb3_atari_wrappers(spec)
    # The wrappers' names, from the outside in. Another process shows only the first one's limit.
    layers = (env.env_method("__str__", indices=0)[0] if local is None else str(local)).split("<")
    hidden = local is None and layers.count("TimeLimit") > 1
    around_skip = layers[: layers.index("MaxAndSkipEnv")] if "MaxAndSkipEnv" in layers else ()
    if hidden or (on_atari and "TimeLimit" in around_skip):
        raise BadInput(f"evalsvc cannot copy what the added TimeLimit does. {USE_A_FACTORY}")
    if spec and "TimeLimit" in layers:  # The spec is cached, and scripts set the limit by hand.
        limit = attribute(LIMIT) if local is None else step_limit(local)
        spec = replace(spec, max_episode_steps=limit)
    acting = [one for one in around if type(one).__name__ not in VEC_ONLY_WATCH]
    names = [type(one).__name__ for one in acting]
    if unknown := [name for name in names if name not in (*VEC_IN_THE_MODEL, "VecFrameStack")]:
        raise BadInput(f"evalsvc cannot copy what {unknown[0]} does. {USE_A_FACTORY}")
    if spec and on_atari:
        return LiveEnv(spec.id, rules=_atari_rules(spec, attribute))
    single = _single_env(local, spec)
    if local is None and spec:
        make_bare = partial(gym.make, replace(spec, additional_wrappers=()))
        _refuse_lost_settings(make_bare, attribute, remote=True)
    elif local is not None and isinstance(bare := local.unwrapped, EzPickle):
        _refuse_lost_settings(partial(copy.deepcopy, bare), partial(getattr, bare))
    if "VecFrameStack" not in names:
        return single
    stack = acting[at := names.index("VecFrameStack")].stacked_obs
    if names[at + 1 :] or not isinstance(stack.observation_space, gym.spaces.Box):
        what = names[at + 1] if names[at + 1 :] else "a Dict"
        raise BadInput(f"evalsvc cannot copy a VecFrameStack around {what}. {USE_A_FACTORY}")
    make = single.factory or partial(gym.make, gym.spec(single.env_id or ""))
    axis = 0 if stack.channels_first else -1
    return LiveEnv(single.env_id, partial(_stacked, make, stack.n_stack, axis))


def _stacked(make: Callable[[], Env], frames: int, axis: int) -> Env:
    """As `VecFrameStack` does it, with no import of torch."""
    env: Env = gym.wrappers.FrameStackObservation(make(), frames, padding_type="zero")
    space: Any = env.observation_space
    join = partial(np.concatenate, axis=axis)
    joined = gym.spaces.Box(join(space.low), join(space.high), dtype=space.dtype)
    return gym.wrappers.TransformObservation(env, join, joined)


def _single_env(local: Env | None, spec: EnvSpec | None) -> LiveEnv:
    if local is not None:
        fresh = _fresh_copy(local)
        if spec and _is_as_registered(spec) and _same_attributes(fresh, spec):
            return LiveEnv(spec.id)
        return LiveEnv(spec.id if spec else type(local.unwrapped).__name__, EnvCopy(fresh))
    if spec and _is_as_registered(spec):
        return LiveEnv(spec.id)
    kept = [one for one in spec.additional_wrappers if one.name not in ONLY_WATCH] if spec else []
    if spec is None or any(one.kwargs is None for one in kept):
        raise BadInput(f"evalsvc cannot copy an environment from another process. {USE_A_FACTORY}")
    return LiveEnv(spec.id, partial(gym.make, replace(spec, additional_wrappers=tuple(kept))))


def _refuse_lost_settings(
    make: Callable[[], Env], live: Callable[[str], Any], *, remote: bool = False
) -> None:
    """For a copy that is made from its arguments. A setting is an attribute that a reset keeps."""
    with running("Copying the environment", USE_A_FACTORY), make() as made:
        env = made.unwrapped
        env.render_mode = None
        defaults = [name for name in dir(type(env)) if _is_plain(getattr(type(env), name, None))]
        names = [n for n in {*vars(env), *defaults} if n[:2] != "__" and n not in OF_RENDERING]

        def after_a_reset() -> dict[str, str]:
            env.reset(seed=0)
            values = {name: getattr(env, name, None) for name in names}
            return {name: content_hash(one) for name, one in values.items() if _is_plain(one)}

        first = after_a_reset()
        blank = [name for name in names if _held(getattr(env, name, None)) == []]
        env.step(env.action_space.sample())
        # What it changes by itself, such as a count of steps, is no setting.
        usual = dict(first.items() & after_a_reset().items())
        blank = [name for name in blank if not remote and _held(getattr(env, name, None)) == []]
        for name in usual if remote else ():
            _refuse_script_classes(name, getattr(env, name, None))
        theirs = {name: copy.deepcopy(live(name)) for name in sorted(usual)}
        vars(env).update(theirs)
        hashes = {name: content_hash(value) for name, value in theirs.items()}
        kept = hashes.items() & after_a_reset().items()
        lost = [name for name, _ in kept - usual.items()]
        lost += [name for name in blank if _changes_play(make, name, live(name))]
    if lost:
        raise BadInput(
            f"The environment's {min(lost)} was changed after it was made, and evalsvc cannot "
            f"copy that. {USE_A_FACTORY}"
        )


def _changes_play(make: Callable[[], Env], name: str, value: Any) -> bool:
    """What began as None or empty may be a setting, or only a record of earlier episodes."""
    if _held(value) == []:
        return False
    try:
        setting = {name: copy.deepcopy(value)}
    except Exception:  # a window, or an engine's body
        return False

    def trial(attributes: dict[str, Any]) -> list[tuple[bytes, float]]:
        env = make().unwrapped
        vars(env).update(attributes, render_mode=None)
        with keeping_global_generators(), closing(GymGame(lambda: env, TRIAL_STEPS)) as game:
            seed_global_generators(0)
            return list(islice(game.random_play(0), TRIAL_STEPS))

    return trial(setting) != trial({}) == trial({})


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Safe to ask another process for. None or an empty list may come to hold what is not."""
    if np.isscalar(value) or isinstance(value, Enum | PurePath):
        return True
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if (held := _held(value)) is None or depth > DEEPEST_SETTING:
        return False
    return bool(held or depth) and all(_is_plain(one, depth + 1) for one in held)


def _held(value: Any) -> list[Any] | None:
    """What a container or a config object holds; None for anything else."""
    if isinstance(value, list | tuple | set | frozenset | dict):
        return [*(value.values() if isinstance(value, dict) else value)]
    if callable(value) or type(value).__module__.partition(".")[0] in (*ENGINES, "builtins"):
        return [] if value is None else None
    if is_dataclass(value):
        return [getattr(value, one.name, None) for one in fields(value)]
    return [*getattr(value, "__dict__", {}).values()] or None


def _refuse_script_classes(name: str, value: Any) -> None:
    """SB3's worker could not pickle an object of one, and would end."""
    if type(value).__module__ == "__main__" or "<" in type(value).__qualname__:
        raise BadInput(
            f"evalsvc cannot read the environment's {name} from another process. {USE_A_FACTORY}"
        )
    for one in () if isinstance(value, Enum) else _held(value) or ():
        _refuse_script_classes(name, one)


def wrappers_in_the_model(env: Any) -> dict[str, Any]:
    """By their names, those of a `VecEnv` that its copy leaves out."""
    around = {type(one).__name__: one for one in _first_env(env)[2]} if is_live_env(env) else {}
    return {name: one for name, one in around.items() if name in VEC_IN_THE_MODEL}


def atari_training(env: Any) -> dict[str, Any]:
    """What SB3's Atari wrappers did to training, as the keys of a spec."""
    spec = _first_env(env)[1]("spec")
    if not (spec and _has_sb3_atari_wrappers(spec)):
        return {}
    return {
        "reward_clip": "ClipRewardEnv" in _wrappers(spec) and "sign",
        "life_loss_terminal": "EpisodicLifeEnv" in _wrappers(spec),
        "serve": _serve(spec),
    }


def _serve(spec: EnvSpec) -> str:
    if _wrappers(spec).isdisjoint({"AtariWrapper", "FireResetEnv"}):
        return "none"
    return "sb3" if "EpisodicLifeEnv" in _wrappers(spec) else "sb3_start"


def _first_env(env: Any) -> tuple[Env | None, Callable[[str], Any], list[Any]]:
    """The env if it is in this process, a reader of its attributes, and the vector's wrappers."""
    around = []
    while "venv" in vars(env):
        around.append(env)
        env = env.venv
    local = env if isinstance(env, gym.Env) else vars(env).get("envs", [None])[0]
    if local is None:
        return None, lambda name: env.get_attr(name, 0)[0], around
    return local, local.get_wrapper_attr, around


def _wrappers(spec: EnvSpec) -> set[str]:
    return {wrapper.name for wrapper in spec.additional_wrappers} - ONLY_WATCH


def _has_sb3_atari_wrappers(spec: EnvSpec) -> bool:
    return is_atari(spec) and {"WarpFrame"} <= _wrappers(spec) <= SB3_ATARI


def _atari_rules(spec: EnvSpec, attribute: Callable[[str], Any]) -> dict[str, Any]:
    refuse_atari_variant(spec)
    wrappers, sticky = _wrappers(spec), spec.kwargs.get("repeat_action_probability")
    if "StickyActionEnv" in wrappers:
        sticky = attribute("action_repeat_probability")
    if spec.kwargs.get("frameskip") != 1 or "MaxAndSkipEnv" not in wrappers:
        raise BadInput(
            f"{spec.id} is not played with frameskip=1 under AtariWrapper's own frame skip, as "
            f"evalsvc's Atari games are. {USE_A_FACTORY}"
        )
    return {
        "pixels": "sb3",
        "serve": _serve(spec),
        "sticky_prob": sticky,
        "noop_max": attribute("noop_max") if "NoopResetEnv" in wrappers else 0,
        "frame_skip": attribute("_skip"),
        "full_action_space": spec.kwargs.get("full_action_space"),
        "max_frames": spec.kwargs["max_num_frames_per_episode"],
        "max_steps": spec.max_episode_steps and spec.max_episode_steps // attribute("_skip"),
    }


def _is_as_registered(spec: EnvSpec) -> bool:
    def content(one: EnvSpec) -> str:
        arguments = sorted((k, v) for k, v in one.kwargs.items() if k != "render_mode")
        return content_hash([one.entry_point, one.max_episode_steps, arguments, _wrappers(one)])

    return spec.id in gym.registry and content(spec) == content(gym.registry[spec.id])


def _same_attributes(env: Env, spec: EnvSpec) -> bool:
    """A script may have set one by hand, such as `env.unwrapped.gravity`."""
    with running(f"Making {spec.id}"), gym.make(spec.id) as made:
        made.reset(seed=0)
    ours, theirs = made.unwrapped, env.unwrapped
    names = {*vars(ours), *(name for name in vars(theirs) if hasattr(type(ours), name))}
    return all(
        content_hash(value) == content_hash(getattr(theirs, name, None))
        for name in names.difference(OF_RENDERING)
        if type(value := getattr(ours, name)).__module__.partition(".")[0] not in ENGINES
    )


class _WithoutWatchers(cloudpickle.Pickler):  # type: ignore[misc]
    """They hold open files, and would write to the training run's logs."""

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, gym.Wrapper) and type(part).__name__ in ONLY_WATCH:
            return next, (iter([part.env]),)
        return super().reducer_override(part)


def _fresh_copy(env: Env) -> Env:
    """Just reset, so that where the original stood is no part of its identity."""
    with running("Copying the environment", USE_A_FACTORY):
        _WithoutWatchers(file := io.BytesIO()).dump(env)
        fresh: Env = pickle.loads(file.getvalue())
        if fresh.render_mode == "human":
            fresh.unwrapped.render_mode = None
        fresh.reset(seed=0)
    return fresh
