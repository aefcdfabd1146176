"""Only a failed gate or check exits 1."""

import os
import subprocess
import sys

import click
import pytest

from tests.support import run_cli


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
