"""A suite's tables, as LaTeX, Markdown or flat rows. Users' text stays text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evalsvc.report.markdown import as_text
from evalsvc.spec.results.comparison import Estimate
from evalsvc.spec.results.suite import Suite

STATISTICS = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}
BOOTSTRAP = (
    "Brackets hold 95% stratified bootstrap intervals over training seeds, "
    "widened by Student's t for their number."
)
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"{{{sign}}}" for sign in "[]*"}
_GREEK = re.compile(
    r"GREEK (?:SMALL LETTER (?!OMICRON)(\w+)"
    r"|CAPITAL LETTER (GAMMA|DELTA|THETA|LAMDA|XI|PI|SIGMA|PHI|PSI|OMEGA))"
)


@dataclass(frozen=True, slots=True)
class PaperTable:
    caption: str
    header: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Estimate]]]
    digits: int

    def cells(self) -> list[list[str]]:
        return [[*self.header], *([name, *map(self._cell, row)] for name, row in self.rows)]

    def markdown(self) -> str:
        lines = [f"| {' | '.join(map(as_text, row))} |" for row in self.cells()]
        lines.insert(1, "|---" + "|--:" * (len(self.header) - 1) + "|")
        return "\n".join([*lines, "", as_text(self.caption), ""])

    def latex(self) -> str:
        """It needs the package booktabs."""
        header, *rows = (
            " & ".join(_as_latex(cell, figure=bool(row and n)) for n, cell in enumerate(cells))
            + r" \\"
            for row, cells in enumerate(self.cells())
        )
        return "\n".join(
            [
                *(
                    r"\begin{table*}",
                    r"\centering\small",
                    rf"\caption{{{_as_latex(self.caption)}}}",
                ),
                rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
                *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
                *(r"\end{tabular}", r"\end{table*}", ""),
            ]
        )

    def flat(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        """One figure a row, at full precision."""
        columns = [self.header[0].lower(), "column", *Estimate.model_fields, "caption"]
        return columns, [
            (name, column, *dict(estimate).values(), self.caption)
            for name, row in self.rows
            for column, estimate in zip(self.header[1:], row, strict=True)
        ]

    def _cell(self, estimate: Estimate) -> str:
        text = f"{estimate.value:z.{self.digits}f}"
        if estimate.ci_low is not None:
            text += f" [{estimate.ci_low:z.{self.digits}f}, {estimate.ci_high:z.{self.digits}f}]"
        return text + " (cut short)" * estimate.cut_short


def _as_latex(text: str, *, figure: bool = False) -> str:
    if figure:
        return re.sub(r"-(?=\d)", "$-$", text)
    return "".join(_LATEX.get(sign) or _greek(sign) for sign in " ".join(text.split()))


def _greek(sign: str) -> str:
    """pdfLaTeX stops at a Greek letter in text. Any other sign is given back."""
    if not (found := _GREEK.fullmatch(unicodedata.name(sign, ""))):
        return sign
    name = (found[1] or found[2]).lower().replace("lamda", "lambda")
    return f"$\\{name if found[1] else name.capitalize()}$"


def suite_tables(suite: Suite) -> dict[str, PaperTable]:
    seeds = " or ".join(map(str, sorted({len(group.scores) for group in suite.groups})))
    about = " ".join([f"Training seeds for each game: {seeds}.", suite.protocol, *suite.notes])
    tables = {
        "aggregates": PaperTable(
            f"{suite.units.capitalize()} scores over all games. {BOOTSTRAP} {about}",
            ["Algorithm", *(STATISTICS[name] for name in suite.groups[0].statistics())],
            [(group.name, [*group.statistics().values()]) for group in suite.groups],
            digits=2,
        ),
        "games": PaperTable(
            f"Mean raw score. Brackets hold 95% intervals over training seeds. {about}",
            ["Game", *suite.raw_scores],
            [*zip(suite.games, zip(*suite.raw_scores.values(), strict=True), strict=True)],
            digits=2,
        ),
        "improvements": PaperTable(
            f"The chance that one training run beats another on a random game. {BOOTSTRAP} {about}",
            ["Comparison", "Probability"],
            [(f"{one.group} over {one.over}", [one.probability]) for one in suite.improvements],
            digits=2,
        ),
    }
    return {name: table for name, table in tables.items() if table.rows}
