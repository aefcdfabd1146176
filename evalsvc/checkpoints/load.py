"""Makes an `Agent` of any checkpoint, from what the file, its spec and the options state."""

import hashlib
import logging
import shlex
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from evalsvc.checkpoints.arms import with_arm
from evalsvc.checkpoints.contents import Contents, OnnxModel
from evalsvc.checkpoints.doubts import check_pixels, check_settled
from evalsvc.checkpoints.formats.detect import blaming, parsing, read_bytes, read_contents
from evalsvc.checkpoints.formats.muzero import MUZERO_GENERAL, muzero_weights
from evalsvc.checkpoints.formats.tables import table_as_layers
from evalsvc.checkpoints.functions import function_named
from evalsvc.checkpoints.native import FORMAT
from evalsvc.checkpoints.parts import first_that_fits, with_stated_parts
from evalsvc.checkpoints.reading import (
    NETWORK_KEYS,
    Reading,
    Undecided,
    as_toml,
    assumption,
    read_spec,
    spec_beside,
)
from evalsvc.checkpoints.structure.bare import build_weights
from evalsvc.checkpoints.structure.layers import USE_MODEL, find_parts
from evalsvc.checkpoints.structure.names import listed, step_in_name
from evalsvc.checkpoints.structure.state import online_state
from evalsvc.envs.spaces import as_given
from evalsvc.spec.agent import Agent, Body, Checkpoint, Described, UserFunction, UserModule, Weights
from evalsvc.spec.atari import Pixels
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Observation
from evalsvc.spec.options import TRAINING_FACTS, EvaluateOptions
from evalsvc.spec.protocol import PlaySettings
from evalsvc.system.content_hash import content_hash
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code, code_name, load_code

log = logging.getLogger("evalsvc")

Describe = Callable[[PlaySettings, Pixels], EnvInfo]
_SAME_RULES = ("CliffWalking-v0", "LunarLander-v2", "Taxi-v3")
"""Retired versions whose successors changed only options that are off by default."""
_OF_THE_ENV = ("sticky_prob", "max_steps", "max_frames")
_ATARI_RULES = ("sticky_prob", "noop_max", "frame_skip", "max_frames", "serve")


def load_agent(source: Path | Any, options: EvaluateOptions, describe: Describe) -> Agent:
    """`source` is a file or a live `nn.Module`."""
    if not isinstance(source, Path | str):
        return _live_agent(source, options, describe)
    path = Path(source)
    with blaming(path):
        if code := function_named(path):
            return _function_agent(code, str(path), options, describe)
        data = read_bytes(path)
        contents = read_contents(data, path)
        spec = find_spec(path, contents, options)
        if spec is None and not (contents.describes_itself or options.assume or options.model):
            raise BadInput(_needs_a_reading(contents, path, options))
        digest = hashlib.sha256(data).hexdigest()
        try:
            return make_agent(contents, path, digest, spec or Reading(), options, describe)
        except Undecided as doubt:
            raise Undecided(
                f"{doubt}{_next_commands(doubt, path, options)}", doubt.choices
            ) from None


def describes_itself(path: Path) -> bool:
    if function_named(path):
        return False
    contents = _contents(path)
    # muzero-general describes its network, but neither its game nor its discount.
    return contents.describes_itself and contents.format != MUZERO_GENERAL


def are_of_one_kind(paths: Iterable[Path]) -> bool:
    """If so, what is said of one file is meant for all. A live model is of no file's kind."""
    kinds, with_function, any_ours = set[object](), False, False
    for path in paths:
        if function_named(path):
            with_function = True
            continue
        if not path.is_file():
            return False
        contents = _contents(path)
        exported = isinstance(contents.body, OnnxModel) and contents.body.own
        kinds.add((contents.format, contents.describes_itself, exported))
        any_ours |= exported or contents.format == FORMAT
    # Beside a function, a spec may still be for another library's file. Our own state everything.
    return len(kinds) <= 1 and not (with_function and any_ours)


