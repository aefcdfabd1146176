"""The whole job in Firefox and in WebKit, which are driven through WebDriver."""

import os
import shutil
from contextlib import contextmanager

import httpx
import pytest

from evalsvc.store.store import Store
from tests.service.processes import free_port, listening, needs, started, until

pytestmark = pytest.mark.long
# Firefox looks up no name, so it reaches nothing but the server.
FIREFOX = {"args": ["-headless"], "prefs": {"network.dns.disabled": True, "network.proxy.type": 0}}
ARROW_LEFT = "\ue012"


class Session:
    def __init__(self, http, capabilities):
        self._http, self._path = http, "/session"
        self._path += "/" + self.post("", capabilities={"alwaysMatch": capabilities})["sessionId"]

    def post(self, command, **body):
        response = self._http.post(self._path + command, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def find(self, selector):
        """The path of the first such element, once there is one."""
        query = {"using": "css selector", "value": selector}

        def found():  # not by the driver's own wait, which in WebKit ends when the page changes
            response = self._http.post(f"{self._path}/element", json=query)
            return response.is_success and response.json()["value"]

        [element] = until(found).values()
        return f"/element/{element}"

    def click(self, selector):
        self.post(f"{self.find(selector)}/click")

    def type(self, selector, text):
        self.post(f"{self.find(selector)}/value", text=str(text))

    def script(self, expression):
        return self.post("/execute/sync", script=f"return {expression}", args=[])

    def close(self):
        self._http.delete(self._path)


@contextmanager
def driven(engine, home):
    port, capabilities = free_port(), {}
    if engine == "firefox":
        needs("geckodriver", "firefox-esr")
        command = ["geckodriver", "--host=127.0.0.1", "--websocket-port=0"]
        capabilities["moz:firefoxOptions"] = FIREFOX | {"binary": shutil.which("firefox-esr")}
    else:
        needs("WebKitWebDriver", "xvfb-run")
        command = ["xvfb-run", "--auto-servernum", "WebKitWebDriver", "--host=127.0.0.1"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
    with (
        started(*command, f"--port={port}", env=environment),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180, trust_env=False) as http,
    ):
        until(lambda: listening(port))
        session = Session(http, capabilities)
        try:
            yield session
        finally:
            session.close()


@pytest.mark.parametrize("engine", ["firefox", "webkit"])
def test_upload_query_and_explore(engine, server, agent, tmp_path):
    with driven(engine, tmp_path) as tab:
        tab.post("/url", url=f"{server.url}/login#{server.token}")
        tab.type("[name=checkpoint]", agent)
        tab.type("[name=episodes]", 2)
        tab.click("details:has([name=max_steps]) summary")
        tab.type("[name=max_steps]", 20)
        tab.type("#upload-form [name=tag]", f"engine={engine}")
        tab.click("#start")
        until(
            lambda: tab.script(
                f"document.querySelector('#run-list').innerText.includes('{engine}')"
            )
        )
        [listed] = server.http.get("/api/runs", params={"tag": engine}).json()["runs"]
        tab.click("#sql-form .primary")
        tab.find("#answer td")

        tab.click(f"#run-{listed['run_id']} a[href*=report]")
        tab.find(".explorer[data-step='0']")
        for _ in range(3):
            tab.click("[data-part=forward]")
        tab.type("[data-part=slider]", ARROW_LEFT)
        tab.find(".explorer[data-step='2']")
        tab.click("nav a")
        tab.find("#run-list")
        tab.post("/back")
        tab.find(".explorer[data-step='2']")
        episode = int(tab.script("document.querySelector('.explorer').dataset.episode"))
        shown = tab.script("[...document.querySelectorAll('[data-column=q]')].map(c => +c.title)")
        assert shown == Store(server.db).states(listed["run_id"], episode)["q"][2].tolist()
        pixels = "getContext('2d').getImageData(0, 0, 400, 270).data"
        assert tab.script(f"new Set(document.querySelector('[data-part=frame]').{pixels}).size") > 2
