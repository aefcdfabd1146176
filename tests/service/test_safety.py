"""What the server refuses."""

import http.client
import select
import socket
from pathlib import PurePosixPath
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from evalsvc.service.forms import OPTION_OF, GateForm, plain_name
from evalsvc.service.request_tasks import RequestTasks
from evalsvc.service.settings import ServerSettings
from evalsvc.service.task_process import TaskProcess
from evalsvc.spec.gate import GateOptions
from evalsvc.system.errors import BadInput
from tests.service.processes import Server
from tests.support import run_cli


def test_every_route_needs_the_token(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    routes += [
        ("get", path) for path in ("/", "/jobs", "/runs/latest", "/compare", "/openapi.json")
    ]
    assert len(routes) > 15
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert stranger.get("/health").json() == {"status": "ok"}
        for method, path in [*routes, ("post", "/session")]:
            for header in ({}, {"authorization": "Bearer"}, {"authorization": b"Bearer \xe9"}):
                response = stranger.request(method, path, headers=header)
                assert (response.status_code, response.json()["error"]) == (401, "unauthorized")


def test_another_site_cannot_act_with_the_cookie(server):
    with httpx.Client(base_url=server.url, trust_env=False) as browser:
        cookie = browser.post("/session", headers=server.headers).headers["set-cookie"]
        assert "HttpOnly" in cookie and server.token not in cookie
        assert browser.get("/api/jobs").status_code == 200
        assert browser.post("/api/jobs/none/cancel").status_code == 401
        ours = browser.post("/api/jobs/none/cancel", headers={"x-evalsvc-page": "1"})
        assert ours.status_code == 404


def test_it_listens_on_loopback_only(server):
    assert ServerSettings().host == "127.0.0.1"
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        ("evaluations", "model", "nets:build"),
        ("evaluations", "env_factory", "nets:build"),
        ("evaluations", "env", "nets:Env-v0"),
        ("evaluations", "env_module", "nets"),
        ("evaluations", "env_kwarg", "xml_file=model.xml"),
        ("evaluations", "spec", "spec.toml"),
        ("evaluations", "protocol", "rules.toml"),
        ("evaluations", "protocol_file", "rules.toml"),
        ("evaluations", "db", "other.duckdb"),
        ("evaluations", "evidence", "folder"),
        ("evaluations", "cluster", "scheduler.json"),
        ("evaluations", "workers", "500"),
        ("evaluations", "episodes", "5001"),
        ("evaluations", "epsilon", "nan"),
        ("gates", "baseline", "old.pt"),
        ("gates", "baseline_run", "../old.pt"),
        ("gates", "config", "gate.toml"),
        ("gates", "reference", "old.pt"),
        ("gates", "max_drop", "a little"),
    ],
)
def test_no_field_names_code_or_a_path_or_passes_a_limit(server, agent, route, field, value):
    jobs = server.http.get("/api/jobs").json()
    response = server.post(route, {"checkpoint": agent}, **{field: value})
    assert response.status_code == 400
    assert field in response.json()["message"]
    assert len(server.http.get("/api/jobs").json()) == len(jobs)


def test_the_forms_have_every_other_option():
    withheld = {"model", "env_factory", "env_module", "sql"}
    withheld |= {"db", "evidence", "device", "workers", "cluster"}
    carried = {OPTION_OF.get(field, field) for field in GateForm.model_fields}
    assert GateOptions.model_fields.keys() - carried == withheld


def test_a_spec_cannot_name_code(server, agent, tmp_path):
    spec = tmp_path / "spec.toml"
    spec.write_text('model = "nets:build"\n')
    job = server.finished(server.start(agent, files={"spec": spec}))
    assert job["state"] == "failed"
    assert "unknown key 'model'" in job["message"]


@given(st.text() | st.text(alphabet="./\\-apy t", min_size=1) | st.text(min_size=200))
@example("../../numpy.py")
@example("x.pt\n")
def test_an_uploads_name_is_a_plain_data_file(name):
    plain = plain_name(name)
    assert PurePosixPath(plain).name == plain and plain[0] not in ".-"
    assert len(plain.encode()) < 255
    assert not plain.endswith((".py", ".pyc", ".so")) and "." in plain