def states_setting(path: Path, key: str) -> bool:
    return not function_named(path) and getattr(_contents(path).stated, key) is not None


def _contents(path: Path) -> Contents:
    with blaming(path):
        return read_contents(read_bytes(path), path)


def stated_by_flags(options: EvaluateOptions) -> Reading:
    kwargs = options.env_kwargs or None
    return Reading(**options.model_dump(include={"env", *TRAINING_FACTS}), env_kwargs=kwargs)


def find_spec(path: Path, contents: Contents, options: EvaluateOptions) -> Reading | None:
    if options.spec:
        return read_spec(options.spec)
    exported = isinstance(contents.body, OnnxModel) and contents.body.own
    # `net.toml` is for the `net.pt` that `net.onnx` was made from, and is in the export already.
    beside = None if exported else spec_beside(path)
    return read_spec(beside) if beside else None


def make_agent(
    contents: Contents,
    path: Path,
    digest: str,
    spec: Reading,
    options: EvaluateOptions,
    describe: Describe,
) -> Agent:
    reading, env = resolve(contents, spec, options, describe)
    check_settled(contents, spec, reading, env, options)
    body: Body
    if options.model is not None:
        from evalsvc.checkpoints.user_module import build_module, count_parameters

        body = first_that_fits(env, partial(build_module, options.model, contents, reading=reading))
        parameters = count_parameters(body.module)
    elif isinstance(contents.body, OnnxModel):
        from evalsvc.checkpoints.graphs.onnx_graph import wrap_onnx

        with parsing():
            body = first_that_fits(env, partial(wrap_onnx, contents.body, reading=reading))
        parameters = contents.body.parameters
    elif contents.format == MUZERO_GENERAL and isinstance(contents.body, dict):
        with parsing():
            body = muzero_weights(contents.body, env, reading)
        parameters = body.network.parameters
    else:
        with parsing():
            tree = contents.body
            if contents.format == "q-table" and isinstance(tree, dict):
                [table], visited = tree.values(), contents.lists_only_visited
                tree = table_as_layers(table, env.observation, partial=visited)
            fit: Callable[[EnvInfo], Any] = partial(
                _weights, tree, reading=reading, library=options.assume
            )
            if contents.parts:
                body, parameters = with_stated_parts(env, contents.parts, fit)
            else:
                body, parameters = first_that_fits(env, fit)
    body, reading = with_arm(body, reading, contents.stated)
    checkpoint = Checkpoint(
        checkpoint_id=digest,
        path=str(path),
        format=contents.format,
        algorithm=contents.algorithm,
        train_steps=step_in_name(path.name, sure=True) if contents.step is None else contents.step,
        train_seed=contents.seed,
        parameters=parameters,
    )
    agent = _agent(body, checkpoint, reading)
    check_pixels(agent, contents, reading, env, options)
    return agent


