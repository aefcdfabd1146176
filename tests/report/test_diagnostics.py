import subprocess
import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evalsvc.analysis.diagnostics.calibration import LEVELS, categorical_scores, quantile_scores
from evalsvc.analysis.diagnostics.units import LayerActivity, srank
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.random_play import fixed_states
from evalsvc.evaluation.unit_figures import unit_figures
from evalsvc.networks.q_network import QNetwork
from evalsvc.rollout.open_pool import open_pool
from evalsvc.spec.network import Head, Layer, midpoints
from evalsvc.spec.options import EvaluateOptions
from tests.report.agents import balancer
from tests.support import random_weights, save_checkpoint, small_network


def test_cheap_diagnostics_equal_sql_over_the_states(lab, breakout):
    [row] = lab.store.query(
        """SELECT avg(list_sort(q)[-1] - list_sort(q)[-2]), avg(abs(td_error)), max(list_max(q))
        FROM states WHERE run_id = $id""",
        {"id": breakout.run_id},
    ).rows
    [columns] = lab.store.query(
        "SELECT action_gap_mean, td_error_mean_abs, max_q FROM runs WHERE run_id = $id",
        {"id": breakout.run_id},
    ).rows
    assert columns == pytest.approx(row, rel=1e-6)


@given(st.integers(1, 12), st.integers(0, 100))
def test_srank_counts_equal_directions(rank, seed):
    generator = np.random.default_rng(seed)
    left, right = (np.linalg.qr(generator.normal(size=(side, rank)))[0] for side in (64, 16))
    assert srank((left @ right.T).astype(np.float32)) == rank


def test_srank_is_unknown_where_the_sample_would_cap_it():
    assert srank(np.eye(16, dtype=np.float32)) is None


def test_dormant_is_faint_and_dead_is_constant():
    layer = LayerActivity()
    for batch in ([[0, 0.01, 1, 5]], [[0, 0.02, 1, 3]]):
        layer.add(np.array(batch, np.float32))
    assert layer.dormant.tolist() == [True, True, False, False]
    assert layer.dead.tolist() == [True, False, True, False]


def prepared(lab, path, **options):
    options = EvaluateOptions(workers=1, **options)
    with open_pool(options) as pool:
        return prepare(path, options, lab.store, pool)


def test_unit_figures_equal_those_of_torch_hooks(lab):
    network = small_network("ALE/Pong-v5", dueling=True)
    hidden = (Layer(units=6, activation="relu"),)
    streams = {part: hidden + getattr(network, part) for part in ("q_stream", "value_stream")}
    weights = random_weights(network.model_copy(update=streams))
    frames = np.random.default_rng(0).integers(0, 256, (70, 4, 84, 84), np.uint8)
    module, seen = QNetwork.from_weights(weights), []
    for block in (*module.torso, module.value_stream[0], module.q_stream[0]):
        block.register_forward_hook(lambda _, __, output: seen.append(output.detach().relu()))
    module(torch.tensor(frames))
    sizes = [output.abs().transpose(0, 1).flatten(1).mean(1) for output in seen]
    singular = torch.linalg.svdvals(torch.cat(seen[-2:], 1).double())

    with open_pool(EvaluateOptions(workers=1)) as pool:
        ready = prepare(lab.save(weights, "ALE/Pong-v5"), EvaluateOptions(), lab.store, pool)
        figures = unit_figures(pool, ready.rollout, {"observation": frames})
    dormant = torch.cat([size / size.mean() <= 0.025 for size in sizes]).double().mean()
    assert 0 < figures["dormant_share"] == pytest.approx(dormant.item())
    assert figures["feature_rank"] == (singular.cumsum(0) < 0.99 * singular.sum()).sum() + 1
    assert figures["feature_units"] == 12


@pytest.mark.parametrize(
    ("network", "options"),
    [
        ({"head": Head(kind="implicit", taus=midpoints(4)), "dueling": True}, {}),
        ({"head": Head(kind="quantile", taus=midpoints(4)), "noisy": True}, {"noisy": True}),
        ({}, {"precision": "int8"}),
        ({}, {"precision": "fp16"}),
    ],
)
def test_units_are_measured_in_every_kind_of_model(lab, network, options):
    run = lab.evaluate(lab.save(random_weights(small_network(**network))), **options)
    assert run.diagnostics.feature_units == 13
    assert 1 <= run.diagnostics.feature_rank <= 13
    assert run.diagnostics.dead_share < 1


