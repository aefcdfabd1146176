"""Screens to frame stacks, pixel for pixel as each training library does it."""

import cv2
import numpy as np
from ale_py import ALEInterface
from numpy.typing import NDArray

from evalsvc.envs.atari.palette import NTSC_GREYS
from evalsvc.envs.game import DIGEST_BYTES, digest
from evalsvc.spec.atari import Pixels
from evalsvc.system.errors import BadInput

Image = NDArray[np.uint8]


class FrameProcessor:
    """Pools the last two screens and shrinks them to one grey frame.

    Going from 210 rows to 84, each band of 5 rows makes 2 of its own. Most of a screen stands
    still, so only the bands that changed are processed, which gives the same bytes as the whole.
    With `ntsc`, screens are captured as colour numbers, and only those bands are turned to grey.
    """

    def __init__(self, ale: ALEInterface, pixels: Pixels, *, ntsc: bool) -> None:
        self._pipeline, self._grey, self._size = pixels.pipeline, pixels.grey, pixels.size
        colour = pixels.pipeline in ("sb3", "cleanrl", "tianshou")
        height, width = ale.getScreenDims()
        self._row_shape = (width, 3) if colour else (width,)
        self._numbered = ntsc and not colour
        grey = ale.getScreen if ntsc else ale.getScreenGrayscale
        self.capture = ale.getScreenRGB if colour else grey
        top, bottom, left, right = pixels.crop or (0, height, 0, width)
        if not (0 <= top < bottom <= height and 0 <= left < right <= width):
            raise BadInput(
                f"The crop {pixels.crop} does not fit a {height}x{width} screen. "
                "Give it as [top, bottom, left, right]."
            )
        self._columns = slice(left, right)
        bands = 42 if (bottom - top, pixels.size) == (210, 84) else 1
        self._rows_per_band = pixels.size // bands
        screens = np.zeros((2, height, *self._row_shape), np.uint8)
        self.earlier, self.later = screens
        self._words = screens[:, top:bottom].reshape(2, bands, -1).view(np.uint64)
        self._processed = self._words.copy()
        self.frame = np.zeros((pixels.size, pixels.size), np.uint8)
        self._frame_bands = self.frame.reshape(bands, -1)
        self.frame_digest = digest(self.frame)

    def update(self) -> None:
        """Bring `frame` up to date with `earlier` and `later`."""
        differs = self._words != self._processed
        changed = np.logical_or.reduce(differs[0] | differs[1], axis=1).nonzero()[0]
        if count := len(changed):
            self._processed[:] = self._words
            both = self._words.take(changed, axis=1).view(np.uint8).reshape(-1, *self._row_shape)
            shades, half = cv2.LUT(both, NTSC_GREYS) if self._numbered else both, len(both) // 2
            rows = np.maximum(shades[:half], shades[half:])[:, self._columns]
            small = self._shrink(rows, (self._size, count * self._rows_per_band))
            self._frame_bands[changed] = small.reshape(count, -1)
            self.frame_digest = digest(self.frame)

    def _shrink(self, rows: cv2.typing.MatLike, size: tuple[int, int]) -> cv2.typing.MatLike:
        if self._pipeline in ("sb3", "tianshou"):
            rows = cv2.cvtColor(rows, cv2.COLOR_RGB2GRAY)
        small = cv2.resize(rows, size, interpolation=cv2.INTER_AREA)
        if self._pipeline != "cleanrl":
            return small
        if self._grey == "opencv":
            return cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
        # Gymnasium 1's GrayscaleObservation, which truncates.
        return np.asarray(np.sum(small * np.array([0.2125, 0.7154, 0.0721]), axis=-1), np.uint8)


class FrameStack:
    """The newest frames, oldest first, with their digests as a fingerprint."""

    def __init__(self, pixels: Pixels) -> None:
        self.frames = np.zeros((pixels.stack, pixels.size, pixels.size), np.uint8)
        self._flat = self.frames.reshape(-1).data
        self._frame_bytes = pixels.size**2
        self._pads_with_zeros = pixels.pipeline in ("sb3", "dopamine")
        self.fingerprint = b""

    def restart(self, frame: Image, frame_digest: bytes) -> None:
        self.frames[:] = 0 if self._pads_with_zeros else frame
        self.fingerprint = digest(self.frames[0]) * len(self.frames)
        self.push(frame, frame_digest)

    def push(self, frame: Image, frame_digest: bytes) -> None:
        # A memoryview moves overlapping bytes in place; numpy would copy them twice.
        self._flat[: -self._frame_bytes] = self._flat[self._frame_bytes :]
        self.frames[-1] = frame
        self.fingerprint = self.fingerprint[DIGEST_BYTES:] + frame_digest
