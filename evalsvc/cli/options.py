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


def option[Command: Callback](
    flag: str, metavar: str, text: str, kind: Any = str
) -> Callable[[Command], Command]:
    return click.option(flag, metavar=metavar, help=text, type=kind)


def _flag[Command: Callback](flag: str, text: str) -> Callable[[Command], Command]:
    return click.option(flag, is_flag=True, default=None, help=text)


db_option = click.option(
    "--db",
    type=PATH,
    metavar="FILE",
    default=DEFAULT_DB,
    show_default=True,
    help="The DuckDB store.",
)
env_factory_option = option(
    "--env-factory", "MODULE:FACTORY", "Your own function that returns a Gymnasium environment."
)


def _repeated[Command: Callback](
    flag: str, name: str, metavar: str, text: str, parse: Any = lambda texts, _: texts
) -> Callable[[Command], Command]:
    return click.option(
        flag,
        name,
        metavar=metavar,
        multiple=True,
        callback=lambda _context, _parameter, texts: parse(texts, flag) if texts else None,
        help=f"{text} Repeat for more.",
    )


def _parse_kwargs(texts: Sequence[str], flag: str) -> dict[str, Any]:
    from evalsvc.spec.env_kwargs import parse_kwargs

    return parse_kwargs(texts, flag)


env_kwarg_option = _repeated(
    "--env-kwarg",
    "env_kwargs",
    "KEY=VALUE",
    "An argument of the environment. VALUE is TOML, else text.",
    _parse_kwargs,
)


def info_limit_option[Command: Callback](side: str, text: str) -> Callable[[Command], Command]:
    return _repeated(f"--{side}-info", f"{side}_info", "KEY=X", text, _parse_kwargs)


def _import_env(_context: object, _parameter: object, env: str | None) -> None:
    if env and ":" in env:
        from evalsvc.envs.catalog import import_watched

        import_watched(env.partition(":")[0])


# For a command that replays a stored run, which has the id and the arguments.
own_env_options = together(
    click.option(
        "--env",
        metavar="MODULE:ID",
        help="The module that registers the run's environment, and its id.",
        callback=_import_env,
        expose_value=False,
    ),
    env_factory_option,
)
reading_options = together(
    option("--env", "[MODULE:]ID", "The Gymnasium id, and the module that registers it."),
    env_kwarg_option,
    option("--assume", "NAME", "How to read bare weights: standard, cleanrl, ..."),
    option("--spec", "FILE.toml", "What differs from the standard reading.", PATH),
    option("--model", "MODULE:FACTORY", "Your own function that returns the network."),
    env_factory_option,
    option("--arm", "N", "The policy of an NGU or Agent57 family. [default: its own]", int),
    option("--gamma", "G", "Training's discount, where the file does not record it.", float),
    _flag("--reward-clip/--no-reward-clip", "Likewise: whether it held rewards to [-1, 1]."),
    _flag(
        "--life-loss-terminal/--no-life-loss-terminal",
        "Likewise: whether a lost life ended the return.",
    ),
)
protocol_options = together(
    option(
        "--protocol",
        "NAME|FILE.toml",
        "standard, nature, rainbow, sticky, sb3, cleanrl or series. [default: the file's own]",
    ),
    option("--epsilon", "E", "The share of random actions. [default: 0]", float),
    option("--max-steps", "N", "Cut episodes off after this many steps.", int),
    option("--serve", "RULE", "Press FIRE for an Atari agent: none, fire, sb3, ..."),
    option("--risk", "cvar:ALPHA", "Play the risk-averse policy of a distributional agent."),
    _flag("--noisy/--no-noisy", "Play noisy layers with seeded noise, not their means."),
    _flag("--sample/--no-sample", "Draw from a policy, by the seed; else play its likeliest."),
    option(
        "--simulations",
        "N",
        "Of a planner's search; 0 plays its policy head. [default: its own, or 50]",
        int,
    ),
    _flag("--action-mask/--no-action-mask", "Play only actions that the env's mask allows."),
)
precision_option = option("--precision", "fp32|fp16|int8", "Of the ONNX model. [default: fp32]")
workers_option = option("--workers", "N", "Rollout processes. [default: all usable cores]", int)


def tag_option[Command: Callback](text: str) -> Callable[[Command], Command]:
    return click.option(
        "--tag",
        "tags",
        metavar="KEY=VALUE",
        multiple=True,
        callback=lambda _context, _parameter, tags: tags or None,
        help=f"{text} Repeat for more.",
    )


step_option = option("--step", "N", "Its training step. [default: the file's own]", int)
evaluate_options = together(
    reading_options,
    option("--episodes", "N", "How many to play. [default: 30; a gate, up to 500]", int),
    option("--seed", "S", "Episode i is reset with seed S + i. [default: 0]", int),
    protocol_options,
    option("--score-range", "LOW HIGH", "Of one episode. [default: the game's]", (float, float)),
    _repeated("--info", "info", "KEY", "Keep its last value in each episode's info."),
    _flag("--distributions", "Store each state's whole return distribution."),
    _flag("--diagnostics", "Also measure units and churn on one fixed set of probe states."),
    tag_option("Store this label with the run."),
    option("--device", "auto|cuda|cpu", "cuda never falls back. [default: auto]"),
    precision_option,
    workers_option,
    option(
        "--step-timeout", "SECONDS", "For one reset, step or agent's call. [default: 60]", float
    ),
    option("--cluster", "ADDRESS", "Play on this Dask scheduler's workers."),
    db_option,
    option("--evidence", "DIR", "For evidence files. [default: beside the store]", PATH),
    _flag("--no-cache", "Reuse no earlier episode."),
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document a line."
)
