"""An environment that misbehaves gives the episodes that it would alone, or a clear error."""

from dataclasses import replace

import numpy as np
import psutil
import pytest
from torch import nn

import evalsvc
from evalsvc.evaluation.play import episodes, sample_states
from evalsvc.evaluation.prepare import prepare
from evalsvc.rollout.local import LocalPool
from evalsvc.spec.agent import Weights
from evalsvc.spec.network import Layer, Network, Observation
from evalsvc.spec.options import EvaluateOptions
from tests.rollout import unruly
from tests.support import random_checkpoint, save_checkpoint


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("agent") / "agent.pt")


def played(agent, warm, name, seeds, **options):
    settings = EvaluateOptions(env_factory=f"tests.rollout.unruly:{name}", **options)
    return list(episodes(prepare(agent, settings, *warm), seeds))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nan_reward", "a reward of nan"),
        ("nan_observation", "observation with NaN"),
        ("wrong_shape", r"shape \[5\], not \[4\]"),
        ("raises", "ZeroDivisionError"),
        ("exits", "SystemExit"),
        ("exits_hard", "exited with status 0"),
        ("hangs", "over 2 s"),
        ("crashes_beside_a_helper", "Segmentation fault"),
    ],
)
def test_a_fault_is_bad_input_with_its_seed_and_step(agent, warm, name, cause):
    where = f"at step {unruly.FAULTY_STEP} .* seed {unruly.FAULTY_SEED}"
    with pytest.raises(evalsvc.BadInput, match=f"{cause}.* {where}"):
        played(agent, warm, name, range(4), step_timeout=2 if name == "hangs" else 60)
    running = (process.info["cmdline"] for process in psutil.process_iter(["cmdline"]))
    assert ["sleep", "1000.5"] not in running


@pytest.mark.parametrize("name", ["draws_globally", "draws_globally_late"])
def test_global_draws_are_independent_and_the_same_alone(agent, warm, name):
    together = played(agent, warm, name, range(12), epsilon=1)
    drawn = [episode.rewards[-1] for episode in together if episode.rewards[-1] != 1]
    assert len(set(drawn)) == len(drawn) > 3
    for episode in together[::4]:
        [alone] = played(agent, warm, name, [episode.seed], epsilon=1)
        assert alone.trace_sha256 == episode.trace_sha256


@pytest.mark.parametrize("name", ["SeedsGlobally", "shares_a_simulator", "KeepsAGoalInItsClass"])
def test_shared_state_gives_the_rewards_of_a_plain_loop(agent, warm, name):
    for episode in played(agent, warm, name, range(6)):
        env = getattr(unruly, name)()
        env.reset(seed=episode.seed)
        transitions = [env.step(action) for action in episode.actions]
        assert [one[1] for one in transitions] == episode.rewards.tolist()
        assert [one[2] or one[3] for one in transitions] == [False] * (episode.steps - 1) + [True]


def test_one_buffer_for_every_observation_changes_no_q(agent, warm):
    stock = episodes(prepare(agent, EvaluateOptions(), *warm), range(4))
    for ours, theirs in zip(played(agent, warm, "shares_a_buffer", range(4)), stock, strict=True):
        np.testing.assert_array_equal(ours.q, theirs.q)


def test_what_is_buffered_of_large_observations_is_bounded_by_bytes(warm):
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 512**2, 2))
    options = EvaluateOptions(env_factory=unruly.Huge, assume="standard")
    prepared = prepare(module, options, *warm)
    assert prepared.rollout.batch_size == 10
    assert sample_states(prepared, range(3)).inputs["observation"].nbytes < 3 * (2 << 20)


def always_picks_up(path, **play):
    """On Taxi. Picking up is forbidden except at the passenger; it otherwise prefers action 0."""
    network = Network(
        observation=Observation(shape=(), dtype="int64", one_hot=500),
        actions=6,
        torso=(),
        q_stream=(Layer(units=6, activation="none"),),
    )
    arrays = {
        "q_stream.0.weight": np.zeros((6, 500), np.float32),
        "q_stream.0.bias": np.float32([4, 3, 2, 1, 9, 0]),
    }
    return save_checkpoint(path, Weights(network, arrays), "Taxi-v4", **play)


def test_a_forbidden_choice_stops_the_run_unless_a_mask_flag_decides(tmp_path, warm):
    own = prepare(always_picks_up(tmp_path / "taxi.pt"), EvaluateOptions(max_steps=9), *warm)
    assert next(episodes(own, [0])).score == -90  # our own file says that it had no mask
    unstated = own.agent.play.model_copy(update={"action_mask": None})
    foreign = replace(own.agent, play=unstated)
    with pytest.raises(evalsvc.BadInput, match=r"--action-mask .* --no-action-mask"):
        episodes(prepare(foreign, EvaluateOptions(max_steps=9), *warm), [0])
    masked = EvaluateOptions(max_steps=9, action_mask=True, epsilon=0.5)
    assert [one.score for one in episodes(prepare(foreign, masked, *warm), range(5))] == [-9] * 5


def test_workers_do_not_repeat_the_draws_of_a_modules_generator(agent, warm):
    with LocalPool(2) as pool:
        found = played(agent, (warm[0], pool), "draws_from_its_module", range(8))
    rewards = np.concatenate([episode.rewards for episode in found])
    assert len(set(rewards)) == len(rewards)


def test_a_factorys_own_time_limit_may_pass_the_default_cap(agent, warm):
    settings = EvaluateOptions(
        env_factory=lambda: unruly.gym.make("CartPole-v1", max_episode_steps=30_000)
    )
    assert prepare(agent, settings, *warm).protocol.max_steps == 30_000
