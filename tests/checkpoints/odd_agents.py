"""Modules and environments for the third-party files that no spec can describe."""

import collections

import cv2
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import atari_wrappers
from torch import nn
from torch.nn import functional as F

from tests.checkpoints.kit import dueling, mlp


def nest(module, *names):
    for name in reversed(names):
        module = nn.ModuleDict({name: module})
    return module


class Fqf(nn.Module):
    def __init__(self):
        super().__init__()
        parts = {
            "preprocess": nest(mlp(4, 64, 64, 64), "model", "model"),
            "last": nest(mlp(64, 64, 64, 64, 2), "model"),
            "embed_model": nest(mlp(64, 64), "net"),
        }
        self.model, self.fraction_model = nn.ModuleDict(parts), nest(nn.Linear(64, 32), "net")

    def forward(self, x):
        features = self.model.preprocess.model.model(x)
        widths = self.fraction_model.net(features).softmax(1)
        taus = widths.cumsum(1) - widths / 2
        cosines = torch.cos(torch.pi * taus[..., None] * torch.arange(1, 65))
        z = self.model.last.model(features[:, None] * self.model.embed_model.net(cosines).relu())
        return (widths[..., None] * z).sum(1)


class SingleFrameNorms(nn.Module):
    """Its author never called eval(), so each input is normalised by its own statistics."""

    def __init__(self):
        super().__init__()
        for i, sizes in enumerate([(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)], 1):
            self.add_module(f"conv{i}", nn.Conv2d(*sizes))
            self.add_module(f"bn{i}", nn.BatchNorm2d(sizes[1], track_running_stats=False))
        self.Alinear1, self.Alinear2 = nn.Linear(1536, 128), nn.Linear(128, 6)
        self.Vlinear1, self.Vlinear2 = nn.Linear(1536, 128), nn.Linear(128, 1)

    def forward(self, x):
        for i in "123":
            x = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(x)).relu()
        value, advantage = (F.leaky_relu(fc(x.flatten(1))) for fc in (self.Vlinear1, self.Alinear1))
        return dueling(self.Vlinear2(value), self.Alinear2(advantage))


class Frames(gym.ObservationWrapper):
    def __init__(self, env, shrink, shape, order):
        super().__init__(env)
        self.shrink, self.order, self.frames = shrink, order, collections.deque(maxlen=4)
        self.observation_space = gym.spaces.Box(0, 1, (4, *shape), np.float32)

    def reset(self, **options):
        self.frames.clear()
        return super().reset(**options)

    def observation(self, screen):
        self.frames.extend([self.shrink(screen) / 255] * (1 if self.frames else 4))
        return np.array(self.frames, np.float32)[:: self.order]


def folded_pong():
    def shrink(screen):
        return cv2.resize(cv2.cvtColor(screen, cv2.COLOR_BGR2GRAY)[20:], (64, 80)).reshape(64, 80)

    return Frames(gym.make("ALE/Pong-v5", repeat_action_probability=0), shrink, (64, 80), -1)


def cropped(game):
    def shrink(screen):
        return cv2.resize(cv2.resize(screen[34:194].mean(2), (84, 80)), (84, 84))

    env = atari_wrappers.MaxAndSkipEnv(atari_wrappers.NoopResetEnv(gym.make(game)))
    return Frames(OpenWithFire(env), shrink, (84, 84), 1)


class OpenWithFire(gym.Wrapper):
    def reset(self, **options):
        self.env.reset(**options)
        self.env.step(1)
        screen, *_, info = self.env.step(2)
        return screen, info
