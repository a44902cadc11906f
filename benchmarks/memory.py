"""The peak memory of one large request, beside the size of its body, on every route.

Each request gets a fresh server, so that none reuses what another freed. A server that grows by
more than 2 GiB is killed.

    python -m benchmarks.memory
"""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from benchmarks.growth import kibibytes, reset_peak
from tests.operations import large_requests
from tests.operations.routes import CHAT, COMPLETIONS, ROUTES
from tests.support.server import Server

FLAGS = ["--backend", "synthetic", "--max-total-tokens", 2_000_000]
CAP_KIB = 2 << 20
SENTENCE = " the ferry leaves at dawn, every single day."


def with_tool(parameters: Any) -> dict[str, Any]:
    function = {"name": "f", "parameters": {"enum": parameters}}
    return CHAT.body(1, tools=[{"type": "function", "function": function}])


def requests() -> Iterator[tuple[str, str, dict[str, Any]]]:
    text = SENTENCE * 90_000
    for route in ROUTES:
        if not route.stream:
            yield route.path, "Text", route.body(1, text)
    yield "/v1/messages/count_tokens", "Text", CHAT.body(1, text)
    yield "/tokenize", "Text", {"inputs": text}
    yield "/chat_tokenize", "Text", CHAT.body(1, text)
    yield "/tokenize", "One word", {"inputs": "a" * len(text)}
    yield COMPLETIONS.path, "Token ids", COMPLETIONS.body(1, [12_345] * 1_000_000)
    yield CHAT.path, "Turns", large_requests.many_turns(30_000)
    yield CHAT.path, "Tools", large_requests.many_tools(5_000)
    yield CHAT.path, "Nested lists, under the limit", with_tool([[[[[]]]]] * 50_000)
    yield CHAT.path, "Nested lists", with_tool([[[[[]]]]] * 1_000_000)


def measure(path: str, body: bytes) -> str:
    with Server(*FLAGS) as server, ThreadPoolExecutor() as threads:
        server.http.post(CHAT.path, json=CHAT.body(1)).raise_for_status()
        resident, started = reset_peak(server), time.monotonic()
        reply = threads.submit(server.http.post, path, content=body)
        while not wait([reply], 0.01).done:
            if kibibytes(server, "VmHWM") - resident > CAP_KIB:
                server.kill()
                return "killed | | over 2,048 | "
        seconds, rise = time.monotonic() - started, kibibytes(server, "VmHWM") - resident
        status, ratio = reply.result().status_code, rise * 1024 / len(body)
        return f"{status} | {seconds:.1f} | {rise / 1024:.0f} | {ratio:.0f}"


def main() -> None:
    print("| Route | Body | MB | Status | Seconds | Peak MiB | Times the body |")
    print("| --- " * 7 + "|")
    for path, name, request in requests():
        body = json.dumps(request, separators=(",", ":")).encode()
        print(f"| `{path}` | {name} | {len(body) / 1e6:.1f} | {measure(path, body)} |", flush=True)


if __name__ == "__main__":
    main()
