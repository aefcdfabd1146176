"""All that a request may say about a job. No field here can name code, a module or a path.

An option that is a number, a switch or a choice is a field by itself. Text could name any of
those three, so each option that takes text is written out here.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, Literal

from fastapi import UploadFile
from pydantic import AfterValidator, Field, TypeAdapter, create_model

from evalsvc.checkpoints.reading import ATARI_ASSUMPTIONS
from evalsvc.envs.protocols import NAMED
from evalsvc.service.fields import RequestFields, RunRef
from evalsvc.service.labels import FIELDS, GATE_ONLY, HINTS
from evalsvc.spec.base import AnyCase
from evalsvc.spec.env_kwargs import check_plain, parse_kwargs
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import EnvId, Risk
from evalsvc.spec.tags import parse_tags
from evalsvc.system.errors import BadInput

DATA_FILE = re.compile(
    r".+\.(bin|checkpoint|ckpt|csv|d3|data|h5|jsonl?|keras|msgpack|np[yz]|onnx|pkl|pt[h2]?"
    r"|safetensors|tar|toml|yml|zip)",
    re.IGNORECASE,
)
MAX_FILES = 500
"""Of one field. Starlette takes twice as many in a request."""
OPTION_OF = {
    "protocol_file": "protocol",
    "baseline_run": "baseline",
    "tag": "tags",
    "env_kwarg": "env_kwargs",
}


@dataclass(frozen=True, slots=True)
class Submission:
    checkpoints: tuple[str, ...]
    options: dict[str, Any]
    files: dict[str, BinaryIO]
    """By the names, relative to the job's folder, that the checkpoints and the options give."""


