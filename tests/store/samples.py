"""Records and states made without playing, with values that a test can work out again."""

import uuid
from datetime import UTC, datetime, timedelta

import numpy as np

from evalsvc.spec.episode import AnalysedEpisode, Episode
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.training_run import TrainingRun
from evalsvc.spec.results.verdict import Verdict

START = datetime(2026, 1, 1, tzinfo=UTC)
PARITY = {
    "reference": "torch-float64",
    "states": 64,
    "max_abs_error": 3e-7,
    "mean_abs_error": 1e-7,
    "max_abs_q": 2.5,
    "action_agreement": 1.0,
    "max_changed_action_gap": None,
    "median_action_gap": 0.02,
    "max_rebuild_error": 1e-7,
    "compute_type": "float32",
}


def episodes(count=2, steps=5, actions=3, atoms=0, seed=0):
    """The first is cut off, so that the returns of its last two states are unknown."""
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        q = rng.normal(size=(steps, actions)).astype(np.float32)
        mc_return = rng.normal(size=steps)
        if index == 0:
            mc_return[-2:] = np.nan
        yield AnalysedEpisode(
            index=index,
            episode=Episode(
                seed=seed + index,
                end_reason="terminated" if index else "truncated",
                trace_sha256=f"{index:064x}",
                actions=q.argmax(1).astype(np.int32),
                rewards=(rng.random(steps) < 0.1).astype(np.float64),
                life_lost=np.arange(steps) == steps - 1,
                repeated=np.zeros(steps, bool),
                q=q,
                value=q.mean(1),
                raw_advantage=None if atoms else q + np.float32(1),
                distribution=rng.random((steps, actions, atoms), np.float32) if atoms else None,
            ),
            mc_return=mc_return,
            stalled=np.zeros(steps, bool),
            in_gap=~np.isnan(mc_return),
            action_gap=np.ptp(np.sort(q)[:, -2:], axis=1),
            td_error=rng.normal(size=steps),
            return_summary=rng.random((steps, 5), np.float32) if atoms else None,
        )


def run(number=0, count=2, steps=5, actions=3, **changes):
    """The record for `episodes(count, steps, actions)`; `number` sets its time and checkpoint."""
    record = {
        "run_id": uuid.uuid4().hex,
        "created_at": START + timedelta(minutes=number),
        "checkpoint": {
            "checkpoint_id": f"{number:064x}",
            "path": f"out/step-{number:08}.pt",
            "format": "evalsvc",
            "algorithm": "dueling-double",
            "train_steps": 1000 * number,
            "train_seed": 11,
            "parameters": 387,
        },
        "training": {"gamma": 0.99, "reward_clip": True, "life_loss_terminal": False},
        "model": {
            "sha256": f"{number:064x}",
            "size_bytes": 2000,
            "precision": "fp32",
            "head": {},
            "value_derived": False,
        },
        "engine": {
            "device": "cpu",
            "device_name": "A CPU",
            "provider": "CPUExecutionProvider",
            "tf32": False,
            "versions": {"onnxruntime": "1.32.0"},
        },
        "protocol": {
            "env_id": "CartPole-v1",
            "epsilon": 0,
            "max_steps": 500,
            "atari": None,
            "pixels": None,
            "risk": None,
            "noisy": False,
            "env_factory": None,
        },
        "protocol_id": "0123456789abcdef",
        "action_names": [f"A{action}" for action in range(actions)],
        "seed": 0,
        "steps": count * steps,
        "score": {
            "mean": number + 0.1,
            "ci_low": number - 1,
            "ci_high": number + 1,
            "median": number,
            "min": number - 2,
            "max": number + 2,
            "distinct_episodes": count,
            "human_normalised": None,
        },
        "gap": {
            "mean": 0.25,
            "ci_low": 0.1,
            "ci_high": 0.4,
            "coverage": 0.8,
            "mean_q": 1.25,
            "mean_return": 1,
            "null_reason": None,
        },
        "parity": PARITY,
        "diagnostics": {"action_gap_mean": 0.03, "feature_rank": 17},
        "findings": [{"code": "stalled", "message": "It stalls.", "next_step": "Add --serve."}],
        "runtime": {
            "wall_seconds": 1.5,
            "phase_seconds": {"export": 0.25, "rollout": 1.0},
            "workers": 2,
            "episodes_reused": 0,
            "steps_played": count * steps,
            "steps_per_second": 4000,
            "latency_p50_ms": 0.1,
            "latency_p95_ms": 0.2,
            "peak_ram_bytes": 5_000_000_000,
            "peak_vram_bytes": None,
            "vram_method": None,
            "host": {"system": "Linux"},
        },
        "episodes": [
            {
                "episode": index,
                "seed": index,
                "score": number + index,
                "steps": steps,
                "end_reason": "terminated" if index else "truncated",
                "trace_sha256": f"{index:064x}",
                "stalled_steps": 0,
                "duplicate_of": None,
            }
            for index in range(count)
        ],
        "command": "evalsvc evaluate ckpt.pt",
    }
    return Run.model_validate(record | changes)


def training():
    point = {
        "episodes": 3,
        "wall_seconds": 1.0,
        "mean_return": None,
        "loss": 0.5,
        "mean_q": 1.0,
        "epsilon": 0.1,
        "steps_per_second": 500,
        "ram_bytes": 10**8,
    }
    return TrainingRun(
        run_id=uuid.uuid4().hex,
        created_at=START,
        status="finished",
        algorithm="dqn",
        env_id="CartPole-v1",
        seed=11,
        steps=1000,
        updates=250,
        resumed_from_step=None,
        parameters=387,
        device="cpu",
        precision="fp32",
        wall_seconds=2.0,
        steps_per_second=500,
        final_loss=0.5,
        peak_ram_bytes=10**8,
        peak_vram_bytes=None,
        out="out",
        settings={"lr": 1e-4, "hidden": [64, 64], "optimiser": "adam"},
        versions={"torch": "2.13.0"},
        host={"system": "Linux"},
        command="evalsvc train --env CartPole-v1",
        checkpoints=[{"step": 1000, "path": "out/step-00001000.pt", "checkpoint_id": f"{1:064x}"}],
        curve=[point | {"step": step, "updates": step // 4} for step in (500, 1000)],
    )


def verdict(candidate):
    test = {"method": "betting", "alpha": 0.05, "budget": 9, "episodes": 2, "distinct_episodes": 2}
    return Verdict(
        verdict_id=uuid.uuid4().hex,
        created_at=candidate.created_at + timedelta(seconds=1),
        outcome="fail",
        run_id=candidate.run_id,
        env_id=candidate.protocol.env_id,
        protocol_id=candidate.protocol_id,
        seed=0,
        candidate={
            "checkpoint": candidate.checkpoint,
            "run_id": candidate.run_id,
            "model_sha256": candidate.model.sha256,
            "precision": "fp32",
            "size_bytes": 2000,
            "device": "cpu",
            "latency_p50_ms": 0.1,
            "episodes": 2,
            "score_mean": candidate.score.mean,
            "parity": PARITY,
        },
        baseline=None,
        rules=[
            {"rule": "min-score", "outcome": "fail", "reason": "Low.", "limit": 100, "test": test},
            {"rule": "max-error", "outcome": "pass", "reason": "Close.", "value": 3e-7},
        ],
        wall_seconds=2.0,
        command="evalsvc gate ckpt.pt --min-score 100",
    )
