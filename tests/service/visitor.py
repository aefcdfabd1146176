"""What a person does on the service's pages. Import `page` with the fixtures of tests.browser."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

expect.set_options(timeout=120_000)


@pytest.fixture
def page(tab):
    tab.page.set_default_timeout(120_000)
    yield tab.page
    assert [error for error in tab.errors if "Failed to load resource" not in error] == []
    assert {urlsplit(url).hostname for url in tab.requests} == {"127.0.0.1"}


def sign_in(page, server):
    page.goto(f"{server.url}/login#{server.token}")
    page.wait_for_url(f"{server.url}/")


def fill(page, **fields):
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    for name, value in fields.items():
        control = page.locator(f"#upload-form [name={name}]")
        if control.get_attribute("type") == "file":
            control.set_input_files(value)
        elif control.evaluate("one => one.tagName") == "SELECT":
            control.select_option(value)
        else:
            control.fill(str(value))


def start(page, button="#start", **fields):
    """The job's row."""
    fill(page, **fields)
    with page.expect_response(lambda response: response.request.method == "POST") as answer:
        page.click(button)
    return page.locator(f"#job-{answer.value.json()['job_id']}")


def downloaded(page, link):
    with page.expect_download() as download:
        link.click()
    return download.value.path()


def run_of(server, row):
    run_id = row.get_by_role("link", name="Files").get_attribute("href").removeprefix("/runs/")
    return server.http.get(f"/api/runs/{run_id}").json()
