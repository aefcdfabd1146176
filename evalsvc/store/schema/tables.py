"""The tables that are filled from records. Changing one needs a new `SCHEMA_VERSION`.

Names differ between tables where meanings do, so that `JOIN ... USING` leaves few ambiguous.
"""

from operator import itemgetter

from evalsvc.spec.results.diagnostics import Finding
from evalsvc.spec.results.run import EpisodeSummary, Run
from evalsvc.spec.results.training_run import CurvePoint, SavedStep, TrainingRun
from evalsvc.spec.results.verdict import RuleResult, Verdict
from evalsvc.store.schema.columns import Column, Table, every, pick

[_RUN_ID] = pick(Run, {"run_id": "The evaluation; new for each call"})
[_TRAINING_ID] = pick(TrainingRun, {"run_id": "The training run; new for each call"})
[_VERDICT_ID] = pick(Verdict, {"verdict_id": "The gate; new for each call"})
_CREATED_AT = {"created_at": "When it was recorded, in UTC"}

_RUN = _CREATED_AT | {
    "checkpoint.checkpoint_id": "SHA-256 of the checkpoint file; joins to checkpoints",
    "protocol.env_id": "The Gymnasium environment",
    "protocol.env_kwargs": "The arguments with which it was made",
    "protocol_id": "Hash of every rule of play; compare scores only where it is equal",
    "engine.device": "cpu or cuda",
    "model.precision": "fp32, fp16 or int8",
    "#episodes": "Episodes in the run, played or reused",
    "stopped_early": "A gate ended it once the scores had decided; leave it out of rankings",
    "reproducible": "Whether an episode played twice was the same; null if that was not tried",
    "steps": "Agent steps over all episodes",
    "seed as first_seed": "Episode i was reset with first_seed + i",
    "score.mean as score_mean": "Mean raw reward of an episode; see episodes_cut_short",
    "score.ci_low as score_ci_low": "Low end of its 95% interval; null where scores give none",
    "score.ci_high as score_ci_high": "High end of its 95% interval",
    "score.median as score_median": "Median episode score",
    "score.min as score_min": "Lowest episode score",
    "score.max as score_max": "Highest episode score",
    "score.distinct_episodes": "Episodes that repeat no earlier one",
    "score.cut_short as episodes_cut_short": "Episodes that a cap ended before the game did",
    "score.human_normalised": "0 is random play, 1 a human's; only for whole games of the Atari 57",
    "gap.mean as overestimation_gap": "Mean Q of the action taken, or V, less the realised return",
    "gap.ci_low as gap_ci_low": "Low end of the gap's 95% interval, resampling whole episodes",
    "gap.ci_high as gap_ci_high": "High end of the gap's 95% interval",
    "gap.coverage as gap_coverage": "The share of states that count towards the gap",
    "gap.episodes_left_out as gap_episodes_left_out": "Episodes with no state that counts",
    "gap.mean_q as gap_mean_q": "Mean Q of the executed action, or V, over those states",
    "gap.mean_return as gap_mean_return": "Mean realised return over those states",
    "gap.null_reason as gap_null_reason": "Why the gap is null",
    "gap.exact as gap_exact": "The gap against Q*, where that is known",
    "training.gamma": "Training's discount; null if nobody has said",
    "training.reward_clip": "Training's reward clipping: true, false or sign",
    "training.life_loss_terminal": "Whether training cut the return at a lost life",
    "training.arm": "The policy of an NGU or Agent57 family that played",
    "training.beta": "That arm's weight of the intrinsic reward",
    "protocol.epsilon": "The chance of a random action",
    "protocol.max_steps": "The cap on an episode's agent steps",
    "protocol.atari.game": "The Atari game; null for other environments",
    "protocol.atari.sticky_prob": "The chance that Atari repeats the last action for a frame",
    "protocol.atari.noop_max": "The most no-ops at an Atari episode's start",
    "protocol.atari.serve": "Help with serving, such as none, fire or sb3",
    "protocol.risk": "The risk measure that chose actions; null for the mean",
    "protocol.noisy": "Whether noisy layers drew noise",
    "protocol.action_mask": "Whether only the actions that the env allows were played",
    "protocol.sample as sampled": "Whether actions were drawn from the policy",
    "protocol.simulations": "Simulations of each search; null unless the agent plans",
    "model.kind as agent_kind": "How it chooses actions, such as q or actor_critic",
    "model.recurrent": "Whether it carries a memory from step to step",
    "action_names": "The name of action a is action_names[a + 1]",
    "model.sha256 as model_sha256": "SHA-256 of the ONNX file, which is kept beside the store",
    "model.size_bytes as model_bytes": "Size of the ONNX file",
    "model.head.kind as head": "scalar, categorical, quantile, implicit or policy",
    "model.head.support": "The return at each atom of a categorical head",
    "model.head.taus": "The level of each quantile of a quantile or implicit head",
    "model.value_derived": "Whether value is the mean of Q, not an output of its own",
    "parity.states as parity_states": "States of real play on which ONNX met its reference",
    "parity.max_abs_error": "Largest error of ONNX's Q, or policy and V, against the reference",
    "parity.mean_abs_error": "Mean of those errors",
    "parity.max_abs_q": "Largest of those outputs, the scale against which to read those errors",
    "parity.action_agreement": "The share of those states with the reference's greedy action",
    "parity.max_rebuild_error": "Largest |V + A - Q|",
    "parity.compute_type": "The type in which the provider really multiplied",
    "engine.device_name": "The CPU or GPU model",
    "engine.provider": "ONNX Runtime's execution provider",
    "engine.versions": "Library versions by name",
    "runtime.wall_seconds": "Wall time of the evaluation",
    "runtime.phase_seconds": "Wall time by phase",
    "runtime.workers": "Processes that played",
    "runtime.episodes_reused": "Episodes taken from the cache",
    "runtime.steps_per_second": "Over the rollout; null if every episode was reused",
    "runtime.latency_p50_ms": "Median time for one state through the model",
    "runtime.latency_p95_ms": "95th percentile of that time",
    "runtime.peak_ram_bytes": "Peak memory over all local processes",
    "runtime.peak_vram_bytes": "Peak GPU memory; null without a GPU",
    "runtime.vram_context_bytes": "The share of CUDA's context and libraries in that",
    "runtime.vram_model_bytes": "The share of the model's weights and buffers",
    "command": "A command that makes this run again",
}
_CHECKPOINT = {
    "checkpoint.checkpoint_id": "SHA-256 of the file",
    "checkpoint.path": "The path as the user gave it",
    "checkpoint.format": "Whose file format it is",
    "checkpoint.algorithm": "The training algorithm; null if the file does not say",
    "checkpoint.train_steps": "Agent steps of training; null if the file does not say",
    "checkpoint.train_seed": "The training seed; null if the file does not say",
    "checkpoint.parameters": "The number of weights",
}
_EPISODE = {
    "episode": "The episode's place in the run, from 0",
    "seed": "What the environment was reset with",
    "score": "Raw reward over the whole game, unless cut_short",
    "steps": "Agent steps",
    "end_reason": "terminated or truncated",
    "cut_short": "Whether a cap on steps ended it before the game's own rules did",
    "trace_sha256": "Hash of the observations, actions, rewards and ending",
    "stalled_steps": "Steps in stretches where play went nowhere",
    "duplicate_of": "The first episode with the same trace; null if this is it",
}
_TRAINING = _CREATED_AT | {
    "algorithm": "The training algorithm",
    "env_id": "The Gymnasium environment",
    "seed": "The training seed",
    "parameters": "The number of weights",
    "device": "cpu or cuda",
    "wall_seconds": "Wall time of training",
    "steps_per_second": "Agent steps a second, updates included",
    "final_loss": "The last loss on the training curve",
    "peak_ram_bytes": "Peak memory",
    "peak_vram_bytes": "Peak GPU memory; null without a GPU",
    "versions": "Library versions by name",
    "host": "Facts about the machine, by name",
}
_CURVE = {
    "loss": "Mean loss of the updates",
    "mean_q": "Mean Q of the replayed actions",
    "epsilon": "The chance of a random action; null where it differs by state",
    "steps_per_second": "Agent steps a second, updates included",
}
_SCORE_TEST = {
    "distinct_episodes": "Of those, the ones that repeat no earlier one",
    "candidate_mean": "The candidate's mean raw score",
    "baseline_mean": "The baseline's mean raw score",
    "pass_evidence": "Evidence for a pass, which comes when this reaches 1 / alpha",
    "fail_evidence": "Evidence for a fail, which comes when this reaches 1 / alpha",
}
_VERDICT = _CREATED_AT | {
    "outcome": "pass, fail or undecided",
    "run_id": "The candidate's run",
    "baseline.run_id as baseline_run_id": "The baseline's run, which another store may hold",
    "env_id": "The Gymnasium environment",
    "protocol_id": "Hash of every rule of play",
    "candidate.checkpoint.checkpoint_id as candidate_id": "The candidate's checkpoint_id",
    "candidate.checkpoint.path as candidate_path": "The candidate's file",
    "candidate.score_mean as candidate_score": "Its mean raw score",
    "candidate.cut_short as candidate_cut_short": "Its episodes that a cap ended early",
    "baseline.checkpoint.path as baseline_path": "The baseline's file; null without one",
    "baseline.score_mean as baseline_score": "Its mean raw score",
    "baseline.played_again as baseline_played_again": "Whether its stored run no longer held",
    "inputs_sha256": "Hash of the content of all that decided it",
    "wall_seconds": "Wall time of the gate",
    "command": "A command that runs this gate again",
}