@pytest.mark.parametrize("name", ["C:\\runs\\step-00005000.pt", "out/step-00005000.pt"])
def test_an_ordinary_name_is_kept(name):
    assert plain_name(name) == "step-00005000.pt"


def test_a_large_upload_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    headers = server.headers | {"content-length": str(2**40)}
    connection.request("POST", "/api/evaluations", headers=headers)
    assert connection.getresponse().status == 413
    connection.close()


def test_an_upload_of_unstated_length_is_cut_off(server):
    head = b'--x\r\nContent-Disposition: form-data; name="checkpoint"; filename="a.pt"\r\n\r\n'
    response = server.http.post(
        "/api/evaluations",
        content=iter([head, bytes(1 << 20), b"\r\n--x--\r\n"]),
        headers={"content-type": "multipart/form-data; boundary=x"},
    )
    assert response.status_code == 413
    assert "1 MiB" in response.json()["message"]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("COPY runs TO '{folder}/out.csv'", "only reads"),
        ("LOAD json", "only reads"),
        ("FROM read_text('{folder}/private.txt')", "no other file"),
        ("SELECT length(repeat('x', 4000000000))", "memory"),
        ("SELECT repeat('x', 40000000)", "32 MiB"),
    ],
)
def test_sql_cannot_write_read_files_or_run_away(server, run_id, tmp_path, sql, cause):
    (tmp_path / "private.txt").write_text("private words")
    response = server.sql(sql.format(folder=tmp_path))
    assert response.status_code == 400
    assert cause in response.json()["message"]
    assert [path.name for path in tmp_path.iterdir()] == ["private.txt"]


def test_a_query_ends_at_the_time_limit(server, run_id):
    tasks = RequestTasks(ServerSettings(db=server.db, sql_seconds=0.2))
    with pytest.raises(BadInput, match=r"0\.2 s.*Narrow it"):
        tasks.query("SELECT sum(range) FROM range(1000000000000000)", max_rows=1)


def test_a_tasks_message_is_always_text_that_can_be_saved(tmp_path):
    arguments = {"sql": "SELECT 1", "seconds": 60, "db": "broken-\udcff", "output": "unused"}
    arguments["max_rows"] = 1
    with pytest.raises(BadInput, match=r"no store at broken-\?"):
        TaskProcess("query", arguments, tmp_path).answer()


def test_an_upload_cannot_stand_in_for_the_scheduler_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ServerSettings(cluster="scheduler.json").machine_options()
    assert options["cluster"] == str(tmp_path / "scheduler.json")


def test_a_weak_token_a_taken_port_and_a_second_server(server, db, monkeypatch):
    local = ("serve", "--host", "127.0.0.1", "--port")
    taken = run_cli(*local, urlsplit(server.url).port, "--db", db)
    assert taken.exit_code == 2 and "another --port" in taken.stderr
    second = run_cli(*local, 0, "--db", server.db)
    assert second.exit_code == 2 and "Another server" in second.stderr
    monkeypatch.setenv("EVALSVC_TOKEN", "secret")
    weak = run_cli(*local, 0, "--db", db)
    assert weak.exit_code == 2 and "16 to 512" in weak.stderr


def test_a_request_that_stalls_loses_its_connection_and_a_slow_one_does_not(db):
    with Server(db, "--stall-seconds", 1) as server:
        start = (
            "POST /api/evaluations HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200000\r\n"
            "Content-Type: multipart/form-data; boundary=b\r\n"
        )
        part = '--b\r\nContent-Disposition: form-data; name="other"; filename="a"\r\n\r\n'
        upload = f"{start}Authorization: Bearer {server.token}\r\n\r\n{part}"

        def answer(opening, then=b""):
            with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 60) as client:
                client.sendall(opening.encode())
                for _ in range(200):
                    if select.select([client], [], [], 0.3)[0]:
                        return client.recv(1000)
                    client.sendall(then)
                pytest.fail("The connection is still open.")

        assert answer(upload).startswith(b"HTTP/1.1 408")
        assert answer(upload, then=b"x").startswith(b"HTTP/1.1 408")
        assert answer(start) == b""
        assert answer(upload, then=b"x" * 30_000).startswith(b"HTTP/1.1 400")
