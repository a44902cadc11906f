"""The peak memory of large requests, beside the size of their bodies, on every route.

Each row gets a fresh server, so that none reuses what another freed. A server that grows by more
than 4 GiB is killed.

    python -m benchmarks.memory
"""

import json
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from benchmarks.growth import kibibytes, reset_peak
from tests.operations import large_requests
from tests.operations.routes import CHAT, COMPLETIONS, ROUTES, Route
from tests.support.server import Server

FLAGS = ["--backend", "synthetic", "--max-total-tokens", 2_000_000]
CAP_KIB = 4 << 20
CROWD = 64
TEXT = " the ferry leaves at dawn, every single day." * 90_000
CHATS = [route for route in ROUTES if route.api in ("chat", "anthropic", "responses")]


def with_tool(route: Route, values: Any, description: str = "") -> dict[str, Any]:
    named, schema = {"name": "f", "description": description}, {"enum": values}
    tool = {
        "chat": {"type": "function", "function": named | {"parameters": schema}},
        "anthropic": named | {"input_schema": schema},
        "responses": {"type": "function", **named, "parameters": schema},
    }
    return route.body(1, tools=[tool[route.api]])


def densest_tool(route: Route) -> dict[str, Any]:
    """As many small objects as a body of its size may hold."""
    return with_tool(route, [{"a": {"a": {"a": {"a": 0}}}}] * 20_000, TEXT[:3_400_000])


def requests() -> Iterator[tuple[str, str, dict[str, Any]]]:
    for route in ROUTES:
        if not route.stream:
            yield route.path, "Text", route.body(1, TEXT)
    yield "/v1/messages/count_tokens", "Text", CHAT.body(1, TEXT)
    yield "/chat_tokenize", "Text", CHAT.body(1, TEXT)
    yield "/tokenize", "Text", {"inputs": TEXT}
    yield "/tokenize", "A token for each byte", {"inputs": "1," * 2_000_000}
    yield "/tokenize", "One number, under the limit", {"inputs": "1" * 260_000}
    yield "/tokenize", "One word", {"inputs": "a" * len(TEXT)}
    yield COMPLETIONS.path, "Token ids", COMPLETIONS.body(1, [12_345] * 1_000_000)
    yield CHAT.path, "Turns", large_requests.many_turns(30_000)
    yield CHAT.path, "Tools", large_requests.many_tools(5_000)
    for route in CHATS:
        if not route.stream:
            yield route.path, "The densest tool allowed", densest_tool(route)
    yield CHAT.path, "Nested lists, under the limit", with_tool(CHAT, [[[[[]]]]] * 8_000)
    yield CHAT.path, "Nested lists", with_tool(CHAT, [[[[[]]]]] * 50_000)
    yield CHAT.path, "Nested lists", with_tool(CHAT, [[[[[]]]]] * 1_000_000)


def crowds() -> Iterator[tuple[str, str, dict[str, Any]]]:
    yield CHAT.path, "Text", CHAT.body(1, TEXT)
    yield "/tokenize", "Text", {"inputs": TEXT}
    yield CHAT.path, "The densest tool allowed", densest_tool(CHAT)


@dataclass
class Result:
    statuses: Counter[int]
    seconds: float
    peak_mib: float
    slowest_small_request: float


def measure(path: str, body: bytes, copies: int) -> Result:
    """Sends the copies at once, and small chats one after another until all are answered."""
    with Server(*FLAGS) as server, ThreadPoolExecutor(copies) as threads:

        def send() -> int:
            with server.http.stream("POST", path, content=body, timeout=600) as response:
                for _ in response.iter_raw():
                    pass
                return int(response.status_code)

        def small_request() -> float:
            started = time.monotonic()
            server.http.post(CHAT.path, json=CHAT.body(1)).raise_for_status()
            return time.monotonic() - started

        slowest = small_request()
        resident, started = reset_peak(server), time.monotonic()
        replies = [threads.submit(send) for _ in range(copies)]
        while wait(replies, 0.05).not_done:
            if kibibytes(server, "VmHWM") - resident > CAP_KIB:
                server.kill()
                raise SystemExit(f"{path} took over {CAP_KIB >> 20} GiB.")
            slowest = max(slowest, small_request())
        seconds, rise = time.monotonic() - started, kibibytes(server, "VmHWM") - resident
        return Result(Counter(reply.result() for reply in replies), seconds, rise / 1024, slowest)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table(rows: Iterator[tuple[str, str, dict[str, Any]]], copies: int) -> None:
    last = "Times the body" if copies == 1 else "Slowest small request"
    print_row("Route", "Body", "MB", "Status", "Seconds", "Peak MiB", last)
    print_row(*["---"] * 7)
    for path, name, request in rows:
        body = json.dumps(request, separators=(",", ":")).encode()
        result = measure(path, body, copies)
        if copies == 1:
            status, last = str(*result.statuses), f"{result.peak_mib * 2**20 / len(body):.0f}"
        else:
            status = ", ".join(f"{count} of {code}" for code, count in result.statuses.items())
            last = f"{result.slowest_small_request * 1000:.0f} ms"
        size, seconds = f"{len(body) / 1e6:.1f}", f"{result.seconds:.1f}"
        print_row(f"`{path}`", name, size, status, seconds, f"{result.peak_mib:.0f}", last)


def main() -> None:
    print_table(requests(), 1)
    print(f"\n{CROWD} at once:\n")
    print_table(crowds(), CROWD)


if __name__ == "__main__":
    main()
