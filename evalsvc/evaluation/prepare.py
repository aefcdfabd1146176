"""The first step: from a checkpoint, or a stored run, to a model that is ready to play."""

import hashlib
from contextlib import suppress
from dataclasses import replace

from evalsvc.agents.function import FunctionPolicy
from evalsvc.agents.kinds import make_policy
from evalsvc.envs.maker import env_maker
from evalsvc.evaluation.play import preload_reference, sample_states
from evalsvc.evaluation.prepared import Costs, Playable, PreparedAgent, Source
from evalsvc.evaluation.reading import (
    Describer,
    admit_env_of,
    play_settings,
    protocol_and_env,
    read_agent,
)
from evalsvc.evaluation.reuse import in_current_edition
from evalsvc.export.foreign import stored_precision
from evalsvc.export.model import ExportedModel, export_model
from evalsvc.export.precision import lower_precision
from evalsvc.rollout.pool import Pool, Rollout
from evalsvc.runtime.gpu import first_gpu
from evalsvc.spec.agent import Body, OnnxGraph, UserFunction
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.measurements import Precision
from evalsvc.spec.results.run import Run
from evalsvc.spec.signature import Arrays
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code

CALIBRATION_EPISODES, CALIBRATION_MAX_STEPS = 16, 2000
CALIBRATION_SEED, OWN_ENV_CALIBRATION_SEED = 2**62, 2**31 - CALIBRATION_EPISODES
"""The same for every run. Many environments of users' own take no seed over 31 bits."""


def prepare(
    source: Source,
    options: EvaluateOptions,
    store: Store,
    pool: Pool,
    describe: Describer | None = None,
) -> PreparedAgent:
    """Read, check and export a checkpoint. Bad input is refused before anything is written."""
    costs = Costs()
    with costs.clock.phase("read"):
        describe = describe or Describer(options, pool)
        agent = read_agent(source, options, describe)
        if options.step is not None:
            stepped = agent.checkpoint.model_copy(update={"train_steps": options.step})
            agent = replace(agent, checkpoint=stepped)
        protocol, env = protocol_and_env(agent, options, describe)
    if options.device != "cpu" and first_gpu():  # such a machine has cores to spare
        preload_reference(agent, pool)
    name, checks_mask = (
        agent.checkpoint.path,
        play_settings(agent.play, options).action_mask is None,
    )

    def calibration() -> Arrays:
        """On the CPU, so that every device is given the same int8 model."""
        short = {"max_steps": min(protocol.max_steps, CALIBRATION_MAX_STEPS)}
        on_cpu = options.model_copy(update={"device": "cpu"})
        playable = _playable(
            name, exact, "fp32", protocol.model_copy(update=short), on_cpu, store, pool, env.maker
        )
        first = OWN_ENV_CALIBRATION_SEED if protocol.own_env else CALIBRATION_SEED
        return sample_states(playable, range(first, first + CALIBRATION_EPISODES)).inputs

    with costs.clock.phase("export"):
        model = exact = export_model(agent, protocol)
        precision = (
            stored_precision(exact.serialized) if isinstance(agent.body, OnnxGraph) else "fp32"
        )
        if options.precision not in ("fp32", precision):
            if precision != "fp32":
                raise BadInput(f"{name} is already in {precision}. Leave out --precision.")
            precision = options.precision
            model = ExportedModel(lower_precision(exact.serialized, precision, calibration))
        playable = _playable(
            name,
            model,
            precision,
            protocol,
            options,
            store,
            pool,
            env.maker,
            checks_mask,
            agent.body,
        )
    costs.repeats = playable.costs.repeats
    return PreparedAgent(**vars(replace(playable, costs=costs)), agent=agent, env=env, exact=exact)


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
    admit_env_of(run, options)
    name, model = run.checkpoint.path, ExportedModel(serialized)
    return _playable(name, model, run.model.precision, run.protocol, options, store, pool)


def _playable(
    name: str,
    model: ExportedModel,
    precision: Precision,
    protocol: Protocol,
    options: EvaluateOptions,
    store: Store,
    pool: Pool,
    maker: Code | None = None,
    checks_mask: bool = False,
    body: Body | None = None,
) -> Playable:
    info, policy = model.info(precision), make_policy(model.signature, protocol)
    if isinstance(policy, FunctionPolicy):
        if not isinstance(body, UserFunction):
            raise BadInput(
                f"{name} is a function, which no store keeps. Name it instead of its run."
            )
        policy, options = policy.playing(body), options.model_copy(update={"device": "cpu"})
    rollout = Rollout(
        policy=policy,
        model=store.keep_model(model.serialized).resolve(),
        precision=precision,
        env_factory=maker or env_maker(protocol, options.env_factory),
        step_timeout=options.step_timeout,
        keep_distributions=options.distributions and "distribution" in model.signature.outputs,
        checks_mask=checks_mask and protocol.atari is None,
    )
    engine, reason = pool.engine(rollout, options.device, model.multiply_adds(), options.episodes)
    key = (info.sha256, protocol.digest(), engine.digest(), rollout.keep_distributions)
    # Two functions with the same code may each load the weights that lie beside them.
    key_text = f"{key} {rollout.checks_mask}" + name * isinstance(policy, FunctionPolicy)
    playable = Playable(
        name=name,
        options=options,
        model=info,
        engine=engine,
        device_reason=reason,
        rollout=replace(rollout, provider=engine.provider),
        pool=pool,
        folder=store.cache_folder(hashlib.sha256(key_text.encode()).hexdigest()).resolve(),
        costs=Costs(),
    )
    return (
        in_current_edition(playable, store)
        if protocol.own_env or policy.one_at_a_time
        else playable
    )
