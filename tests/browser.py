"""Real Chromium for tests of pages. Import both fixtures, `browser` and `tab`.

With EVALSVC_SCREENSHOTS set to a folder, `assert_usable` leaves its pictures there.
"""

import os
import shutil
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-default-apps",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

TOO_WIDE = """() => [document.documentElement, ...document.querySelectorAll(".card, .scroll, nav")]
    .filter(box => box.scrollWidth > box.clientWidth + 1 && !box.querySelector("#answer"))
    .map(box => box.tagName + " " + box.innerText.slice(0, 60))"""
SPLIT = """() => [...document.querySelectorAll(".fact, .flag")].filter(cell => {
    const range = new Range();
    range.selectNodeContents(cell);
    return /^[-0-9]\\S*$/.test(cell.textContent) && range.getClientRects().length > 1;
}).map(cell => cell.textContent)"""
BRIGHTNESS = "Math.max(...getComputedStyle(document.body).backgroundColor.match(/[0-9]+/g))"


def assert_usable(page, name):
    """On a phone and a desktop, light and dark, nothing scrolls sideways and axe finds no fault."""
    for width, scheme in [(390, "light"), (390, "dark"), (1280, "dark"), (1280, "light")]:
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        if folder := os.environ.get("EVALSVC_SCREENSHOTS"):
            page.evaluate("scrollTo(0, 0)")
            page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True)
        assert (page.evaluate(BRIGHTNESS) < 128) == (scheme == "dark")
        assert not (wide := page.evaluate(TOO_WIDE)), wide
        assert not (split := page.evaluate(SPLIT)), split
        if (width, scheme) in [(390, "dark"), (1280, "light")]:
            found = Axe().run(page)
            assert not found.violations_count, found.generate_report()


@dataclass
class Tab:
    """A Playwright page, with what it asked for and what went wrong in it."""

    page: object
    requests: list = field(default_factory=list)
    errors: list = field(default_factory=list)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=program, args=QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def tab(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 900}, has_touch=True)
    tab = Tab(page)

    def on_request(request):
        if urlsplit(request.url).scheme not in ("data", "blob"):
            tab.requests.append(request.url)

    def on_dialog(dialog):
        tab.errors.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    page.on("request", on_request)
    page.on("dialog", on_dialog)
    page.on("pageerror", lambda error: tab.errors.append(str(error)))
    page.on("console", lambda line: line.type == "error" and tab.errors.append(line.text))
    yield tab
    page.close()
