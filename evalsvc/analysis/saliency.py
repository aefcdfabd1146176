"""Saliency by occlusion, which needs no gradient and so works on any kept ONNX model."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.spec.episode import Doubles, Floats
from evalsvc.spec.results.belief import Saliency
from evalsvc.spec.signature import Arrays, preferences

Infer = Callable[[NDArray[Any]], Arrays]
GRID = 21
"""Blurred spots along each side of an image."""


def image_saliency(infer: Infer, image: NDArray[Any]) -> Saliency:
    """Greydanus et al. 2018: blur one spot at a time, in every channel of a [C, H, W] image."""
    import cv2  # not at the top: a figure without saliency starts its replay sooner

    height, width = image.shape[1:]
    sigma = max(max(height, width) / GRID, 0.5)
    sharp = image.astype(np.float32)
    blurred = np.stack([cv2.GaussianBlur(channel, (0, 0), sigma) for channel in sharp])
    rows, columns = (_spots(side, sigma) for side in (height, width))
    changes = []
    for row in rows:  # a row of spots at a time keeps large images within memory
        masks = row[None, None, :, None] * columns[:, None, None, :]
        variants = sharp + masks * (blurred - sharp)
        variants = variants.round() if image.dtype.kind == "u" else variants
        changes.append(_changes(infer, image, variants.astype(image.dtype)))
    value, advantage = np.stack(changes, axis=1)
    return Saliency(value, advantage, of_policy="q" not in infer(image[None]))


def vector_saliency(
    infer: Infer, vector: NDArray[Any], usual: NDArray[Any], named: dict[str, slice] | None = None
) -> Saliency:
    """Put one feature at a time back to its `usual` value. A `named` one may be many entries."""
    features = np.arange(len(named) if named else vector.size)
    owners = np.repeat(features, [one.stop - one.start for one in named.values()] if named else 1)
    changes = []
    for start, stop in itertools.pairwise([*features[::256], len(features)]):
        hidden = features[start:stop, None] == owners
        variants = np.where(hidden, usual.ravel(), vector.ravel()).astype(vector.dtype)
        changes.append(_changes(infer, vector, variants.reshape(-1, *vector.shape)))
    value, advantage = np.concatenate(changes, axis=1)
    return Saliency(value, advantage, of_policy="q" not in infer(vector[None]))


def _spots(side: int, sigma: float) -> Floats:
    """One Gaussian for each of the equal cells along a side: [cells, side]."""
    cells = min(GRID, side)
    centres = (np.arange(cells) + 0.5) * side / cells - 0.5
    return np.exp(-((np.arange(side) - centres[:, None]) ** 2) / (2 * sigma**2)).astype(np.float32)


def _changes(infer: Infer, original: NDArray[Any], variants: NDArray[Any]) -> Doubles:
    """[2, variants]: the change in V, and in the greedy action's centred A or probability."""
    outputs = infer(np.concatenate([original[None], variants]))
    worth = preferences(outputs)
    chosen = outputs.get("advantage", worth)[:, worth[0].argmax()]
    value = outputs["value"][:, 0] if "value" in outputs else np.zeros_like(chosen)
    both = np.stack([value, chosen]).astype(np.float64)
    return np.abs(both[:, 1:] - both[:, :1])
