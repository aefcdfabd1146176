"""What `gate`, `compare` and `verify` are given: a checkpoint, a stored run or an evidence file."""

import re
from collections.abc import Iterable
from pathlib import Path

from evalsvc.checkpoints.functions import function_named
from evalsvc.checkpoints.load import are_of_one_kind, describes_itself, states_setting
from evalsvc.checkpoints.reading import LAYER_KEYS, read_spec, spec_beside, specs_beside
from evalsvc.export.parity import is_rounding
from evalsvc.spec.options import TRAINING_FACTS, EvaluateOptions
from evalsvc.spec.protocol import ENV_IDENTITY, Protocol
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict
from evalsvc.store.evidence import Record, read_evidence
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput


def names_a_run(name: str | Path) -> bool:
    is_id = re.fullmatch(r"latest|[0-9a-f]+", str(name).strip(), re.IGNORECASE)
    return bool(is_id) and not Path(name).exists()


def is_evidence(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".json"


def run_or_path(name: str | Path, store: Store) -> SavedRun | Path:
    """The run that `name` stands for, or else the path of a checkpoint."""
    if names_a_run(name):
        return SavedRun(store.run(str(name)), store)
    if is_evidence(name):
        return SavedRun(as_run(read_evidence(Path(name)), name), store, Path(name))
    return Path(name)


def as_run(record: Record, name: str | Path) -> Run:
    if isinstance(record, Run):
        return record
    wanted = f"{record.run_id}.json" if isinstance(record, Verdict) else "one from `evaluate`"
    raise BadInput(
        f"{name} is the evidence of a {record.kind}, not of an evaluation. Use {wanted}."
    )


def share_a_spec(options: EvaluateOptions, named: Iterable[object]) -> bool:
    """Whether `--spec` is for every file, and not only for those that cannot do without it."""
    return bool(options.spec) and are_of_one_kind(one for one in named if isinstance(one, Path))


def has_own_spec(path: Path) -> bool:
    return not function_named(path) and bool(specs_beside(path))


def reading_for(
    path: Path, options: EvaluateOptions, env: str | None, shared_spec: bool = False
) -> EvaluateOptions:
    """Options that were given for other files, as far as they apply to this one."""
    for key in ("simulations", "arm"):  # which only some kinds of agent have
        if getattr(options, key) is not None and not states_setting(path, key):
            options = options.model_copy(update={key: None})
    whole, own_spec = describes_itself(path), has_own_spec(path)
    if not (whole or own_spec):
        return options.model_copy(update={"env": options.env or env})
    its_own = [key for key in TRAINING_FACTS if key != "arm"]
    if options.model and not whole and (beside := spec_beside(path)):
        whole = not LAYER_KEYS.isdisjoint(read_spec(beside).stated())
    its_own += ["model"] * whole + ["spec"] * (own_spec or not shared_spec)
    return options.model_copy(update=dict.fromkeys(its_own))


def refuse_unlike(
    names: tuple[str, str], first: Protocol, second: Protocol, *, ignore: tuple[str, ...] = ()
) -> None:
    differences = {
        key: both for key, both in first.differences(second).items() if key not in ignore
    }
    if "env_id" in differences:  # all else follows from it
        differences = {"env_id": (first.env_id, second.env_id)}
    advice = "Evaluate both again under one protocol, with --protocol or that setting's flag."
    if differences.keys() & ENV_IDENTITY:
        advice = "Name the checkpoints instead, so that both play the environment as it is now."
    if differences:
        settings = "; ".join(
            f"{key} is {ours} in the first and {theirs} in the second"
            for key, (ours, theirs) in differences.items()
        )
        raise BadInput(
            f"Cannot compare {names[0]} with {names[1]}: {settings}, so the scores measure "
            f"different tasks. {advice}"
        )


def refuse_other_data(first: Run, second: Run) -> None:
    if path := first.changed_data(second):
        raise BadInput(
            f"Cannot compare run {first.run_id} with run {second.run_id}: their environment read "
            f"{path}, which changed between them. Name the checkpoints instead."
        )


def refuse_wrong_export(run: Run) -> None:
    """The first release stored a score however far the export was from the network."""
    error, largest = run.parity.max_abs_error, run.parity.max_abs_q
    unchecked = run.format_version == 1 and run.model.precision == "fp32"
    # It also called a user's int8 or fp16 file fp32, and such a file was played as it is.
    exported = run.parity.reference != "onnx-reference"
    if unchecked and exported and not is_rounding(error, largest, "fp32"):
        raise BadInput(
            f"Run {run.run_id} played an export that was off by up to {error:.3g}, so its score is "
            f"not that of {run.checkpoint.path}. Evaluate that checkpoint again."
        )
