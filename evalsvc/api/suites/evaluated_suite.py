"""What `evalsvc.suite` returns."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from evalsvc.api.sql import write_rows
from evalsvc.report.paper.tables import PaperTable, suite_tables
from evalsvc.spec.results.suite import Suite
from evalsvc.store.errors import writing_to
from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path

if TYPE_CHECKING:
    from evalsvc.report.picture import Picture


class EvaluatedSuite(Suite):
    def tables(self) -> dict[str, PaperTable]:
        """aggregates, games and improvements. Each has `latex()` and `markdown()`."""
        return suite_tables(self)

    def __repr__(self) -> str:
        table = self.tables()["aggregates"]
        return "\n".join([*map(" | ".join, table.cells()), table.caption])

    __str__ = __repr__

    def figure(self, name: str = "aggregates") -> "Picture":
        """aggregates, profiles, improvements or curves."""
        from evalsvc.report.paper.figures import suite_figures
        from evalsvc.report.picture import column_picture

        if name not in (figures := suite_figures(self)):
            raise BadInput(f"This suite has no figure {name!r}. Use {', '.join(figures)}.")
        return column_picture(figures[name])

    def save(self, folder: Path | str) -> None:
        """Each table as .tex, .md and .csv, each figure as .pdf and .svg, and `suite.json`."""
        from evalsvc.report.paper.figures import suite_figures

        folder, texts = Path(folder), {"suite.json": self.model_dump_json(indent=2)}
        for name, table in self.tables().items():
            write_rows(*table.flat(), csv := io.StringIO(), "csv")
            texts[f"{name}.csv"] = csv.getvalue()
            texts |= {f"{name}.tex": table.latex(), f"{name}.md": table.markdown()}
        with writing_to(folder):
            for name, text in texts.items():
                with atomic_path(folder / name, durable=False) as partial:
                    partial.write_bytes(text.encode())
            for name in suite_figures(self):
                picture = self.figure(name)
                for kind in ("pdf", "svg"):
                    picture.save(folder / f"{name}.{kind}")
