"""Records of an older format, as this one has them."""

import re

from evalsvc.store.schema.columns import Document


def upgraded(document: Document) -> Document:
    """With the fields that an older format only implied."""
    if (document["kind"], document["format_version"]) != ("evaluation", 1):
        return document
    by_score_gate = re.match(
        r"evalsvc gate .* --(min-score|max-drop) ", f"{document.get('command')}"
    )
    return document | {"stopped_early": bool(by_score_gate)}
