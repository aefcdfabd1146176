"""How a game is played. With the weights and a seed, a protocol decides an episode."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from evalsvc.spec.base import Frozen, Probability

MAX_STEPS = 10_000_000


def _names_no_module(env_id: str) -> str:
    if ":" in env_id:
        raise ValueError("that env id would import a module; use --env-factory MODULE:FACTORY")
    return env_id


def _known_risk(risk: str) -> str:
    match = re.fullmatch(r"cvar:(\d*\.?\d+)", risk)
    if not match or not 0 < float(match[1]) <= 1:
        raise ValueError("write cvar:ALPHA with ALPHA in (0, 1], such as cvar:0.25")
    return f"cvar:{float(match[1])}"


AnyCase = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
EnvId = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_names_no_module)]
Risk = Annotated[str, AnyCase, AfterValidator(_known_risk)]
StepCount = Annotated[int, Field(ge=1, le=MAX_STEPS)]
NoopMax = Annotated[int, Field(ge=0, le=1000)]
FrameSkip = Annotated[int, Field(ge=1, le=100)]
Serve = Annotated[Literal["none", "fire", "sb3"], AnyCase]
"""`fire` replaces the agent's action at each serve until play moves. `sb3` plays actions 1 and 2
between steps at the start and after each lost life, then starts a new frame stack."""
Pipeline = Annotated[Literal["gymnasium", "sb3", "cleanrl", "tianshou", "dopamine"], AnyCase]


class Pixels(Frozen):
    """How Atari screens become an agent's input. They come from training, never a protocol."""

    pipeline: Pipeline = "gymnasium"
    size: Annotated[int, Field(ge=8, le=512)] = 84
    stack: Annotated[int, Field(ge=1, le=32)] = 4
    crop: tuple[int, int, int, int] | None = None
    """Top, bottom, left and right edges, applied before the resize."""


class AtariRules(Frozen):
    game: Annotated[str, Field(pattern=r"^[a-z0-9_]+$")]
    sticky_prob: Probability
    noop_max: NoopMax
    frame_skip: FrameSkip
    max_frames: StepCount
    full_action_space: bool
    serve: Serve


class Protocol(Frozen):
    """Every setting resolved. Whatever changes a score has no default."""

    env_id: EnvId
    epsilon: Probability
    max_steps: StepCount
    atari: AtariRules | None
    pixels: Pixels | None
    risk: Risk | None
    noisy: bool
    """Noisy layers draw from the episode's seed at each step, instead of using mean weights."""
    env_factory: str | None
    """The name of the user's factory. A label only: nothing imports it from here."""

    @property
    def protocol_id(self) -> str:
        return self.digest()[:16]

    @property
    def cvar_alpha(self) -> float | None:
        return float(self.risk.partition(":")[2]) if self.risk else None

    def differences(self, other: "Protocol") -> dict[str, tuple[Any, Any]]:
        """The settings that make two scores measure different tasks, with both values."""
        ours, theirs = self._task(), other._task()
        return {
            key: (ours.get(key), theirs.get(key))
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        }

    def _task(self) -> dict[str, Any]:
        # Pixels are the agent's own eyes, and two Atari ids can name one game.
        task = self.model_dump(exclude={"atari", "pixels"})
        return task | self.atari.model_dump() | {"env_id": None} if self.atari else task


class PlaySettings(Frozen):
    """Part of a protocol, as a checkpoint, a named protocol, a file or flags state it."""

    env: EnvId | None = None
    epsilon: Probability | None = None
    max_steps: StepCount | None = None
    sticky_prob: Probability | None = None
    noop_max: NoopMax | None = None
    frame_skip: FrameSkip | None = None
    max_frames: StepCount | None = None
    full_action_space: bool | None = None
    serve: Serve | None = None
    risk: Risk | None = None
    noisy: bool | None = None

    def overridden_by(self, other: "PlaySettings") -> "PlaySettings":
        return self.model_copy(update=other.model_dump(exclude_none=True))
