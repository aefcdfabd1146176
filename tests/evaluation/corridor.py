"""An environment whose values are known in closed form."""

import gymnasium as gym

LIFE_STEPS, LIVES, REWARD = 20, 3, 5.0
LIMIT = 5


class Corridor(gym.Env):
    """Three lives of 20 steps, each step paying 5. The state is the number of steps taken."""

    observation_space = gym.spaces.Discrete(LIFE_STEPS * LIVES + 1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {"lives": LIVES}

    def step(self, action):
        self.place += 1
        lives = LIVES - self.place // LIFE_STEPS
        return self.place, REWARD, lives == 0, False, {"lives": lives}


class ShortOnEvenSeeds(Corridor):
    def reset(self, *, seed=None, options=None):
        _, info = super().reset()
        self.place = LIFE_STEPS * LIVES - 2 if seed % 2 == 0 else 0
        return self.place, info


class TimeLimited(gym.wrappers.TimeLimit):
    def __init__(self):
        super().__init__(Corridor(), LIMIT)


class TruncatesItself(ShortOnEvenSeeds):
    def step(self, action):
        place, reward, terminated, _, info = super().step(action)
        return place, reward, terminated, place == LIMIT, info


class BreaksPastTheLimit(ShortOnEvenSeeds):
    def step(self, action):
        if self.place == LIMIT:
            raise IndexError("no more data")
        return super().step(action)
