"""Messages are written for the command line. A client gets them in its own words.

Flags become fields, commands become what the page offers, and the server's paths are left out.
"""

import re
from pathlib import Path

from evalsvc.service.labels import FIELDS, NAMES_CODE, SERVER_DECIDES, label

_PLURALS = {"tags": "tag", "env_kwargs": "env_kwarg"}
_WORD_VALUES = "standard|cleanrl|tianshou|sticky|nature|fire|fp32|fp16|int8|cpu|cuda"
_FLAG = re.compile(
    r"(?<![\w-])--(?P<name>[a-z]+(?:-[a-z]+)*)(?: or --no-(?P=name))?"
    rf"(?: (?P<value>(?:\d[\d.]*\d%?|\d%?|\S+-v\d+|cvar:[\d.]*\d|{_WORD_VALUES})(?![\w-]))"
    r"| (?:[A-Z]+(?:[:=][A-Z]+|\.toml)?)(?![\w/-]))?"
)
_KEY = re.compile(r"(?:^The (?:request|gate)|^Options): (\w+)(?:\.\S+)? is ")
_FOR_EVERYONE = {
    r"There is no store at .*": "The store is empty. Evaluate a checkpoint first.",
    r" To remove a run, use `evalsvc runs delete`\.| To join other files, open .*": "",
    r", which only --env MODULE:ID may do": ", which no request may do",
    r"If you trust it, give it on the command line with --env-kwarg": "Leave it out",
    r"--env MODULE:ID": "--env-module",
    r"run the command again": "send it again",
    r"`evalsvc runs list`": "the list of runs",
    r", run\s+evalsvc evaluate \S+ (--env \S+) (.*)\n": r", set \1 and \2. ",
}
_FOR_THE_PAGE = {
    r":\s+evalsvc inspect .*--probe": ", press “Inspect”.",
    r"`?evalsvc inspect(?: FILE --env ID --probe)?`?": "“Inspect”",
    r"evalsvc plot RUN --at overestimate -o FILE\.png": "“Largest overestimate” in the explorer",
    r"evalsvc replay": "the report's explorer",
    r"evalsvc plot": "The run's page",
    r"evalsvc compare": "“Compare two”",
    r"give its id to evalsvc report": "open its own report",
    r"/api/jobs lists them": "The page of jobs lists them",
    r" /openapi\.json lists what is accepted\.": "",
}


def field_name(field: str, page: bool) -> str:
    field = _PLURALS.get(field, field)
    return f"“{label(field)}”" if page else field


def reworded(message: str, db: Path, page: bool) -> str:
    """For a person at the `page`, or else for a client of the API."""
    for pattern, words in (_FOR_EVERYONE | (_FOR_THE_PAGE if page else {})).items():
        message = re.sub(pattern, words, message)
    message = _KEY.sub(lambda key: f"{field_name(key[1], page)} is ", message)
    message = re.sub(r"^(The request|The gate|Options): ", "", message)
    message = _FLAG.sub(lambda flag: _field(flag, page), message)
    # A client's broken text may be quoted in a message.
    message = without_paths(message, db).encode(errors="replace").decode()
    return re.sub(r"(^|\. )the (store|list)\b", r"\1The \2", message)


def without_paths(message: str, db: Path) -> str:
    inside = db.parent if db.parent.name else db.with_suffix("")
    return re.sub(rf"(?<![\w/]){re.escape(str(inside))}(?:[/.][^\s:]*\w)?\b", "the store", message)


def _field(flag: re.Match[str], page: bool) -> str:
    field, value = flag["name"].replace("-", "_"), flag["value"]
    if field not in FIELDS and field.removeprefix("no_") in FIELDS:
        field, value = field.removeprefix("no_"), "no" if page else "false"
    if field in FIELDS:
        return field_name(field, page) + (f"{' = ' if page else '='}{value}" if value else "")
    if field in NAMES_CODE:
        return "code of your own (on the command line only)"
    if field in SERVER_DECIDES:
        return f"{field}{f' {value}' if value else ''} (set when the server starts)"
    return flag[0]
