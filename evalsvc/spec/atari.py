"""How an Atari game is played, and how its screens become an agent's input."""

from typing import Annotated, Literal

from pydantic import Field

from evalsvc.spec.base import AnyCase, Frozen, Probability, StepCount, added

MIN_SIDE, MAX_SIDE, MAX_STACK = 8, 512, 32
NoopMax = Annotated[int, Field(ge=0, le=1000)]
FrameSkip = Annotated[int, Field(ge=1, le=100)]
Serve = Annotated[Literal["none", "fire", "sb3", "sb3_start", "tianshou"], AnyCase]
"""`fire` replaces the agent's action at each serve until play moves. The rest play between the
agent's steps, as those libraries' wrappers do."""
Grey = Annotated[Literal["opencv", "gymnasium"], AnyCase]
Pipeline = Annotated[Literal["gymnasium", "sb3", "cleanrl", "tianshou", "dopamine"], AnyCase]


class Pixels(Frozen):
    """How Atari screens become an agent's input. They come from training, never a protocol."""

    pipeline: Pipeline = "gymnasium"
    size: Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)] = 84
    stack: Annotated[int, Field(ge=1, le=MAX_STACK)] = 4
    crop: tuple[int, int, int, int] | None = None
    """Top, bottom, left and right edges, applied before the resize."""
    grey: Grey = added("gymnasium")
    """The `cleanrl` pipeline's weights: OpenCV's, as in Gymnasium 0.29, or Gymnasium 1's own."""


class AtariRules(Frozen):
    game: Annotated[str, Field(pattern=r"^[a-z0-9_]+$")]
    sticky_prob: Probability
    noop_max: NoopMax
    frame_skip: FrameSkip
    max_frames: StepCount
    full_action_space: bool
    serve: Serve
