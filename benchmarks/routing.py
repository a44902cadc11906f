"""Prefix hits of three replicas behind nginx, beside one replica with their caches together.

    .venv/bin/python -m benchmarks.routing

Hits depend on the cache and the routing alone, so the model is tiny and has random weights.
"""

import argparse
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.h100.model import CONFIG, save_model
from tests.support.nginx import SITE, nginx
from tests.support.server import Server
from tgi_trtllm._bench.run import measure
from tgi_trtllm._bench.workload import Workload

REPLICAS = 3
VOCAB_SIZE = 2048
TINY = CONFIG | {
    "vocab_size": VOCAB_SIZE,
    "eos_token_id": VOCAB_SIZE - 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
# Without a method of balancing, nginx takes the replicas in turn.
ROUND_ROBIN = re.sub(r"^ *hash .*", "", SITE, flags=re.MULTILINE)


def hit_rate(model: Path, workload: Workload, replicas: int, cache: int, site: str) -> float:
    flags = ["--model-id", model, "--random-weights", "--backend", "embedded", "--device", "cpu"]
    flags += ["--max-total-tokens", 2048, "--max-batch-total-tokens", cache // replicas]
    with ExitStack() as stack:
        fleet = [stack.enter_context(Server(*flags, ready=False)) for _ in range(replicas)]
        for replica in fleet:
            replica.wait_ready()
        proxy = stack.enter_context(nginx(model, [replica.port for replica in fleet], site))
        result = measure(proxy.url, workload)
    return result.cached_input_tokens / result.input_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--caches", type=int, nargs="+", default=[98_304, 49_152, 24_576], help="tokens in all"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    workload = Workload(
        input_tokens=120,
        output_tokens=8,
        concurrency=48,
        requests=48 * 2 * 8,
        turns=8,
        system_tokens=128,
        pause=2,
        vocab_size=VOCAB_SIZE - 1,
        seed=options.seed,
    )
    print("| Cache in all, tokens | One replica | Three, by conversation | Three, round robin |")
    print("| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder), TINY)
        for cache in options.caches:
            one = hit_rate(model, workload, 1, cache, SITE)
            three = [hit_rate(model, workload, REPLICAS, cache, s) for s in (SITE, ROUND_ROBIN)]
            cells = " | ".join(f"{rate:.1%} ({rate / one:.0%})" for rate in three)
            print(f"| {cache:,} | {one:.1%} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
