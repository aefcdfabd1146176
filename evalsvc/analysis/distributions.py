"""Predicted return distributions: masses over a support, or equally weighted quantiles."""

import numpy as np

from evalsvc.spec.episode import Doubles, Floats
from evalsvc.spec.network import Head


def atoms_and_masses(distribution: Floats, head: Head) -> tuple[Doubles, Doubles]:
    """Either kind as returns in rising order with their masses, each [..., N]."""
    values = distribution.astype(np.float64)
    if head.kind == "categorical":
        return np.broadcast_to(np.array(head.support), values.shape), values
    return np.sort(values, axis=-1), np.broadcast_to(1 / head.atoms, values.shape)


def cvar(distribution: Floats, head: Head, alpha: float) -> Doubles:
    """The mean of the worst `alpha` of returns, [...]; the atom on the boundary is split."""
    return _cvar(*atoms_and_masses(distribution, head), alpha)


def summarise(distribution: Floats, head: Head) -> Floats:
    """[..., 5], in the order of `RETURN_SUMMARY`."""
    atoms, masses = atoms_and_masses(distribution, head)
    mean = (atoms * masses).sum(axis=-1, keepdims=True)
    spread = np.sqrt(((atoms - mean) ** 2 * masses).sum(axis=-1))
    below = masses.cumsum(axis=-1)
    # The allowance keeps a level that is reached exactly from being missed by rounding.
    places = [(below < level - 1e-9).sum(axis=-1) for level in (0.05, 0.5, 0.95)]
    quantiles = np.take_along_axis(atoms, np.stack(places, -1).clip(max=head.atoms - 1), axis=-1)
    columns = [spread[..., None], quantiles, _cvar(atoms, masses, 0.25)[..., None]]
    return np.concatenate(columns, axis=-1).astype(np.float32)


def _cvar(atoms: Doubles, masses: Doubles, alpha: float) -> Doubles:
    in_tail = np.diff(np.minimum(masses.cumsum(axis=-1), alpha), axis=-1, prepend=0)
    return np.asarray((atoms * in_tail).sum(axis=-1) / alpha)
