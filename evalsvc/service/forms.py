"""All that a request may say about a job. No field here can name code, a module or a path."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, BinaryIO

from fastapi import UploadFile
from pydantic import AfterValidator, Field

from evalsvc.checkpoints.reading import ATARI_ASSUMPTIONS
from evalsvc.envs.protocols import NAMED
from evalsvc.service.fields import RequestFields, RunRef
from evalsvc.spec.atari import Serve
from evalsvc.spec.base import AnyCase, Probability, StepCount
from evalsvc.spec.env_kwargs import check_plain, parse_kwargs
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import EnvId, Risk
from evalsvc.spec.results.measurements import Precision
from evalsvc.spec.search import Simulations
from evalsvc.system.errors import BadInput

DATA_FILE = re.compile(r".+\.(bin|ckpt|h5|json|npz|onnx|pkl|pth?|safetensors|tar|toml|zip)", re.I)
KEY_VALUE_FIELDS = {"env_kwarg": "env_kwargs", "min_info": "min_info", "max_info": "max_info"}


def _one_of(names: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"use one of {', '.join(names)}")
        return name

    return AfterValidator(check)


@dataclass(frozen=True, slots=True)
class Submission:
    checkpoint: str
    options: dict[str, Any]
    files: dict[str, BinaryIO]
    """By the names, relative to the job's folder, that the checkpoint and the options give."""


class EvaluationForm(RequestFields):
    """Each field is the command line's option of that name."""

    checkpoint: UploadFile
    spec: UploadFile | None = None
    protocol_file: UploadFile | None = None
    protocol: Annotated[str, AnyCase, _one_of(NAMED)] | None = Field(
        default=None, description=", ".join(NAMED)
    )
    env: EnvId | None = None
    env_kwarg: list[str] | None = Field(default=None, description="KEY=VALUE; numbers and words")
    info: list[str] | None = None
    assume: Annotated[str, AnyCase, _one_of(ATARI_ASSUMPTIONS)] | None = Field(
        default=None, description=", ".join(ATARI_ASSUMPTIONS)
    )
    gamma: Probability | None = None
    reward_clip: bool | None = None
    life_loss_terminal: bool | None = None
    episodes: int | None = Field(default=None, ge=1, description="30; for a score gate, up to 500")
    seed: int | None = Field(default=None, ge=0)
    epsilon: Probability | None = None
    max_steps: StepCount | None = None
    serve: Serve | None = None
    risk: Risk | None = None
    noisy: bool | None = None
    action_mask: bool | None = None
    sample: bool | None = None
    simulations: Simulations | None = None
    precision: Annotated[Precision, AnyCase] | None = None
    distributions: bool | None = None
    diagnostics: bool | None = None
    no_cache: bool | None = None
    step: int | None = Field(default=None, ge=0)
    tag: list[str] | None = Field(default=None, description="KEY=VALUE; repeat for more")

    def submission(self, max_episodes: int) -> Submission:
        """Refuses now whatever can be refused without reading a file."""
        options: dict[str, Any] = {}
        files = {}
        for field, value in self:
            option = "tags" if field == "tag" else field.removesuffix("_file").removesuffix("_run")
            if value is None:
                continue
            if option in options:
                raise BadInput(f"The request gives the {option} in two ways. Keep one.")
            if hasattr(value, "file"):
                if not value.size:
                    raise BadInput(f"The file given as {field} is empty. Check the upload.")
                folder = "" if field == "checkpoint" else f"{option}/"
                options[option] = folder + plain_name(value.filename or "")
                files[options[option]] = value.file
            else:
                options[option] = value
        checkpoint = options.pop("checkpoint")
        for field in options.keys() & KEY_VALUE_FIELDS:
            options[KEY_VALUE_FIELDS[field]] = parse_kwargs(options.pop(field), field)
        check_plain(options.get("env_kwargs", {}), "The request")
        if (episodes := self._episodes(options)) > max_episodes:
            if self.episodes:
                raise BadInput(
                    f"{episodes:,} episodes is over this server's limit of {max_episodes:,} a job. "
                    "Ask for fewer, or start the server with a higher --max-episodes."
                )
            options["episodes"] = max_episodes
        return Submission(checkpoint, options, files)

    def _episodes(self, options: dict[str, Any]) -> int:
        return EvaluateOptions.checked(options, "The request").episodes


class GateForm(EvaluationForm):
    min_score: float | None = None
    baseline: UploadFile | None = Field(default=None, description="A checkpoint or evidence file")
    baseline_run: RunRef | None = Field(default=None, description="A stored run, as the baseline")
    max_drop: str | None = Field(default=None, max_length=40, description="Such as 2.5 or 10%")
    alpha: float | None = None
    score_range: list[float] | None = Field(default=None, description="The lowest, the highest")
    max_error: float | None = None
    min_agreement: Probability | None = None
    min_info: list[str] | None = Field(default=None, description="KEY=X")
    max_info: list[str] | None = Field(default=None, description="KEY=X")
    max_gap: float | None = None
    max_latency_ms: float | None = None
    max_ram_mb: float | None = None
    max_vram_mb: float | None = None
    max_model_vram_mb: float | None = None

    def _episodes(self, options: dict[str, Any]) -> int:
        return GateOptions.checked(options, "The request").budget


def plain_name(filename: str) -> str:
    """The client's name for a file, made harmless: no folder, and a suffix that only data has."""
    name = re.sub(r"[^\w.=+-]", "_", re.split(r"[/\\]", filename)[-1])
    name = name.encode()[-120:].decode(errors="ignore").lstrip(".-") or "upload"
    return name if DATA_FILE.fullmatch(name) else f"{name}.bin"
