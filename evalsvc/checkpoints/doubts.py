"""Stops where a file and its environment allow two readings that would score differently."""

import numpy as np

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.reading import SCALING_KEYS, Reading, Undecided, either
from evalsvc.spec.agent import Agent, Described, UserModule
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput

_DARKEST_PIXELS = 64
"""An image with nothing brighter than this more likely holds codes or counts than pixels."""
_SAMPLED_STEPS = 20


def check_settled(
    contents: Contents, spec: Reading, reading: Reading, env: EnvInfo, options: EvaluateOptions
) -> None:
    """`spec` is what the user stated, and `reading` that with all else that is known."""
    for doubt in contents.doubts + (contents.doubts_on_atari if env.atari else ()):
        if not spec.stated().keys() & doubt.keys:
            raise Undecided(doubt.message, doubt.choices)
    if env.atari and contents.wrapper_skips_frames and reading.frame_skip is None:
        _check_frame_skip(contents.stated.env or reading.env or "")
    if contents.bounds and env.low and options.env_factory is None:
        _check_bounds(contents.bounds, env, reading)


def _check_frame_skip(trained_on: str) -> None:
    if "noframeskip" not in trained_on.lower():
        raise Undecided(
            f"its frame skip is in doubt. {trained_on} skips frames itself, so under its library's "
            "wrapper a step took about 16. If it was trained so, build that environment and name "
            "it with --env-factory MODULE:FACTORY. If it was trained with frameskip=1 or on a "
            "NoFrameskip id, set frame_skip = 4 in a spec.",
            either("frame_skip", 4),
        )


def _check_bounds(bounds: tuple[float, float], env: EnvInfo, reading: Reading) -> None:
    if not (np.allclose(env.low, bounds[0]) and np.allclose(env.high, bounds[1])):
        raise BadInput(
            f"its observations ran from {bounds[0]:g} to {bounds[1]:g}, and {reading.env}'s do "
            "not, so a wrapper rescaled them. Build the same environment in a function of your "
            "own, and name it with --env-factory MODULE:FACTORY."
        )


def check_pixels(
    agent: Agent, contents: Contents, reading: Reading, env: EnvInfo, options: EvaluateOptions
) -> None:
    """Standard divides an image by 255. That must be asked for, and is wrong for small codes."""
    seen, body = agent.observation, contents.body
    described = isinstance(body, Described) and body.network.observation.divisor == seen.divisor
    images = [part.columns for part in seen.parts if part.seen.divisor == (255,)]
    images += [slice(None)] * (seen.divisor == (255,))
    if described or reading.stated().keys() & SCALING_KEYS or not images:
        return
    # Any other file is read only under an assumption or a spec, which implies standard.
    if not options.assume and (contents.describes_itself or isinstance(agent.body, UserModule)):
        raise Undecided(
            "it takes pixels, and does not scale them itself. For pixels / 255, add --assume "
            'standard. For 0 to 255, set scaling = "none" in a spec, or for an agent of Tianshou '
            "add --assume tianshou.",
            either("scaling", "standard", "none"),
        )
    if env.largest_entries is None:
        return
    entries = env.largest_entries(_SAMPLED_STEPS)
    if (largest := min(int(entries[image].max()) for image in images)) >= _DARKEST_PIXELS:
        return
    raise Undecided(
        f"the uint8 observations of {reading.env} run from 0 to {largest}, so they may be codes "
        'and not pixels. In a spec, set scaling = "none" if the network saw them as they are, or '
        'scaling = "standard" if it saw them divided by 255.',
        either("scaling", "none", "standard"),
    )
