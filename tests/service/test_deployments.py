"""The service where people run it: behind TLS, on a cluster, on a full disk and under Compose."""

# ruff: noqa: F811

import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from playwright.sync_api import expect

from tests.browser import browser, tab  # noqa: F401
from tests.service.processes import Cluster, Server, free_port, listening, needs, started, until
from tests.service.visitor import fill, page, run_of, sign_in, start  # noqa: F401
from tests.support import ROOT

pytestmark = pytest.mark.long
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path other; uwsgi_temp_path other; scgi_temp_path other;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate cert.pem; ssl_certificate_key key.pem;
        client_max_body_size 512k;
        location / {{ proxy_pass {url}; }}
    }}
}}"""


def test_behind_a_tls_proxy(browser, db, agent, tmp_path):
    needs("nginx", "openssl")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -keyout key.pem -out cert.pem"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    (large := tmp_path / "large.pt").write_bytes(bytes(600_000))
    page, port = browser.new_page(ignore_https_errors=True), free_port()
    page.set_default_timeout(120_000)
    with Server(db, "--workers", 1) as server:
        (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, url=server.url))
        with started("nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"):
            until(lambda: listening(port))
            sign_in(page, SimpleNamespace(url=f"https://127.0.0.1:{port}", token=server.token))
            assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
            fill(page, checkpoint=large)
            page.click("#start")
            expect(page.locator("#upload-error")).to_contain_text("A proxy refused the request")
            row = start(page, checkpoint=agent, episodes=1, max_steps=20)
            row.get_by_role("link", name="Report").click()
            page.wait_for_selector(".explorer[data-step]")
            page.get_by_role("link", name="Back to the server").click()
            page.wait_for_url(f"https://127.0.0.1:{port}/#runs")
            server.process.kill()
            expect(page.locator("#notice")).to_contain_text("The server is down")
    page.close()


def test_on_a_cluster(page, db, agent, tmp_path):
    with Cluster(tmp_path / "cluster") as cluster:
        cluster.wait_for_workers()
        with Server(db, "--cluster", cluster.address) as server:
            sign_in(page, server)
            run = run_of(server, start(page, checkpoint=agent, episodes=4, max_steps=20))
            assert (run["runtime"]["workers"], run["score"]["mean"]) == (2, 20)
            row = start(page, checkpoint=agent, baseline_run="latest", max_drop=1, max_steps=20)
            expect(row.locator(".badge.good")).to_have_text("pass")


def test_on_a_full_disk(page, small_disk, agent):
    def fill_disk(free_bytes):
        filler.unlink(missing_ok=True)
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - free_bytes))

    filler = small_disk / "filler"
    with Server(small_disk / "evalsvc.duckdb", "--workers", 1) as server:
        sign_in(page, server)
        fill_disk(0)
        fill(page, checkpoint=agent, episodes=2)
        page.click("#start")
        expect(page.locator("#upload-error")).to_contain_text("No space left")
        assert server.http.get("/api/jobs").json() == []

        fill_disk(agent.stat().st_size + 16_384)  # room for the job, and not for its result
        row = start(page)
        expect(row).to_contain_text("No space left")
        assert str(small_disk) not in row.inner_text()

        filler.unlink()
        row.get_by_role("button", name="Change and resend").click()
        assert run_of(server, start(page))["score"]["mean"] == 500
        expect(page.locator("#run-list tbody tr")).to_have_count(1)


def test_under_compose(tmp_path):
    """With the image of `make image-cpu`, and no network, so the published port is not tried."""
    needs("podman", "podman-compose", "runc")
    if "1.0.3" in subprocess.getoutput("podman-compose --version"):
        pytest.skip("this podman-compose cannot start a service with no network")
    if subprocess.run(["podman", "image", "exists", "evalsvc:cpu"]).returncode:
        pytest.skip("needs the image of `make image-cpu`")
    compose = yaml.safe_load((ROOT / "compose.yaml").read_text())
    service = compose["services"]["evalsvc"]
    assert service.pop("ports") == ["${EVALSVC_BIND:-127.0.0.1}:8000:8000"]
    del service["build"]
    service |= {"network_mode": "none", "ulimits": {"nofile": 1024, "nproc": 4096}}
    (tmp_path / "compose.yaml").write_text(yaml.safe_dump(compose))
    (tmp_path / "containers.conf").write_text('[engine]\nruntime = "runc"\n')
    settings = {"FLAVOUR": "cpu", "CONTAINERS_CONF": str(tmp_path / "containers.conf")}
    project = f"evalsvc{os.urandom(4).hex()}"
    container, ours = f"{project}_evalsvc_1", ("podman-compose", "-p", project)

    def run(*words):
        options = {"cwd": tmp_path, "env": os.environ | settings, "text": True}
        return subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)

    try:
        up = run(*ours, "up", "-d").stdout
        assert run("podman", "container", "exists", container).returncode == 0, up
        until(lambda: run("podman", "healthcheck", "run", container).returncode == 0, 60)
        assert re.search(r"Token: \S{16}", run("podman", "logs", container).stdout)
        kept = run("podman", "volume", "inspect", "-f", "{{.Mountpoint}}", f"{project}_data").stdout
        run(*ours, "down")
        assert Path(kept.strip(), "evidence").is_dir()
    finally:
        run(*ours, "down")
        run("podman", "volume", "rm", f"{project}_data")
