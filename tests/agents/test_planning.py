"""MuZero agents all the way, against plain torch and the published reference figures."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch

import evalsvc
from evalsvc.api.plot import plot
from evalsvc.api.report import report
from evalsvc.evaluation.play import episodes, infer
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.export.builder import Builder
from evalsvc.export.muzero import MuZeroWriter
from evalsvc.runtime.calls import finish
from evalsvc.search.run import search
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput
from tests.agents.muzero_general import Dense, Residual, save
from tests.rollout.test_rollout import assert_identical, play
from tests.support import SHARED, random_checkpoint, run_cli

CARTPOLE = {"env": "CartPole-v1", "gamma": 0.9}


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def dense(tmp_path):
    network = Dense(4, 2)
    return network, save(network, tmp_path / "model.checkpoint")


def prepared(path, warm, **options):
    return prepare(path, EvaluateOptions(**options), *warm)


def observations(env, episode):
    game = gym.make(env)
    first = game.reset(seed=episode.seed)[0]
    return np.array([first, *(game.step(int(action))[0] for action in episode.actions[:-1])])


class Screen(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (3, 96, 80), np.float32)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.random((3, 96, 80), np.float32), 0.0, False, False, {}


@pytest.mark.parametrize("kind", ["dense", "residual", "resnet", "CNN"])
def test_both_graphs_and_the_reference_equal_the_saved_network(kind, tmp_path, warm):
    if kind in ("dense", "residual"):
        shape, actions, game = (1, 1, 6), 3, {"env": "Acrobot-v1"}
    else:
        shape, actions, game = (3, 96, 80), 3, {"env_factory": Screen}
    network = Dense(6, 3) if kind == "dense" else Residual(shape, 3, "env" not in game and kind)
    path = save(network, tmp_path / "model.checkpoint")
    agent = prepared(path, warm, gamma=0.9, simulations=2, max_steps=3, **game)
    states = torch.rand(5, *shape)
    found = infer(agent, {"observation": states.view(5, *agent.agent.observation.shape).numpy()})
    latent = network.represent(states)
    policy, value = network.predict(latent)
    np.testing.assert_allclose(found["policy"], policy, atol=1e-4)
    np.testing.assert_allclose(found["value"][:, 0], value, atol=1e-4)
    for action in range(actions):
        following, reward = network.advance(latent, torch.full([5], action))
        np.testing.assert_allclose(found["reward"][:, action], reward, atol=1e-4)
        later = network.predict(following)[1]
        np.testing.assert_allclose(found["next_value"][:, action], later, atol=1e-4)
    run = record(agent, [0], warm[0])
    assert run.parity.max_abs_error < 1e-4 and run.checkpoint.train_steps == 1234


def test_an_episode_stores_the_search_over_the_saved_network(dense, warm):
    network, path = dense

    def at(latent):
        policy, value = network.predict(latent)
        return {"latent": latent.numpy(), "policy": policy.numpy(), "value": value.numpy()[:, None]}

    async def dynamics(step):
        latent, reward = network.advance(*map(torch.tensor, step.values()))
        return at(latent) | {"reward": reward.numpy()[:, None]}

    [episode] = episodes(prepared(path, warm, simulations=20, **CARTPOLE), [3])
    root = at(network.represent(torch.tensor(observations("CartPole-v1", episode))))
    expected = finish(search(dynamics, root, rule="puct", simulations=20, gamma=0.9))
    np.testing.assert_array_equal(episode.actions, expected.action)
    np.testing.assert_allclose(episode.policy * 20, expected.visits, atol=1e-5)
    np.testing.assert_allclose(episode.value, expected.value, atol=1e-5)


def test_an_episode_is_the_same_alone_and_in_a_batch(dense, warm):
    def played(seeds):
        options = CARTPOLE | {"simulations": 8, "sample": True, "no_cache": True}
        return list(episodes(prepared(dense[1], warm, **options), seeds))

    assert_identical(played(range(7)), [played([seed])[0] for seed in range(7)])


@pytest.mark.cuda
@pytest.mark.parametrize("network", [Dense, lambda *_: Residual((1, 1, 4), 2)])
def test_on_cuda_parity_holds_and_a_search_depends_on_its_seed_alone(network, tmp_path, db):
    path = save(network(4, 2), tmp_path / "model.checkpoint")
    options = CARTPOLE | {"device": "cuda", "simulations": 6, "max_steps": 12}
    run = evalsvc.evaluate(path, episodes=3, workers=1, db=db, **options)
    assert run.engine.device == "cuda" and run.parity.max_abs_error < 1e-4
    together = play(path, db, episodes=9, workers=2, **options)
    assert_identical(together[7:8], play(path, db, episodes=1, seed=7, workers=1, **options))


def exported(path, *flags):
    assert run_cli("export", path, "--env", "CartPole-v1", *flags).exit_code == 0
    return path.with_suffix(".onnx")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (("--gamma", 0.9, "--simulations", 7), {}),
        (("--gamma", 0.5), {"gamma": 0.9, "simulations": 7}),
        ((), {"gamma": 0.9, "simulations": 7}),
    ],
)
def test_an_exported_planner_searches_as_its_checkpoint_does(flags, options, dense, warm):
    ours = prepared(dense[1], warm, simulations=7, **CARTPOLE)
    theirs = prepared(exported(dense[1], *flags), warm, **options)
    assert (theirs.model, theirs.protocol) == (ours.model, ours.protocol)


def test_a_files_dynamics_graph_is_checked_like_its_main_one(dense, warm):
    whole = Builder((path := exported(dense[1], "--gamma", 0.9)).read_bytes())
    dynamics = Builder(whole.attached()["dynamics"])
    dynamics.op("RandomNormalLike", "latent")
    whole.attach("dynamics", dynamics)
    path.write_bytes(whole.serialize())
    with pytest.raises(BadInput, match="draws random numbers"):
        prepared(path, warm)


def test_a_mask_binds_the_root(tmp_path, warm):
    path = save(Dense(500, 6), tmp_path / "taxi.checkpoint")
    options = {"env": "Taxi-v4", "gamma": 0.9, "max_steps": 10, "action_mask": True}
    for episode in episodes(prepared(path, warm, simulations=12, **options), range(3)):
        game = gym.make("Taxi-v4")
        info = game.reset(seed=episode.seed)[1]
        for action, policy in zip(episode.actions, episode.policy, strict=True):
            assert info["action_mask"][action] and not policy[info["action_mask"] == 0].any()
            info = game.step(int(action))[4]


def test_drift_is_the_error_along_the_actions_that_were_played(dense, warm):
    network, path = dense
    agent = prepared(path, warm, simulations=0, **CARTPOLE)
    [episode], run = episodes(agent, [1]), record(agent, [1], warm[0])
    assert 3 < episode.steps <= 24  # so that every state is sampled
    latent = network.represent(torch.tensor(observations("CartPole-v1", episode)))
    values = network.predict(latent)[1].numpy()
    returns = (1 - 0.9 ** np.arange(episode.steps, 0, -1)) / 0.1
    for step in range(3):
        actions = torch.tensor(episode.actions[step:]).long()
        latent, reward = network.advance(latent[: len(actions)], actions)
        value, found = network.predict(latent)[1].numpy()[:-1], run.diagnostics
        assert found.reward_drift[step] == pytest.approx(abs(reward.numpy() - 1).mean(), abs=1e-5)
        for drift, real in ((found.value_drift, values), (found.return_drift, returns)):
            assert drift[step] == pytest.approx(np.abs(value - real[step + 1 :]).mean(), abs=1e-5)
    query = "SELECT simulations, reward_drift[2] FROM runs WHERE run_id = $run"
    [row] = warm[0].query(query, {"run": run.run_id}).rows
    assert row == pytest.approx((0, found.reward_drift[1]))


def test_rewards_learned_in_other_units_are_noticed_and_a_spec_undoes_them(tmp_path, warm):
    network = Dense(4, 2)
    last, quarter = network.dynamics_reward_network.module[-1], 1.25**0.5 - 1 + 0.00025
    last.weight.zero_()
    last.bias[:] = torch.tensor([0] * 5 + [1 - quarter, quarter] + [0] * 4).log().clamp(min=-99)
    path = save(network, tmp_path / "model.checkpoint")
    before = record(prepared(path, warm, simulations=0, **CARTPOLE), range(5), warm[0])
    assert before.diagnostics.reward_ratio == pytest.approx(4, rel=1e-4)
    assert "reward_scale" in [finding.code for finding in before.findings]
    path.with_suffix(".toml").write_text("reward_scale = 4")
    after = record(prepared(path, warm, simulations=0, **CARTPOLE), range(5), warm[0])
    assert max(after.diagnostics.reward_drift) < 1e-4
    assert after.gap.mean_q == pytest.approx(4 * before.gap.mean_q)
    assert "reward_scale" not in [finding.code for finding in after.findings]


def test_parity_refuses_a_wrong_dynamics_graph(dense, warm, monkeypatch):
    honest = MuZeroWriter.dynamics

    def wrong(writer):
        writer._arrays = writer._arrays | {"reward.1.bias": np.arange(11, dtype=np.float32)}
        return honest(writer)

    monkeypatch.setattr(MuZeroWriter, "dynamics", wrong)
    with pytest.raises(BadInput, match="differs from the network itself"):
        record(prepared(dense[1], warm, simulations=0, **CARTPOLE), [0], warm[0])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_lower_precision_reaches_both_graphs(dense, warm, precision):
    from evalsvc.export.foreign import stored_precision

    agent = prepared(dense[1], warm, simulations=3, precision=precision, **CARTPOLE)
    dynamics = Builder(agent.rollout.model.read_bytes()).attached()["dynamics"]
    assert stored_precision(dynamics) == precision
    assert 1e-6 < record(agent, [0], warm[0]).parity.max_abs_error < 0.5


def test_a_run_is_verified_plotted_and_reported(dense, db, tmp_path):
    run = evalsvc.evaluate(dense[1], episodes=3, workers=1, db=db, **CARTPOLE)
    assert run.protocol.simulations == 50 and run.gap.mean is not None
    checks = evalsvc.verify(run.run_id, db=db, workers=1).checks
    assert {check.status for check in checks} == {"ok"}, checks
    plot(run.run_id, tmp_path / "state.png", db=db)
    report([run.run_id], tmp_path / "report.html", db=db)
    page = (tmp_path / "report.html").read_text()
    assert "Drift of its model" in page and "Simulations of each search" in page


def test_a_planner_compares_with_any_agent_but_itself_at_other_simulations(dense, db, tmp_path):
    options = {"episodes": 3, "workers": 1, "db": db}
    other = random_checkpoint(tmp_path / "dqn.pt")
    pair = evalsvc.compare([dense[1], other], simulations=4, **CARTPOLE, **options)
    assert pair.kind == "pair"
    runs = [evalsvc.evaluate(dense[1], simulations=n, **CARTPOLE, **options) for n in (0, 4)]
    with pytest.raises(BadInput, match="simulations is 0 in the first and 4"):
        evalsvc.compare([run.run_id for run in runs], db=db)
    with pytest.raises(BadInput, match="for an agent that plans"):
        evalsvc.evaluate(other, simulations=4, **options)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (Dense(4, 2), {"env": "CartPole-v1"}, "Add --gamma G"),
        (Dense(4, 3), CARTPOLE, "it has 3 actions"),
        (Dense(5, 2), CARTPOLE, r"need \[7, 4\]"),
        (Dense(20, 2), CARTPOLE, "stacked_observations = 2"),
        (Residual((1, 1, 5), 2), CARTPOLE, "Give the environment that it was trained on"),
    ],
)
def test_what_cannot_be_played_says_why(network, options, message, tmp_path, warm):
    with pytest.raises(BadInput, match=message):
        episodes(prepared(save(network, tmp_path / "a.checkpoint"), warm, **options), [0])


def test_a_changed_copy_of_the_network_is_refused(tmp_path, warm):
    network = Dense(4, 2)
    network.projection = torch.nn.Linear(6, 6)
    with pytest.raises(BadInput, match=r"also has projection\.weight"):
        prepared(save(network, tmp_path / "a.checkpoint"), warm, **CARTPOLE)


def published(name):
    if not (manifest := SHARED / "agents" / "manifest.json").exists():
        pytest.skip("needs the third-party checkpoints in ../shared, which are not distributed")
    entries = {entry["file"]: entry for entry in json.loads(manifest.read_text())}
    entry = entries[f"muzero/{name}/model.checkpoint"]
    return manifest.parent / entry["file"], entry["env"], entry["reference"]


@pytest.mark.parametrize("name", ["cartpole", "lunarlander"])
def test_published_agents_give_their_reference_outputs_and_returns(name, warm):
    path, env, reference = published(name)
    played = list(episodes(prepared(path, warm, env=env, simulations=0), reference["seeds"]))
    np.testing.assert_allclose([one.score for one in played], reference["returns"], rtol=1e-6)
    for step in (0, 5):
        expected = reference[f"seed0_step{step}"]
        np.testing.assert_allclose(played[0].policy[step], expected["policy"], atol=1e-5)
        assert played[0].value[step] == pytest.approx(expected["value"], rel=1e-4)


@pytest.mark.long
def test_search_lands_the_published_lander(warm):
    path, env, _ = published("lunarlander")
    played = episodes(prepared(path, warm, env=env, gamma=0.999), range(20))
    assert np.mean([episode.score for episode in played]) > 150
