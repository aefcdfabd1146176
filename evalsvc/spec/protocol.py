"""How a game is played. With the weights and a seed, a protocol decides an episode."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, JsonValue

from evalsvc.spec.atari import AtariRules, FrameSkip, NoopMax, Pixels, Serve
from evalsvc.spec.base import AnyCase, Frozen, Probability, StepCount, added
from evalsvc.spec.env_kwargs import EnvKwargs
from evalsvc.spec.search import Simulations


def _names_no_module(env_id: str) -> str:
    if ":" in env_id:
        raise ValueError("that env id would import a module, which only --env MODULE:ID may do")
    return env_id


def _known_risk(risk: str) -> str:
    match = re.fullmatch(r"cvar:(\d*\.?\d+)", risk)
    if not match or not 0 < float(match[1]) <= 1:
        raise ValueError("write cvar:ALPHA with ALPHA in (0, 1], such as cvar:0.25")
    return f"cvar:{float(match[1])}"


EnvId = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_names_no_module)]
Risk = Annotated[str, AnyCase, AfterValidator(_known_risk)]


ENV_IDENTITY = ("env_arguments", "env_code")
"""The parts of an `EnvIdentity`, as `Protocol.differences` names them."""


class EnvIdentity(Frozen):
    """Hashes of what makes an environment that is not a stock game."""

    arguments: str = Field(description="Of the values that its factory or its id carries")
    code: str = Field(description="Of its code, and the values which that code names")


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
    env_kwargs: dict[str, JsonValue] = added({}, "The arguments with which the env is made")
    env_identity: EnvIdentity | None = added(None, "Null for a stock game")
    action_mask: bool = added(False, "Only actions that the env allows are played")
    sample: bool = added(False, "Actions are drawn from the policy, by the episode's seed")
    simulations: Simulations | None = added(None, "Of each search; null unless the agent plans")

    def __hash__(self) -> int:
        return hash(self.digest())

    @property
    def own_env(self) -> bool:
        """The env is the user's, so its id says nothing about how it behaves."""
        return bool(self.env_factory or self.env_identity)

    @property
    def protocol_id(self) -> str:
        return self.digest()[:16]

    @property
    def cvar_alpha(self) -> float | None:
        return float(self.risk.partition(":")[2]) if self.risk else None

    def differences(self, other: "Protocol") -> dict[str, tuple[Any, Any]]:
        """The settings that make two scores measure different tasks, with both values."""
        ours, theirs = self._task(), other._task()
        if self.pixels and other.pixels and self.pixels.pipeline == other.pixels.pipeline:
            # The first release greyed CleanRL's frames wrongly, so its scores are no baseline.
            ours["grey"], theirs["grey"] = self.pixels.grey, other.pixels.grey
        if self.simulations is None or other.simulations is None:  # only one of them can search
            ours["simulations"] = theirs["simulations"] = None
        return {
            key: (ours.get(key), theirs.get(key))
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        }

    def _task(self) -> dict[str, Any]:
        # Pixels are the agent's own eyes, and two Atari ids can name one game.
        task = self.model_dump(exclude={"atari", "pixels", "env_identity"})
        task |= {f"env_{part}": digest for part, digest in self.env_identity or ()}
        return task | self.atari.model_dump() | {"env_id": None} if self.atari else task


class PlaySettings(Frozen):
    """Part of a protocol, as a checkpoint, a named protocol, a file or flags state it."""

    env: EnvId | None = None
    env_kwargs: EnvKwargs | None = None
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
    action_mask: bool | None = None
    sample: bool | None = None
    simulations: Simulations | None = None

    def overridden_by(self, other: "PlaySettings") -> Self:
        """Arguments are overridden one by one, and apply only to the env that they are for."""
        same_env = not (self.env and other.env) or self.env.lower() == other.env.lower()
        kwargs = ((same_env and self.env_kwargs) or {}) | (other.env_kwargs or {})
        update = other.model_dump(exclude_none=True) | {"env_kwargs": kwargs or None}
        return self.model_copy(update=update)
