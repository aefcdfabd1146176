"""What the trainer writes, the evaluator reads: every part, risk, noise, and real learning."""

import itertools

import numpy as np
import onnx
import pytest
from evalsvc_trainer.training import train

import evalsvc
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.spec.options import EvaluateOptions
from evalsvc.store.store import Store

HEADS = ("scalar", "categorical", "quantile", "implicit")
DUELING = [{}] + [
    {"dueling": True, "centring": centring, "backbone": backbone}
    for centring in ("mean", "max", "none")
    for backbone in ("shared", "separate")
]
SMALL_ATARI = {"env": "ALE/Breakout-v5", "steps": 60, "games": 1, "hidden": 8, "max_steps": 20}
COMBINATIONS = [
    {"head": head, "noisy": noisy, **dueling}
    for head, noisy, dueling in itertools.product(HEADS, (False, True), DUELING)
    if (head, dueling.get("backbone")) != ("implicit", "separate")
] + [
    SMALL_ATARI | {"head": "implicit", "noisy": True, "dueling": True, "torso": "data-efficient"},
    SMALL_ATARI | {"head": "quantile", "torso": "small"},
    SMALL_ATARI | {"head": "categorical", "dueling": True, "backbone": "separate"},
]
# Every seventh is quick, and still has each value of each switch.
CASES = [
    pytest.param(settings, marks=() if index % 7 == 1 or index in (50, 51) else pytest.mark.long)
    for index, settings in enumerate(COMBINATIONS)
]


def evaluate(warm, training, **options):
    options = EvaluateOptions(episodes=2, distributions=True, **options)
    prepared = prepare(training.checkpoints[-1].path, options, *warm)
    run = record(prepared, options.seeds, warm[0])
    return run, warm[0].states(run.run_id)


@pytest.mark.parametrize("settings", CASES)
def test_every_combination_is_exported_played_and_dumped(quick_train, warm, settings):
    training = quick_train(double=True, prioritised=True, n_step=2, checkpoints=1, **settings)
    run, states = evaluate(warm, training)
    assert run.parity.max_abs_error < 1e-5 * max(1, run.parity.max_abs_q)
    assert run.checkpoint.parameters == training.parameters
    assert run.model.head.kind == settings["head"]
    graph = onnx.load(warm[0].model_path(run.model.sha256)).graph
    assert not [node for node in graph.node if "Random" in node.op_type]
    np.testing.assert_array_equal(states["action"], np.argmax(states["q"], axis=1))
    if settings["head"] != "scalar":
        assert np.isfinite(states["return_cvar25"]).all()


def test_noise_is_off_by_default_and_seeded_when_on(quick_train, warm):
    training = quick_train(algo="rainbow")
    mean, noisy, again = (
        evaluate(warm, training, noisy=noisy, no_cache=True) for noisy in (None, True, True)
    )
    assert (mean[0].protocol.noisy, noisy[0].protocol.noisy) == (False, True)
    assert not np.array_equal(mean[1]["q"][0], noisy[1]["q"][0])
    np.testing.assert_array_equal(noisy[1]["q"], again[1]["q"])


@pytest.mark.parametrize("algo", ["c51", "qr-dqn", "iqn"])
def test_the_mean_takes_the_risky_arm_and_cvar_the_safe_one(tmp_path, db, warm, algo):
    training = train(
        tmp_path / "run", env="evalsvc/RiskyArm-v0", algo=algo, steps=1500, checkpoints=1, db=db
    )
    _, bold = evaluate(warm, training)
    run, careful = evaluate(warm, training, risk="cvar:0.25")
    assert (set(bold["action"]), set(careful["action"]), run.score.mean) == ({1}, {0}, 1)
    np.testing.assert_allclose(bold["q"][0], [1, 2], atol=0.6)


def test_a_short_run_learns_cartpole_and_passes_a_gate_that_its_start_fails(tmp_path, db):
    settings = {"algo": "dueling-double", "n_step": 3, "prioritised": True, "checkpoints": 6}
    training = train(tmp_path / "run", env="CartPole-v1", steps=6000, db=db, **settings)
    untrained, trained = (
        evalsvc.gate(training.checkpoints[index].path, min_score=100, db=db, workers=1)
        for index in (0, -1)
    )
    assert (untrained.exit_code, trained.exit_code) == (1, 0)
    assert Store(db).query("SELECT max(mean_return) > 100 FROM training_curves").rows == [(True,)]


@pytest.mark.parametrize(("ending", "value"), [("truncated", 2), ("terminated", 1)])
def test_truncation_keeps_the_value_of_what_would_follow(tmp_path, db, monkeypatch, ending, value):
    """One step that pays 1, with gamma 0.5: worth 1 if it is the end, and 2 if it was cut off."""
    from evalsvc.envs.tabular import TabularEnv

    step = (0, 1.0, ending == "terminated", ending == "truncated", {})
    monkeypatch.setattr(TabularEnv, "step", lambda *_: step)
    task = {"env": "evalsvc/RiskyArm-v0", "gamma": 0.5, "steps": 1000, "checkpoints": 1, "db": db}
    deep = train(tmp_path / "deep", algo="dqn", n_step=3, target_every=32, batch_size=8, **task)
    table = train(tmp_path / "table", algo="q-learning", step_size_power=0, **task)
    assert [deep.curve[-1].mean_q, table.curve[-1].mean_q] == pytest.approx([value] * 2, abs=0.05)
