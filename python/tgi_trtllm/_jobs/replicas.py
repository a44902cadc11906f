"""One runner, here or as several replicas on Ray."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.cluster import Replication, cluster
from tgi_trtllm._offline.events import EngineStopped
from tgi_trtllm._offline.runner import PATIENCE_SECONDS, LocalRunner, TaskRunner
from tgi_trtllm._options import RuntimeOptions

logger = logging.getLogger(__name__)

MakeRunner = Callable[[RuntimeOptions], TaskRunner]

_LATECOMER_SECONDS = 20
"""How long the first replica waits for the rest, so that a short job is shared too."""
_MOST_DEATHS = 3
"""For each replica, with no task finished in between."""
_CLOSE_SECONDS = 60


@contextmanager
def open_runner(
    options: RuntimeOptions, replication: Replication, make: MakeRunner = LocalRunner
) -> Iterator[TaskRunner]:
    """`make` is called in this process, or once in each replica."""
    if not replication.on_ray:
        with closing(make(options)) as runner:
            yield runner
        return
    count = replication.replicas or 1
    with (
        cluster(options, count, replication.ray_address) as resources,
        closing(_Pool(make, options, count, resources)) as pool,
    ):
        pool.wait_until_loaded()
        yield pool


class EngineReplica:
    """The actor. A call brings new tasks and takes finished ones, so no row waits on another."""

    def load(self, make: MakeRunner, options: RuntimeOptions) -> int:
        self._runner = make(options)
        return self._runner.capacity

    def exchange(self, tasks: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
        self._runner.submit(tasks)
        return self._runner.collect()

    def close(self) -> None:
        self._runner.close()


@dataclass(eq=False)
class _Replica:
    actor: Any
    call: Any
    """The one call that is under way, or None."""
    capacity: int = 0
    """0 while it loads."""
    unfinished: dict[int, Any] = field(default_factory=dict)


class _Pool:
    """Keeps each task until its outcome is here, so a replica's death loses and repeats none."""

    def __init__(
        self, make: MakeRunner, options: RuntimeOptions, count: int, resources: dict[str, Any]
    ) -> None:
        import ray

        self._ray = ray
        self._actors = ray.remote(EngineReplica).options(**resources)
        self._arguments = (make, options)
        self._waiting: deque[tuple[int, Any]] = deque()
        self._deaths = 0
        self._replicas = [self._start() for _ in range(count)]

    @property
    def capacity(self) -> int:
        return max(sum(replica.capacity for replica in self._replicas), 1)

    def wait_until_loaded(self) -> None:
        logger.info("Waiting for Ray to place and load %d replicas", len(self._replicas))
        while not any(replica.capacity for replica in self._replicas):
            self.collect()
        deadline = time.monotonic() + _LATECOMER_SECONDS
        while time.monotonic() < deadline and not all(each.capacity for each in self._replicas):
            self.collect()

    def submit(self, tasks: list[tuple[int, Any]]) -> None:
        self._waiting.extend(tasks)

    def collect(self) -> list[tuple[int, Any]]:
        self._deal()
        busy = {each.call: each for each in self._replicas if each.call is not None}
        self._ray.wait(list(busy), timeout=PATIENCE_SECONDS)
        finished, _ = self._ray.wait(list(busy), num_returns=len(busy), timeout=0)
        return [outcome for call in finished for outcome in self._receive(busy[call])]

    def close(self) -> None:
        calls = [replica.actor.close.remote() for replica in self._replicas if replica.capacity]
        self._ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)
        for replica in self._replicas:
            self._ray.kill(replica.actor)

    def _start(self) -> _Replica:
        actor: Any = self._actors.remote()
        return _Replica(actor, actor.load.remote(*self._arguments))

    def _deal(self) -> None:
        """Tops up each replica that is between calls to its share of all unfinished tasks."""
        loaded = [replica for replica in self._replicas if replica.capacity]
        total = len(self._waiting) + sum(len(replica.unfinished) for replica in loaded)
        for replica in loaded:
            if replica.call is not None:
                continue
            share = min(-(-total * replica.capacity // self.capacity), replica.capacity)
            count = min(share - len(replica.unfinished), len(self._waiting))
            tasks = [self._waiting.popleft() for _ in range(count)]
            replica.unfinished.update(tasks)
            if replica.unfinished:
                replica.call = replica.actor.exchange.remote(tasks)

    def _receive(self, replica: _Replica) -> list[tuple[int, Any]]:
        call, replica.call = replica.call, None
        try:
            reply = self._ray.get(call)
        except UserError as error:
            raise UserError(str(getattr(error, "cause", error))) from None
        except self._ray.exceptions.RayError as error:
            self._replace(replica, str(getattr(error, "cause", None) or error))
            return []
        if isinstance(reply, int):
            replica.capacity = reply
            return []
        for key, _ in reply:
            del replica.unfinished[key]
            self._deaths = 0
        return list(reply)

    def _replace(self, replica: _Replica, reason: str) -> None:
        self._ray.kill(replica.actor)
        replica.capacity = 0
        self._deaths += 1
        if self._deaths > _MOST_DEATHS * len(self._replicas):
            raise EngineStopped(f"The replicas keep dying. The last one: {reason}")
        count = len(replica.unfinished)
        logger.warning("A replica died, so its %d rows run again: %s", count, reason)
        self._waiting.extendleft(reversed(replica.unfinished.items()))
        self._replicas[self._replicas.index(replica)] = self._start()
