"""Options that several commands share.

Their defaults and limits are `EvaluateOptions`': a flag that was not given arrives as None, and
`given` drops it.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from evalsvc.checkpoints.hub import fetched
from evalsvc.system.files import DEFAULT_DB

type Callback = Callable[..., Any]
PATH = click.Path(path_type=Path, readable=False)


def checkpoint_path(name: str) -> Path:
    """The type of a checkpoint's argument. `PATH` would drop a slash from `hf://`."""
    return Path(fetched(name))


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def together[Command: Callback](*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _option[Command: Callback](
    flag: str, metavar: str, text: str, kind: Any = str
) -> Callable[[Command], Command]:
    return click.option(flag, metavar=metavar, help=text, type=kind)


def _flag[Command: Callback](flag: str, text: str) -> Callable[[Command], Command]:
    return click.option(flag, is_flag=True, default=None, help=text)


def db_option[Command: Callback](command: Command) -> Command:
    return click.option(
        "--db",
        type=PATH,
        metavar="FILE",
        default=DEFAULT_DB,
        show_default=True,
        help="The DuckDB store.",
    )(command)


def env_factory_option[Command: Callback](command: Command) -> Command:
    text = "Your own function that returns a Gymnasium environment."
    return _option("--env-factory", "MODULE:FACTORY", text)(command)


def _repeated(
    flag: str, name: str, metavar: str, text: str, parse: Any = lambda texts, _: texts
) -> Any:
    return click.option(
        flag,
        name,
        metavar=metavar,
        multiple=True,
        callback=lambda _context, _option, texts: parse(texts, flag) if texts else None,
        help=f"{text} Repeat for more.",
    )


def _parse_kwargs(texts: Sequence[str], flag: str) -> dict[str, Any]:
    from evalsvc.spec.env_kwargs import parse_kwargs

    return parse_kwargs(texts, flag)


def env_kwarg_option[Command: Callback](command: Command) -> Command:
    text = "An argument of the environment. VALUE is TOML, else text."
    return together(_repeated("--env-kwarg", "env_kwargs", "KEY=VALUE", text, _parse_kwargs))(
        command
    )


def info_limit_option[Command: Callback](side: str, text: str) -> Callable[[Command], Command]:
    return together(_repeated(f"--{side}-info", f"{side}_info", "KEY=X", text, _parse_kwargs))


def _import_env(_context: object, _option: object, env: str | None) -> None:
    if env and ":" in env:
        from evalsvc.envs.catalog import import_watched

        import_watched(env.partition(":")[0])


def own_env_options[Command: Callback](command: Command) -> Command:
    """For a command that replays a stored run, which has the id and the arguments."""
    text = "The module that registers the run's environment, and its id."
    return together(
        click.option(
            "--env", metavar="MODULE:ID", help=text, callback=_import_env, expose_value=False
        ),
        env_factory_option,
    )(command)


def reading_options[Command: Callback](command: Command) -> Command:
    return together(
        _option("--env", "[MODULE:]ID", "The Gymnasium id, and the module that registers it."),
        env_kwarg_option,
        _option("--assume", "NAME", "How to read bare weights: standard, cleanrl, ..."),
        _option("--spec", "FILE.toml", "What differs from the standard reading.", PATH),
        _option("--model", "MODULE:FACTORY", "Your own function that returns the network."),
        env_factory_option,
        _option("--arm", "N", "The policy of an NGU or Agent57 family. [default: its own]", int),
        _option("--gamma", "G", "Training's discount, where the file does not record it.", float),
        _flag("--reward-clip/--no-reward-clip", "Likewise: whether it held rewards to [-1, 1]."),
        _flag(
            "--life-loss-terminal/--no-life-loss-terminal",
            "Likewise: whether a lost life ended the return.",
        ),
    )(command)


def protocol_options[Command: Callback](command: Command) -> Command:
    return together(
        _option(
            "--protocol",
            "NAME|FILE.toml",
            "standard, nature, rainbow, sticky, sb3, cleanrl or series. [default: the file's own]",
        ),
        _option("--epsilon", "E", "The share of random actions. [default: 0]", float),
        _option("--max-steps", "N", "Cut episodes off after this many steps.", int),
        _option("--serve", "RULE", "Press FIRE for an Atari agent: none, fire, sb3, ..."),
        _option("--risk", "cvar:ALPHA", "Play the risk-averse policy of a distributional agent."),
        _flag("--noisy/--no-noisy", "Play noisy layers with seeded noise, not their means."),
        _flag("--sample/--no-sample", "Draw from a policy, by the seed; else play its likeliest."),
        click.option(
            "--simulations",
            metavar="N",
            type=int,
            help="Of a planner's search; 0 plays its policy head. [default: its own, or 50]",
        ),
        _flag("--action-mask/--no-action-mask", "Play only actions that the env's mask allows."),
    )(command)


def precision_option[Command: Callback](command: Command) -> Command:
    return _option("--precision", "fp32|fp16|int8", "Of the ONNX model. [default: fp32]")(command)


def workers_option[Command: Callback](command: Command) -> Command:
    return _option("--workers", "N", "Rollout processes. [default: all usable cores]", int)(command)


def tag_option[Command: Callback](text: str) -> Callable[[Command], Command]:
    return click.option(
        "--tag",
        "tags",
        metavar="KEY=VALUE",
        multiple=True,
        callback=lambda _context, _option, tags: tags or None,
        help=f"{text} Repeat for more.",
    )


def step_option[Command: Callback](command: Command) -> Command:
    return _option("--step", "N", "Its training step. [default: the file's own]", int)(command)


def evaluate_options[Command: Callback](command: Command) -> Command:
    return together(
        reading_options,
        _option("--episodes", "N", "How many to play. [default: 30; a gate, up to 500]", int),
        _option("--seed", "S", "Episode i is reset with seed S + i. [default: 0]", int),
        protocol_options,
        _option(
            "--score-range", "LOW HIGH", "Of one episode. [default: the game's]", (float, float)
        ),
        _repeated("--info", "info", "KEY", "Keep its last value in each episode's info."),
        _flag("--distributions", "Store each state's whole return distribution."),
        _flag("--diagnostics", "Also measure units and churn on one fixed set of probe states."),
        tag_option("Store this label with the run."),
        _option("--device", "auto|cuda|cpu", "cuda never falls back. [default: auto]"),
        precision_option,
        workers_option,
        _option("--step-timeout", "SECONDS", "For one reset or step. [default: 60]", float),
        _option("--cluster", "ADDRESS", "Play on this Dask scheduler's workers."),
        db_option,
        _option("--evidence", "DIR", "For evidence files. [default: beside the store]", PATH),
        _flag("--no-cache", "Reuse no earlier episode."),
    )(command)


def json_option[Command: Callback](command: Command) -> Command:
    text = "Print one JSON document a line."
    return click.option("--json", "as_json", is_flag=True, help=text)(command)
