"""A result that is also a table."""

from typing import TYPE_CHECKING, Any

from evalsvc.spec.base import Frozen

if TYPE_CHECKING:
    from pandas import DataFrame


class Tabular(Frozen):
    def df(self) -> "DataFrame":
        """As a pandas frame."""
        from pandas import DataFrame

        return DataFrame(self._rows())

    def _rows(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        from html import escape

        notes = "".join(f"<p>{escape(note)}</p>" for note in getattr(self, "notes", ()))
        table = self.df().to_html(index=False, na_rep="", float_format="{:.4g}".format, max_rows=40)
        return f"{table}{notes}"
