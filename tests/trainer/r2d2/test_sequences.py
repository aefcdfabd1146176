"""What the replay hands the learner, and what the learner makes of it."""

import numpy as np
import pytest
import torch
from evalsvc_trainer.plan import make_plan
from evalsvc_trainer.r2d2.learner import network_inputs
from evalsvc_trainer.r2d2.method import recurrent_method
from evalsvc_trainer.r2d2.replay import COLUMNS, SequenceReplay

from evalsvc.spec.network import Layer, Network, Observation

LENGTHS = [1, 2, 4, 5, 8, 9, 12, 23, 3, 16]


def filled(settings, stack=1):
    """One game's episodes. Each frame and each memory says its episode and step."""
    spec = Network(
        observation=Observation(shape=(stack, 2) if stack > 1 else (2,), dtype="float32"),
        actions=2,
        torso=(Layer(units=1, activation="none", cell="lstm"),),
        q_stream=(Layer(units=2, activation="none"),),
    )
    replay = SequenceReplay(make_plan(settings | {"games": 1}).settings, spec, stack)
    for episode, length in enumerate(LENGTHS):
        for age in range(length + 1):
            label = np.array([[episode, age]], np.float32)
            rows = {name: np.zeros(1) for name in COLUMNS} | {"age": np.array([age]), "mask": 1}
            rows |= {
                "observation": label[None] if stack > 1 else label,
                "memory": label * (age > 0),
            }
            replay.add(np.array([0]), rows, np.array([age == length]))
    replay.flush()
    starts = np.unique(replay.priorities.sample(np.random.default_rng(0), 1, 1000))
    return replay.sequences(starts)


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("replay_size", [1000, 30, 1])
def test_a_sequence_is_one_stretch_of_one_episode(tiny, short, replay_size, stack):
    batch = filled(tiny | short | {"replay_size": replay_size}, stack)
    frames = batch.rows["observation"].reshape(*batch.rows["age"].shape, stack, 2).astype(int)
    for index, steps in enumerate(batch.valid.sum(axis=0)):
        episode, first = frames[3, index, -1]
        assert steps == min(6 + 2, LENGTHS[episode] - first)
        ages = np.arange(first - 3, first - 3 + len(frames)).clip(0, first + steps)
        stacked = (ages[:, None] - np.arange(stack)[::-1]).clip(0)
        assert (frames[:, index, :, 0] == episode).all()
        assert frames[:, index, :, 1].tolist() == stacked.tolist()
        assert batch.memory[index].tolist() == ([episode, first - 3] if first else [0, 0])


def test_every_step_is_trained_on_from_the_first(tiny, short):
    batch = filled(tiny | short)
    trained = batch.rows["observation"][3 : 3 + 6][batch.valid[:6]]
    every = {(episode, age) for episode, length in enumerate(LENGTHS) for age in range(length)}
    assert set(map(tuple, trained.tolist())) == every


@pytest.fixture
def played(tiny, short, request):
    """After some play with no update, so that the weights are those that played."""
    still = {"normalise": False, "train_every": 999, "threads": 1, "beta": 0.3}
    plan = make_plan(tiny | short | {"algo": request.param} | still)
    with recurrent_method(plan.settings, plan.protocol, plan.info, "cpu") as method:
        step = 0
        while step < 200:
            step = method.play_round(step, 200).end
        starts = np.unique(method.replay.priorities.sample(np.random.default_rng(0), 1, 500))
        yield method, starts


@pytest.mark.parametrize("played", ["r2d2", "agent57"], indirect=True)
def test_burn_in_gives_the_learner_the_outputs_that_the_actor_had(played, monkeypatch):
    method, starts = played
    batch, learner, seen = method.replay.sequences(starts), method.learner, []
    whole = {}  # by unrolling each episode's first sequence from no memory
    for index in np.flatnonzero(batch.rows["age"][3] == 0):
        rows = {name: array[3:, index : index + 1] for name, array in batch.rows.items()}
        memory = torch.zeros(1, batch.memory.shape[1])
        whole[index] = learner.online.unroll(network_inputs(rows, torch.device("cpu")), memory)[0]
    targets = learner.targets
    monkeypatch.setattr(learner, "targets", lambda *given: seen.append(given[2]) or targets(*given))
    learner.update(batch, np.ones(len(starts)), 0)
    later = [index for index in whole if (starts[index] + 4) in starts[index : index + 2]]
    later = [index for index in later if batch.rows["age"][3, index + 1] == 4]
    assert later
    for index in later:
        torch.testing.assert_close(seen[0][:, :, index], whole[index][:, :, 0])
        torch.testing.assert_close(seen[0][:, 0, index + 1], whole[index][:, 4, 0])


@pytest.mark.parametrize("played", ["r2d2", "ngu", "agent57"], indirect=True)
def test_the_online_mix_chooses_and_the_target_net_scores(played):
    learner, t = played[0].learner, torch.tensor
    settings = learner._settings = played[0].settings.model_copy(update={"value_rescaling": False})
    inputs = {
        "previous_action": t([[0], [0]]),
        "previous_reward": t([[[0.0]], [[1]]]),
        "previous_intrinsic_reward": t([[[0.0]], [[10]]]),
        "probability": torch.ones(2, 1),
        "terminal": t([[False], [False]]),
        "mask": torch.ones(2, 1, 2, dtype=torch.bool),
        "arm": torch.full((2, 1), settings.arms - 1),
    }
    # The raw mix is (2.3, 2.2). Mixed after undoing the rescaling, it would choose action 1.
    online, target = t([[2.0, 1], [1, 4]]), t([[5.0, 105], [20, 120]])
    count = 1 + settings.separate_intrinsic
    outputs = [one[:count, None, None].expand(-1, 2, 1, -1) for one in (online, target)]
    found = learner.targets(inputs, t([[True]]), *outputs).flatten().tolist()
    gamma = settings.gamma_end  # Retrace's policy takes the other action once in 200 times
    expected = {
        "r2d2": [1 + settings.gamma * 5],
        "ngu": [1 + 0.3 * 10 + gamma * 5.5],
        "agent57": [1 + gamma * 5.5, 10 + gamma * 20.5],
    }
    assert found == pytest.approx(expected[settings.algo])

    inputs["mask"][1, 0, 0] = False
    found = learner.targets(inputs, t([[True]]), *outputs).flatten().tolist()
    assert found[-1] == pytest.approx(
        {"r2d2": 1 + settings.gamma * 105, "ngu": 4 + gamma * 105, "agent57": 10 + gamma * 120}[
            settings.algo
        ]
    )
