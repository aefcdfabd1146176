"""The game beside live bars of Q or of the policy, and a trace of V.

Matplotlib draws what stands still, once. Each frame adds only what moves, which is far faster.
"""

from collections.abc import Iterable
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from evalsvc.report import theme
from evalsvc.report.rows import decimals, set_rows, shorten, shown_actions
from evalsvc.report.state_figure import draw_value_trace
from evalsvc.report.theme import BLUE, GREEN, INK, MUTED, ORANGE, PALE
from evalsvc.report.wording import number
from evalsvc.spec.results.belief import Image, Timeline
from evalsvc.spec.results.run import Run

WIDTH, HEIGHT, DPI = 1024, 608, 100
MARGIN, TOP, GAME_WIDTH, LETTER_WIDTH = 16, 62, 400, 8
Q_DIGITS = 8  # with a sign and a point, as many as fit beside the bars
Q_WORDS = "Action value Q", "Q (bars start at V)", "Greedy"
POLICY_WORDS = "Policy", "Probability", "Likeliest"
GIF_COLOURS = 255  # the encoder needs one spare, to mark pixels that did not change


class Stage:
    """Composes one episode's video frames."""

    def __init__(self, run: Run, timeline: Timeline) -> None:
        self._timeline, self._names = timeline, run.action_names
        self._greedy = timeline.greedy_actions
        self._actions = shown_actions(timeline.preferences.mean(axis=0))
        self._scores = timeline.reward.cumsum() - timeline.reward
        # Bars keep one scale, which only an extreme state widens: it would flatten all the others.
        if timeline.advantage is None:
            self._lengths, self._reach, self._sides = timeline.preferences, 1.0, [0, 0.5, 1]
        else:
            self._lengths, self._sides = timeline.advantage, [-1, 0, 1]
            self._reach = float(np.quantile(np.abs(timeline.advantage), 0.98)) or 1.0
        whole_digits = len(f"{np.abs(timeline.preferences).max():.0f}")
        self._places = min(decimals([0, self._reach / 2]), max(Q_DIGITS - whole_digits, 0))
        with theme.themed():
            self._background = self._draw_background(run)

    def _draw_background(self, run: Run) -> Pillow.Image:
        figure = Figure(figsize=(WIDTH / DPI, HEIGHT / DPI), dpi=DPI)
        title = f"{shorten(run.protocol.env_id, 26)}, episode {self._timeline.episode}"
        figure.text(MARGIN / WIDTH, 1 - 28 / HEIGHT, title, size=12, weight="bold")
        bars = figure.add_axes((0.55, 0.46, 0.36, 0.48))
        set_rows(bars, len(self._actions), [shorten(self._names[a], 15) for a in self._actions])
        title, label, best = POLICY_WORDS if self._timeline.q is None else Q_WORDS
        bars.set(title=title, xlim=(self._sides[0], 1))
        bars.set_xticks(self._sides, [])
        bars.set_xlabel(label, labelpad=14)
        bars.axvline(0, color=MUTED, linewidth=0.9)
        bars.barh([np.nan], 0, color=ORANGE, label=best)
        theme.legend_above(bars)
        trace = figure.add_axes((0.49, 0.08, 0.49, 0.25))
        draw_value_trace(trace, run, self._timeline)
        trace.yaxis.label.set_fontsize(8.5)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()  # type: ignore[no-untyped-call]
        self._bars, self._trace = bars, trace
        return Pillow.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]

    def compose(self, step: int, frame: Image | None) -> Pillow.Image:
        picture = self._background.copy()
        pen = ImageDraw.Draw(picture)
        if frame is None:
            _write(pen, (MARGIN, HEIGHT / 2), "This environment draws no frames.", MUTED)
        else:
            game = _fitted(frame)
            top = TOP + (HEIGHT - TOP - MARGIN - game.height) // 2
            picture.paste(game, (MARGIN, top))
            pen.rectangle((MARGIN, top, MARGIN + game.width, top + game.height), outline=PALE)
        executed = shorten(self._names[self._timeline.action[step]], 13)
        score = number(self._scores[step])
        _write(pen, (MARGIN, 46), f"step {step:<5} score {score:<7} executed {executed}", MUTED)
        self._draw_bars(pen, step)
        self._draw_cursor(pen, step)
        return picture

    def _draw_bars(self, pen: ImageDraw.ImageDraw, step: int) -> None:
        q, advantage = self._timeline.preferences[step], self._lengths[step, self._actions]
        start = 0 if self._timeline.q is None else self._timeline.value[step]
        rows = np.arange(len(self._actions))
        reach = max(self._reach, np.abs(advantage).max())
        ends = _pixels(self._bars, advantage / reach, rows)
        (zero, first), (right, second) = _pixels(self._bars, [0, 1], [0, 1])
        for side in self._sides:
            tick = f"{start + side * reach:.{self._places}f}"
            x = zero + side * (right - zero) - len(tick) * LETTER_WIDTH / 2
            _write(pen, (x, HEIGHT - self._bars.bbox.y0 + 12), tick, MUTED)
        half, greedy = min((second - first) * 0.32, 14), self._greedy[step]
        for action, (x, y) in zip(self._actions, ends, strict=True):
            colour = ORANGE if action == greedy else BLUE
            pen.rectangle((min(zero, x), y - half, max(zero, x), y + half), colour)
            _write(pen, (right + 6, y), f"{q[action]:>{Q_DIGITS + 2}.{self._places}f}", INK)

    def _draw_cursor(self, pen: ImageDraw.ImageDraw, step: int) -> None:
        value, realised = self._timeline.value[step], self._timeline.mc_return[step]
        top, bottom = HEIGHT - self._trace.bbox.y1, HEIGHT - self._trace.bbox.y0
        for amount, colour in ((realised, GREEN), (value, BLUE)):
            [(x, y)] = _pixels(self._trace, [step], [np.nan_to_num(amount)])
            if np.isfinite(amount):
                pen.circle((x, y), 5, colour, "white")
        pen.line((x, top, x, bottom), INK)
        if np.isfinite(value):
            _write(pen, (self._trace.bbox.x0, top - 12), f"V {value:.{self._places}f}", INK)


