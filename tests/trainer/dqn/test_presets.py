"""The parts that steady a small task's training: averaging, normalising and held exploration."""

from contextlib import contextmanager

import numpy as np
import pytest
from evalsvc_trainer.dqn import hardware
from evalsvc_trainer.dqn.deep import deep_method
from evalsvc_trainer.plan import make_plan


@contextmanager
def method_of(settings):
    plan = make_plan(settings)
    fitted = hardware.fitted(plan.settings, "cpu")
    with deep_method(fitted, plan.protocol, plan.info, "cpu") as method:
        yield method


def rounds(method, steps):
    start = 0
    while start < steps:
        end = method.play_round(start, steps).end
        yield start, end
        start = end


def test_a_checkpoint_averages_the_weights_of_a_run_that_does_not_average(tiny):
    with method_of(tiny | {"averaging_steps": 0}) as plain:
        average = plain.weights().arrays
        for start, end in rounds(plain, 400):
            share, last = min(1, (end - start) / min(60, end / 5)), plain.weights().arrays
            average = {name: old + share * (last[name] - old) for name, old in average.items()}
    with method_of(tiny | {"averaging_steps": 60}) as averaged:
        list(rounds(averaged, 400))
        for name, array in averaged.weights().arrays.items():
            assert array == pytest.approx(average[name], abs=1e-6)
            assert array != pytest.approx(last[name], abs=1e-6)


def test_the_warm_up_sets_the_scale_unless_the_user_does(tiny):
    with method_of(tiny) as method:
        list(rounds(method, tiny["warmup"]))
        scaling, seen = method.weights().network.observation, method.replay.frames()
    scaled = (seen - scaling.offset) / scaling.divisor
    assert scaled.min(axis=0) == pytest.approx(-1) and scaled.max(axis=0) == pytest.approx(1)
    with method_of(tiny | {"observation_divisor": 3}) as method:
        list(rounds(method, 100))
        assert method.weights().network.observation.divisor == (3,)


def test_each_game_holds_its_own_random_action(tiny):
    settings = tiny | {"env": "MountainCar-v0", "exploration_hold": 5, "warmup": 150, "games": 2}
    with method_of(settings) as method:
        list(rounds(method, 150))
        actions = method.replay.transitions(np.arange(150)).action.reshape(15, 5, 2)
    assert not np.ptp(actions, axis=1).any()
    assert np.ptp(actions, axis=0).all() and np.ptp(actions, axis=2).any()
