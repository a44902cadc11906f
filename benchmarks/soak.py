"""Many requests, some vanishing and some malformed: none may be lost, and memory must stay flat.

python -m benchmarks.soak              # 1,000,000 requests on the synthetic backend
python -m benchmarks.soak --real-model # ten minutes on the embedded engine
"""

import argparse
import asyncio
import gc
import json
import math
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil

from benchmarks.http_client import Connection, allow_many_connections, post
from tests.operations.clients import metrics, wait_until_idle
from tests.operations.routes import MAIN_ROUTES, Route
from tests.support.server import Server

WARM_UP = 0.2
"""The share of the run before memory must level off."""
MOST_GROWTH = 0.05
PATIENCE_SECONDS = 300
WORDS = ["ferry", "harbour", "tide", "leaves", "at", "dawn", "the", "鲸鱼", "café", "42"]


@dataclass
class Soak:
    server: Server
    streams: int
    requests: float = math.inf
    seconds: float = math.inf
    longest_visit: float = 0.5
    """Of a client that vanishes, in seconds."""
    seed: int = 0

    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    resident_bytes: list[int] = field(default_factory=list)
    """Sampled after the warm-up."""
    most_open: float = 0
    sent: int = 0

    def run(self) -> None:
        allow_many_connections()
        before = metrics(self.server)
        self._started = time.monotonic()
        asyncio.run(self._run())
        self.elapsed = time.monotonic() - self._started
        wait_until_idle(self.server)
        after = metrics(self.server)
        self._audit({name: value - before.get(name, 0) for name, value in after.items()})

    @property
    def growth(self) -> float:
        return max(self.resident_bytes) / self.resident_bytes[0] - 1

    def _progress(self) -> float:
        return max(self.sent / self.requests, (time.monotonic() - self._started) / self.seconds)

    async def _run(self) -> None:
        seeds = (f"{self.seed}/{number}" for number in range(self.streams))
        clients = asyncio.gather(*(self._client(random.Random(seed)) for seed in seeds))
        process = psutil.Process(self.server.pid)
        shown = 0
        while not clients.done():
            await asyncio.wait([clients], timeout=0.25)
            now = await asyncio.to_thread(metrics, self.server)
            self.most_open = max(self.most_open, now["tgi_admitted_sequences"])
            resident, progress = process.memory_info().rss, self._progress()
            if progress >= WARM_UP:
                self.resident_bytes.append(resident)
            if shown < (shown := int(min(progress, 1) * 20)):
                print(f"{shown / 20:.0%}: {resident / 2**20:.1f} MiB", file=sys.stderr)
        await clients

    async def _client(self, chance: random.Random) -> None:
        connection = await Connection.open(self.server.port)
        while self._progress() < 1:
            self.sent += 1
            kind = chance.choices(["answered", "vanished", "refused"], [8, 1, 1])[0]
            try:
                await self._request(connection, kind, chance)
            except Exception as error:
                self.faults.append(f"a request that should be {kind}: {error!r}")
                kind = "lost"
            self.outcomes[kind] += 1
            if kind in ("vanished", "lost"):
                connection.close()
                connection = await Connection.open(self.server.port)
        connection.close()

    async def _request(self, connection: Connection, kind: str, chance: random.Random) -> None:
        route = chance.choice(MAIN_ROUTES)
        tokens = 2000 if kind == "vanished" else chance.randint(4, 16)
        prompt = " ".join(chance.choices(WORDS, k=chance.randint(2, 24)))
        stop = [f"never {chance.getrandbits(48):x}" for _ in range(3)]
        if kind == "refused":
            body = malformed(route, prompt, chance)
        else:
            body = json.dumps(route.body(tokens, prompt, stop=stop)).encode()
        response = connection.send(post(route.path, body))
        if kind == "vanished":
            await asyncio.sleep(chance.uniform(0, self.longest_visit))
            return
        status, text = await asyncio.wait_for(response, PATIENCE_SECONDS)
        ending = route.ending(status, text.decode())
        right = ending == tokens if kind == "answered" else isinstance(ending, str) and status < 500
        if not right:
            raise ValueError(f"{route} gave {status} and {ending!r} to {body[:200]!r}")

    def _audit(self, counted: dict[str, float]) -> None:
        """The server's own books must balance, and agree with the clients'."""
        failures = {
            name: count
            for name, count in counted.items()
            if name.startswith("tgi_request_failure") and count
        }
        answered = counted["tgi_request_success"]
        ended = answered + counted["tgi_request_cancelled_total"] + sum(failures.values())
        if ended != counted["tgi_request_count"]:
            self.faults.append(f"{counted['tgi_request_count']} requests began and {ended} ended")
        if answered != self.outcomes["answered"]:
            self.faults.append(f"the server counts {answered} answers")
        if set(failures) - {'tgi_request_failure{err="validation"}'}:
            self.faults.append(f"the server counts {failures}")


def malformed(route: Route, prompt: str, chance: random.Random) -> bytes:
    good = json.dumps(route.body(4, prompt)).encode()
    match chance.randrange(6):
        case 0:
            return good[: chance.randrange(len(good))]
        case 1:
            return chance.randbytes(64)
        case 2:
            return good[:-1] + b',"stop":' + b"[" * 1000
        case 3:
            return json.dumps(route.body(4, prompt, temperature="warm")).encode()
        case 4:
            return json.dumps(route.body(4, prompt, top_p=7)).encode()
    return json.dumps(route.body(-1, prompt)).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-model", action="store_true")
    parser.add_argument("--requests", type=int, default=1_000_000, help="on the synthetic backend")
    parser.add_argument("--seconds", type=float, default=600, help="on the real model")
    parser.add_argument("--streams", type=int, help="default: 5,000, or 32 on the real model")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # Collecting among thousands of live connections would be most of this process's work.
    gc.set_threshold(100_000)
    # Slow steps keep the streams open: unpaced, a request is over before the next one is sent.
    synthetic = ["--backend", "synthetic", "--synthetic-step-seconds", 0.2]
    # On the CPU the cache's pages become resident as they are first used, which would read as a
    # leak until it is full. A small one fills during the warm-up, and is then reused all the time.
    embedded = ["--backend", "embedded", "--max-batch-total-tokens", 2048]
    flags = embedded if options.real_model else synthetic
    with Server(*flags, env={"LOG_LEVEL": "info,request=error"}) as server:
        if options.real_model:
            soak = Soak(server, options.streams or 32, seconds=options.seconds, longest_visit=10)
        else:
            soak = Soak(server, options.streams or 5000, options.requests, longest_visit=2)
        soak.seed = options.seed
        soak.run()
        if (status := server.stop()) != 0:
            soak.faults.append(f"the server's exit status was {status}")
    if soak.growth > MOST_GROWTH:
        soak.faults.append(f"resident memory grew by more than {MOST_GROWTH:.0%}")
    first, most = soak.resident_bytes[0] / 2**20, max(soak.resident_bytes) / 2**20
    print(f"{soak.sent:,} requests in {soak.elapsed:.0f} s: {dict(soak.outcomes)}")
    print(f"Up to {soak.most_open:,.0f} open at once")
    print(f"Resident: {first:.1f} MiB after warm-up, {most:.1f} MiB at most ({soak.growth:+.1%})")
    sys.exit("\n".join(soak.faults[:20]) or None)


if __name__ == "__main__":
    main()