def resolve(
    contents: Contents, spec: Reading, options: EvaluateOptions, describe: Describe
) -> tuple[Reading, EnvInfo]:
    """Flags come first, then the spec, then the file, then what is assumed."""
    stated, assumed = contents.stated, assumption(options.assume)
    if stated.pixels:  # the file leaves nothing to assume
        assumed = Reading()
    if contents.describes_itself and options.model is None:
        _check_agrees(contents, spec)
    if contents.needs_factory and options.env_factory is None:
        raise BadInput(
            f"its environment was made with {contents.needs_factory}. Build the same environment "
            "in a function of your own, and name it with --env-factory MODULE:FACTORY."
        )
    if contents.odd_activation and not (options.model or spec.activation):
        raise BadInput(
            f"its activation is {contents.odd_activation:.100}, which evalsvc lacks; {USE_MODEL}."
        )
    given = spec.under(stated_by_flags(options))
    if stated.env and given.env not in (None, stated.env):
        stated = stated.model_copy(update=dict.fromkeys(_OF_THE_ENV))
    if options.env_factory and not contents.needs_factory:  # Its arguments were for its id.
        stated = stated.model_copy(update={"env_kwargs": None})
    if given.env is None:
        given = given.model_copy(update={"env": _env_id(stated.env, options)})
    reading = stated.under(given)
    on_atari = assumed.under(contents.stated_on_atari).under(reading)
    shaping = PlaySettings(
        **on_atari.model_dump(include={"env", "env_kwargs", "full_action_space"})
    )
    env = describe(shaping, on_atari.screen())
    if contents.actions not in (None, len(env.action_names)):
        raise BadInput(
            f"it has {contents.actions} actions, but {reading.env} has {len(env.action_names)}. "
            "Give the environment that it was trained on with --env."
        )
    if env.atari:
        reading = on_atari
    else:
        # Whatever the file says of Atari's rules, the factory's environment plays by its own.
        reading = stated.model_copy(update=dict.fromkeys(_ATARI_RULES)).under(given)
        if not (options.env_factory and env.observation.dtype == "uint8"):  # which may be Atari
            reading = contents.stated_off_atari.under(reading)
        reading = Reading(scaling=assumed.scaling).under(reading)
    return reading, env


def _env_id(stated: str | None, options: EvaluateOptions) -> str:
    if options.env_factory is not None:
        return stated or code_name(options.env_factory).replace(":", ".")[:200]
    if stated is None:
        raise BadInput("it does not name its environment. Add --env ID, such as --env ALE/Pong-v5.")
    return playable_id(stated)


def playable_id(stated: str) -> str:
    """The id that a file states, or its successor where that has the same rules."""
    from evalsvc.envs.catalog import current_env_id

    current = current_env_id(stated)
    if current != stated:
        if current.startswith(stated.rpartition("-v")[0] + "-v") and stated not in _SAME_RULES:
            raise BadInput(
                f"it was trained on {stated}, which is retired, and the rules of {current} may "
                f"differ. To play that all the same, add --env {current}."
            )
        log.warning("It was trained on %s, which is retired; playing %s.", stated, current)
    return current


def _check_agrees(contents: Contents, spec: Reading) -> None:
    """A spec meant for other files must not change a network that is fully described."""
    stated, body = contents.stated.stated(), contents.body
    whole = isinstance(body, Described) or (isinstance(body, OnnxModel) and body.own)
    for key, value in spec.stated().items():
        if key in NETWORK_KEYS and (whole or key in stated) and stated.get(key) != value:
            raise BadInput(f"it describes its own network. Remove {key} from the spec.")


def _weights(
    body: Described | dict[str, Any], env: EnvInfo, reading: Reading, library: str | None = None
) -> tuple[Described, int]:
    if not isinstance(body, Described):
        return build_weights(body, env, reading, library)
    network = body.network
    ours = _interface(network.observation, network.actions)
    theirs = _interface(env.observation, len(env.action_names))
    if ours != theirs:
        raise BadInput(
            f"it has {ours}, but {reading.env} has {theirs}. Check --env and --env-kwarg."
        )
    return body, network.parameters


def _interface(observation: Observation, actions: int) -> str:
    shape = [observation.one_hot] if observation.one_hot else list(observation.shape)
    notes = [f"from {observation.first}"] * bool(observation.first)
    notes += [f"{part.name} {list(part.choices or part.seen.shape)}" for part in observation.parts]
    details = f" ({', '.join(notes)})" if notes else ""
    return f"{observation.dtype} observations of shape {shape}{details} and {actions} actions"


def _command(name: str, path: Path, options: EvaluateOptions, *more: str) -> str:
    """With the flags that say how to read the file."""
    words = ["evalsvc", name, str(path)]
    for key in ("env", "assume", "spec", "model", "env_factory"):
        if (value := getattr(options, key)) is not None:
            words += [
                f"--{key.replace('_', '-')}",
                code_name(value) if callable(value) else str(value),
            ]
    for key, value in getattr(options, "env_kwargs", {}).items():
        words += ["--env-kwarg", *as_toml({key: value})]
    return f"\n  {shlex.join([*words, *more])}"


