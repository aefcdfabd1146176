"""Only a failed gate or check exits 1."""

import os
import subprocess
import sys

import click
import pytest

from tests.support import random_checkpoint, run_cli


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (KeyError("ours"), 5),
        (RecursionError(), 5),
        (SystemExit(0), 2),
        (click.FileError("file"), 2),
        (MemoryError(), 4),
        (PermissionError(13, "denied"), 4),
        (KeyboardInterrupt(), 130),
    ],
)
def test_each_kind_of_failure(monkeypatch, error, status):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("evalsvc.api.gate.open_pool", fail)
    result = run_cli("gate", "agent.pt", "--min-score", 1)
    assert result.exit_code == status
    assert ("Traceback" in result.stderr) == (status == 5)


@pytest.mark.parametrize("words", [["sql", "--help"], ["runs", "list", "--json"]])
def test_a_closed_pipe_is_141_and_silent(filled, words):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "evalsvc", *words, "--db", filled.db]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("words", "status"), [("--version >&-", 0), ("--version >/dev/full", 4), ("sql 2>/dev/full", 4)]
)
def test_output_that_cannot_be_written_is_no_failed_gate(words, status):
    command = ["sh", "-c", f'"$0" -m evalsvc {words}', sys.executable]
    assert subprocess.run(command, capture_output=True).returncode == status


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("os._exit(0)", b"raised SystemExit"), ("ctypes.CDLL(None).exit(0)", b"exited with status 0")],
)
def test_a_factory_that_ends_the_process_is_no_pass(tmp_path, ending, cause):
    (tmp_path / "leaves.py").write_text(f"import ctypes, os\ndef make():\n    {ending}")
    words = ["gate", random_checkpoint(tmp_path / "a.pt"), "--env-factory", "leaves:make"]
    command = [sys.executable, "-m", "evalsvc", *words, "--min-score", "1", "--workers", "1"]
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | path, capture_output=True)
    assert (done.returncode, cause in done.stderr) == (2, True)
