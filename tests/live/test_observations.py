import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

from evalsvc.envs.spaces import observation_of
from evalsvc.live.observations import observation_batch
from evalsvc.system.errors import BadInput

DICT = spaces.Dict(a=spaces.Box(-9, 9, (2,)), b=spaces.Discrete(3, start=1))
HAND = spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11)])
ROWS = [{"b": 1, "a": [0.5, 2]}, {"a": np.array([3, 4]), "b": 3}]


@pytest.mark.parametrize(
    ("space", "given", "rows", "single"),
    [
        (DICT, ROWS[0], [[0.5, 2, 0]], True),
        (DICT, ROWS, [[0.5, 2, 0], [3, 4, 2]], False),
        (DICT, pd.Series(ROWS), [[0.5, 2, 0], [3, 4, 2]], False),
        (DICT, {"a": torch.ones(2, 2), "b": [2, 3]}, [[1, 1, 1], [1, 1, 2]], False),
        (HAND, (14, 10), [[14, 10]], True),
        (HAND, [(14, 10), (2, 3)], [[14, 10], [2, 3]], False),
        (spaces.MultiDiscrete([3, 3]), np.array([[0, 1], [2, 2]]), [[0, 1], [2, 2]], False),
        (spaces.Discrete(3, start=5), 7, [7], True),
    ],
)
def test_observations_are_taken_as_environments_give_them(space, given, rows, single):
    array, was_single = observation_batch(given, observation_of(space))
    assert (array.tolist(), was_single) == (rows, single)


@pytest.mark.parametrize(
    ("space", "given"),
    [
        (DICT, {"a": [0, 0]}),
        (DICT, {"a": [0, np.nan], "b": 1}),
        (DICT, {"a": [[0, 0], [0, 0]], "b": [1]}),
        (DICT, []),
        (HAND, (14, 10, 1)),
        (HAND, (14.5, 10)),
        (HAND, (14, 11)),
        (spaces.Discrete(3, start=5), 0),
    ],
)
def test_what_is_no_observation_is_refused(space, given):
    with pytest.raises(BadInput):
        observation_batch(given, observation_of(space))