class JobForm(RequestFields):
    """Each field is the command line's option of that name."""

    checkpoint: UploadFile

    def submission(self, max_episodes: int) -> Submission:
        """Refuses now whatever can be refused without reading a file."""
        options: dict[str, Any] = {}
        files: dict[str, BinaryIO] = {}

        def keep(upload: UploadFile, field: str, folder: str = "") -> str:
            name = folder + plain_name(upload.filename or "")
            if not upload.size or name in files:
                fault = "has the name of another" if upload.size else "is empty"
                raise BadInput(f"The file given as --{field.replace('_', '-')} {fault}. Check it.")
            files[name] = upload.file
            return name

        checkpoints = tuple(keep(one, "checkpoint", folder) for one, folder in self._checkpoints())
        for field, value in self:
            option = OPTION_OF.get(field, field)
            if value is None or field == "checkpoint":
                continue
            if option in options:
                other = f"--{option}-{'run' if option == 'baseline' else 'file'}"
                raise BadInput(f"The request gives both --{option} and {other}. Keep one.")
            if field == "companion":
                for upload in value:
                    keep(upload, field)
            else:
                is_file = hasattr(value, "file")
                options[option] = keep(value, field, f"{option}/") if is_file else value
        allowed = max(1, max_episodes // len(checkpoints))
        if (episodes := self._episodes(options)) > allowed:
            if "episodes" in options:
                each = f" for each of {len(checkpoints)} checkpoints" * (len(checkpoints) > 1)
                raise BadInput(
                    f"--episodes is {episodes:,}{each}, over this server's limit of "
                    f"{max_episodes:,} a job. Ask for fewer, or have the server started with a "
                    "higher limit."
                )
            options["episodes"] = allowed
        return Submission(checkpoints, options, files)

    def _checkpoints(self) -> list[tuple[UploadFile, str]]:
        """Each with its folder."""
        return [(self.checkpoint, "")]

    def _episodes(self, options: dict[str, Any]) -> int:
        evaluation = {name: value for name, value in options.items() if name != "robustness"}
        return EvaluateOptions.checked(evaluation, "The request").episodes


class _RuledForm(JobForm):
    def _episodes(self, options: dict[str, Any]) -> int:
        return GateOptions.checked(options, "The request").budget


class _RaceForm(JobForm):
    checkpoint: Annotated[list[UploadFile], Field(min_length=1, max_length=MAX_FILES)]  # type: ignore[assignment]

    def _checkpoints(self) -> list[tuple[UploadFile, str]]:
        """Folders tell files of one name apart, unless that would part them from companions."""
        names = {plain_name(upload.filename or "") for upload in self.checkpoint}
        numbered = len(names) < len(self.checkpoint) and not dict(self)["companion"]
        return [(upload, f"{n}/" * numbered) for n, upload in enumerate(self.checkpoint, 1)]


def _pairs(parse: Callable[[list[str]], dict[str, Any]]) -> Any:
    """A field of KEY=VALUE texts. They are parsed here, so that a refusal names the field."""

    def parsed(texts: list[str]) -> dict[str, Any]:
        try:
            return parse(texts)
        except BadInput as error:
            raise ValueError(str(error)) from None

    return Annotated[list[str], AfterValidator(parsed)]


def _plain_kwargs(texts: list[str]) -> dict[str, Any]:
    check_plain(kwargs := parse_kwargs(texts), "it")
    return kwargs


_WRITTEN_OUT: dict[str, Any] = {
    "companion": Annotated[list[UploadFile], Field(max_length=MAX_FILES)],
    "spec": UploadFile,
    "protocol": Annotated[Literal[*NAMED], AnyCase],
    "protocol_file": UploadFile,
    "env": EnvId,
    "assume": Annotated[Literal[*ATARI_ASSUMPTIONS], AnyCase],
    "risk": Risk,
    "score_range": Annotated[list[float], Field(min_length=2, max_length=2)],
    "tag": _pairs(parse_tags),
    "env_kwarg": _pairs(_plain_kwargs),
    "info": list[str],
    "min_info": _pairs(partial(parse_kwargs, flag="it")),
    "max_info": _pairs(partial(parse_kwargs, flag="it")),
    "baseline": UploadFile,
    "baseline_run": RunRef,
    "reference": UploadFile,
    "golden": UploadFile,
    "max_drop": Annotated[str, Field(max_length=40)],
}


def _plain_options() -> dict[str, Any]:
    plain = {}
    for name, field in GateOptions.model_fields.items():
        if name in FIELDS and name not in _WRITTEN_OUT:
            kind = Annotated[field.annotation, *field.metadata, Field()]  # type: ignore[name-defined]
            schema = TypeAdapter(kind).json_schema()
            choices = schema.get("anyOf", [schema])
            types = {one.get("type") for one in choices if "enum" not in one}
            if types <= {"boolean", "integer", "number", "null"}:
                plain[name] = kind
    return plain


def _form(name: str, base: type[JobForm], kinds: dict[str, Any]) -> type[JobForm]:
    fields: dict[str, Any] = {
        field: (kind | None, Field(default=None, description=HINTS.get(field)))
        for field, kind in kinds.items()
    }
    return create_model(name, __base__=base, __doc__=JobForm.__doc__, **fields)


_EVERY = _WRITTEN_OUT | _plain_options()
_UNRULED = {field: kind for field, kind in _EVERY.items() if field not in GATE_ONLY}
if TYPE_CHECKING:
    InspectionForm = JobForm
    EvaluationForm = JobForm
    GateForm = JobForm
    SelectionForm = JobForm
else:
    InspectionForm = _form("InspectionForm", JobForm, _UNRULED)
    EvaluationForm = _form("EvaluationForm", JobForm, _UNRULED | {"robustness": bool})
    GateForm = _form("GateForm", _RuledForm, _EVERY)
    SelectionForm = _form("SelectionForm", _RaceForm, _UNRULED)


def plain_name(filename: str) -> str:
    """The client's name for a file, made harmless: no folder, and a suffix that only data has."""
    name = re.sub(r"[^\w.=+-]", "_", re.split(r"[/\\]", filename)[-1])
    name = name.encode()[-120:].decode(errors="ignore").lstrip(".-") or "upload"
    return name if DATA_FILE.fullmatch(name) else f"{name}.bin"