def _next_commands(doubt: Undecided, path: Path, options: EvaluateOptions) -> str:
    if not doubt.choices:
        return ""
    spec = options.spec or spec_beside(path) or f"{path}.toml"
    lines = shlex.join(["printf", r"%s\n", "", *as_toml(doubt.choices[0])])
    return (
        "\nTo play each reading briefly and see the scores, run"
        f"{_command('inspect', path, options, '--probe')}"
        f"\nOr, to state the first of them, run\n  {lines} >> {shlex.quote(str(spec))}"
    )


def _needs_a_reading(contents: Contents, path: Path, options: EvaluateOptions) -> str:
    if not isinstance(contents.body, dict):
        return (
            "it takes float images and does not scale them itself. Add --assume standard for "
            'pixels / 255, or set scaling = "none" in a spec for 0 to 255.'
        )
    with parsing():
        parts = find_parts(online_state(contents.body, Reading()))
    if not (options.env or options.env_factory):
        options = options.model_copy(update={"env": contents.stated.env or "ID"})
    return (
        f"it holds bare weights ({listed([str(layer) for layer in parts.layers], 12)}), which do "
        "not say what activation or input scaling they need; a wrong guess would score garbage. "
        "For ReLU, pixels / 255 and vectors as they come, run"
        f"{_command('evaluate', path, options, '--assume', 'standard')}\n"
        "Otherwise give --spec FILE.toml or --model MODULE:FACTORY. To find the right reading:"
        f"{_command('inspect', path, options, '--probe')}"
    )


def _function_agent(code: Code, name: str, options: EvaluateOptions, describe: Describe) -> Agent:
    if options.precision != "fp32":
        raise BadInput("it is a function, with no weights to lower. Leave out --precision.")
    spec = read_spec(options.spec) if options.spec else Reading()
    reading, env = resolve(Contents(format="function", body={}), spec, options, describe)
    checkpoint = Checkpoint(
        checkpoint_id=content_hash(load_code(code)),
        path=name,
        format="function",
        algorithm=None,
        train_steps=None,
        train_seed=None,
        parameters=0,
    )
    seen, actions = env.observation, len(env.action_names)
    given = partial(as_given, seen, dtypes=env.dtypes)
    body = UserFunction(code, seen, actions, given, env.first_action)
    return _agent(body, checkpoint, reading)


def _live_agent(module: Any, options: EvaluateOptions, describe: Describe) -> Agent:
    from evalsvc.checkpoints.user_module import adopt_module, count_parameters, weights_digest
    from evalsvc.networks.q_network import QNetwork
    from evalsvc.networks.user import private_copy

    name = f"<{type(module).__name__}>"
    with blaming(name):
        spec = read_spec(options.spec) if options.spec else Reading()
        contents = Contents(format="module", body={})
        reading, env = resolve(contents, spec, options, describe)
        body: Body
        if isinstance(module, QNetwork):
            body, copy = _weights(module.to_weights(), env, reading)[0], private_copy(module)
        else:
            body = first_that_fits(env, partial(adopt_module, module, reading=reading))
            copy = body.module
        checkpoint = Checkpoint(
            checkpoint_id=weights_digest(copy),
            path=name,
            format="module",
            algorithm=None,
            train_steps=None,
            train_seed=None,
            parameters=count_parameters(copy),
        )
        agent = _agent(body, checkpoint, reading)
        if isinstance(body, UserModule):
            check_pixels(agent, contents, reading, env, options)
        return agent


def _agent(body: Body, checkpoint: Checkpoint, reading: Reading) -> Agent:
    if isinstance(body, Weights) and body.unknown_output:
        reading = reading.model_copy(update={"unknown_output": True})
    return Agent(
        body=body,
        checkpoint=checkpoint,
        training=reading.training(),
        play=reading.play(),
        pixels=reading.screen(),
    )
