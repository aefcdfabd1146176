"""Evidence files: a record as JSON with a digest of its content, and its states as Parquet."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from evalsvc.spec.results.run import Run
from evalsvc.spec.results.training_run import TrainingRun
from evalsvc.spec.results.verdict import Verdict
from evalsvc.store.errors import EditedEvidence
from evalsvc.store.schema.columns import Document
from evalsvc.store.schema.upgrade import upgraded
from evalsvc.system.errors import BadInput, NotFound
from evalsvc.system.files import file_sha256

Record = Run | TrainingRun | Verdict
KINDS: dict[str, type[Record]] = {"evaluation": Run, "training": TrainingRun, "gate": Verdict}
MAX_EVIDENCE_BYTES = 512 << 20  # A run of a million episodes takes half of this.


class NotEvidence(BadInput):
    """The file is something else altogether."""


def record_id(record: Record) -> str:
    return record.verdict_id if isinstance(record, Verdict) else record.run_id


@dataclass(frozen=True, slots=True)
class Evidence:
    """A record with the document that it was saved as, which later versions leave as it is."""

    record: Record
    document: Document

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", self.id, re.ASCII):
            raise BadInput(f"{self.id!r:.80} cannot be a record's id, which names its files.")

    @classmethod
    def of(cls, record: Record) -> "Evidence":
        content = json.loads(record.model_dump_json())
        return cls(record, content | {"digest": _digest(content)})

    @classmethod
    def parse(cls, text: str, source: str) -> "Evidence":
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{source} is not whole JSON ({error}). Copy it again.") from None
        kind = document.get("kind") if isinstance(document, dict) else None
        if not isinstance(kind, str) or kind not in KINDS or "format_version" not in document:
            raise NotEvidence(
                f"{source} is not an evalsvc evidence file. Name a RUN_ID.json that evalsvc wrote."
            )
        model, version = KINDS[kind], document["format_version"]
        newest = model.model_fields["format_version"].default
        if isinstance(version, int) and version > newest:
            raise BadInput(
                f"{source} has format version {version}, and this evalsvc reads up to {newest}. "
                "Upgrade evalsvc."
            )
        if "digest" not in document:
            raise EditedEvidence(
                f"{source} has no digest, so it cannot be checked. Use the RUN_ID.json that "
                "evalsvc wrote beside the store, not the output of --json."
            )
        content = {key: value for key, value in document.items() if key != "digest"}
        if _digest(content) != document["digest"]:
            raise EditedEvidence(
                f"{source} was changed after it was written: its content does not match its "
                "digest. Restore the original, or run its command again."
            )
        return cls(model.checked(upgraded(content), source), document)

    @classmethod
    def load(cls, path: Path) -> "Evidence":
        try:
            if not path.is_file():
                raise NotFound(f"{path} is not a file. Check the path.")
            if path.stat().st_size > MAX_EVIDENCE_BYTES:
                raise NotEvidence(f"{path} is over 512 MiB, so it is not evidence. Check the path.")
            return cls.parse(path.read_text(encoding="utf-8-sig"), str(path))
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise NotEvidence(
                f"{path} is not UTF-8 text. Name a RUN_ID.json that evalsvc wrote."
            ) from None

    @property
    def id(self) -> str:
        return record_id(self.record)

    @property
    def digest(self) -> str:
        return str(self.document["digest"])

    @property
    def states_sha256(self) -> str | None:
        return self.record.states_sha256 if isinstance(self.record, Run) else None

    def text(self) -> str:
        return json.dumps(self.document, indent=2) + "\n"


def read_evidence(path: Path) -> Record:
    """The record in an evidence file; `EditedEvidence` if it does not match its digest."""
    return Evidence.load(path).record


def checked_states_file(evidence_file: Path, record: Record) -> Path | None:
    """The Parquet file beside a run's evidence, once its hash is seen to be the recorded one."""
    if not isinstance(record, Run) or record.states_sha256 is None:
        return None
    names = (evidence_file.with_suffix(".parquet"), evidence_file.parent / states_name(record))
    file = next((name for name in names if name.is_file()), None)
    if file is None:
        raise NotFound(f"{evidence_file} has no {names[0].name} beside it. Copy the two together.")
    if file_sha256(file) != record.states_sha256:
        raise EditedEvidence(
            f"{file} was changed or cut after it was written: it does not have the hash in "
            f"{evidence_file.name}. Copy it again."
        )
    return file


def states_name(record: Record) -> str:
    return f"{record_id(record)}.parquet"


def _digest(content: Document) -> str:
    # Layout, key order and 1 for 1.0 are a formatter's choices, and change nothing.
    numbers = json.loads(json.dumps(content), parse_float=_whole_as_int)
    canonical = json.dumps(numbers, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _whole_as_int(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
