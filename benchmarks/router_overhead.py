"""CPU time that a front end spends on each streamed event: ours, beside NVIDIA Dynamo's.

    python -m benchmarks.router_overhead [--dynamo-python VENV/bin/python]

Dynamo needs an environment of its own, with `ai-dynamo==1.2.1`. It listens on every interface, so
the run moves into a network namespace that has only loopback; the model must be cached already.
Our figure includes the synthetic backend. Dynamo's leaves out its mock engine.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import httpx
import psutil

from benchmarks.http_client import Connection, post
from tests.support.models import DEFAULT_MODEL, model_folder
from tests.support.server import Server

STREAMS = 256
TOKENS = 256
IDLE_SECONDS = 10
DYNAMO_PORT = 8000


class Target(NamedTuple):
    port: int
    process: psutil.Process


class Round(NamedTuple):
    microseconds_per_event: float
    kernel_share: float
    events_per_second: float


@contextlib.contextmanager
def ours(step_seconds: float) -> Iterator[Target]:
    with Server("--backend", "synthetic", "--synthetic-step-seconds", step_seconds) as server:
        yield Target(server.port, psutil.Process(server.pid))


@contextlib.contextmanager
def dynamo(python: str, speedup: float) -> Iterator[Target]:
    """`speedup` divides the step time of the mock engine's model of a GPU; 0 is no wait."""
    modules = [
        f"dynamo.mocker --model-path {model_folder()} --model-name {DEFAULT_MODEL}"
        f" --speedup-ratio {speedup} --max-num-seqs 4096",
        f"dynamo.frontend --http-host 127.0.0.1 --http-port {DYNAMO_PORT}",
    ]
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        environment = os.environ | {
            "DYN_FILE_KV": scratch,
            "DYN_EVENT_PLANE": "zmq",
            "DYN_EVENT_PLANE_HOST": "127.0.0.1",
            "DYN_TCP_RPC_HOST": "127.0.0.1",
            "DYN_TCP_RESPONSE_STREAM_HOST": "lo",
        }
        log = stack.enter_context(tempfile.TemporaryFile())
        for module in modules:
            command = [python, "-m", *module.split(), "--discovery-backend", "file"]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        for _ in range(240):
            with contextlib.suppress(httpx.TransportError):
                url = f"http://127.0.0.1:{DYNAMO_PORT}/v1/models"
                if DEFAULT_MODEL in httpx.get(url, trust_env=False).text:
                    break
            time.sleep(0.5)
        else:
            log.seek(0)
            sys.exit(f"Dynamo did not start:\n{log.read().decode()}")
        yield Target(DYNAMO_PORT, psutil.Process(process.pid))


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def one_stream(port: int, number: int) -> bytes:
    request = {
        "model": DEFAULT_MODEL,
        "messages": [{"role": "user", "content": f"Tell me story number {number}."}],
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    connection = await Connection.open(port)
    response = await connection.send(post("/v1/chat/completions", json.dumps(request).encode()))
    connection.close()
    if f'"completion_tokens":{TOKENS}'.encode() not in response.body:
        sys.exit(f"A stream came back short: {response.status} {response.body[-400:]!r}")
    return response.body


async def one_round(target: Target, waves: int) -> Round:
    before, started, events = target.process.cpu_times(), time.monotonic(), 0
    for _ in range(waves):
        bodies = await asyncio.gather(*(one_stream(target.port, n) for n in range(STREAMS)))
        events += sum(body.count(b"data: {") for body in bodies)
    after, elapsed = target.process.cpu_times(), time.monotonic() - started
    user, kernel = after.user - before.user, after.system - before.system
    return Round((user + kernel) / events * 1e6, kernel / (user + kernel), events / elapsed)


def measure(name: str, target: Target, rounds: int) -> float:
    asyncio.run(one_round(target, waves=1))
    # CPU time comes in ticks of 10 ms, so one wave would be too short to measure.
    results = [asyncio.run(one_round(target, waves=3)) for _ in range(rounds)]
    costs = [result.microseconds_per_event for result in results]
    rate = statistics.median(result.events_per_second for result in results)
    kernel = statistics.median(result.kernel_share for result in results)
    time.sleep(1)
    before = cpu_seconds(target.process)
    time.sleep(IDLE_SECONDS)
    idle = (cpu_seconds(target.process) - before) / IDLE_SECONDS
    cost = statistics.median(costs)
    spread = f"{min(costs):.1f} to {max(costs):.1f}"
    print(
        f"| {name} | {cost:.1f} ({spread}) | {kernel:.0%} | {rate:,.0f} | {idle:.1%} |", flush=True
    )
    return cost


def enter_namespace() -> None:
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    script = 'ip link set lo up && exec "$@"'
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = ["unshare", "--net", *user, "sh", "-c", script, "sh", *sys.orig_argv]
    os.execvpe(command[0], command, os.environ | {"HF_HUB_OFFLINE": "1"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamo-python", help="a Python that has ai-dynamo installed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--step-seconds", type=float, default=0.015, help="of the paced run")
    options = parser.parse_args()
    if options.dynamo_python:
        model_folder()
        enter_namespace()
    print("| Front end | CPU µs per event | In the kernel | Events/s | Idle CPU |")
    print("| --- " * 5 + "|")
    for pace, step_seconds, speedup in [("unpaced", 0, 0), ("paced", options.step_seconds, 1)]:
        with ours(step_seconds) as target:
            cost = measure(f"tgi-trtllm, {pace}", target, options.rounds)
        if options.dynamo_python:
            with dynamo(options.dynamo_python, speedup) as target:
                baseline = measure(f"Dynamo, {pace}", target, options.rounds)
            print(f"| ours over Dynamo's, {pace} | {cost / baseline:.2f} | | | |")


if __name__ == "__main__":
    main()
