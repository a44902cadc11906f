"""How the router's time and memory grow with each size of a request, in steps of ten.

python -m benchmarks.growth
"""

import itertools
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from tests.operations import large_requests
from tests.operations.routes import CHAT, GENERATE_STREAM
from tests.support.server import Server

SIZES = {
    "prompt tokens": (large_requests.long_prompt, (12_800, 128_000, 1_280_000)),
    "chat turns": (large_requests.many_turns, (100, 1_000, 10_000)),
    "tools": (large_requests.many_tools, (10, 100, 1_000)),
    "schema properties": (large_requests.large_schema, (100, 1_000, 10_000)),
    "stop strings of 1 kB": (large_requests.many_stop_strings, (2, 25, 250)),
    "answer tokens": (large_requests.long_answer, (1_000, 10_000, 100_000)),
}
FLAGS = ["--backend", "synthetic", "--max-total-tokens", 2_000_000]


def kibibytes(server: Server, name: str) -> int:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.findall(rf"{name}:\s*(\d+)", status)[0])


def reset_peak(server: Server) -> int:
    """Gives the resident memory, which the peak now starts from."""
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")
    return kibibytes(server, "VmRSS")


def send(server: Server, body: bytes) -> None:
    response = server.http.post(CHAT.path, content=body)
    if response.status_code != 200:
        sys.exit(f"{response.status_code}: {response.text}")


def cost(server: Server, request: dict[str, Any]) -> str:
    body = json.dumps(request).encode()
    resident = reset_peak(server)
    send(server, body)
    mebibytes = (kibibytes(server, "VmHWM") - resident) / 1024
    process = psutil.Process(server.pid)
    start, count = sum(process.cpu_times()[:2]), 0
    while (spent := sum(process.cpu_times()[:2]) - start) < 0.5:
        send(server, body)
        count += 1
    return f"{spent / count * 1000:,.1f} ms, {mebibytes:.0f} MiB"


def longest_pause(server: Server, beside: bytes | None) -> float:
    """Between two events of a stream, in milliseconds."""
    body = GENERATE_STREAM.body(500)
    with (
        ThreadPoolExecutor() as threads,
        server.http.stream("POST", GENERATE_STREAM.path, json=body) as stream,
    ):
        other = threads.submit(send, server, beside) if beside else None
        moments = [time.monotonic() for _ in stream.iter_raw()]
        if other:
            other.result()
    return max(later - earlier for earlier, later in itertools.pairwise(moments)) * 1000


def main() -> None:
    print("| Size | Small | Large | Ten times that |\n| --- | --- | --- | --- |")
    for name, (request, sizes) in SIZES.items():
        # A server for each row, or one row would reuse the memory that another had freed.
        with Server(*FLAGS) as server:
            send(server, json.dumps(CHAT.body(1)).encode())
            cells = [f"{size:,}: {cost(server, request(size))}" for size in sizes]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    huge = json.dumps(large_requests.long_prompt(1_280_000)).encode()
    with Server(*FLAGS, "--synthetic-step-seconds", 0.01) as server:
        alone, beside = longest_pause(server, None), longest_pause(server, huge)
    print(f"\nLongest pause in a stream paced at 10 ms: {alone:.0f} ms alone,", end=" ")
    print(f"{beside:.0f} ms beside a prompt of 1,280,000 tokens")


if __name__ == "__main__":
    main()
