"""Schemathesis makes requests from the OpenAPI document, and checks the answers against it."""

import subprocess
import sys
from pathlib import Path

import pytest

import evalsvc
from tests.service.processes import Server

CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance"


@pytest.mark.long
def test_no_request_is_a_server_error(db, tmp_path, agent):
    evalsvc.evaluate(agent, episodes=2, max_steps=20, db=db)
    with Server(db, "--workers", 1, "--max-queue", 1000) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", "--no-color"]
        command += [f"{server.url}/openapi.json", "-H", f"Authorization: Bearer {server.token}"]
        command += ["--checks", CHECKS, "--phases", "examples,coverage,fuzzing", "-n", "25"]
        command += ["--generation-deterministic", "--request-timeout", "120"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Tested: 20" in result.stdout, result.stdout
        print(result.stdout)
        assert "Traceback" not in server.log.read_text()
