"""A real server and a real Dask cluster, each in processes of their own on 127.0.0.1."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

EVALSVC = str(Path(sys.executable).with_name("evalsvc"))
DASK = [sys.executable, "-m", "dask"]


def until(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return value


def needs(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {' and '.join(missing)} on PATH")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def started(*command, **options):
    """A program that is ended with the block, and its children with it."""
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def all_gone(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


class Server:
    def __init__(self, db, *flags, token="", port=0):
        self.db, self.log = db, db.parent / f"server-{os.urandom(4).hex()}.log"
        db.parent.mkdir(parents=True, exist_ok=True)
        command = [EVALSVC, "serve", "--host", "127.0.0.1", "--port", port, "--db", db, *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stderr=log, env=os.environ | {"EVALSVC_TOKEN": token}
            )
        self.url = self._printed(r"at (http\S+)\n")
        self.token = token or self._printed(r"Token: (\S+)\n")
        self.headers = {"authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(
            base_url=self.url, headers=self.headers, timeout=120, trust_env=False
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.wait()

    def post(self, route, files, **fields):
        """Each of `files` is a path, or a list of them."""
        uploads = [
            (field, (path.name, path.read_bytes()))
            for field, given in files.items()
            for path in (given if isinstance(given, list) else [given])
        ]
        return self.http.post(f"/api/{route}", files=uploads, data=fields)

    def start(self, checkpoint, route="evaluations", files=None, **fields):
        response = self.post(route, {"checkpoint": checkpoint, **(files or {})}, **fields)
        assert response.status_code == 202, response.text
        return response.json()["job_id"]

    def job(self, job_id):
        return self.http.get(f"/api/jobs/{job_id}").json()

    def finished(self, job_id):
        until(lambda: self.job(job_id)["finished_at"])
        return self.job(job_id)

    def playing(self, job_id):
        """Wait until some of the job's episodes are done."""
        return until(lambda: (self.job(job_id)["progress"] or {}).get("done"))

    def sql(self, sql):
        return self.http.post("/api/sql", json={"sql": sql})

    def _printed(self, pattern):
        def found():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(pattern, self.log.read_text())

        return until(found)[1]


class Cluster:
    """Each worker has a folder of its own, as it would on another machine."""

    def __init__(self, folder, workers=2):
        self.folder, self.workers = folder, []
        self.file = folder / "scheduler.json"
        self.scheduler = self._start(
            folder,
            *("scheduler", "--port", "0", "--scheduler-file", self.file),
        )
        self.address = until(self._address)
        for _ in range(workers):
            self.add_worker()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()

    def add_worker(self, *flags, **environment):
        home = self.folder / f"worker-{len(self.workers)}"
        flags = ("--nthreads", "1", "--no-nanny", "--local-directory", home, *flags)
        self.workers.append(self._start(home, "worker", self.address, *flags, **environment))

    def wait_for_workers(self):
        for number in range(len(self.workers)):
            log = self.folder / f"worker-{number}" / "log"
            until(lambda log=log: "Registered to" in log.read_text())
        return self

    def _address(self):
        assert self.scheduler.poll() is None, (self.folder / "log").read_text()
        with suppress(OSError, ValueError):
            return json.loads(self.file.read_text())["address"]

    def _start(self, home, *words, **environment):
        home.mkdir(parents=True, exist_ok=True)
        local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        with (home / "log").open("w") as log:
            command = [*DASK, *map(str, words), *local]
            return subprocess.Popen(command, cwd=home, stderr=log, env=os.environ | environment)
