"""The Jinja environment of every HTML page. It escapes all text, and loads no plotting library."""

import re

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from evalsvc.analysis.diagnostics.findings import unchecked
from evalsvc.report import wording


def unbroken_flags(text: str) -> Markup:
    """A browser would end a line at any of a flag's hyphens."""
    return Markup(re.sub(r"--[a-z-]{1,24}", r'<span class="flag">\g<0></span>', escape(text)))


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
