"""The page's form: one control for each field that a request may carry."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from evalsvc.service.forms import EvaluationForm, GateForm
from evalsvc.service.labels import HINTS, SECTIONS, label, section_of
from evalsvc.spec.gate import GateOptions

Widget = Literal["file", "files", "select", "checkbox", "number", "pair", "lines", "text"]


@dataclass(frozen=True, slots=True)
class Control:
    name: str
    label: str
    hint: str
    widget: Widget
    choices: dict[str, str]
    """What a select shows, by value."""


def form_sections() -> dict[str, list[Control]]:
    """By title, in the order of `SECTIONS`."""
    schemas = {
        name: schema
        for form in (GateForm, EvaluationForm)
        for name, schema in form.model_json_schema()["properties"].items()
    }
    sections = defaultdict(list, {title: list[Control]() for title in SECTIONS})
    for name in dict.fromkeys([*HINTS, *schemas]):
        if name in schemas:
            widget, choices = _widget(name, schemas[name])
            control = Control(name, label(name), HINTS.get(name, ""), widget, choices)
            sections[section_of(name)].append(control)
    return sections


def _widget(name: str, schema: dict[str, Any]) -> tuple[Widget, dict[str, str]]:
    while "anyOf" in schema:
        schema = schema["anyOf"][0]
    item = schema.get("items", schema)
    if "contentMediaType" in item or item.get("format") == "binary":
        return "files" if "items" in schema or name == "checkpoint" else "file", {}
    if "items" in schema:
        return "pair" if item["type"] == "number" else "lines", {}
    if "enum" in schema:
        return "select", {choice: choice for choice in schema["enum"]}
    if schema["type"] == "boolean":
        option = GateOptions.model_fields.get(name)
        if option is None or option.default is False:
            return "checkbox", {}
        return "select", {"true": "yes", "false": "no"}
    return "text" if schema["type"] == "string" else "number", {}
