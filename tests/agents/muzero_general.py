"""Networks with the module names and the arithmetic of muzero-general's, in plain torch."""

import math

import torch
from torch import nn

ATOMS = 11


def mlp(*sizes):
    layers = [part for pair in zip(sizes, sizes[1:]) for part in (nn.Linear(*pair), nn.ELU())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1])


def conv3(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)


def scaled(state):
    flat = state.flatten(2) if state.ndim == 4 else state
    low, high = flat.aminmax(dim=-1, keepdim=True)
    span = high - low
    return ((flat - low) / (span + 1e-5 * (span < 1e-5))).view_as(state)


def number(logits):
    x = logits.double().softmax(1) @ torch.arange(ATOMS).sub(ATOMS // 2).double()
    return x.sign() * ((((1 + 0.004 * (x.abs() + 1.001)).sqrt() - 1) / 0.002) ** 2 - 1)


class Dense(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.actions = actions
        self.representation_network = nn.DataParallel(mlp(inputs, 7, 6))
        self.dynamics_encoded_state_network = nn.DataParallel(mlp(6 + actions, 9, 16, 6))
        self.dynamics_reward_network = nn.DataParallel(mlp(6, 8, ATOMS))
        self.prediction_policy_network = nn.DataParallel(mlp(6, actions))
        self.prediction_value_network = nn.DataParallel(mlp(6, 32, ATOMS))

    def represent(self, observation):
        return scaled(self.representation_network.module(observation.flatten(1)))

    def advance(self, state, action):
        x = torch.cat([state, torch.eye(self.actions)[action]], 1)
        x = self.dynamics_encoded_state_network.module(x)
        return scaled(x), number(self.dynamics_reward_network.module(x))

    def predict(self, state):
        policy = self.prediction_policy_network.module(state).softmax(1)
        return policy, number(self.prediction_value_network.module(state))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = conv3(width, width), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv3(width, width), nn.BatchNorm2d(width)

    def forward(self, x):
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


def blocks(width, count=2):
    return nn.Sequential(*(Block(width) for _ in range(count)))


def named(**parts):
    """Runs them in order, if called."""
    module = nn.Sequential()
    for name, part in parts.items():
        module.add_module(name, part)
    return module


class Residual(nn.Module):
    def __init__(self, shape, actions, downsample=None, width=6):
        super().__init__()
        self.actions, (channels, *sides) = actions, shape
        sides = [math.ceil(side / 16) for side in sides] if downsample else sides
        stem = {"conv": conv3(channels, width), "bn": nn.BatchNorm2d(width), "relu": nn.ReLU()}
        if downsample == "resnet":
            stem["downsample_net"] = named(
                conv1=conv3(channels, width // 2, 2),
                resblocks1=blocks(width // 2),
                conv2=conv3(width // 2, width, 2),
                resblocks2=blocks(width, 3),
                pooling1=nn.AvgPool2d(3, 2, 1),
                resblocks3=blocks(width, 3),
                pooling2=nn.AvgPool2d(3, 2, 1),
            )
        elif downsample == "CNN":
            features = nn.Sequential(
                *(nn.Conv2d(channels, 4, 2 * sides[0], 4, 2), nn.ReLU(), nn.MaxPool2d(3, 2)),
                *(nn.Conv2d(4, width, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
            )
            stem["downsample_net"] = named(features=features, avgpool=nn.AdaptiveAvgPool2d(sides))
        cells = 2 * math.prod(sides)
        self.representation_network = named(**stem, resblocks=blocks(width))
        self.dynamics_network = named(
            conv=conv3(width + 1, width),
            bn=nn.BatchNorm2d(width),
            relu=nn.ReLU(),
            resblocks=blocks(width),
            conv1x1_reward=nn.Conv2d(width, 2, 1),
            flatten=nn.Flatten(),
            fc=mlp(cells, 5, ATOMS),
        )
        self.prediction_network = named(
            resblocks=blocks(width),
            conv1x1_value=nn.Conv2d(width, 2, 1),
            conv1x1_policy=nn.Conv2d(width, 2, 1),
            fc_value=mlp(cells, 5, ATOMS),
            fc_policy=mlp(cells, actions),
        )
        for name, statistics in self.named_buffers():
            if "running" in name:
                statistics += 0.2 * torch.rand_like(statistics)
        self.start = 3 if downsample else 0
        self.eval()

    def represent(self, observation):
        return scaled(self.representation_network[self.start :](observation))

    def advance(self, state, action):
        plane = torch.ones_like(state[:, :1]) * action.view(-1, 1, 1, 1) / self.actions
        x = self.dynamics_network[:4](torch.cat([state, plane], 1))
        return scaled(x), number(self.dynamics_network[4:](x))

    def predict(self, state):
        net = self.prediction_network
        x = net.resblocks(state)
        policy = net.fc_policy(net.conv1x1_policy(x).flatten(1)).softmax(1)
        return policy, number(net.fc_value(net.conv1x1_value(x).flatten(1)))


def save(network, path):
    torch.save({"weights": dict(network.state_dict()), "num_played_steps": 1234}, path)
    return path
