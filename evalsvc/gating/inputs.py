"""All that a verdict follows from, and whether an earlier verdict followed from the same."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import PreparedAgent, Source
from evalsvc.evaluation.reading import read_agent
from evalsvc.evaluation.repeat import still_holds
from evalsvc.evaluation.sources import names_a_run, reading_for, run_or_path, share_a_spec
from evalsvc.gating.baseline import GatedAgent, open_baseline
from evalsvc.gating.golden import GoldenCheck, check_golden
from evalsvc.gating.history import baseline_run, is_latest, refuse_own_run
from evalsvc.rollout.pool import Pool
from evalsvc.spec.agent import Agent, UserFunction
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.results.verdict import Verdict
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.content_hash import content_hash
from evalsvc.system.errors import BadInput, NotFound

NAMES = {"spec", "model", "env_factory", "protocol", "baseline", "reference", "golden"}
"""Options that count by the content that was read through them."""
PLACES = {"db", "evidence", "cluster", "workers", "no_cache"}


@dataclass(frozen=True)
class GateInputs:
    options: GateOptions
    candidate: PreparedAgent
    baseline: GatedAgent | None
    reference: Agent | None
    golden: GoldenCheck | None = None

    @cached_property
    def sha256(self) -> str:
        options, baseline = self.options, self.baseline
        theirs: object = None
        if baseline and baseline.run:
            theirs = (baseline.run.digest(), baseline.outdated, baseline.playable is None)
        elif baseline and isinstance(baseline.playable, PreparedAgent):
            theirs = _content(baseline.playable)
        return content_hash(
            [
                options.model_dump_json(exclude=NAMES | PLACES),
                options.budget,
                _content(self.candidate),
                theirs,
                self.golden.sha256 if self.golden else None,
                self.reference.body if self.reference else None,
                self.candidate.agent.checkpoint.digest() if options.sql else None,  # SQL sees names
                self.candidate.pool.workers if options.limits_memory else None,
            ]
        )

    def gave(self, verdict: Verdict, store: Store) -> bool:
        """The user's code can change where no hash looks, so it is also replayed."""
        if verdict.inputs_sha256 != self.sha256:
            return False
        playables = (self.candidate, self.baseline and self.baseline.playable)
        if not any(playable and playable.edition for playable in playables):
            return True
        played = [(verdict.run_id, self.candidate)]
        if self.baseline and verdict.baseline:
            if verdict.baseline.played_again:
                return False  # No run holds those episodes.
            if isinstance(self.baseline.playable, PreparedAgent):
                played.append((verdict.baseline.run_id, self.baseline.playable))
        with suppress(NotFound):
            return all(still_holds(store.run(run_id), playable) for run_id, playable in played)
        return False


def read_inputs(
    source: Source, options: GateOptions, store: Store, pool: Pool, *, was_latest: bool = False
) -> GateInputs:
    """`was_latest` says that the baseline's id stands for an earlier `latest`."""
    latest, options = was_latest or is_latest(options.baseline), settled(options, store)
    named = None if options.baseline is None else run_or_path(options.baseline, store)
    # Reused episodes take no memory, so a limit on it needs real play.
    fresh = options.no_cache or options.limits_memory
    candidate = prepare(source, options.evaluation(no_cache=fresh), store, pool)
    if isinstance(candidate.agent.body, UserFunction) and (
        options.reference or (options.max_error, options.min_agreement) != (None, None)
    ):
        raise BadInput(f"{candidate.name} is a function, with no export to check. Gate its score.")
    reference = _read_reference(candidate, options)
    golden = check_golden(options.golden, candidate) if options.golden else None
    baseline = open_baseline(named, candidate, options, store) if options.max_drop else None
    if latest and baseline and baseline.run and baseline.run.model.sha256 == candidate.model.sha256:
        refuse_own_run(store, baseline.run, candidate.name)
    return GateInputs(options, candidate, baseline, reference, golden)


def settled(options: GateOptions, store: Store) -> GateOptions:
    """With a baseline run named for good, since `latest` moves, and its seeds as the default."""
    if (name := options.baseline) is None:
        return options
    if names_a_run(name):
        name = baseline_run(store, str(name)).run_id
    if not isinstance(named := run_or_path(name, store), SavedRun):
        return options
    seed = options.seed if "seed" in options.model_fields_set else named.run.seed
    return options.model_copy(update={"baseline": name, "seed": seed})


def _content(prepared: PreparedAgent) -> list[str]:
    descriptions = (prepared.model, prepared.protocol, prepared.engine, prepared.agent.training)
    content = [prepared.agent.checkpoint.checkpoint_id, *(one.digest() for one in descriptions)]
    # A function's folder changes with the files that it reads, which no description holds.
    return content + [prepared.folder.name] * (prepared.model.kind == "function")


def _read_reference(candidate: PreparedAgent, options: GateOptions) -> Agent | None:
    if options.reference is None:
        return None
    shared = share_a_spec(options, (Path(candidate.name), options.reference))
    reading = reading_for(options.reference, candidate.options, candidate.protocol.env_id, shared)
    ours, theirs = candidate.agent, read_agent(options.reference, reading)
    fits = [(a.observation.shape, a.observation.dtype, a.actions, a.pixels) for a in (ours, theirs)]
    if fits[0] != fits[1]:
        raise BadInput(
            f"{options.reference} and {candidate.name} differ in their observations or actions, "
            "so their Q-values cannot be set side by side. Check --reference."
        )
    return theirs
