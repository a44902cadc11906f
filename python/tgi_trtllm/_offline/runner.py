"""Keeps an engine fed from a stream of tasks, and puts the outcomes back in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Protocol, TypeVar

from tgi_trtllm import _native
from tgi_trtllm._offline.events import Event, Refused, read_event
from tgi_trtllm._offline.loaded_model import LoadedModel
from tgi_trtllm._offline.results import Chunk
from tgi_trtllm._offline.tasks import Task
from tgi_trtllm._options import RuntimeOptions

T = TypeVar("T")

PATIENCE_SECONDS = 0.1
"""How long finished work, and Ctrl-C, may go unnoticed."""
_MOST_HELD = 50_000
"""Outcomes that may wait behind one slow task before the feeding pauses."""
_FEED = 64
"""Tasks are handed over so many at a time, so that the engine starts on the first at once."""


class TaskRunner(Protocol):
    """Something that works on many keyed tasks at once."""

    @property
    def capacity(self) -> int:
        """How many unfinished tasks keep it busy."""

    def submit(self, tasks: list[tuple[int, Any]]) -> None: ...

    def collect(self) -> list[tuple[int, Any]]:
        """Outcomes in any order, or none after a short wait. Raises if it cannot go on."""

    def close(self) -> None: ...


class TaskGroup:
    """One caller's tasks on a model. Closing it cancels them."""

    def __init__(self, model: LoadedModel, *, eager: bool = False) -> None:
        """Unless `eager`, it wakes rarely, which leaves the GIL to the engine."""
        self.capacity = model.capacity
        self.running: set[int] = set()
        self.model = model
        self._inbox = _native.Inbox()
        self._worth_waking = 1 if eager else self.capacity // 4

    def submit(self, tasks: list[tuple[int, Task]]) -> None:
        self.running.update(key for key, _ in tasks)
        self.model.submit(self._inbox, tasks)

    def collect(self) -> list[tuple[int, Event]]:
        count = max(1, min(len(self.running), self._worth_waking))
        taken = self._inbox.take(count, PATIENCE_SECONDS)
        events = [(key, read_event(fields, key)) for key, fields in taken]
        self.running.difference_update(key for key, event in events if not isinstance(event, Chunk))
        return events

    def close(self) -> None:
        self._inbox.cancel(list(self.running))
        self.running.clear()


class LocalRunner(TaskGroup):
    """A task group on a model of its own."""

    def __init__(self, options: RuntimeOptions) -> None:
        super().__init__(LoadedModel(options))

    def close(self) -> None:
        self.model.close()


def in_order(
    runner: TaskRunner,
    work: Iterable[tuple[T, Any]],
    on_outcome: Callable[[int, Any], None] = lambda index, outcome: None,
) -> Iterator[list[tuple[T, Any]]]:
    """Takes pairs of a label and a task, and yields runs of pairs of a label and an outcome.

    A `Refused` in place of a task is passed on as its outcome. `on_outcome` is called for each
    outcome as it comes, in any order.
    """
    numbered = enumerate(work)
    labels: deque[T] = deque()
    held: dict[int, Any] = {}
    first, exhausted = 0, False

    def hold(index: int, outcome: Any) -> None:
        held[index] = outcome
        on_outcome(index, outcome)

    while labels or not exhausted:
        room = min(runner.capacity - (len(labels) - len(held)), _MOST_HELD - len(held))
        while room > 0 and not exhausted:
            taken = list(islice(numbered, count := min(room, _FEED)))
            room, exhausted = room - count, len(taken) < count
            tasks = []
            for index, (label, task) in taken:
                labels.append(label)
                if isinstance(task, Refused):
                    hold(index, task)
                else:
                    tasks.append((index, task))
            runner.submit(tasks)
        if len(labels) > len(held):
            for index, outcome in runner.collect():
                hold(index, outcome)
        ready = []
        while first in held:
            ready.append((labels.popleft(), held.pop(first)))
            first += 1
        if ready:
            yield ready
