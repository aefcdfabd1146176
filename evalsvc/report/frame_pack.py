"""An episode's frames, packed without loss for the explorer, whose script unpacks them.

A chunk is deflated on its own, so that a drag decodes little. In it each frame is one bit a pixel,
set where the pixel changed, and then the RGBA of those pixels.
"""

import base64
import math
import zlib
from collections.abc import Collection, Iterable
from typing import Any

import cv2
import numpy as np

from evalsvc.spec.results.belief import Image

CHUNK_FRAMES = 48
MAX_SIDE = 420


def deflated(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 4)).decode()


class FramePack:
    """Keeps every frame that fits its budgets, evenly spaced, and always the `pinned` steps."""

    def __init__(
        self, steps: int, pinned: Collection[int], max_bytes: int, max_frames: int
    ) -> None:
        self.kept: list[int] = []
        self._steps, self._pinned, self._bytes_left = steps, pinned, max_bytes
        self._stride = self._least_stride = math.ceil(steps / max_frames)
        self._chunks: list[str] = []
        self._open: list[Image] = []
        self._shape: tuple[int, ...] = ()

    def wants(self, step: int) -> bool:
        due = not self.kept or step >= self.kept[-1] + self._stride
        return due or step in self._pinned or step == self._steps - 1

    def add(self, step: int, frame: Image) -> None:
        if not self._shape:
            shrink = min(MAX_SIDE / max(frame.shape), 1.0)
            self._shape = tuple(max(round(side * shrink), 1) for side in frame.shape[:2])
        if frame.shape[:2] != self._shape:
            frame = cv2.resize(frame, self._shape[::-1], interpolation=cv2.INTER_AREA)  # type: ignore[assignment]
        self.kept.append(step)
        self._open.append(cv2.cvtColor(frame, cv2.COLOR_RGB2RGBA))  # type: ignore[arg-type]
        if len(self._open) == CHUNK_FRAMES:
            self._close_chunk()

    def packed(self) -> dict[str, Any]:
        if self._open:
            self._close_chunk()
        height, width = self._shape
        return {"width": width, "height": height, "perChunk": CHUNK_FRAMES, "chunks": self._chunks}

    def _close_chunk(self) -> None:
        chunk = deflated(b"".join(_changes(self._open)))
        self._chunks.append(chunk)
        self._bytes_left -= len(chunk)
        frames_left = max(self._bytes_left * len(self._open) / len(chunk), 1)
        needed = math.ceil((self._steps - self.kept[-1]) / frames_left)
        self._stride = max(needed, self._least_stride)
        self._open = []


def _changes(frames: Iterable[Image]) -> Iterable[bytes]:
    previous: Any = 0
    for frame in frames:
        pixels = frame.view(np.uint32).ravel()
        changed = pixels != previous
        yield np.packbits(changed, bitorder="little").tobytes()
        yield pixels[changed].tobytes()
        previous = pixels
