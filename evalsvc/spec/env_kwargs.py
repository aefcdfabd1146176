"""The arguments with which an environment is made, and which of them a file may pass."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os.path import lexists
from typing import Annotated, Any

from pydantic import BeforeValidator, JsonValue

from evalsvc.system.errors import BadInput

MAX_CHARACTERS = 100_000
_PLAIN_TEXT = re.compile(r"[A-Za-z0-9_ ,+-]*")
_OPENS_OR_LOADS = re.compile(
    r"(path|file|filename|dir|directory|folder)s?$|(^|_)(module|package|import|entry_point|class"
    r"|cls|fn|func|factory|code|script|command|cmd|plugin|url|uri|host|fd|rom|render_mode)s?$"
)


def parse_value(text: str) -> Any:
    """TOML, else text. A date stays text."""
    with suppress(ValueError, TypeError, RecursionError):
        [value] = tomllib.loads(f"value = {text}").values()
        json.dumps(value)
        return value
    return text


def parse_pairs(texts: Iterable[str], flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (key and equals):
            raise BadInput(f"{flag} {text!r:.80} is not KEY=VALUE.")
        if pairs.setdefault(key, value) != value:
            raise BadInput(f"{flag} gives {key} twice. Keep one.")
    return pairs


def parse_kwargs(texts: Iterable[str], flag: str = "--env-kwarg") -> dict[str, Any]:
    return {key: parse_value(text) for key, text in parse_pairs(texts, flag).items()}


def parse_grid(texts: Iterable[str]) -> dict[str, list[Any]]:
    """Each text is `KEY=V1,V2`, where a value may be a TOML list or a quoted text."""
    grid = {}
    for key, text in parse_pairs(texts, "--grid").items():
        values = parse_value(f"[{text}]")
        each = [parse_value(one.strip()) for one in text.split(",")]
        grid[key] = values if isinstance(values, list) else each
    return grid


def as_toml(value: Any) -> str:
    if isinstance(value, dict):
        entries = (f"{as_toml(key)} = {as_toml(one)}" for key, one in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)


def value_text(value: Any) -> str:
    """What `parse_value` reads back."""
    bare = isinstance(value, str) and value.isprintable() and parse_value(value) == value.strip()
    return value if bare else as_toml(value)


def kwargs_texts(kwargs: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value_text(value)}" for key, value in kwargs.items()]


def check_plain(kwargs: Mapping[str, Any], whose: str, allowed: Mapping[str, Any] = {}) -> None:
    """Nobody can know what an environment does with a text, so a file may pass only words."""
    for key, value in kwargs.items():
        if not (_is_plain({key: value}) or (key in allowed and allowed[key] == value)):
            raise BadInput(
                f"{whose} passes the environment {kwargs_texts({key: value})[0]!r:.200}, which "
                "could open a path or load code. If you trust it, give it on the command line "
                "with --env-kwarg."
            )


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        risky = any(_OPENS_OR_LOADS.search(key.lower()) for key in value)
        plain_keys = all(map(_PLAIN_TEXT.fullmatch, value))
        return plain_keys and not risky and _is_plain([*value.values()])
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, str) or bool(_PLAIN_TEXT.fullmatch(value) and not lexists(value))


def _as_json(kwargs: Any) -> Any:
    """In the order of their keys, so that the order in which they were given changes no id."""
    if not isinstance(kwargs, Mapping):
        return kwargs
    if not all(isinstance(key, str) and key.isidentifier() for key in kwargs):
        raise ValueError("each key must be the name of an argument")
    try:
        text = json.dumps(
            dict(sorted(kwargs.items())), allow_nan=False, default=lambda array: array.tolist()
        )
    except (TypeError, ValueError, AttributeError, RecursionError):
        raise ValueError(
            "give finite numbers, texts, booleans, lists or tables; for anything else, write a "
            "function that makes the environment, and name it with --env-factory"
        ) from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"they are over {MAX_CHARACTERS:,} characters; pass a file's name instead")
    return json.loads(text)


EnvKwargs = Annotated[dict[str, JsonValue], BeforeValidator(_as_json)]
