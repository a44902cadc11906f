"""Runs inside the network namespace: one server, and each agent of `plan.json` against it in turn.

Prints what happened, as JSON.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.server import Server

LAUNCHER = [sys.executable, str(Path(__file__).with_name("launcher.py"))]


def run(agent, home, server):
    def with_url(text):
        return text.replace("SERVER_URL", server.url)

    Path("script.json").write_text(json.dumps(agent["script"]))
    prompts = Path("prompts.jsonl")
    prompts.write_text("")
    home.mkdir()
    variables = {name: with_url(value) for name, value in agent["variables"].items()}
    done = subprocess.run(
        list(map(with_url, agent["command"])),
        cwd="project",
        env={"HOME": home.resolve(), "PATH": os.environ["PATH"], **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=80,
    )
    recorded = list(map(json.loads, prompts.read_text().splitlines()))
    return {"code": done.returncode, "out": done.stdout, "err": done.stderr, "prompts": recorded}


if __name__ == "__main__":
    plan = json.loads(Path("plan.json").read_text())
    with Server("--backend", "synthetic", *plan["flags"], command=LAUNCHER) as server:
        runs = {name: run(agent, Path(name), server) for name, agent in plan["agents"].items()}
        metrics = server.http.get("/metrics").text
    json.dump({"runs": runs, "metrics": metrics, "log": server.log}, sys.stdout)
