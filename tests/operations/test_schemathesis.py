"""Requests made from our OpenAPI document, valid and invalid, never get a 5xx."""

import os
import subprocess
import sys
from pathlib import Path

from tests.operations.clients import wait_until_idle

EXAMPLES = os.environ.get("SCHEMATHESIS_EXAMPLES", "3")


def test_no_server_error(start_server, tmp_path):
    # A short context bounds the answers, which run to its end unless a request says otherwise.
    server = start_server("--backend", "synthetic", "--max-total-tokens", 128)
    command = [Path(sys.executable).with_name("schemathesis"), "run"]
    command += [f"{server.url}/api-doc/openapi.json", "--checks=not_a_server_error"]
    command += ["--phases=examples,fuzzing", f"--max-examples={EXAMPLES}", "--seed=1"]
    command += ["--suppress-health-check=all", "--no-color"]
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    wait_until_idle(server)
    assert "panicked" not in server.log