def test_churn_is_the_share_of_fixed_states_whose_action_changed(lab):
    leans = {100: np.array([0, 0, 1, 0]), 350: np.array([0, 0, 1, 1])}
    folder, runs = lab.folder / "training", []
    for step, lean in leans.items():
        path = save_checkpoint(folder / f"{step}.pt", balancer(0, direction=lean), step=step)
        runs.append(lab.evaluate(path, episodes=1, diagnostics=True))
    states = fixed_states(prepared(lab, path))["observation"]
    np.testing.assert_array_equal(states[0], gym.make("CartPole-v1").reset(seed=0)[0])
    first, second = (run.diagnostics for run in runs)
    assert first.churn is None
    assert second.churn == np.mean((states @ leans[100] > 0) != (states @ leans[350] > 0)) > 0
    assert (second.churn_since, second.churn_train_steps) == (runs[0].checkpoint.checkpoint_id, 250)
    assert (second.probe_set, second.probe_states) == ("fixed", 2048)


def test_churn_is_not_since_another_training_that_had_the_folder(lab):
    def churn(name, step, lean):
        weights = balancer(0, direction=np.array([0, 0, 1, lean]))
        path = save_checkpoint(lab.folder / "used twice" / name, weights, step=step)
        return lab.evaluate(path, episodes=1, diagnostics=True).diagnostics.churn_train_steps

    churn("first.pt", 100, 2)
    save_checkpoint(lab.folder / "used twice" / "first.pt", balancer(0), step=100)
    assert churn("last.pt", 200, 3) is None
    assert churn("last.pt", 230, 4) == 30


def test_a_repeated_run_has_the_same_diagnostics(lab, healthy):
    assert lab.evaluate(healthy.checkpoint.path).diagnostics == healthy.diagnostics


def test_diagnostics_load_no_slow_library(lab, healthy):
    kept = list(lab.store.files.glob("cache/*/probed-*"))
    assert kept
    for path in kept:
        path.unlink()
    script = """import sys, evalsvc
run = evalsvc.evaluate(sys.argv[1], db=sys.argv[2], episodes=5, workers=1)
slow = {"torch", "onnx", "onnxruntime", "scipy.stats", "matplotlib"}
print(run.diagnostics.feature_units, *slow & set(sys.modules))"""
    words = [sys.executable, "-c", script, healthy.checkpoint.path, lab.db]
    assert subprocess.check_output(words, text=True).split() == ["2"]


class Gated(torch.nn.Module):
    """Squashes a weight, and with `squeeze` works on one state without its batch axis."""

    def __init__(self, squeeze):
        super().__init__()
        self.hidden, self.out = torch.nn.Linear(4, 3), torch.nn.Linear(3, 2)
        self.gate, self.squeeze = torch.nn.Parameter(torch.ones(())), squeeze

    def forward(self, x):
        hidden = torch.tanh(self.hidden(x[0] if self.squeeze else x))
        return self.out(hidden * torch.sigmoid(self.gate)).reshape(-1, 2)


@pytest.mark.parametrize(("squeeze", "units"), [(False, 3), (True, None)])
def test_an_odd_module_is_evaluated_whether_or_not_its_units_can_be_read(lab, squeeze, units):
    torch.manual_seed(0)
    run = lab.evaluate(Gated(squeeze), env="CartPole-v1", episodes=2)
    assert run.diagnostics.feature_units == units


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_calibration_and_crps_match_a_normal_forecast(shift):
    returns = stats.norm.ppf(midpoints(2000)) + shift
    expected_curve = stats.norm.cdf(stats.norm.ppf(LEVELS) - shift)
    # Gneiting and Raftery's closed form for a standard normal forecast.
    expected_crps = (
        returns * (2 * stats.norm.cdf(returns) - 1) + 2 * stats.norm.pdf(returns) - np.pi**-0.5
    )
    taus, support = np.array(midpoints(200)), np.linspace(-4, 4, 81)
    masses = stats.norm.pdf(support) / stats.norm.pdf(support).sum()
    for under, crps in (
        quantile_scores(np.tile(stats.norm.ppf(taus)[::-1], (2000, 1)), taus, returns),
        categorical_scores(np.tile(masses, (2000, 1)), support, returns),
    ):
        np.testing.assert_allclose(under.mean(axis=0), expected_curve, atol=0.005)
        np.testing.assert_allclose(crps, expected_crps, atol=0.03)


def test_a_forecast_that_is_always_too_low_has_the_largest_calibration_error(lab):
    weights = random_weights(small_network(head=Head(kind="quantile", taus=midpoints(8))))
    low = replace(weights, arrays=weights.arrays | {"q_stream.0.bias": np.full(16, -50, "f4")})
    diagnostics = lab.evaluate(lab.save(low)).diagnostics
    assert diagnostics.calibration_curve == (0,) * 9
    assert diagnostics.calibration_error == pytest.approx(0.5)
    assert diagnostics.calibration_ci_low is None
