"""A gate's rules, from flags, keywords or a TOML file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from evalsvc.spec.base import Frozen, Probability
from evalsvc.spec.options import MAX_INFO_KEYS, EvaluateOptions, InfoKey, Points, refuse_module
from evalsvc.system.errors import BadInput
from evalsvc.system.files import USERS_OWN_KEYS, read_settings

SCORE_BUDGET = 500
MAX_SQL_RULES = 100
# In a file these are relative to the file. The last two may also be names that are not paths.
PATH_KEYS = ("spec", "db", "evidence", "reference", "golden")
PATH_OR_NAME_KEYS = ("baseline", "protocol")


class Margin(Frozen):
    """How far a score may fall: points, or a share of the size of the baseline's mean."""

    points: float = 0.0
    share: float = 0.0

    def __str__(self) -> str:
        return f"{self.share * 100:.10g}%" if self.share else f"{self.points:.10g}"


def _margin(drop: Any) -> Any:
    if isinstance(drop, Margin):
        return drop
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e[-+]?\d\d?)?)\s*(%?)\s*", str(drop))
    if not match:
        raise ValueError('write points or a percentage of at least zero, such as 2.5 or "10%"')
    size = float(match[1])
    return {"share": size / 100} if match[2] else {"points": size}


def _named_queries(queries: Any) -> Any:
    if isinstance(queries, str):
        return {"sql": queries}
    if isinstance(queries, list | tuple):
        return {f"sql-{number}": query for number, query in enumerate(queries, 1)}
    return queries


Limit = Annotated[float, Field(ge=0)]
InfoLimits = Annotated[dict[InfoKey, Points], Field(max_length=MAX_INFO_KEYS)]


class GateOptions(EvaluateOptions):
    min_score: Points | None = None
    baseline: str | Path | None = None
    max_drop: Annotated[Margin, BeforeValidator(_margin)] | None = None
    alpha: Annotated[float, Field(ge=1e-9, le=0.25)] = 0.05
    max_error: Limit | None = None
    min_agreement: Probability | None = None
    reference: Path | None = None
    golden: Path | None = None
    max_gap: float | None = None
    min_info: InfoLimits = Field(default={})
    max_info: InfoLimits = Field(default={})
    max_latency_ms: Limit | None = None
    max_ram_mb: Limit | None = None
    max_vram_mb: Limit | None = None
    max_model_vram_mb: Limit | None = None
    sql: Annotated[dict[str, str], BeforeValidator(_named_queries)] = Field(
        default_factory=dict, max_length=MAX_SQL_RULES
    )

    @property
    def tests_score(self) -> bool:
        return self.min_score is not None or self.max_drop is not None

    @property
    def tests_info(self) -> bool:
        return bool(self.min_info or self.max_info)

    @property
    def limits_memory(self) -> bool:
        return (self.max_ram_mb, self.max_vram_mb, self.max_model_vram_mb) != (None, None, None)

    @property
    def checks_run(self) -> bool:
        """Some rule reads the finished run, and not only its scores."""
        limits = (self.max_error, self.min_agreement, self.max_gap, self.max_latency_ms)
        return (
            bool(self.sql)
            or self.limits_memory
            or self.tests_info
            or any(one is not None for one in limits)
        )

    @property
    def budget(self) -> int:
        """The most episodes that each agent plays."""
        given = "episodes" in self.model_fields_set
        return (
            SCORE_BUDGET if (self.tests_score or self.tests_info) and not given else self.episodes
        )

    def evaluation(self, **changes: Any) -> EvaluateOptions:
        """The options that say how to read and play the candidate."""
        given = self.model_fields_set & EvaluateOptions.model_fields.keys()
        settings = {name: getattr(self, name) for name in given}
        if self.tests_info:
            settings["info"] = sorted({*self.info, *self.min_info, *self.max_info})
        return EvaluateOptions(**settings | changes)

    @model_validator(mode="after")
    def _has_whole_rules(self) -> Self:
        if self.baseline is not None and self.max_drop is None:
            raise ValueError(
                "a baseline needs --max-drop, such as --max-drop 10%. To compare Q-values "
                "with it instead, name it as --reference"
            )
        if self.max_drop is not None and self.baseline is None and self.precision == "fp32":
            raise ValueError("--max-drop needs --baseline, or a --precision to set against fp32")
        if self.reference and self.max_error is None and self.min_agreement is None:
            raise ValueError("--reference needs --max-error or --min-agreement")
        if self.limits_memory and self.cluster:
            raise ValueError("memory is measured on this machine only, so leave out --cluster")
        if not (self.tests_score or self.checks_run or self.golden):
            raise ValueError(
                "there is no rule. Give --min-score, --baseline with --max-drop, --max-error, "
                "--min-agreement or another limit"
            )
        return self


def gate_options(config: Path | None, given: Mapping[str, Any]) -> GateOptions:
    """The file's settings, overridden by those given directly. SQL rules add to the file's."""
    stated = _read_config(config) if config else {}
    settings = stated | {name: value for name, value in given.items() if value is not None}
    for key in USERS_OWN_KEYS:
        if isinstance(given.get(key), Mapping) and isinstance(stated.get(key), dict):
            settings[key] = {**stated[key], **given[key]}
    ours, theirs = _named_queries(given.get("sql")), _named_queries(stated.get("sql"))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        renamed = {f"{name} (added)" if name in theirs else name: ours[name] for name in ours}
        settings["sql"] = theirs | renamed
    return GateOptions.checked(settings, f"The gate in {config}" if config else "The gate")


def _read_config(config: Path) -> dict[str, Any]:
    settings = read_settings(config)
    for key in sorted(settings.keys() & {"model", "env_factory"}):
        flag = key.replace("_", "-")
        raise BadInput(f"{config} sets {key}, but a file may not name code. Give --{flag} instead.")
    refuse_module(settings, config)
    for key in (*PATH_KEYS, *PATH_OR_NAME_KEYS):
        if isinstance(value := settings.get(key), str):
            beside = config.parent / value
            if key in PATH_KEYS or beside.suffix or beside.exists():
                settings[key] = str(beside)
    return settings
