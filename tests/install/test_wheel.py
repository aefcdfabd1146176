"""The wheel, and the main job run from it with no network and an empty home folder."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from evalsvc.store.store import Store
from tests.support import ROOT

PACKAGES = {"evalsvc": "evalsvc", "trainer": "evalsvc_trainer"}
# strace sees native code too, which Python's audit hooks do not.
TRACER = ["unshare", "--map-root-user", "--net", "strace", "--follow-forks", "--seccomp-bpf"]
TRACER += ["--trace=connect,sendto,sendmsg,sendmmsg", "--signal=none", "--output=calls.log"]
LOOPBACK_UP = """
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
"""
# Shows that the tracer sees a connection.
CONTROL = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
"""
MAIN_JOB = """
from importlib.metadata import entry_points
import sys
[script] = entry_points(group="console_scripts", name="evalsvc")
for command in (
    "train --env CartPole-v1 --algo dueling-double --steps 200 --set warmup=100 --out out",
    "evaluate out/step-00000200.pt --episodes 3 --workers 1",
    "report latest -o report.html",
    "sql SELECT(1)",
):
    sys.argv = ["evalsvc", *command.split()]
    try:
        script.load()()
    except SystemExit as stop:
        assert not stop.code, command
print(sys.modules["evalsvc"].__file__, sys.modules["evalsvc_trainer"].__file__, sep="\\n")
"""
SERVED_JOB = """
from pathlib import Path
from tests.service.processes import Cluster, Server
from tests.support import ROOT
with Cluster(Path.cwd(), workers=1) as cluster:
    with Server(Path("evalsvc.duckdb").resolve(), "--cluster", cluster.address) as server:
        job = server.finished(server.start(ROOT / "examples/cartpole.pt", episodes=2))
        assert server.http.get("/api/runs").json()["runs"], job
"""


def run_alone(folder, code, path):
    """What `code` prints, and the addresses it contacted; None for those with no tracer."""
    (home := folder / "home").mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, path))
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    traced = shutil.which("unshare") and not subprocess.run([*TRACER, "true"], **options).returncode
    # -S leaves out the editable install, which would supply what the wheel lacks.
    command = [sys.executable, "-S", "-c", LOOPBACK_UP + CONTROL + code if traced else code]
    result = subprocess.run([*TRACER, *command] if traced else command, **options)
    assert result.returncode == 0, result.stderr
    if not traced:
        return result.stdout, None
    calls = (folder / "calls.log").read_text()
    pattern = r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    return result.stdout, [(host, int(port)) for port, host in re.findall(pattern, calls)]


def traced(contacted):
    if contacted is None:
        pytest.skip("needs strace, and the right to make a network namespace")
    return contacted


def left_in_home(folder):
    files = (path for path in (folder / "home").rglob("*") if path.is_file())
    return [path for path in files if not path.match(".cache/matplotlib/fontlist*")]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    result = subprocess.run(command, cwd=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    [file] = source.glob("dist/*.whl")
    return file


@pytest.fixture(scope="module")
def main_job(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    shutil.unpack_archive(wheel, folder / "site", "zip")
    return folder, *run_alone(folder, MAIN_JOB, [folder / "site", sysconfig.get_path("purelib")])


def test_the_wheel_has_every_file_of_the_source_and_no_other(wheel):
    expected = {
        f"{package}/{path.relative_to(ROOT / name).as_posix()}"
        for name, package in PACKAGES.items()
        for path in (ROOT / name).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_trains_evaluates_and_reports(main_job):
    folder, printed, _ = main_job
    assert all(Path(file).is_relative_to(folder / "site") for file in printed.splitlines()[-2:])
    [(run_id, episodes)] = (
        Store(folder / "evidence/evalsvc.duckdb").query("SELECT run_id, episodes FROM runs").rows
    )
    assert episodes == 3
    assert run_id[:8] in (folder / "report.html").read_text()


def test_the_main_job_contacts_no_address(main_job):
    assert len(traced(main_job[2])) == 1  # the control's


def test_the_main_job_leaves_no_device_id(main_job):
    assert left_in_home(main_job[0]) == []


@pytest.mark.long
def test_a_server_and_a_cluster_contact_only_each_other(tmp_path):
    (tmp_path / "evalsvc_trainer").symlink_to(ROOT / "trainer")
    _, contacted = run_alone(tmp_path, SERVED_JOB, [ROOT, tmp_path, sysconfig.get_path("purelib")])
    assert len(traced(contacted)) > 1
    # A name server may be on the loopback too.
    assert [
        (h, p) for h, p in contacted if p == 53 or not ipaddress.ip_address(h).is_loopback
    ] == []
    assert left_in_home(tmp_path) == []