RUN_CHECKPOINTS = Table(
    "run_checkpoints",
    "The checkpoint file as each run read it",
    "evaluation",
    _RUN_ID,
    pick(Run, _CHECKPOINT),
)
TABLES = (
    Table(
        "runs",
        "One evaluation of one checkpoint",
        "evaluation",
        _RUN_ID,
        (*pick(Run, _RUN), *every(Run, "diagnostics")),
    ),
    RUN_CHECKPOINTS,
    Table(
        "episodes",
        "One episode of a run",
        "evaluation",
        _RUN_ID,
        pick(EpisodeSummary, _EPISODE),
        each=itemgetter("episodes"),
    ),
    Table(
        "episode_info",
        "The last value of one key of an episode's info",
        "evaluation",
        _RUN_ID,
        (
            *pick(EpisodeSummary, {"episode": _EPISODE["episode"]}),
            Column("key", "VARCHAR", "The key of info", ("key",)),
            Column("value", "DOUBLE", "Its last value; true is 1", ("value",)),
        ),
        each=lambda run: (
            {"episode": episode["episode"], "key": key, "value": value}
            for episode in run["episodes"]
            for key, value in episode.get("info", {}).items()
        ),
    ),
    Table(
        "tags",
        "A label that the user gave a run",
        "evaluation",
        _RUN_ID,
        (
            Column("key", "VARCHAR", "The label's name", ("key",)),
            Column("value", "VARCHAR", "Its text", ("value",)),
        ),
        each=lambda run: ({"key": k, "value": v} for k, v in run.get("tags", {}).items()),
    ),
    Table(
        "findings",
        "Something wrong with the agent of a run, in plain words",
        "evaluation",
        _RUN_ID,
        every(Finding, code="The kind of finding", next_step="What to do about it"),
        each=itemgetter("findings"),
    ),
    Table(
        "training_runs",
        "One call to evalsvc train",
        "training",
        _TRAINING_ID,
        every(
            TrainingRun,
            skip="kind format_version run_id checkpoints curve",
            **_TRAINING,
        ),
    ),
    Table(
        "training_curves",
        "Training since the previous point of a training run",
        "training",
        _TRAINING_ID,
        every(CurvePoint, **_CURVE),
        each=itemgetter("curve"),
    ),
    Table(
        "training_checkpoints",
        "A checkpoint that a training run wrote",
        "training",
        _TRAINING_ID,
        every(SavedStep, step="Agent steps so far", path="Where it was written"),
        each=itemgetter("checkpoints"),
    ),
    Table("verdicts", "One gate", "gate", _VERDICT_ID, pick(Verdict, _VERDICT)),
    Table(
        "verdict_rules",
        "One rule of a gate; the columns from method on are null but for score rules",
        "gate",
        _VERDICT_ID,
        (
            *every(RuleResult, skip="test", outcome="pass, fail or undecided", reason="Why"),
            *every(RuleResult, "test", **_SCORE_TEST),
        ),
        each=itemgetter("rules"),
    ),
)
