"""The user's own labels for a run."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from evalsvc.system.errors import BadInput

MAX_TAGS, MAX_KEY_CHARACTERS, MAX_VALUE_CHARACTERS = 100, 100, 1000
GivenTags = Mapping[str, Any] | Iterable[str]
"""Values by key, or `KEY=VALUE` texts."""


def parse_tags(given: GivenTags | None) -> dict[str, str]:
    """In the order of their keys. Every value becomes text."""
    tags: dict[str, str] = {}
    for key, value in _pairs(given or {}):
        if not (key and key.isprintable() and "=" not in key and len(key) <= MAX_KEY_CHARACTERS):
            raise BadInput(
                f"{key!r:.80} cannot be a tag's key. "
                f"Use 1 to {MAX_KEY_CHARACTERS} printable characters other than =."
            )
        if len(value) > MAX_VALUE_CHARACTERS or value.encode(errors="ignore").decode() != value:
            raise BadInput(
                f"Give the tag {key} at most {MAX_VALUE_CHARACTERS:,} characters of UTF-8 text."
            )
        if tags.setdefault(key, value) != value:
            raise BadInput(f"The tag {key} is both {tags[key]!r} and {value!r}. Keep one.")
        if len(tags) > MAX_TAGS:
            raise BadInput(f"A run takes at most {MAX_TAGS} tags. Give fewer.")
    return dict(sorted(tags.items()))


def _pairs(given: GivenTags) -> Iterable[tuple[str, str]]:
    if isinstance(given, Mapping):
        return ((str(key).strip(), str(value)) for key, value in given.items())
    texts = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for text in texts:
        if not isinstance(text, str) or "=" not in text:
            raise BadInput(f"The tag {text!r:.80} is not KEY=VALUE, such as lr=0.001.")
    return ((key.strip(), value) for key, _, value in (str(text).partition("=") for text in texts))


def tags_text(tags: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in tags.items())


Tags = Annotated[dict[str, str], BeforeValidator(parse_tags)]