def write_mp4(path: Path, pictures: Iterable[Pillow.Image], fps: float) -> None:
    planes = (cv2.cvtColor(np.asarray(picture), cv2.COLOR_RGB2YUV_I420) for picture in pictures)
    frames = (av.VideoFrame.from_ndarray(np.asarray(yuv, np.uint8), "yuv420p") for yuv in planes)
    _encode(path, "mp4", "libx264", "yuv420p", frames, fps, {"preset": "veryfast", "crf": "22"})


def write_gif(
    path: Path, pictures: Iterable[Pillow.Image], fps: float, samples: Iterable[Pillow.Image]
) -> None:
    """One palette, taken from `samples`, lets each frame hold only what changed."""
    sheet = Pillow.fromarray(np.concatenate([np.asarray(sample)[::2, ::2] for sample in samples]))
    palette = sheet.quantize(GIF_COLOURS, Pillow.Quantize.MAXCOVERAGE)
    colours = np.reshape(palette.getpalette() or [], (-1, 3))
    argb = np.zeros((256, 4), np.uint8)
    argb[: len(colours)] = np.insert(colours, 0, 255, axis=1)
    indexed = (picture.quantize(palette=palette, dither=Pillow.Dither.NONE) for picture in pictures)
    frames = (av.VideoFrame.from_ndarray((np.asarray(image), argb), "pal8") for image in indexed)
    _encode(path, "gif", "gif", "pal8", frames, fps, {})


def _encode(
    path: Path,
    container: str,
    codec: str,
    pixel_format: str,
    frames: Iterable[av.VideoFrame],
    fps: float,
    options: dict[str, str],
) -> None:
    # Given a name, FFmpeg would read a colon in it as a protocol.
    with path.open("wb") as file, av.open(file, "w", container) as output:
        stream: Any = output.add_stream(codec, Fraction(fps).limit_denominator(1000), options)
        stream.width, stream.height, stream.pix_fmt = WIDTH, HEIGHT, pixel_format
        for frame in frames:
            output.mux(stream.encode(frame))
        output.mux(stream.encode())


def _fitted(frame: Image) -> Pillow.Image:
    height, width = frame.shape[:2]
    scale = min(GAME_WIDTH / width, (HEIGHT - TOP - MARGIN) / height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    smoothing = cv2.INTER_NEAREST if scale > 1 else cv2.INTER_AREA
    return Pillow.fromarray(cv2.resize(frame, size, interpolation=smoothing))


def _pixels(axes: Any, xs: Any, ys: Any) -> list[tuple[float, float]]:
    return [(x, HEIGHT - y) for x, y in axes.transData.transform(np.column_stack([xs, ys]))]


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans Mono"), 13)


@lru_cache(maxsize=512)
def _glyph(letter: str) -> Pillow.Image:
    mask = Pillow.new("L", (10, 18))
    ImageDraw.Draw(mask).text((0, 9), letter, 255, _font(), anchor="lm")
    return mask


def _write(pen: ImageDraw.ImageDraw, at: tuple[float, float], text: str, colour: str) -> None:
    """Stamping kept letters of one width is many times faster than laying out each line."""
    for index, letter in enumerate(text):
        if letter != " ":
            pen.bitmap(
                (round(at[0]) + LETTER_WIDTH * index, round(at[1]) - 9), _glyph(letter), colour
            )
