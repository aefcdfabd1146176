"""The first step: from a checkpoint, or a stored run, to a model that is ready to play."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from evalsvc.envs.identity import env_maker
from evalsvc.evaluation.play import sample_states
from evalsvc.evaluation.prepared import Costs, Playable, PreparedAgent, Source
from evalsvc.evaluation.reading import protocol_and_env, read_agent
from evalsvc.export.model import Model, export_model, noise_size_of
from evalsvc.export.precision import lower_precision
from evalsvc.rollout.pool import Pool, Rollout
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.measurements import Precision
from evalsvc.spec.results.run import Run
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

CALIBRATION_SEEDS = range(2**62, 2**62 + 16)
"""Beyond every seed that a user can ask for, and the same for every run."""
CALIBRATION_MAX_STEPS = 2000


def prepare(source: Source, options: EvaluateOptions, store: Store, pool: Pool) -> PreparedAgent:
    """Read, check and export a checkpoint. Bad input is refused before anything is written."""
    costs = Costs()
    with costs.clock.phase("read"):
        agent = read_agent(source, options)
        protocol, env = protocol_and_env(agent, options)

    def playable_as(model: Model, precision: Precision, rules: Protocol) -> Playable:
        return _playable(agent.checkpoint.path, model, precision, rules, options, store, pool)

    def calibration() -> NDArray[Any]:
        short = {"max_steps": min(protocol.max_steps, CALIBRATION_MAX_STEPS)}
        player = playable_as(model, "fp32", protocol.model_copy(update=short))
        return sample_states(player, CALIBRATION_SEEDS).observations

    with costs.clock.phase("export"):
        model = export_model(agent, protocol)
        lowered = lower_precision(model.serialized, options.precision, calibration)
        playable = playable_as(replace(model, serialized=lowered), options.precision, protocol)
    return PreparedAgent(
        **vars(replace(playable, costs=costs)),
        agent=agent,
        env=env,
        fp32_sha256=model.info("fp32").sha256,
    )


def resume(run: Run, options: EvaluateOptions, store: Store, pool: Pool) -> Playable:
    """A stored run's kept model under the run's own protocol; no checkpoint is needed."""
    path, serialized = store.model_path(run.model.sha256), b""
    with suppress(OSError):
        serialized = path.read_bytes()
    if hashlib.sha256(serialized).hexdigest() != run.model.sha256:
        raise BadInput(
            f"The model of run {run.run_id} is missing or damaged at {path}. "
            f"Evaluate {run.checkpoint.path} again with this store."
        )
    model = Model(serialized, run.model.head, run.model.value_derived, noise_size_of(serialized))
    name, precision = run.checkpoint.path, run.model.precision
    return _playable(name, model, precision, run.protocol, options, store, pool)


def _playable(
    name: str,
    model: Model,
    precision: Precision,
    protocol: Protocol,
    options: EvaluateOptions,
    store: Store,
    pool: Pool,
) -> Playable:
    info, path = model.info(precision), store.keep_model(model.serialized)
    engine = pool.engine(path.resolve(), options.device)
    rollout = Rollout(
        model=path.resolve(),
        provider=engine.provider,
        protocol=protocol,
        head=model.head,
        noise_size=model.noise_size,
        keep_distributions=options.distributions and model.head.kind != "scalar",
        env_factory=env_maker(protocol, options.env_factory),
    )
    # A factory's code can change under the same name, so its episodes are never reused.
    unrepeatable = os.urandom(8).hex() if protocol.own_env else ""
    key = f"{info.sha256} {protocol.digest()} {engine.digest()} {rollout.keep_distributions}"
    folder = store.cache_folder(hashlib.sha256((key + unrepeatable).encode()).hexdigest())
    return Playable(
        name=name,
        options=options,
        model=info,
        engine=engine,
        rollout=rollout,
        pool=pool,
        folder=folder.resolve(),
        costs=Costs(),
    )
