"""The Jinja environment of every HTML page. It escapes all text, and loads no plotting library."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from evalsvc.analysis.diagnostics.findings import unchecked
from evalsvc.report import wording


def environment(*packages: str) -> Environment:
    """Templates come from this package's `templates` folder, then from those of `packages`."""
    pages = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in ("evalsvc.report", *packages)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"number": wording.number, "percent": wording.percent, "size": wording.size}
    pages.globals |= {"interval": wording.interval, "cut_short": wording.cut_short}
    pages.globals |= {"after_gate": wording.after_gate, "unchecked": unchecked}
    return pages
