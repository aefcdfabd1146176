"""The wiring of Stable-Baselines3's actor-critic policies, which their weights' names give."""

from typing import Any

import numpy as np

from evalsvc.checkpoints.structure.cells import cell_key
from evalsvc.checkpoints.structure.names import is_under
from evalsvc.checkpoints.structure.wiring import PARTS
from evalsvc.checkpoints.tree import Array

_FEATURES, _CRITIC_FEATURES = "features_extractor", "vf_features_extractor"
_SHARED, _CRITIC_SHARED = "mlp_extractor.shared_net", "mlp_extractor.shared_net_of_critic"


def is_actor_critic(weights: dict[str, Any]) -> bool:
    return all(isinstance(weights.get(f"{x}_net.weight"), np.ndarray) for x in ("action", "value"))


def describe_policy(
    weights: dict[str, Array], activation: str | None
) -> tuple[dict[str, Array], dict[str, Any]]:
    """The weights that play, and the keys of a spec that wire them. ARS has no critic."""
    weights = _without_aliases(weights)

    def layers(*modules: str) -> list[str]:
        matrices = (
            cell_key(name) or name.rsplit(".", 1) for name, x in weights.items() if x.ndim > 1
        )
        names = dict.fromkeys(owner for owner, *_ in matrices)
        return [name for module in modules for name in names if is_under(name, module)]

    own_memory = layers("lstm_critic", "critic")
    if (layers(_CRITIC_FEATURES) or own_memory) and layers(
        _SHARED
    ):  # each runs it on its own input
        weights |= {
            name.replace(_SHARED, _CRITIC_SHARED): array.copy()
            for name, array in weights.items()
            if is_under(name, _SHARED)
        }
    actor = layers(_FEATURES, "lstm_actor", _SHARED, "mlp_extractor.policy_net", "action_net")
    critic = [
        *(layers(_CRITIC_FEATURES) or layers(_FEATURES)),
        *(own_memory or layers("lstm_actor")),
        *(layers(_CRITIC_SHARED) or layers(_SHARED)),
        *layers("mlp_extractor.value_net", "value_net"),
    ]
    torso = [name for name in actor if name in critic]
    chains = (torso, critic[len(torso) :], actor[len(torso) :])
    stated: dict[str, Any] = {"head": "policy", **dict(zip(PARTS, chains, strict=True))}
    if activation:
        hidden = torso + chains[1][:-1] + chains[2][:-1]
        stated["activation"] = [_after(name, activation) for name in hidden] or None
    return weights, stated


def _without_aliases(weights: dict[str, Array]) -> dict[str, Array]:
    """The feature extractor is saved as the actor's too, and as the critic's if they share it."""
    critics = {name: x for name, x in weights.items() if is_under(name, _CRITIC_FEATURES)}
    shared = all(np.array_equal(x, weights.get(name[3:], ())) for name, x in critics.items())
    return {
        name: array
        for name, array in weights.items()
        if not is_under(name, f"pi_{_FEATURES}") and not (shared and name in critics)
    }


def _after(layer: str, activation: str) -> str:
    """NatureCNN uses ReLU whatever `activation_fn` is."""
    if _FEATURES in layer:
        return "relu"
    return activation if layer.startswith(("mlp_extractor.", "action_net.")) else "none"
