"""A bundle: JSON documents, one a line, compressed with xz. Evidence takes a fifth of the room."""

import json
import lzma
from collections.abc import Iterable
from pathlib import Path

from evalsvc.store.evidence import MAX_EVIDENCE_BYTES, Evidence, NotEvidence
from evalsvc.store.schema.columns import Document
from evalsvc.system.errors import BadInput

SUFFIX = ".jsonl.xz"


def bundled(documents: Iterable[Document]) -> bytes:
    lines = (json.dumps(document, separators=(",", ":")) + "\n" for document in documents)
    return lzma.compress("".join(lines).encode())


def bundle_lines(path: Path) -> list[str]:
    try:
        with lzma.open(path) as file:
            content = file.read(MAX_EVIDENCE_BYTES + 1)
    except (lzma.LZMAError, EOFError) as error:
        raise BadInput(f"{path} is not a whole xz file ({error}). Copy it again.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_EVIDENCE_BYTES:
        raise NotEvidence(f"{path} unpacks to over 512 MiB, so it is not evidence. Check the path.")
    return [line.decode(errors="replace") for line in content.splitlines()]


def evidence_in_file(path: Path) -> list[Evidence]:
    """The one record of an evidence file, or those of a bundle, whose first line is its header."""
    if not path.name.endswith(SUFFIX):
        return [Evidence.load(path)]
    if not (lines := bundle_lines(path)[1:]):
        raise NotEvidence(f"{path} holds no evidence. Name a file that a study wrote.")
    return [Evidence.parse(line, f"{path}, line {n}") for n, line in enumerate(lines, start=2)]
