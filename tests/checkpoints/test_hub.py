"""`hf://` addresses, against a Hub of our own on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import evalsvc
from evalsvc.checkpoints.hub import fetched
from tests.support import random_checkpoint, run_cli

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """One repository, `team/agents`, with the files in `server.files`."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        self.server.requests.append((path, self.headers["User-Agent"]))
        name = path.partition(f"/team/agents/resolve/{COMMIT}/")[2]
        if name in files:
            self.answer(200, files[name])
        elif path == "/api/models/team/agents/revision/main":
            self.answer(200, json.dumps({"id": "team/agents", "sha": COMMIT}).encode())
        elif path == f"/api/models/team/agents/tree/{COMMIT}":
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": oid(data)}
                for name, data in files.items()
            ]
            self.answer(200, json.dumps(listing).encode())
        else:
            code = "RevisionNotFound" if "team/agents" in path else "RepoNotFound"
            self.answer(404, b"{}", {"X-Error-Code": code})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        usual = {"Content-Length": len(body), "ETag": oid(body), "X-Repo-Commit": COMMIT}
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def oid(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        server.files = {"agent.pt": random_checkpoint(tmp_path / "agent.pt").read_bytes()}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10**9,  # as users write "never"
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_command_plays_a_file_of_the_hub_and_tells_it_nothing_more(hub, db):
    words = ("--episodes", 2, "--workers", 1, "--db", db, "--json")
    result = run_cli("evaluate", "hf://team/agents/agent.pt", *words)
    checkpoint = json.loads(result.stdout)["checkpoint"]
    assert checkpoint["checkpoint_id"] == hashlib.sha256(hub.files["agent.pt"]).hexdigest()
    assert COMMIT in checkpoint["path"]
    assert all("team/agents" in path and "torch" not in agent for path, agent in hub.requests)


def test_python_gates_against_a_baseline_on_the_hub(hub, db):
    address = "hf://team/agents/agent.pt"
    verdict = evalsvc.gate(address, baseline=address, max_drop="50%", workers=1, db=db)
    assert verdict.outcome == "pass"


def test_a_zoo_agents_settings_come_along_and_nothing_else(hub):
    wanted = {"run/ppo[1].zip", "run/args.yml", "run/config.yml", "run/vec_normalize.pkl"}
    others = {"run/replay.mp4", "run/ppo1.zip", "config.yml", "run/ppo[1]/policy.pth"}
    hub.files = {name: name.encode() for name in wanted | others}
    root = fetched("hf://team/agents/run/ppo[1].zip").parents[1]
    assert {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()} == wanted


def test_an_onnx_files_data_comes_along(hub, tmp_path):
    import onnx

    from evalsvc.checkpoints.formats.detect import checkpoint_sha256

    assert run_cli("export", tmp_path / "agent.pt", "-o", tmp_path / "q.onnx").exit_code == 0
    outside = {"save_as_external_data": True, "location": "q.onnx.data", "size_threshold": 0}
    onnx.save(onnx.load(tmp_path / "q.onnx"), tmp_path / "q.onnx", **outside)
    hub.files = {name: (tmp_path / name).read_bytes() for name in ("q.onnx", "q.onnx.data")}
    path = fetched(f"hf://team/agents@{COMMIT}/q.onnx")
    assert checkpoint_sha256(path) == checkpoint_sha256(tmp_path / "q.onnx")


def test_offline_only_what_was_downloaded_is_there(hub, monkeypatch):
    path = fetched("hf://team/agents/agent.pt")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fetched("hf://team/agents/agent.pt") == path
    with pytest.raises(evalsvc.MachineError, match="Cannot download"):
        fetched("hf://team/others/agent.pt")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://team/agents", "names no file"),
        ("hf://team/agents/../agent.pt", "names no file"),
        ("hf://te am/agents/agent.pt", "names no repository"),
        ("hf://team/agents/other.pt", "has no file other.pt"),
        ("hf://team/others/agent.pt", "does not have"),
        ("hf://team/agents@old/agent.pt", "does not have"),
    ],
)
def test_a_wrong_address_is_bad_input(hub, address, message):
    result = run_cli("inspect", address)
    assert result.exit_code == 2 and message in result.stderr


def test_neither_a_file_nor_a_servers_job_can_start_a_download(hub, tmp_path, db):
    from evalsvc.service import tasks

    (config := tmp_path / "gate.toml").write_text(
        'baseline = "hf://team/agents/agent.pt"\nmax_drop = 1'
    )
    with pytest.raises(evalsvc.BadInput, match="no such file"):
        evalsvc.gate(Path(tmp_path, "agent.pt"), config=config, workers=1, db=db)
    with pytest.raises(evalsvc.BadInput, match="no such file"):
        tasks.evaluation("hf://team/agents/agent.pt", {"workers": 1, "db": db})
    assert not hub.requests
