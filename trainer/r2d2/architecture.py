"""The network that a recurrent run's settings describe."""

import torch
from evalsvc_trainer.dqn.architecture import MAX_PARAMETERS, describe_network
from evalsvc_trainer.r2d2.arms import describe_arms
from evalsvc_trainer.r2d2.returns import RESCALING_EPS
from evalsvc_trainer.r2d2.settings import RecurrentSettings
from torch import nn

from evalsvc.networks.recurrent import NguModule, SequenceNetwork
from evalsvc.spec.network import Head, Layer, Network, Observation
from evalsvc.spec.ngu import NguNetwork
from evalsvc.system.errors import BadInput


def describe_recurrent(
    settings: RecurrentSettings, observation: Observation, actions: int
) -> Network:
    """A DQN's network, with an LSTM between its torso and its streams."""
    network = plain = describe_network(settings, observation, actions)
    fields = dict(plain)
    if settings.value_rescaling:
        fields["head"] = Head(value_rescaling=RESCALING_EPS)
    if settings.recurrent:
        cell = Layer(
            units=settings.memory_units,
            activation="none",
            cell="lstm",
            takes_previous=True,
            previous_reward="tanh",
        )
        fields["torso"] = (*plain.torso, cell)
    if settings.has_arms:
        network = NguNetwork(
            **fields,
            arms=describe_arms(settings),
            mix="raw" if settings.separate_intrinsic else None,
            novelty_torso=plain.torso,
            episodic=settings.episodic,
            rnd=settings.rnd,
            intrinsic_scale=settings.intrinsic_scale,
        )
    else:
        network = Network(**fields)
    if network.parameters > MAX_PARAMETERS:
        raise BadInput(
            f"That network has {network.parameters:,} parameters; the limit is "
            f"{MAX_PARAMETERS:,}. Make memory_units smaller."
        )
    return network


@torch.no_grad()
def build_network(spec: Network) -> SequenceNetwork:
    """With weights from torch's generator."""
    network = NguModule(spec) if isinstance(spec, NguNetwork) else SequenceNetwork(spec)
    for name, weight in network.named_parameters():
        if name.endswith("bias_hh"):
            weight.chunk(4)[1].add_(1)  # the forget gate starts open (Jozefowicz et al. 2015)
        elif name.startswith("rnd_") and weight.ndim > 1:
            nn.init.orthogonal_(weight, 2**0.5)
        elif name.startswith("rnd_"):
            weight.zero_()  # else a random network gives mostly its biases, which are soon learned
    return network
