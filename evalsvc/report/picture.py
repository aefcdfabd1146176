"""A figure for a notebook or a paper."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from evalsvc.report import theme
from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path

KINDS = ("pdf", "svg", "png")


class Picture:
    """It shows inline in Jupyter. Making one draws it, so that any error comes at once."""

    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode, self._png = encode, encode("png")

    def save(self, path: Path | str) -> None:
        """As .pdf, .svg or .png."""
        path = Path(path)
        if (kind := path.suffix.lower().removeprefix(".")) not in KINDS or path.is_dir():
            raise BadInput(f"Cannot write {path}. Name a file that ends in .pdf, .svg or .png.")
        content = self._png if kind == "png" else self._encode(kind)
        with atomic_path(path, durable=False) as partial:
            partial.write_bytes(content)

    def _repr_png_(self) -> bytes:
        return self._png

    def __repr__(self) -> str:
        return "<Picture: save() writes it as .pdf, .svg or .png>"


def column_picture(draw: Callable[[], Figure]) -> Picture:
    """As wide as one column of a paper, and with no title, which is the caption's job."""

    def encode(kind: str) -> bytes:
        with theme.themed(theme.FOR_A_COLUMN):
            figure = draw()
            if (width := figure.get_figwidth()) > theme.COLUMN_INCHES:
                height = figure.get_figheight() * theme.COLUMN_INCHES / width
                figure.set_size_inches(theme.COLUMN_INCHES, height * 1.15)
                for axes in figure.axes:
                    axes.set_title("")
            return theme.encode(figure, kind)

    return Picture(encode)
