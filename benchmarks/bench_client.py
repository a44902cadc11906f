"""What `tgi-trtllm bench` itself costs, against the synthetic backend paced like a GPU.

    .venv/bin/python -m benchmarks.bench_client

Each stream gets one token in each step, so every event is a TCP segment of its own: the client's
worst case. A busy machine merges some, so the client's CPU time is counted for each read, which
gives the least rate at which one worker would saturate a core.
"""

import argparse

from tests.support.server import Server
from tgi_trtllm._bench.run import measure
from tgi_trtllm._bench.workload import Workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=512)
    parser.add_argument("--rate", type=int, default=40_000, help="tokens/s that the server offers")
    parser.add_argument("--output-tokens", type=int, default=512)
    options = parser.parse_args()

    step = options.streams / options.rate
    with Server("--backend", "synthetic", "--synthetic-step-seconds", step) as server:
        for chat in (False, True):
            workload = Workload(
                output_tokens=options.output_tokens,
                concurrency=options.streams,
                requests=options.streams,
                chat=chat,
            )
            result = measure(server.url, workload, workers=1)
            cost = result.client_cpu_seconds / result.reads
            print(
                f"{'chat' if chat else 'completions':12}"
                f"{result.output_tokens_per_second:,.0f} of {options.rate:,} tokens/s, "
                f"{result.events / result.reads:.2f} events in a read; "
                f"{cost * 1e6:.1f} µs of client CPU for a read, "
                f"or {1 / cost:,.0f} reads/s for each worker"
            )


if __name__ == "__main__":
    main()
