"""The web page in real Chromium."""

import pytest

from evalsvc.store.store import Store
from tests.browser import browser, tab  # noqa: F401
from tests.service.processes import until
from tests.store import samples
from tests.support import random_checkpoint

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(server, tab):  # noqa: F811
    tab.page.set_default_timeout(120_000)
    yield tab.page
    assert [error for error in tab.errors if "status of 4" not in error] == []
    assert all(url.startswith(server.url) for url in tab.requests)


def sign_in(page, server):
    page.goto(f"{server.url}/login#{server.token}")
    page.wait_for_url(f"{server.url}/")


def test_signing_in(page, server):
    page.goto(server.url)
    page.fill("#token", "not the token")
    page.keyboard.press("Enter")
    page.get_by_text("not this server's token").wait_for()
    page.fill("#token", server.token)
    page.keyboard.press("Enter")
    page.get_by_role("heading", name="Runs").wait_for()


def test_upload_compare_and_explore(page, server, run_id, tmp_path):
    sign_in(page, server)
    page.set_input_files("[name=checkpoint]", random_checkpoint(tmp_path / "untrained.pt"))
    page.fill("[name=episodes]", "999999")
    page.get_by_role("button", name="Start").click()
    page.get_by_text("over this server's limit").wait_for()
    page.fill("[name=episodes]", "4")
    page.fill("[name=seed]", "3")
    page.fill("[name=max_steps]", "60")
    page.get_by_role("button", name="Start").click()
    page.locator("#run-list tr", has_text="untrained.pt").get_by_role("checkbox").check()
    assert page.is_disabled("#compare")
    page.check(f"[value='{run_id}']")
    page.click("#compare")
    page.get_by_role("heading", name="untrained.pt against cartpole.pt").wait_for()
    [untrained] = server.http.get("/api/runs", params={"path": "untrained"}).json()["runs"]
    difference = page.locator(".card", has_text="Second less first").locator("strong")
    assert float(difference.inner_text()) == pytest.approx(untrained["score_mean"] - 60)

    page.goto(server.url)
    page.get_by_role("link", name=run_id[:8]).click()
    slider = page.locator("input[type=range][max='59']")  # set by the explorer's script
    shown = page.locator("body").inner_text
    slider.fill("7")
    before = shown()
    slider.fill("31")
    until(lambda: shown() != before)


def test_filter_and_sql_show_markup_as_text(page, server):
    run = samples.run(9)
    checkpoint = run.checkpoint.model_copy(update={"path": MARKUP})
    Store(server.db).commit(run.model_copy(update={"checkpoint": checkpoint}), samples.episodes())
    until(lambda: server.http.get("/api/runs", params={"path": "onerror"}).json()["total"])
    sign_in(page, server)
    page.fill("[name=path]", MARKUP)
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    assert page.locator("#run-list tbody td:nth-child(4)").all_inner_texts() == [MARKUP]

    page.fill("[name=sql]", "SELECT path, 1 + 1 FROM checkpoints WHERE path LIKE '<%'")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("1 row", exact=True).wait_for()
    assert page.locator("#answer td").all_inner_texts() == [MARKUP, "2"]
    page.fill("[name=sql]", "DROP TABLE records")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("SQL here only reads").wait_for()
    assert page.locator("img").count() == 0


def test_cancelling_a_gate(page, server, slow_job):
    sign_in(page, server)
    page.set_input_files("[name=checkpoint]", slow_job[0])
    page.fill("[name=min_score]", "1")
    page.get_by_role("button", name="Start").click()
    page.get_by_role("button", name="Cancel").click()
    page.locator("#jobs tr", has_text="gate").get_by_text("cancelled").wait_for()
    assert server.http.get("/api/jobs").json()[0]["options"] == {"min_score": 1}
