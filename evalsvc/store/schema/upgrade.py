"""Records of an older format, as this one has them."""

import re
from contextlib import suppress

from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.run import EpisodeSummary
from evalsvc.store.schema.columns import Document
from evalsvc.system.errors import BadInput

FORMAT_1_CAP = 27_000
"""The steps allowed where no limit was seen."""


def upgraded(document: Document) -> Document:
    """With the fields that an older format only implied."""
    if (document["kind"], document["format_version"]) != ("evaluation", 1):
        return document
    by_score_gate = re.match(
        r"evalsvc gate .* --(min-score|max-drop) ", f"{document.get('command')}"
    )
    document = document | {"stopped_early": bool(by_score_gate)}
    with suppress(KeyError, TypeError, ValueError):  # Checking the record says what is wrong.
        return _with_cut_short(document)
    return document


def _with_cut_short(document: Document) -> Document:
    """Labels the episodes that a cap ended. Every stored figure stays as it was."""
    if all(episode["end_reason"] != "truncated" for episode in document["episodes"]):
        return document
    from evalsvc.analysis.scores.summary import is_cut_short  # loads SciPy

    protocol = Protocol.model_validate(document["protocol"])
    limit = None if protocol.atari else _own_limit(protocol, document["command"])
    episodes = [
        one | {"cut_short": is_cut_short(EpisodeSummary.model_validate(one), protocol, limit)}
        for one in document["episodes"]
    ]
    score = document["score"] | {"cut_short": sum(one["cut_short"] for one in episodes)}
    return document | {"episodes": episodes, "score": score}


def _own_limit(protocol: Protocol, command: str) -> int | None:
    if protocol.env_factory:  # It is not at hand, so only the cap's origin can tell.
        cap = protocol.max_steps
        return None if cap == FORMAT_1_CAP or f" --max-steps {cap} " in f"{command} " else cap
    from evalsvc.envs.registry import env_spec

    with suppress(BadInput):
        return env_spec(protocol.env_id).max_episode_steps
    return protocol.max_steps
